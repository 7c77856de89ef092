"""Decoding, a position at a time, with a key-value cache where the route allows one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.model.network import Network
from interp.model.passes import KeyValueCache, Pass, running
from interp.model.running.chunks import TOKENS_PER_PASS
from interp.model.running.routes import Route, forward_logits
from interp.model.watching import refusing_edits_of_padding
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
        self._kv_cache = KeyValueCache((len(tokens), tokens.shape[1]))
        # Rows with most left to do come first, so those that end drop off the cache with no copy.
        self._order = (at - ends).argsort(stable=True)
        prefix_sizes = at[self._order]
        rows_per_pass = TOKENS_PER_PASS // (int(at.max()) + 1) + 1
        for places in prefix_sizes.argsort(stable=True).split(rows_per_pass):
            self._fill_cache(places, size=max(1, int(prefix_sizes[places].max())))

    def logits_at(
        self, at: Int[Tensor, " batch"], active: Bool[Tensor, " batch"]
    ) -> Float[Tensor, "batch d_out"]:
        """Those of a row that is not `active` mean nothing."""
        last_active = int(active[self._order].nonzero().max())
        live = self._order[: last_active + 1]
        self._kv_cache.advance(at[live])
        logits = self.model.unembed(self.model.run(self._pass_over(live))[:, 0])
        return logits.new_zeros(len(at), logits.shape[1]).index_copy_(0, live, logits)

    def _fill_cache(self, places: Int[Tensor, " row"], size: int) -> None:
        """Fill these rows of the cache. Of the last layer, only the keys and values are needed."""
        self._kv_cache.start(places, size)
        prefix = self._pass_over(self._order[places])
        resid = self.model.run(prefix, layers=slice(-1))
        with running(prefix):
            self.model.blocks[-1].fill_cache(resid, self._kv_cache)

    def _pass_over(self, chosen: Int[Tensor, " row"]) -> Pass:
        rows = self.rows[chosen.cpu().numpy()]
        return Pass(self.model.suite, self.tokens[chosen], rows, self._kv_cache)
