"""Two ways to get the logits of each row's newest position, as its tokens are filled in."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.execution.chunks import TOKENS_PER_PASS
from interp.execution.routes import forward_logits
from interp.network.memory import Memory
from interp.network.network import Network
from interp.network.passes import Pass, running


@dataclass
class ForwardStepper:
    """Calls the model on all of `tokens` or, unless `padded`, on the prefix so far."""

    model: Network
    tokens: Int[Tensor, "batch pos"]
    rows: Int[np.ndarray, " batch"]
    padded: bool

    def logits_at(
        self, at: Int[Tensor, " batch"], active: Bool[Tensor, " batch"]
    ) -> Float[Tensor, "batch d_out"]:
        width = None if self.padded else int(at.max()) + 1
        # A copy, because a hook or a forward of the user's may keep it or edit it.
        seen = self.tokens[:, :width].clone()
        logits = forward_logits(self.model, seen, self.rows)
        return logits[torch.arange(len(at), device=at.device), at]


class CachedStepper:
    """Computes one position a row, with the keys and values of those before it kept."""

    def __init__(
        self,
        model: Network,
        tokens: Int[Tensor, "batch pos"],
        rows: Int[np.ndarray, " batch"],
        at: Int[Tensor, " batch"],
        ends: Int[Tensor, " batch"],
    ) -> None:
        self.model, self.tokens, self.rows = model, tokens, rows
        self._memory = Memory((len(tokens), tokens.shape[1]))
        # Rows with most left to do come first, so those that end drop off the cache with no copy.
        self._order = (at - ends).argsort(stable=True)
        prefix_sizes = at[self._order]
        rows_per_pass = TOKENS_PER_PASS // (int(at.max()) + 1) + 1
        for places in prefix_sizes.argsort(stable=True).split(rows_per_pass):
            self._remember(places, size=max(1, int(prefix_sizes[places].max())))

    def logits_at(
        self, at: Int[Tensor, " batch"], active: Bool[Tensor, " batch"]
    ) -> Float[Tensor, "batch d_out"]:
        """Those of a row that is not `active` mean nothing."""
        last_active = int(active[self._order].nonzero().max())
        live = self._order[: last_active + 1]
        self._memory.advance(at[live])
        logits = self.model.unembed(self.model.run(self._pass_over(live))[:, 0])
        return logits.new_zeros(len(at), logits.shape[1]).index_copy_(0, live, logits)

    def _remember(self, places: Int[Tensor, " row"], size: int) -> None:
        """Fill these rows of the cache. Of the last layer, only the keys and values are needed."""
        self._memory.start(places, size)
        prefix = self._pass_over(self._order[places])
        resid = self.model.run(prefix, layers=slice(-1))
        with running(prefix):
            self.model.blocks[-1].remember(resid, self._memory)

    def _pass_over(self, chosen: Int[Tensor, " row"]) -> Pass:
        rows = self.rows[chosen.cpu().numpy()]
        return Pass(self.model.suite, self.tokens[chosen], rows, self._memory)
