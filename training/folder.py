"""A run folder while it is being written: its lock, its checkpoint and its snapshots."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interp.errors import InputError
from interp.files import holds_files, write_atomically
from interp.model.storage import RECORD, Record, checksum, read_record
from interp.tasks.checksums import check_rules
from training.config import Config, stored_config

CHECKPOINT = "checkpoint.safetensors"
SNAPSHOTS = "snapshots"


@dataclass
class Progress:
    """What a run has done so far, apart from its tensors."""

    step: int = 0
    seconds: float = 0.0
    curves: list[dict[str, Any]] = field(default_factory=list)
    best_step: int = 0
    best_score: float = -1.0


def existing_run(folder: Path, config: Config, resume: bool) -> Record | None:
    """The record of the run to continue, or None for a new run. Nothing else is written over."""
    if not holds_files(folder):
        return None
    if not (folder / RECORD).exists():
        raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
    if not resume:
        raise InputError(
            f"{folder} already holds a run. Resume it (--resume), or choose another folder."
        )
    record = read_record(folder)
    if "step" in record and "metrics" not in record:
        raise InputError(f"{folder} is a snapshot. Resume the run's own folder, two levels up.")
    for key, stored, given in _differences(_comparable(stored_config(record)), _comparable(config)):
        raise InputError(
            f"{folder} holds another run: its {key} is {stored!r}, not {given!r}. "
            "Choose another folder, or resume that run with the folder alone."
        )
    check_rules(config.suite, record.get("rules", {}))
    return record


def write_checkpoint(
    folder: Path, run_id: str, state: dict[str, Tensor], progress: Progress
) -> None:
    tensors = {name: each.detach().cpu().contiguous() for name, each in state.items()}
    notes = {"run": run_id, "progress": json.dumps(vars(progress)), "sha256": _digest(tensors)}
    write_atomically(folder / CHECKPOINT, safetensors.torch.save(tensors, notes))


def read_checkpoint(folder: Path, run_id: str) -> tuple[dict[str, Tensor], Progress] | None:
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    remedy = "Restore it, or delete it to train this run again from the start."
    try:
        with safe_open(path, "pt") as file:
            notes, names = file.metadata() or {}, file.keys()
            state = {name: file.get_tensor(name).clone() for name in names}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged ({error}). {remedy}") from None
    if notes.get("run") != run_id:
        raise InputError(f"{path} belongs to another run. {remedy}")
    if notes.get("sha256") != _digest(state):
        raise InputError(f"{path} is damaged (its checksum differs). {remedy}")
    return state, Progress(**json.loads(notes["progress"]))


def _digest(tensors: dict[str, Tensor]) -> str:
    return checksum(b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors)))


def _comparable(config: Config) -> dict[str, Any]:
    suite, architecture = config.built
    return config.replace(suite=suite, architecture=architecture).model_dump(
        mode="json", exclude={"name"}
    )


def _differences(stored: Any, given: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(stored, dict):
        for name in stored:
            yield from _differences(stored[name], given[name], f"{key}.{name}".lstrip("."))
    elif stored != given:
        yield key, stored, given
