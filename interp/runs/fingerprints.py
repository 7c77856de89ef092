"""Telling one model from another, and one processor from another."""

import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import safetensors.torch
import torch

from interp.digests import digest
from interp.model.transformer import Transformer

CHANGED = ", changed"
# Any other field of the architecture counts only where it is set, so a new field renames no model.
_ALWAYS_IN_A_NAME = {"heads", "d_model", "d_mlp", "encoding", "length_scaling", "norm"}
_ALWAYS_IN_A_NAME |= {"output_projection", "label_basis"}


def weight_bytes(model: Transformer) -> bytes:
    state = {name: weight.float().cpu().contiguous() for name, weight in model.state_dict().items()}
    # Clones, because safetensors refuses weights that are tied.
    return safetensors.torch.save({name: weight.clone() for name, weight in state.items()})


def model_name(model: Transformer) -> str:
    """A shipped model's own. Any other gets a digest of its weights and of what was changed."""
    changes = [str(change) for change in model.changes()]
    settings = [_plain_attributes(module) for module in model.modules()] if changes else []
    weights = [*model.parameters(), *model.buffers()]
    fields = _ALWAYS_IN_A_NAME.union(model.architecture.model_dump(exclude_defaults=True))
    code = digest(
        model.architecture.model_dump_json(include=fields), repr([changes, settings]), *weights
    )
    name = f"{model.cfg.model_name}{CHANGED if changes else ''} ({code})"
    return model.cfg.model_name if name == model.shipped_as else name


def _plain_attributes(module: torch.nn.Module) -> list[object]:
    """Of a module that the user may have written, all that prints the same in any process."""
    values = {**vars(module), "class": type(module).__qualname__}
    skipped = ("training", "times_edited", "context_level", "is_caching", "_may_edit")
    plain = (key for key in values if isinstance(values[key], int | float | str))
    return [(key, values[key]) for key in plain if key not in skipped]


def processor() -> str:
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def has_other_kernels(record: Mapping[str, Any]) -> bool:
    """Whether a seed may draw other weights here than where this run began."""
    before = record["conditions"]["processor"], record["versions"]["torch"]
    return before != (processor(), metadata.version("torch"))
