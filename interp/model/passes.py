"""What a forward pass is working on, and the library's own hooks, which can ask.

A library hook stays right when a batch is cut into chunks or decoded a position at a time. Any
other hook may index rows or positions, so with one attached every pass keeps the batch's shape.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Integer
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from interp.allocator import reuse_freed_memory
from interp.errors import InputError, check_type
from interp.tasks import Batch, Layout, Relation, Roles, Suite
from interp.tasks.checksums import check_rules

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

_HOOK_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Small enough to stay in the processor's cache, large enough to hide Python's overhead.
_TOKENS_PER_CHUNK = 8_192


class Memory:
    """The key-value cache. Each row advances from its own position."""

    positions: Int[Tensor, "batch query"]

    def __init__(self, n_positions: int) -> None:
        self._n_positions = n_positions
        self._stored: dict[nn.Module, Tensor] = {}

    def extend(
        self,
        layer: nn.Module,
        k: Float[Tensor, "batch head query d_head"],
        v: Float[Tensor, "batch head query d_head"],
    ) -> tuple[Float[Tensor, "batch head key d_head"], Float[Tensor, "batch head key d_head"]]:
        """Store a layer's keys and values at `positions`, and return all that it has so far."""
        if layer not in self._stored:
            self._stored[layer] = k.new_zeros(2, *k.shape[:2], self._n_positions, k.shape[3])
        keys, values = self._stored[layer]
        rows = torch.arange(len(k), device=k.device)[:, None]
        keys[rows, :, self.positions] = k.transpose(1, 2)
        values[rows, :, self.positions] = v.transpose(1, 2)
        seen = int(self.positions.max()) + 1
        return keys[:, :, :seen], values[:, :, :seen]


@dataclass
class Pass:
    """One call of the model.

    `rows` says which rows of the caller's batch `tokens` holds. With a `memory`, only its
    `positions` are computed.
    """

    suite: Suite
    tokens: Int[Tensor, "batch pos"] | None
    rows: Int[np.ndarray, " batch"] | None = None
    memory: Memory | None = None
    _masks: dict[Relation, Tensor] = field(default_factory=dict, init=False)

    @property
    def known_tokens(self) -> Int[Tensor, "batch pos"]:
        if self.tokens is None:
            raise InputError("This needs the tokens. With start_at_layer, pass tokens= as well.")
        return self.tokens

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.suite, self.known_tokens)

    @property
    def positions(self) -> Int[np.ndarray, "batch query"]:
        """The positions that this pass computes."""
        return self.layout["pos"] if self.memory is None else self.memory.positions.cpu().numpy()

    def column(self, name: str) -> Int[np.ndarray, "batch query"]:
        return np.take_along_axis(self.layout[name], self.positions, axis=1)

    def has_role(self, role: Roles) -> Bool[Tensor, "batch query"]:
        mask = np.take_along_axis(self.layout.mask(role), self.positions, axis=1)
        return torch.from_numpy(mask).to(self.known_tokens.device)

    def relates(self, relation: Relation) -> Bool[Tensor, "batch query key"]:
        if relation not in self._masks:
            mask = relation.mask(self.layout, self.positions)[:, :, : self.positions.max() + 1]
            self._masks[relation] = torch.from_numpy(mask).to(self.known_tokens.device)
        return self._masks[relation]


Edit = Callable[[Tensor, Pass], Tensor | None]


@dataclass(frozen=True)
class _LibraryHook:
    model: Transformer
    edit: Edit
    note: str

    def __call__(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
        return self.edit(output, self.model.current_pass)


@dataclass(eq=False)
class editing:
    """Attach library hooks, by hook name, in a `with` block. It can be entered again.

    They are torch's hooks, not TransformerLens's, so `reset_hooks` leaves them alone. They run
    before the user's hooks, whenever those were attached, unless `last`. Edits with a `note` are
    an intervention, and results list the note.
    """

    model: Transformer = field(repr=False)
    edits: Mapping[str, Edit] = field(repr=False)
    note: str = ""
    last: bool = False
    _entered: list[ExitStack] = field(default_factory=list, init=False, repr=False)

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for name, edit in self.edits.items():
                point, own = self.model.hook_dict[name], _LibraryHook(self.model, edit, self.note)
                stack.enter_context(point.register_forward_hook(own))
                for key, hook in list(point._forward_hooks.items()):
                    if not self.last and not isinstance(hook, _LibraryHook):
                        point._forward_hooks.move_to_end(key)
            if self.note:
                self.model.notes.append(self.note)
                stack.callback(self.model.notes.remove, self.note)
            self._entered.append(stack.pop_all())

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()


def active_edits(model: Transformer) -> Iterator[tuple[str, Edit, str]]:
    """The hook, edit and note of each intervention that is attached, in the order of running."""
    for name, point in model.hook_dict.items():
        for hook in point._forward_hooks.values():
            if isinstance(hook, _LibraryHook) and hook.note:
                yield name, hook.edit, hook.note


def is_hooked(model: nn.Module) -> bool:
    return any(True for _ in _hooks(model))


def has_foreign_hooks(model: nn.Module) -> bool:
    return any(not isinstance(hook, _LibraryHook) for hook in _hooks(model))


def chunks(
    model: nn.Module, sizes: Integer[np.ndarray, " batch"], tokens: int = _TOKENS_PER_CHUNK
) -> Iterator[Int[np.ndarray, " row"]]:
    """Rows to run together, by their sizes in tokens: similar ones, or all if a hook needs that."""
    if has_foreign_hooks(model):
        yield np.arange(len(sizes))
        return
    reuse_freed_memory()
    order = np.argsort(sizes, kind="stable")
    # The longest go first, so that later chunks fit in memory that has already been allocated.
    end = len(order)
    while end > 0:
        start = max(0, end - max(1, tokens // int(sizes[order[end - 1]])))
        yield order[start:end]
        end = start


def split_batch(
    model: Transformer, batch: Batch, tokens: int = _TOKENS_PER_CHUNK
) -> Iterator[tuple[Int[np.ndarray, " row"], Batch]]:
    """`chunks` of a batch, each with its row numbers. The whole batch's tokens are never built."""
    check_batch(model, batch)
    for rows in chunks(model, 2 * (batch.lengths + 1 + batch.suite.task_tokens), tokens):
        yield rows, batch[rows]


def check_batch(model: Transformer, batch: Batch) -> None:
    check_type(model, nn.Module, "a model from interp.load")
    check_type(batch, Batch, "a batch from model.suite.sample")
    check_rules(model.suite, model.rules)
    batch.check_for(model.suite)


def _hooks(model: nn.Module) -> Iterator[Callable]:
    for kind in _HOOK_KINDS:
        yield from getattr(torch_modules, f"_global{kind}").values()
    for module in model.modules():
        for kind in _HOOK_KINDS:
            yield from getattr(module, kind).values()
