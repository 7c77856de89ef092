"""What a forward pass is working on: which rows, and which of their positions.

The library's edits ask, so they stay right when a batch is cut into chunks or decoded a position
at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.errors import InputError
from interp.tasks import Layout, Relation, Selection, Suite


@dataclass(eq=False)
class KeyValueCache:
    """The keys and values so far, for a batch of this `shape`: rows by positions.

    The next pass computes `positions`, of which each row has its own.
    """

    shape: tuple[int, int]
    positions: Int[Tensor, "batch query"] = field(init=False)
    _starting: Int[Tensor, " batch"] | None = field(default=None, init=False)
    _stored: dict[nn.Module, Tensor] = field(default_factory=dict, init=False)

    def start(self, rows: Int[Tensor, " batch"], size: int) -> None:
        """Next comes a pass over the first `size` positions of these rows."""
        self._starting = rows
        self.positions = torch.arange(size, device=rows.device).expand(len(rows), -1)

    def advance(self, at: Int[Tensor, " batch"]) -> None:
        """Next comes a pass over one position of each of the first `len(at)` rows."""
        self._starting, self.positions = None, at[:, None]

    def extend(
        self,
        layer: nn.Module,
        k: Float[Tensor, "batch head query d_head"],
        v: Float[Tensor, "batch head query d_head"],
    ) -> tuple[Float[Tensor, "batch head key d_head"], Float[Tensor, "batch head key d_head"]]:
        """Store a layer's keys and values at `positions`, and return all that it has so far."""
        if layer not in self._stored:
            n_rows, n_positions = self.shape
            self._stored[layer] = k.new_zeros(2, n_rows, k.shape[1], n_positions, k.shape[3])
        keys, values = self._stored[layer]
        if self._starting is not None:
            keys[self._starting, :, : k.shape[2]] = k
            values[self._starting, :, : k.shape[2]] = v
            return k, v
        rows = torch.arange(len(k), device=k.device)[:, None]
        keys[rows, :, self.positions] = k.transpose(1, 2)
        values[rows, :, self.positions] = v.transpose(1, 2)
        seen = int(self.positions.max()) + 1
        return keys[: len(k), :, :seen], values[: len(k), :, :seen]


@dataclass
class Pass:
    """One call of the model.

    `rows` says which rows of the caller's batch `tokens` holds. With a `kv_cache`, only its
    `positions` are computed. No query attends to a key that is false in `attention_mask`.
    """

    suite: Suite
    tokens: Int[Tensor, "batch pos"] | None
    rows: Int[np.ndarray, " batch"] | None = None
    kv_cache: KeyValueCache | None = None
    attention_mask: Bool[Tensor, "batch pos"] | None = None
    _masks: dict[Relation, Tensor] = field(default_factory=dict, init=False)

    @property
    def known_tokens(self) -> Int[Tensor, "batch pos"]:
        if self.tokens is None:
            raise InputError("This needs the tokens. With start_at_layer, pass tokens= as well.")
        return self.tokens

    @cached_property
    def layout(self) -> Layout:
        if self.attention_mask is not None and not self.attention_mask[:, 0].all():
            raise InputError("Roles, relations and patches need rows that are padded on the right.")
        return Layout(self.suite, self.known_tokens)

    @property
    def positions(self) -> Int[np.ndarray, "batch query"]:
        """The positions that this pass computes."""
        return (
            self.layout["pos"] if self.kv_cache is None else self.kv_cache.positions.cpu().numpy()
        )

    def position_ids(self, x: Float[Tensor, "batch pos ..."]) -> Int[Tensor, "#batch pos"]:
        """Where RoPE, ALiBi and length scaling place `x`. Masked tokens do not count."""
        if self.attention_mask is not None:
            return self.attention_mask.cumsum(1) - 1
        if self.kv_cache is not None:
            return self.kv_cache.positions
        return torch.arange(x.shape[1], device=x.device)[None]

    def causal_mask(
        self, k: Float[Tensor, "batch head key d_head"]
    ) -> tuple[Int[Tensor, "#batch key"], Bool[Tensor, "#batch query key"]]:
        """The keys' position ids, and which keys are hidden from each query."""
        keys = torch.arange(k.shape[2], device=k.device)[None]
        queries = keys if self.kv_cache is None else self.kv_cache.positions
        is_later = keys[:, None] > queries[:, :, None]
        if self.attention_mask is None:
            return keys, is_later
        return self.attention_mask.cumsum(1) - 1, is_later | ~self.attention_mask[:, None]

    def labels(self) -> tuple[Int[Tensor, "batch query"], Int[Tensor, "batch key"]]:
        """The labels of the queries and of the keys, with NA where a token is no item."""
        labels = self.suite.vocab.labels(self.known_tokens)
        if self.kv_cache is None:
            return labels, labels
        queries = self.kv_cache.positions
        return labels.gather(1, queries), labels[:, : int(queries.max()) + 1]

    def with_past(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """These keys and values, after any that the key-value cache holds for the layer."""
        return (k, v) if self.kv_cache is None else self.kv_cache.extend(layer, k, v)

    def chosen(self, tokens: Selection) -> Bool[Tensor, "batch query"]:
        """Which of the positions that this pass computes are among `tokens`."""
        mask = np.take_along_axis(tokens.mask(self.layout, self.rows), self.positions, axis=1)
        return torch.from_numpy(mask).to(self.known_tokens.device)

    def relates(self, relation: Relation) -> Bool[Tensor, "batch query key"]:
        if relation not in self._masks:
            mask = relation.mask(self.layout, self.positions)[:, :, : self.positions.max() + 1]
            self._masks[relation] = torch.from_numpy(mask).to(self.known_tokens.device)
        return self._masks[relation]


_CURRENT: ContextVar[Pass] = ContextVar("pass")
_NO_PASS = Pass(Suite(), None)
# The function of an `interp.edit` gets loose tokens, which have no row or position.
LOOSE_TOKENS = Pass(Suite(), None)
_COUNTS: ContextVar[list[int] | None] = ContextVar("token counts", default=None)


def current_pass() -> Pass:
    """The pass that this thread is running. Outside one, as when a block is called, it is empty."""
    return _CURRENT.get(_NO_PASS)


@contextmanager
def running(forward_pass: Pass) -> Iterator[None]:
    outer = _CURRENT.set(forward_pass)
    try:
        yield
    finally:
        _CURRENT.reset(outer)


@contextmanager
def counting_tokens() -> Iterator[list[int]]:
    """The number of tokens, for each time that a block of any model runs forward or backward."""
    counts: list[int] = []
    outer = _COUNTS.set(counts)
    try:
        yield counts
    finally:
        _COUNTS.reset(outer)


def count_tokens(resid: Float[Tensor, "*shape d_model"]) -> None:
    if (counts := _COUNTS.get()) is not None:
        n_tokens = resid.shape[:-1].numel()
        counts.append(n_tokens)
        if resid.requires_grad:
            resid.register_hook(lambda _: counts.append(n_tokens))
