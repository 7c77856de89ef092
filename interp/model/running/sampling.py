"""Choose the next token: the likeliest value of each field, or a draw from each."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.limits import check_whole
from interp.model.running.decoding import Choose
from interp.seeds import stream
from interp.tasks import Suite


def greedy(suite: Suite) -> Choose:
    return lambda logits, at: suite.best_tokens(logits)


@dataclass(frozen=True)
class Sampling:
    """Each field has its own softmax, so `top_k` and `top_p` apply within each."""

    seed: int
    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 < self.temperature < np.inf):
            raise InputError(f"Sampling needs a temperature above 0, not {self.temperature!r}.")
        if self.top_k is not None:
            check_whole("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    def for_rows(self, suite: Suite, rows: Int[np.ndarray, " batch"]) -> Choose:
        """Each row has a random stream of its own, so chunks change nothing."""
        streams = [stream(self.seed, "generate", int(row)) for row in rows]

        def choose(logits: Float[Tensor, "batch d_out"], at: Tensor) -> Int[Tensor, " batch"]:
            fields = suite.split_logits(logits).values()
            allowed = torch.cat([self._truncated(field) for field in fields], dim=-1)
            # The argmax of logits with Gumbel noise is a draw from their softmax.
            noise = np.stack([rng.gumbel(0, self.temperature, logits.shape[1]) for rng in streams])
            return suite.best_tokens(allowed + torch.from_numpy(noise).to(logits))

        return choose

    def _truncated(self, logits: Float[Tensor, "batch value"]) -> Float[Tensor, "batch value"]:
        """`top_p` is measured among the values that `top_k` leaves."""
        ranked, order = logits.sort(dim=-1, descending=True, stable=True)
        if self.top_k is not None:
            ranked[:, self.top_k :] = -torch.inf
        if self.top_p is not None:
            probabilities = (ranked / self.temperature).softmax(-1)
            ranked[probabilities.cumsum(-1) - probabilities >= self.top_p] = -torch.inf
        return ranked.gather(-1, order.argsort(-1))
