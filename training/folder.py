"""A run folder while it is being written: its lock, its checkpoint and its snapshots."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interp.errors import InputError
from interp.files import PARTIAL_SUFFIX, cannot_write, write_atomically
from interp.model.storage import RECORD, Record, read_record
from training.config import Config, stored_config

CHECKPOINT = "checkpoint.safetensors"
SNAPSHOTS = "snapshots"
LOCK = ".lock"


@dataclass
class Progress:
    """What a run has done so far, apart from its tensors."""

    step: int = 0
    seconds: float = 0.0
    curves: list[dict[str, Any]] = field(default_factory=list)
    best_step: int = 0
    best_score: float = -1.0


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it when a process dies."""
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing {folder}. Wait, or choose another folder."
        ) from None
    except OSError as error:
        raise cannot_write(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def existing_run(folder: Path, config: Config, resume: bool) -> Record | None:
    """The record of the run to continue, or None for a new run. Nothing else is written over."""
    if not (folder / RECORD).exists():
        if any(path.name not in (LOCK, RECORD + PARTIAL_SUFFIX) for path in folder.glob("*")):
            raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
        return None
    if not resume:
        raise InputError(
            f"{folder} already holds a run. Resume it (--resume), or choose another folder."
        )
    record = read_record(folder)
    for key, stored, given in _differences(_comparable(stored_config(record)), _comparable(config)):
        raise InputError(
            f"{folder} holds another run: its {key} is {stored!r}, not {given!r}. "
            "Resume with the folder alone, or choose another folder."
        )
    return record


def write_checkpoint(
    folder: Path, run_id: str, state: dict[str, Tensor], progress: Progress
) -> None:
    tensors = {name: each.detach().cpu().contiguous() for name, each in state.items()}
    notes = {"run": run_id, "progress": json.dumps(vars(progress))}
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
    return state, Progress(**json.loads(notes["progress"]))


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
