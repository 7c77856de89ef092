"""An unfinished run's weights, optimizer state and progress."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interp.digests import checksum
from interp.errors import InputError
from interp.files import write_file
from interp.runs import old_formats
from interp.runs.folders import CHECKPOINT


@dataclass
class Progress:
    """What a run has done so far, apart from its tensors."""

    step: int = 0
    seconds: float = 0.0
    curves: list[dict[str, Any]] = field(default_factory=list)
    best_step: int = 0
    # Under hooks, what resuming must find again at `step`, before its update.
    loss: float | None = None
    gradient_norms: list[float] | None = None
    # Of the global generators, which hooks such as dropout draw from, before that step's loss.
    random_state: dict[str, Any] | None = None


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
    is_whole = notes.get("contents_sha256") == _contents_checksum(state, notes)
    if not (is_whole or old_formats.is_whole_checkpoint(state, notes)):
        raise InputError(f"{path} is damaged (its checksum differs). {remedy}")
    return state, Progress(**old_formats.upgraded_progress(json.loads(notes["progress"])))


def with_prefix(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names have a prefix, by the rest of their names."""
    names = [name for name in state if name.startswith(prefix)]
    return {name.removeprefix(prefix): state[name] for name in names}


def _contents_checksum(tensors: dict[str, Tensor], notes: dict[str, str]) -> str:
    parts: list[str | Tensor] = [notes.get("progress", "")]
    for name, tensor in sorted(tensors.items()):
        parts += [f"{name} {tensor.dtype} {list(tensor.shape)}", tensor]
    return checksum(*parts)
