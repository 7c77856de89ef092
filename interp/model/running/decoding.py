"""Decoding a position at a time, with a key-value cache and a draft where the route allows."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.model.loss import is_scored
from interp.model.passes import KeyValueCache, Pass, running
from interp.model.running.routes import (
    TOKENS_PER_DECODING,
    TOKENS_PER_PASS,
    Route,
    answer_logits,
    forward_logits,
)
from interp.model.user_hooks import refusing_edits_of_padding
from interp.tasks import PAD

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

# (logits, the position that each row's logits are from) -> each row's next token
Choose = Callable[[Float[Tensor, "batch d_out"], Int[Tensor, " batch"]], Int[Tensor, " batch"]]

# A draft that settles less than this share of the answers costs more than it saves.
_WORTH_DRAFTING = 0.4


@dataclass(frozen=True)
class Decoder:
    """A row ends at a token in `stops`. Unless `padded`, the model sees only the prefix so far."""

    model: "Transformer"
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
        shows_padding = self.padded and not (self.route.chunked or self.route.unpadded)
        stepper: CachedStepper | ForwardStepper
        if self.cached and self.route.chunked:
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
    model: "Transformer", logits: Float[Tensor, "*shape d_out"]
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

    model: "Transformer"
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
        model: "Transformer",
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
        logits = self.model.unembed(self.model._run(self._pass_over(live))[:, 0])
        return logits.new_zeros(len(at), logits.shape[1]).index_copy_(0, live, logits)

    def _fill_cache(self, places: Int[Tensor, " row"], size: int) -> None:
        """Fill these rows of the cache. Of the last layer, only the keys and values are needed."""
        self._kv_cache.start(places, size)
        prefix = self._pass_over(self._order[places])
        resid = self.model._run(prefix, layers=slice(-1))
        last = self.model.blocks[-1]
        with running(prefix):
            key_input, value_input = last.head_inputs(last.hook_resid_pre(resid), "kv")
            last.attn.keys_and_values(key_input, value_input, prefix)

    def _pass_over(self, chosen: Int[Tensor, " row"]) -> Pass:
        rows = self.rows[chosen.cpu().numpy()]
        return Pass(self.model.suite, self.tokens[chosen], rows, self._kv_cache)


@dataclass
class AnswerDecoder:
    """Decodes against a known answer, which serves as a draft.

    Greedy decoding sees the same tokens as teacher forcing until a row's first mistake. So one
    teacher-forced pass settles every row up to there, and only the rest is decoded. Under
    `given_kinds`, the paper's rollout, the model is told where items and EOS come.
    """

    model: "Transformer"
    route: Route
    given_kinds: bool

    def __post_init__(self) -> None:
        self._drafts = self.route.drafted
        self._decoder = Decoder(self.model, self.route, [self.model.suite.vocab.eos])

    @torch.no_grad()
    def logits(
        self, truth: Int[Tensor, "batch pos"], rows: Int[np.ndarray, " batch"]
    ) -> Float[Tensor, "scored d_out"]:
        """The logits behind each answer token, and NaN once free decoding has stopped."""
        scored, ends = is_scored(self.model.suite.vocab, truth), (truth != PAD).sum(1)
        shape = (int(scored.sum()), self.model.suite.vocab.n_units)
        logits = ends.new_empty(shape, dtype=torch.float32)
        line = scored.flatten().cumsum(0).view(scored.shape) - 1
        # How many of a row's true tokens the model is known to arrive at.
        settled = ends - scored.sum(1)

        for part in self.route.chunks(ends.cpu().numpy(), TOKENS_PER_PASS):
            if not self._drafts:
                break
            drafted, agreed = self._verify(truth[part, : int(ends[part].max())], rows[part])
            logits[line[part][scored[part]]] = drafted
            settled[part] += agreed
            self._drafts = bool(agreed.sum() >= _WORTH_DRAFTING * len(drafted))

        (unsettled,) = np.nonzero((settled < ends).cpu().numpy())
        sizes = ends[unsettled].cpu().numpy()
        for chunk in self.route.chunks(sizes, TOKENS_PER_DECODING):
            part = unsettled[chunk]
            width = int(ends[part].max())
            decoded = self._decode(truth[part, :width], settled[part], rows[part])
            positions = torch.arange(1, width, device=ends.device)
            is_new = scored[part, : width - 1] & (positions >= settled[part, None])
            logits[line[part, : width - 1][is_new]] = decoded[:, :-1][is_new]
        return logits

    def _verify(
        self, truth: Int[Tensor, "batch pos"], rows: Int[np.ndarray, " batch"]
    ) -> tuple[Float[Tensor, "scored d_out"], Int[Tensor, " batch"]]:
        """Teacher-forced logits, and the count of each row's answer tokens before a mistake."""
        logits = answer_logits(self.model, self.route, truth, rows).float()
        check_logits(self.model, logits)
        scored = is_scored(self.model.suite.vocab, truth)
        wanted, is_wrong = truth[:, 1:][scored], torch.zeros_like(scored)
        is_wrong[scored] = self._chosen(logits, wanted) != wanted
        return logits, (scored & (is_wrong.cumsum(1) == 0)).sum(1)

    def _decode(
        self,
        truth: Int[Tensor, "batch pos"],
        settled: Int[Tensor, " batch"],
        rows: Int[np.ndarray, " batch"],
    ) -> Float[Tensor, "batch pos d_out"]:
        positions = torch.arange(truth.shape[1], device=truth.device)
        tokens, following = truth.where(positions < settled[:, None], PAD), truth.roll(-1, dims=1)

        def choose(logits: Tensor, at: Tensor) -> Tensor:
            return self._chosen(logits, following.gather(1, at[:, None])[:, 0])

        return self._decoder.fill(tokens, (truth != PAD).sum(1), rows, choose)

    def _chosen(
        self, logits: Float[Tensor, "token d_out"], wanted: Int[Tensor, " token"]
    ) -> Int[Tensor, " token"]:
        vocab = self.model.suite.vocab
        values = vocab.best_values(logits)
        if self.given_kinds:
            values[:, -1] = vocab.decode(wanted)[:, -1]
        return vocab.encode(values)
