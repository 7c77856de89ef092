"""Run folders: safetensors weights beside one JSON record. See docs/formats.md."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
import torch

from interp.digests import checksum
from interp.errors import InputError, unknown
from interp.files import PathLike, as_path, claim, read_bytes, write_files
from interp.model.architecture import Architecture
from interp.model.fingerprints import model_name, weight_bytes
from interp.model.history import Exposure
from interp.model.transformer import Transformer
from interp.runs.old_formats import began_from_own_weights, upgraded
from interp.tasks import Suite

FORMAT = 3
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


def load(
    model: PathLike, device: str | torch.device = "cpu", *, bare_weights: bool = False
) -> Transformer:
    """Open a trained model.

    Args:
        model: A name from `list_models`, or a run folder.
        device: Where to put it.
        bare_weights: Open a model that was trained or saved under hooks or interventions, without
            them. A folder cannot hold those, so it is another model until you put them on again.

    Returns:
        The model, in float32 and in eval mode.

    Raises:
        InputError: If there is no such model, if its files are damaged or from a newer release, or
            if it was made under hooks.

    Examples:
        >>> load("six-task").architecture.heads
        (1, 4)
    """
    folder = find_run(model)
    record = read_record(folder)
    content = read_weights(folder, record)
    if record["made_under"] and not bare_weights:
        raise InputError(
            f"The model in {folder} was made under {record['made_under']}, which a folder cannot "
            "hold. Open it with interp.load(..., bare_weights=True), and put that on again."
        )
    try:
        loaded = Transformer(Suite(**record["suite"]), Architecture(**record["architecture"]))
        loaded.load_state_dict(safetensors.torch.load(content))
    except (RuntimeError, TypeError, InputError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{folder / RECORD} does not describe these weights: {cause}") from None
    loaded.rules, loaded.made_under = record["rules"], record["made_under"]
    loaded.history = history(record)
    loaded.cfg.model_name = str(model) if model in _shipped() else folder.resolve().name
    if model in _shipped():
        loaded.shipped_as = model_name(loaded)
    return loaded.to(check_device(device)).eval()


def save(model: Transformer, folder: PathLike) -> Path:
    """Write a model to a folder that `load` opens.

    Hooks and interventions are only named in the record, and `load` then asks for `bare_weights`.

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
    check_storable(model)
    _check_is_free(folder, model)  # before the lock adds a file to someone's folder
    with claim(folder):
        _check_is_free(folder, model)
        write_run(folder, model)
    return folder


def _check_is_free(folder: Path, model: Transformer) -> None:
    """These very weights without a record are what a save that was killed leaves."""
    weights = folder / WEIGHTS
    has_others = weights.exists() and read_bytes(weights) != weight_bytes(model)
    if has_others or (folder / RECORD).exists():
        raise InputError(f"{folder} already holds a run. Choose another folder.")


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


def history(record: Record) -> tuple[Exposure, ...]:
    """The runs that a record's weights have been through. Formats 1 and 2 do not list them."""
    if "history" in record:
        return tuple(Exposure(**run) for run in record["history"])
    suite, training = Suite(**record["suite"]), record.get("training")
    own = Exposure.of(suite, training)
    if not (start := training and training["start_from"]):
        return (own,)
    with suppress(InputError):
        earlier = read_record(find_run(start["source"]))
        if earlier["weights_sha256"] == start["weights_sha256"] != record["weights_sha256"]:
            return (*history(earlier), own)
    return (Exposure.of(suite.replace(held_out=()), None), own)


def hooks_and_frozen(record: Record) -> str:
    """The hooks and frozen weights that a run was trained with, in words, or ""."""
    conditions = record.get("conditions", {})
    changes = [record["made_under"]]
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
        shipped = _shipped()[model]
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
        if (version > 1 or _SEAL in record) and record.get(_SEAL) != _record_checksum(record):
            raise InputError(
                f"{path} was edited or damaged: its checksum differs. "
                "Undo the edit, or copy the folder again."
            )
        required = {key: record[key] for key in ("suite", "architecture", "weights_sha256")}
        return required | (record if version == FORMAT else upgraded(record))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Copy the folder again.") from None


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
        if record["made_under"]:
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
    content = weight_bytes(model)
    record = {
        "format": FORMAT,
        "suite": model.suite.model_dump(mode="json"),
        "architecture": model.architecture.model_dump(mode="json"),
        "weights_sha256": checksum(content) if weights else None,
        "versions": library_versions(),
        "rules": model.rules,
        "made_under": hooks_so_far(model),
        "history": [run.model_dump(mode="json") for run in model.history],
        **(details or {}),
    }
    files = {folder / WEIGHTS: content} if weights else {}
    write_files(files | {folder / RECORD: record_text(record).encode()})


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
