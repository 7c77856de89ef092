import subprocess
import sys

import pytest

import interp


@pytest.mark.slow
def test_slow_libraries_wait_for_first_use_and_leave_the_random_state_alone():
    script = """
import random, sys, pandas, transformer_lens
before = set(sys.modules)
import interp, training
print(*{"sklearn", "scipy", "matplotlib", "circuitsvis"} & (set(sys.modules) - before))
state = random.getstate()
interp.probe, interp.plot_probes, interp.Runs
assert random.getstate() == state
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_every_public_name_is_there():
    for name in interp.__all__:
        assert getattr(interp, name).__name__ == name
    assert set(interp.__all__) <= set(dir(interp))
    with pytest.raises(AttributeError, match="attribute prob"):
        interp.prob  # noqa: B018
