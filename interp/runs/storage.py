"""Run folders: safetensors weights beside one JSON record. See docs/formats.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from interp.digests import checksum
from interp.errors import InputError
from interp.files import PathLike, as_path, claim, read_bytes, write_files
from interp.model.architecture import Architecture
from interp.model.history import PastRun
from interp.model.transformer import Transformer
from interp.model.user_hooks import without_hook_codes
from interp.runs.fingerprints import model_name, weight_bytes
from interp.runs.folders import RECORD, WEIGHTS, find_run, shipped_models
from interp.runs.records import (
    FORMAT,
    Record,
    library_versions,
    read_record,
    read_weights,
    record_text,
)
from interp.tasks import Suite


def load(
    model: PathLike, device: str | torch.device = "cpu", *, bare_weights: bool = False
) -> Transformer:
    """Open a trained model, as `HookedTransformer.from_pretrained` does.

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
    if "roles" in record:
        loaded.roles = record["roles"]
    loaded.cfg.model_name = str(model) if model in shipped_models() else folder.resolve().name
    if model in shipped_models():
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
        write_run(folder, model, {"roles": model.roles} if hasattr(model, "roles") else None)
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
    notes = [*model.made_under.split("; "), *without_hook_codes(model.intervention).split("; ")]
    return "; ".join(note for note in dict.fromkeys(notes) if note not in ("", "none"))


def history(record: Record) -> tuple[PastRun, ...]:
    """The runs that a record's weights have been through."""
    return tuple(PastRun(**run) for run in record["history"])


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


def check_device(device: str | torch.device) -> torch.device:
    try:
        trial = torch.zeros(1, device=device).add(1)
        trial.item()
        return trial.device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise InputError(f"Device {device!r} cannot be used here ({cause}). Use 'cpu'.") from None
