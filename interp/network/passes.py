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
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.network.memory import Memory
from interp.tasks import Layout, Relation, Roles, Suite


@dataclass
class Pass:
    """One call of the model.

    `rows` says which rows of the caller's batch `tokens` holds. With a `memory`, only its
    `positions` are computed. No query attends to a key that is false in `attention_mask`.
    """

    suite: Suite
    tokens: Int[Tensor, "batch pos"] | None
    rows: Int[np.ndarray, " batch"] | None = None
    memory: Memory | None = None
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
        return self.layout["pos"] if self.memory is None else self.memory.positions.cpu().numpy()

    def has_role(self, role: Roles) -> Bool[Tensor, "batch query"]:
        mask = np.take_along_axis(self.layout.mask(role), self.positions, axis=1)
        return torch.from_numpy(mask).to(self.known_tokens.device)

    def relates(self, relation: Relation) -> Bool[Tensor, "batch query key"]:
        if relation not in self._masks:
            mask = relation.mask(self.layout, self.positions)[:, :, : self.positions.max() + 1]
            self._masks[relation] = torch.from_numpy(mask).to(self.known_tokens.device)
        return self._masks[relation]


_CURRENT: ContextVar[Pass] = ContextVar("pass")
_NO_PASS = Pass(Suite(), None)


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
