"""The files of a run folder, and where a run is found: by a shipped model's name, or by path."""

import json
from pathlib import Path

from interp.errors import InputError, unknown
from interp.files import PathLike, as_path, read_bytes

RECORD = "run.json"
WEIGHTS = "model.safetensors"
CURVES = "curves.csv"
SCORES = "scores.csv"
SNAPSHOTS = "snapshots"
CHECKPOINT = "checkpoint.safetensors"

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the artifacts inside the package, and a checkout beside it.
ARTIFACTS = (
    _PACKAGE / "artifacts" if (_PACKAGE / "artifacts").is_dir() else _PACKAGE.parent / "artifacts"
)
SHIPPED_RUNS = ARTIFACTS / "runs"


def find_run(model: PathLike) -> Path:
    folder = as_path(model)
    if isinstance(model, str) and model in shipped_models():
        shipped = shipped_models()[model]
        if (folder / RECORD).is_file() and not folder.samefile(shipped):
            raise InputError(
                f"{model!r} is both a shipped model and a run folder here. Pass './{model}' for "
                f"yours, or '{shipped}' for the shipped one."
            )
        return shipped
    if (folder / RECORD).is_file():
        return folder
    if folder.exists():
        raise InputError(f"{folder} is not a run folder. Pass the folder that holds {RECORD}.")
    raise InputError(f"{unknown('model', str(model), shipped_models())} Or pass a run folder.")


def shipped_models() -> dict[str, Path]:
    """The short names first, then every shipped run that has its weights."""
    runs = {path.parent.name: path.parent for path in sorted(SHIPPED_RUNS.glob(f"*/{WEIGHTS}"))}
    names = json.loads(read_bytes(ARTIFACTS / "names.json"))
    return {name: runs[run] for name, run in names.items() if run in runs} | runs
