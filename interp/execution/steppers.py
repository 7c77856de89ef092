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

# Dropping rows that have ended copies the cache, so it waits until only this share is left.
_SHRINK_AT = 0.6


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
    ) -> None:
        self.model, self.tokens, self.rows = model, tokens, rows
        self._memory = Memory((len(tokens), tokens.shape[1]))
        self._live = torch.arange(len(tokens), device=tokens.device)
        per_pass = TOKENS_PER_PASS // (int(at.max()) + 1) + 1
        for start in range(0, len(tokens), per_pass):
            self._remember(slice(start, start + per_pass), at)

    def logits_at(
        self, at: Int[Tensor, " batch"], active: Bool[Tensor, " batch"]
    ) -> Float[Tensor, "batch d_out"]:
        """Those of a row that is not `active` mean nothing."""
        is_needed = active[self._live]
        if is_needed.sum() <= _SHRINK_AT * len(is_needed):
            self._memory.keep(is_needed)
            self._live = self._live[is_needed]
        self._memory.aim(at[self._live, None])
        rows = self.rows[self._live.cpu().numpy()]
        resid = self.model.run(Pass(self.model.suite, self.tokens[self._live], rows, self._memory))
        logits = self.model.unembed(resid[:, 0])
        return logits.new_zeros(len(at), logits.shape[1]).index_copy_(0, self._live, logits)

    def _remember(self, part: slice, at: Int[Tensor, " batch"]) -> None:
        """Fill the cache up to `at`. Of the last layer, only the keys and values are needed."""
        tokens = self.tokens[part]
        positions = torch.arange(max(1, int(at[part].max())), device=at.device)
        self._memory.aim(positions.expand(len(tokens), -1), part)
        prefix = Pass(self.model.suite, tokens, self.rows[part], self._memory)
        resid = self.model.run(prefix, layers=slice(-1))
        with running(prefix):
            self.model.blocks[-1].remember(resid, self._memory)
