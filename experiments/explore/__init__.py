"""The live page: `app.py` lays it out, and `content.py` works out what is on it."""

import json
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import interp
from experiments.explore.content import LoadedModel

APP = Path(__file__).with_name("app.py")


def serve(model: str, port: int | None, opens_browser: bool, imported: Sequence[Path] = ()) -> None:
    """Until Ctrl-C. marimo runs in this process, so it knows the tasks that are registered here."""
    if find_spec("marimo") is None:
        raise interp.InputError(
            "The page needs marimo. In sortlens's checkout, run: pip install '.[explore]'"
        )
    LoadedModel(model, interp.load(model))  # a mistake gets its message here, not in the browser
    print(f"To change the page, copy {APP} and open it with: marimo edit app.py", flush=True)
    options = ["--host", "127.0.0.1", "--no-sandbox", "--no-check"]
    options += ["--port", str(port)] if port else []
    options += [] if opens_browser else ["--headless"]
    os.environ |= {"SORTLENS_MODEL": model, "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}
    os.environ["SORTLENS_IMPORTS"] = json.dumps([str(file.resolve()) for file in imported])
    sys.argv = ["marimo", "run", str(APP), *options]
    runpy.run_module("marimo", run_name="__main__")
