"""Read activations, keeping only those that were asked for."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.model.passes import Edit, Pass, editing, has_foreign_hooks, split_batch
from interp.model.sites import Site
from interp.model.transformer import Transformer
from interp.tasks import Batch

Recorded = dict[str, Tensor]


@torch.no_grad()
def record(
    model: Transformer,
    tokens: Int[Tensor, "batch pos"],
    hooks: Iterable[str],
    rows: Int[np.ndarray, " batch"] | None = None,
) -> Recorded:
    """Copies of what these hooks pass on, after every edit, from one pass."""
    recorded: Recorded = {}

    def keep(name: str) -> Edit:
        return lambda activation, _: recorded.update({name: activation.clone()})

    names = list(dict.fromkeys(hooks))
    needed = 1 + max(Site(name, name).layer for name in names)
    with editing(model, {name: keep(name) for name in names}, last=True):
        this = Pass(model.suite, tokens.to(model.cfg.device), rows)
        model.run(this, layers=slice(None if has_foreign_hooks(model) else needed))
    return recorded


def record_chunks(
    model: Transformer, batch: Batch, hooks: Iterable[str]
) -> Iterator[tuple[Int[np.ndarray, " row"], Batch, Recorded]]:
    """Row numbers, those rows, and their activations on the CPU, teacher-forced."""
    names = list(hooks)
    for rows, part in split_batch(model, batch):
        recorded = record(model, part.tokens, names, rows)
        yield rows, part, {name: activation.cpu() for name, activation in recorded.items()}
