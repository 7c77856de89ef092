"""Print each requirement of pyproject.toml pinned to its lower bound, extras included."""

import re
import tomllib
from pathlib import Path

pyproject = Path(__file__).parents[1] / "pyproject.toml"
project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
requirements = project["dependencies"]
for extra, listed in project["optional-dependencies"].items():
    if extra != "dev":
        requirements += listed

for requirement in requirements:
    if not re.match(r"[^;]*[>=]=", requirement):
        raise SystemExit(f"{requirement!r} has no lower bound. Give it one with >=.")
    print(requirement.replace(">=", "==", 1))
