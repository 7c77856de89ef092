"""A run folder while it is being written: its lock, its checkpoint and its snapshots."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interp import Transformer
from interp.digests import checksum
from interp.errors import InputError
from interp.files import holds_files, write_file
from interp.model.storage import RECORD, Record, read_record
from interp.tasks.checksums import check_rules
from training.config import Config, stored_config

CHECKPOINT = "checkpoint.safetensors"


@dataclass
class Progress:
    """What a run has done so far, apart from its tensors."""

    step: int = 0
    seconds: float = 0.0
    curves: list[dict[str, Any]] = field(default_factory=list)
    best_step: int = 0
    # At `step`, before its update. Format 1 lacks it.
    loss: float | None = None


def is_finished(record: Record) -> bool:
    return "metrics" in record


def awaits_scoring(record: Record) -> bool:
    """Whether the trained weights are written, but not yet their test scores."""
    return record["weights_sha256"] is not None and not is_finished(record)


def holds_weights(folder: Path) -> bool:
    """Whether a run there can go on without the weights that it began from."""
    if not (folder / RECORD).exists():
        return False
    return (folder / CHECKPOINT).exists() or read_record(folder)["weights_sha256"] is not None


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
    if "step" in record and "seconds" not in record:
        raise InputError(f"{folder} is a snapshot. Resume the run's own folder, two levels up.")
    began_with = stored_config(record)
    if awaits_scoring(record):  # a test sample that proved too large must not strand the run
        began_with = began_with.replace(
            test_rows=config.test_rows, decoded_rows=config.decoded_rows
        )
    for key, stored, given in _differences(_comparable(began_with), _comparable(config)):
        raise InputError(
            f"{folder} holds another run: its {key} is {stored!r}, not {given!r}. "
            "Choose another folder, or resume that run with the folder alone."
        )
    check_rules(config.suite, record["rules"])
    return record


def write_checkpoint(
    folder: Path, run_id: str, state: dict[str, Tensor], progress: Progress
) -> None:
    # Clones, because safetensors refuses weights that are tied.
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    notes = {"run": run_id, "progress": json.dumps(vars(progress))}
    notes["contents_sha256"] = _contents_checksum(tensors, notes)
    write_file(folder / CHECKPOINT, safetensors.torch.save(tensors, notes))


def read_checkpoint(
    folder: Path, run_id: str | None = None
) -> tuple[dict[str, Tensor], Progress] | None:
    """With a `run_id`, the checkpoint must be that run's."""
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
    if run_id is not None and notes.get("run") != run_id:
        raise InputError(f"{path} belongs to another run. {remedy}")
    if "contents_sha256" in notes:
        is_whole = notes["contents_sha256"] == _contents_checksum(state, notes)
    else:  # format 1, whose checksum covers the tensors' values alone
        values = b"".join(_raw(state[name]) for name in sorted(state))
        is_whole = notes.get("sha256") == checksum(values)
    if not is_whole:
        raise InputError(f"{path} is damaged (its checksum differs). {remedy}")
    progress = json.loads(notes["progress"])
    progress.pop("best_score", None)  # of formats 1 and 2
    return state, Progress(**progress)


def frozen_in_checkpoint(folder: Path, model: Transformer, unknown: list[str]) -> list[str]:
    """The weights that a format-1 run has never updated, or `unknown` before its first step."""
    state, progress = read_checkpoint(folder) or ({}, Progress())
    if progress.step == 0:
        return unknown
    updated = {key.split("/")[1] for key in state if key.startswith("optimizer/")}
    return [name for name, _ in model.named_parameters() if name not in updated]


def _contents_checksum(tensors: dict[str, Tensor], notes: dict[str, str]) -> str:
    digest = hashlib.sha256(notes.get("progress", "").encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(_raw(tensor))
    return digest.hexdigest()


def _raw(tensor: Tensor) -> bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def _comparable(config: Config) -> dict[str, Any]:
    built = config.replace(suite=config.built[0])
    # A start is known by its weights, so its folder may move.
    start = config.start_from and f"the weights {config.start_from.weights_sha256[:12]}"
    return built.model_dump(mode="json", exclude={"name"}) | {"start_from": start}


def _differences(stored: Any, given: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for name in stored:
            yield from _differences(stored[name], given[name], f"{key}.{name}".lstrip("."))
    elif stored != given:
        yield key, stored, given
