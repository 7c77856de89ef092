"""Decoding, a position at a time, with a key-value cache where the route allows one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.execution.routes import Route
from interp.execution.steppers import CachedStepper, ForwardStepper
from interp.network.network import Network
from interp.network.watching import refusing_edits_of_padding
from interp.tasks import PAD

# (logits, the position that each row's logits are from) -> each row's next token
Choose = Callable[[Float[Tensor, "batch d_out"], Int[Tensor, " batch"]], Int[Tensor, " batch"]]


@dataclass(frozen=True)
class Decoder:
    """A row ends at a token in `stops`. Unless `padded`, the model sees only the prefix so far."""

    model: Network
    route: Route
    stops: Collection[int]
    cached: bool = True
    padded: bool = True

    @torch.no_grad()
    def fill(
        self,
        tokens: Int[Tensor, "batch pos"],
        ends: Int[Tensor, " batch"],
        rows: Int[np.ndarray, " batch"],
        choose: Choose,
    ) -> Float[Tensor, "batch pos d_out"]:
        """Fill the padding of `tokens` in place, up to `ends`, and return the logits that chose it.

        They are NaN where nothing was chosen.
        """
        shape = (*tokens.shape, self.model.suite.vocab.n_units)
        history = torch.full(shape, torch.nan, dtype=torch.float32, device=tokens.device)
        stops = torch.tensor(list(self.stops)).to(tokens)
        at = (tokens != PAD).sum(1) - 1
        active = at + 1 < ends
        shows_padding = self.route is Route.WHOLE and self.padded
        stepper: CachedStepper | ForwardStepper
        if self.cached and not self.route.calls_forward:
            stepper = CachedStepper(self.model, tokens, rows, at, ends)
        else:
            stepper = ForwardStepper(self.model, tokens, rows, shows_padding)

        with refusing_edits_of_padding(self.model, tokens, ends):
            while active.any():
                logits = stepper.logits_at(at, active).float()
                history[active, at[active]] = check_logits(self.model, logits[active])
                chosen = choose(logits, at)
                at = at + active
                tokens[active, at[active]] = chosen[active]
                active &= (at + 1 < ends) & ~torch.isin(chosen, stops)
        return history


def check_logits(
    model: Network, logits: Float[Tensor, "*shape d_out"]
) -> Float[Tensor, "*shape d_out"]:
    """An argmax over NaN would pass for an answer. Minus infinity may rule out some values."""
    if not logits.sum().isfinite():
        fields = model.suite.vocab.split(logits).values()
        if not all(field.amax(-1).isfinite().all() for field in fields):
            raise InputError(
                "The model's logits hold NaN or infinity. Check its weights, and the hooks on it."
            )
    return logits
