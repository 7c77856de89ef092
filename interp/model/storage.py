"""Run folders: safetensors weights beside one JSON record. See docs/formats.md."""

import json
import platform
import warnings
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
import torch

from interp.errors import InputError, unknown
from interp.files import PathLike, as_path, read_bytes, write_atomically
from interp.model.fingerprints import began_from_own_weights, checksum, weight_bytes
from interp.model.transformer import Transformer
from interp.network.architecture import Architecture
from interp.network.network import USER_HOOKS
from interp.tasks import Suite

FORMAT = 2
RECORD = "run.json"
WEIGHTS = "model.safetensors"
CURVES = "curves.csv"
SCORES = "scores.csv"
SNAPSHOTS = "snapshots"
_SEAL = "record_sha256"

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the artifacts inside the package, and a checkout beside it.
ARTIFACTS = (
    _PACKAGE / "artifacts" if (_PACKAGE / "artifacts").is_dir() else _PACKAGE.parent / "artifacts"
)
SHIPPED_RUNS = ARTIFACTS / "runs"

Record = dict[str, Any]


def load(model: PathLike, device: str | torch.device = "cpu") -> Transformer:
    """Open a trained model.

    It warns if the model was trained or saved under hooks, which a folder cannot hold.

    Args:
        model: A name from `list_models`, or a run folder.
        device: Where to put it.

    Returns:
        The model, in float32 and in eval mode.

    Raises:
        InputError: If there is no such model, or its files are damaged or from a newer release.

    Examples:
        >>> load("six-task").architecture.heads
        (1, 4)
    """
    folder = find_run(model)
    record = read_record(folder)
    content = read_weights(folder, record)
    try:
        loaded = Transformer(Suite(**record["suite"]), Architecture(**record["architecture"]))
        loaded.load_state_dict(safetensors.torch.load(content))
    except (RuntimeError, TypeError, InputError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{folder / RECORD} does not describe these weights: {cause}") from None
    loaded.rules = record.get("rules", {})
    loaded.cfg.model_name = str(model) if model in _shipped() else folder.resolve().name
    loaded.made_under = made_under(record)
    if loaded.made_under:
        warnings.warn(
            f"The model in {folder} was made under hooks that a run folder cannot hold: "
            f"{loaded.made_under}. They are gone, so attach them again to get the same model.",
            stacklevel=2,
        )
    return loaded.to(check_device(device)).eval()


def save(model: Transformer, folder: PathLike) -> Path:
    """Write a model to a folder that `load` opens.

    Hooks and interventions are not saved: the record names them, and both `save` and `load` warn.

    Args:
        model: The model to write.
        folder: A folder that holds no run yet.

    Returns:
        The folder's path.

    Raises:
        InputError: If the folder holds a run, or if `load` could not rebuild the model, because its
            code was changed.
    """
    folder = as_path(folder)
    if (folder / RECORD).exists() or (folder / WEIGHTS).exists():
        raise InputError(f"{folder} already holds a run. Choose another folder.")
    write_run(folder, model)
    if model.intervention != "none":
        warnings.warn(f"Saved without its hooks: {model.intervention}.", stacklevel=2)
    return folder


def check_storable(model: Transformer) -> None:
    """A record holds a suite and an architecture, so `load` can build nothing but a stock model."""
    if model.padding_heads:
        raise InputError("A run folder cannot hold padded heads. Save the original.")
    changes = [str(change) for change in model.changes()]
    if not model.architecture.output_projection:
        edited = [name for name in model.state_dict() if name.endswith(".W_O")]
        changes += [f"it has an edited {name}" for name in edited]
    if changes:
        raise InputError(
            f"A run folder cannot hold this model, because load could not rebuild it: {changes[0]}."
            " Keep its state_dict() with the code that changes it, and train it without out=."
        )


def hooks_so_far(model: Transformer) -> str:
    """The hooks and interventions that a model was made under or has now, or ""."""
    notes = [*model.made_under.split("; "), *model.intervention.split("; ")]
    return "; ".join(note for note in dict.fromkeys(notes) if note not in ("", "none"))


def made_under(record: Record) -> str:
    """The hooks and interventions that a record's weights were made under, or ""."""
    was_hooked = record.get("conditions", {}).get("hooked", False)
    return record.get("made_under", USER_HOOKS if was_hooked else "")


def hooks_and_frozen(record: Record) -> str:
    """The hooks and frozen weights that a run was trained with, in words, or ""."""
    conditions = record.get("conditions", {})
    changes = [made_under(record)]
    if conditions.get("hook_sites"):
        changes.append(f"hooks at {', '.join(conditions['hook_sites'])}")
    if conditions.get("frozen"):
        changes.append(f"frozen {', '.join(conditions['frozen'])}")
    return "; ".join(filter(None, changes))


def training_changes(record: Record, *, count_start: bool = True) -> str:
    """How a run differs from plain training of its seed's weights, in words, or ""."""
    changes = [hooks_and_frozen(record)]
    if began_from_own_weights(record):
        changes.append("initial weights from model=")
    if count_start and (start := record.get("training", {}).get("start_from")):
        changes.append(f"initial weights from {start['source']}")
    return "; ".join(filter(None, changes))


def list_models() -> pd.DataFrame:
    """List the shipped models.

    Returns:
        A line per name: its tasks, architecture, recipe, seed and run folder. The accuracies are
        teacher-forced, on lengths longer than in training.
    """
    rows: dict[str, dict[str, Any]] = {}
    for name, folder in _shipped().items():
        if any(line["run"] == folder.name for line in rows.values()):
            continue
        record = read_record(folder)
        architecture, training = record["architecture"], record["training"]
        scores = record["metrics"].get("longer", {}).get("teacher", {}).get("all", {})
        rows[name] = {
            "tasks": ", ".join(task["name"] for task in record["suite"]["tasks"]),
            **{key: architecture[key] for key in ("heads", "d_model", "encoding")},
            "recipe": training["recipe"]["name"],
            "seed": training["seed"],
            **{key: scores.get(key) for key in ("item_accuracy", "label_accuracy", "exact")},
            "run": folder.name,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("name")


def find_run(model: PathLike) -> Path:
    folder = as_path(model)
    if isinstance(model, str) and model in _shipped():
        if (folder / RECORD).is_file():
            message = (
                f"Loading the shipped {model!r}. For your folder of that name, pass './{model}'."
            )
            warnings.warn(message, stacklevel=3)
        return _shipped()[model]
    if (folder / RECORD).is_file():
        return folder
    if folder.exists():
        raise InputError(f"{folder} is not a run folder. Pass the folder that holds {RECORD}.")
    raise InputError(f"{unknown('model', str(model), _shipped())} Or pass a run folder.")


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    try:
        record = json.loads(read_bytes(path))
        version = record["format"]
        if version not in range(1, FORMAT + 1):
            raise InputError(
                f"{path} has format {version!r}, and this release reads 1 to {FORMAT}. "
                "Upgrade sortlens."
            )
        required = {key: record[key] for key in ("suite", "architecture", "weights_sha256")}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Copy the folder again.") from None
    is_sealed = version > 1 or _SEAL in record
    if is_sealed and record.get(_SEAL) != _record_checksum(record):
        raise InputError(
            f"{path} was edited or damaged: its checksum differs. "
            "Undo the edit, or copy the folder again."
        )
    return required | record


def record_text(record: Record) -> str:
    """A record as it is stored: in today's format, with its checksum."""
    record = json.loads(json.dumps(record | {"format": FORMAT}, allow_nan=False))
    return json.dumps(record | {_SEAL: _record_checksum(record)}, indent=1) + "\n"


def _record_checksum(record: Record) -> str:
    """Of the values, so that other spacing or line ends do no harm."""
    values = {key: value for key, value in record.items() if key != _SEAL}
    return checksum(json.dumps(values, sort_keys=True).encode())


def read_weights(folder: Path, record: Record) -> bytes:
    if record["weights_sha256"] is None:
        remedy = f'sortlens train --resume --out "{folder}"'
        if made_under(record):
            remedy = "training.train(..., model=model, resume=True), under the same hooks"
        raise InputError(f"The run in {folder} has not finished. Continue it with: {remedy}")
    if not (folder / WEIGHTS).exists():
        raise InputError(
            f"{folder} has a run's results but no {WEIGHTS}. Train it into another folder."
        )
    content = read_bytes(folder / WEIGHTS)
    if checksum(content) != record["weights_sha256"]:
        raise InputError(
            f"{folder / WEIGHTS} is not the file that {RECORD} describes: it is cut short, "
            "damaged or from another run. Copy the folder again."
        )
    return content


def read_table(folder: Path, name: str, record: Record) -> bytes:
    """The content of a finished run's CSV file, checked as far as its record allows."""
    content, expected = read_bytes(folder / name), record.get("tables_sha256", {}).get(name)
    if not content.endswith(b"\n"):
        raise InputError(f"{folder / name} is cut short. Copy the folder again.")
    if expected not in (None, table_checksum(content)):
        raise InputError(
            f"{folder / name} is not the table that {RECORD} describes: it is cut short, edited "
            "or from another run. Copy the folder again, and edit only a copy of the table."
        )
    return content


def table_checksum(content: bytes) -> str:
    """Git and Windows change line ends, so they do not count."""
    return checksum(content.replace(b"\r\n", b"\n"))


def write_run(
    folder: Path, model: Transformer, details: Mapping[str, Any] | None = None, weights: bool = True
) -> None:
    """The record goes last, so a folder whose record has a checksum is complete."""
    check_storable(model)
    hooks = hooks_so_far(model)
    content = weight_bytes(model)
    if weights:
        write_atomically(folder / WEIGHTS, content)
    record = {
        "format": FORMAT,
        "suite": model.suite.model_dump(mode="json"),
        "architecture": model.architecture.model_dump(mode="json"),
        "weights_sha256": checksum(content) if weights else None,
        "versions": library_versions(),
        **({"rules": model.rules} if model.rules else {}),
        **({"made_under": hooks} if hooks else {}),
        **(details or {}),
    }
    write_atomically(folder / RECORD, record_text(record))


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("sortlens", "torch", "transformer-lens", "numpy", "scikit-learn"):
        installed = (package.version for package in metadata.distributions(name=name))
        versions[name] = next(installed, "unknown")
    return versions


def check_device(device: str | torch.device) -> torch.device:
    try:
        trial = torch.zeros(1, device=device).add(1)
        trial.item()
        return trial.device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise InputError(f"Device {device!r} cannot be used here ({cause}). Use 'cpu'.") from None


def is_shipped(name: str) -> bool:
    return name in _shipped()


def _shipped() -> dict[str, Path]:
    """The short names first, then every shipped run that has its weights."""
    runs = {path.parent.name: path.parent for path in sorted(SHIPPED_RUNS.glob(f"*/{WEIGHTS}"))}
    names = json.loads(read_bytes(ARTIFACTS / "names.json"))
    return {name: runs[run] for name, run in names.items() if run in runs} | runs
