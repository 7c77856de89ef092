import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_a_users_folders_may_share_our_packages_names(tmp_path):
    for path in ("experiments/mine.py", "training/mine.py", "project/experiments/beside.py"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(f"print({path!r})")
    (tmp_path / "project/main.py").write_text("import experiments.beside")
    script = """
import experiments.mine, training.mine
from interp.report.experiment import import_file
import_file("project/main.py")
print(training.preset("sort").name)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    expected = "experiments/mine.py training/mine.py project/experiments/beside.py sort"
    assert printed.split() == expected.split()
