import subprocess
import sys

import pytest

import interp


def test_importing_adds_no_slow_library_to_those_of_transformer_lens():
    script = """
import sys, pandas, transformer_lens
before = set(sys.modules)
import interp, training
print(*{"sklearn", "scipy", "matplotlib", "circuitsvis"} & (set(sys.modules) - before))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_every_public_name_is_there():
    for name in interp.__all__:
        assert getattr(interp, name).__name__ == name
    assert set(interp.__all__) <= set(dir(interp))
    with pytest.raises(AttributeError, match="no attribute 'prob'"):
        interp.prob  # noqa: B018
