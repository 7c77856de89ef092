"""Read sites of a sortlens model into matrices, with a row for each chosen token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from interp import limits
from interp.analyses.activations.matrices import Matrix
from interp.model.config import SWITCHES
from interp.model.running.capture import capture_chunks
from interp.model.sites import Site
from interp.model.transformer import Transformer
from interp.tasks import Batch


@dataclass(frozen=True, eq=False)
class Rows:
    """A batch, and the tokens that are run for it: its own, or those that a model said."""

    batch: Batch
    tokens: Int[torch.Tensor, "batch pos"]


def read_sites(
    model: Transformer, run: Rows, sites: Sequence[Site], mask: Bool[np.ndarray, "batch pos"]
) -> dict[Site, Matrix]:
    """Each site's activations where `mask` holds, in (row, pos) order."""
    hooks = [site.hook for site in sites]
    n_tokens = int(mask.sum())
    line = mask.cumsum().reshape(mask.shape) - 1
    values: dict[Site, np.ndarray] = {}
    for rows, _, captured in capture_chunks(model, run.batch, hooks, run.tokens):
        chosen = torch.from_numpy(mask[rows, : captured[hooks[0]].shape[1]])
        taken = {site: flat(site, captured[site.hook][chosen]) for site in sites}
        if not values:  # the widths are known only now
            widths = {site: matrix.shape[1] for site, matrix in taken.items()}
            check_size(n_tokens, sum(widths.values()))
            values = {site: np.empty((n_tokens, widths[site]), np.float32) for site in sites}
        chosen_lines = line[rows][mask[rows]]
        for site in sites:
            values[site][chosen_lines] = taken[site].float().numpy()
    return values


def flat(site: Site, by_token: torch.Tensor) -> Float[torch.Tensor, "token width"]:
    """The site's head, or all of a hook's heads side by side."""
    return (by_token if site.head is None else by_token[:, site.head]).flatten(1)


def check_size(n_tokens: int, width: int) -> None:
    size = n_tokens * width
    limits.check_size("The values collected", size, limits.STORED_VALUES, "Use a smaller batch.")


def untrained_like(model: Transformer, seed: int) -> Transformer:
    """An untrained model of this one's architecture, with the same hooks switched on."""
    stock = Transformer(model.suite, model.architecture, seed)
    stock = stock.with_uniform_heads() if model.padding_heads else stock
    for switch in SWITCHES:
        setattr(stock.cfg, switch, getattr(model.cfg, switch))
    return stock
