"""Telling one set of weights from another: exactly, or up to a processor's rounding."""

import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import numpy as np
import safetensors.torch
import torch

from interp.digests import digest
from interp.model.transformer import Transformer
from interp.seeds import stream

CHANGED = ", changed"
# Torch's kernels draw weights that differ by about 1e-7 of their size.
_SKETCH_TOLERANCE = 1e-5


def weight_bytes(model: Transformer) -> bytes:
    state = {name: weight.float().cpu().contiguous() for name, weight in model.state_dict().items()}
    # Clones, because safetensors refuses weights that are tied.
    return safetensors.torch.save({name: weight.clone() for name, weight in state.items()})


def model_name(model: Transformer) -> str:
    """A shipped model's own. Any other gets a digest of its weights and of what was changed."""
    changes = [str(change) for change in model.changes()]
    settings = [_plain_attributes(module) for module in model.modules()] if changes else []
    weights = [*model.parameters(), *model.buffers()]
    code = digest(model.architecture.model_dump_json(), repr([changes, settings]), *weights)
    name = f"{model.cfg.model_name}{CHANGED if changes else ''} ({code})"
    return model.cfg.model_name if name == model.shipped_as else name


def _plain_attributes(module: torch.nn.Module) -> list[object]:
    """Of a module that the user may have written, all that prints the same in any process."""
    values = {**vars(module), "class": type(module).__qualname__}
    skipped = ("training", "times_edited", "context_level", "is_caching", "_may_edit")
    plain = (key for key in values if isinstance(values[key], int | float | str))
    return [(key, values[key]) for key in plain if key not in skipped]


def sketch(model: Transformer) -> list[float]:
    """A few random projections of the weights. Unlike a checksum, they survive rounding."""
    rng, totals = stream(0, "sketch"), np.zeros(4)
    for _, weight in sorted(model.state_dict().items()):
        values = weight.float().cpu().numpy().ravel()
        for index in range(len(totals)):
            projection = (values * (rng.random(len(values), np.float32) - 0.5)).sum(dtype=float)
            totals[index] += projection / np.sqrt(len(values))
    return np.nan_to_num(totals).tolist()


def sketches_agree(first: Sequence[float], second: Sequence[float]) -> bool:
    return bool(np.abs(np.subtract(first, second)).max() < _SKETCH_TOLERANCE)


def processor() -> str:
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def has_other_kernels(record: Mapping[str, Any]) -> bool:
    """Whether a seed may draw other weights here than where this run began."""
    before = record["conditions"]["processor"], record["versions"]["torch"]
    return before != (processor(), metadata.version("torch"))
