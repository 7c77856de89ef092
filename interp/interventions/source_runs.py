"""Run other rows, such as a patch's source, under all that is being done to a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError
from interp.model.config import SWITCHES
from interp.model.hook_points import (
    AttachedEdit,
    Edit,
    attached_edits,
    editing,
    has_user_hooks,
    never_reached,
)
from interp.model.passes import Pass
from interp.model.running.capture import Captured, checked
from interp.model.running.routes import Route, choose_route, forward_logits
from interp.model.transformer import Transformer
from interp.model.user_hooks import refusing_edits_of_padding, under_writing_hooks, writing_hooks
from interp.tasks import Batch

Made = TypeVar("Made")
Edits = Mapping[str, Edit]


class AllCaptured(Exception):
    """Ends a pass that has passed all the hooks that were asked for."""


class _Borrowed(NamedTuple):
    """`edits` is None if what they did may have changed since."""

    made: Any
    decoding: object
    shape: torch.Size
    edits: list[AttachedEdit] | None


class SourceRunner:
    """Runs a patch's source, or an ablation's reference, on a copy of the model.

    It has the model's weights, other edits and hooks as they are at each pass. A patch or a repair
    is about the model's own rows, so other rows run without it. A patch gives its `source`.
    """

    def __init__(
        self, model: Transformer, hooks: Sequence[str], source: Batch | None = None
    ) -> None:
        self.model, self.hooks, self.source = model, list(dict.fromkeys(hooks)), source
        self._is_held, self.copies_made = False, 0
        self._caught_up_in: Pass | None = None
        self._copy_the_model()

    def hold(self) -> None:
        """Keep today's weights from now on, so that a run trains under one fixed intervention."""
        self.catch_up()
        self._is_held = True

    def catch_up(self) -> None:
        if not (self._is_held or _are_alike(self.model, self._copy)):
            self._copy_the_model()

    def _copy_the_model(self) -> None:
        with torch.inference_mode(False):
            self._copy = self.model.copy().requires_grad_(False)
        self._idle = [self._copy]
        self.copies_made += 1
        self._kept: dict[str, _Borrowed] = {}

    def borrow(self, hook: str, forward_pass: Pass, make: Callable[[list[str]], Made]) -> Made:
        """What `make` gives for some hooks that include this one, made anew if it may be stale."""
        # The steps of one decoding share their cache, or else their array of rows.
        shared = (forward_pass.kv_cache, forward_pass.rows, forward_pass)
        decoding = next(part for part in shared if part is not None)
        shape, kept = forward_pass.known_tokens.shape, self._kept.get(hook)
        if kept and kept.decoding is decoding and (forward_pass.kv_cache or kept.shape == shape):
            return kept.made

        if forward_pass is not self._caught_up_in:  # comparing every weight costs about a pass
            self.catch_up()
            self._caught_up_in = forward_pass
        kept = self._kept.get(hook)
        others = [attached for _, attached in self._others(row_specific=False)]
        is_steady = not (writing_hooks(self.model) or any(other.may_change for other in others))
        edits = others if is_steady else None
        if kept and edits is not None and kept.edits == edits:
            self._kept[hook] = kept._replace(decoding=decoding, shape=shape)
            return kept.made
        # One at a time, a pass needs only what comes before it: two runners cannot wait on each
        # other, and the model's own pass has shown which hooks there write.
        is_alone = not (has_user_hooks(self.model) or any(other.runner for other in others))
        hooks = self.hooks if is_alone else [hook]
        made = make(hooks)
        self._kept |= dict.fromkeys(hooks, _Borrowed(made, decoding, shape, edits))
        return made

    def capture_chunks(
        self, batch: Batch, hooks: list[str]
    ) -> Iterator[tuple[Int[np.ndarray, " row"], Batch, Captured]]:
        """Row numbers, those rows, and their activations on the CPU."""
        with self._idle_copy() as copy:
            route = Route() if writing_hooks(self.model) else choose_route(copy, "capture")
        for rows, part in route.split(batch):
            captured = self.capture(part.tokens, hooks)
            yield rows, part, {name: activation.cpu() for name, activation in captured.items()}

    def capture(self, tokens: Int[Tensor, "batch pos"], hooks: list[str]) -> Captured:
        """Other rows' activations, as they reach this intervention."""
        with torch.autocast(torch.device(self._copy.cfg.device).type, enabled=False):
            return checked(self.run(tokens, None, hooks), tokens)

    def run(
        self,
        tokens: Int[Tensor, "batch pos"],
        rows: Int[np.ndarray, " batch"] | None,
        hooks: list[str],
        row_specific: bool = False,
    ) -> Captured:
        """Activations at `hooks`. With `row_specific`, the tokens are the model's own rows."""
        try:
            with self._idle_copy() as copy:
                tokens = tokens.to(copy.cfg.device)
                with (
                    self.capturing(copy, hooks, row_specific) as captured,
                    refusing_edits_of_padding(copy, tokens),
                    suppress(AllCaptured),
                ):
                    forward_logits(copy, tokens, rows)
            return captured
        except Exception as error:
            if not writing_hooks(self.model):
                raise
            raise InputError(
                "A patch's source and an ablation's reference run under your hooks too, and on "
                f"their tokens of shape {tuple(tokens.shape)} that failed ({error}). Write the "
                "hook as an interp.edit, or pass a reference of the shape that it expects."
            ) from error

    @contextmanager
    def capturing(
        self, copy: Transformer, hooks: list[str], row_specific: bool, own: Edits | None = None
    ) -> Iterator[Captured]:
        """Put the model's hooks and other edits on a copy, with `own` in this intervention's place.

        A pass then ends with `AllCaptured`, once it has reached all of `hooks`.
        """
        captured = Captured()

        def keep(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
            captured[hook] = activation.clone()
            if captured.keys() >= set(hooks):
                raise AllCaptured
            return activation

        orders = [edit.order for _, edit in attached_edits(self.model) if edit.runner is self]
        own_order, others = min(orders, default=np.inf), self._others(row_specific)
        earlier = [{hook: other.edit} for hook, other in others if other.order < own_order]
        later = [{hook: other.edit} for hook, other in others if other.order > own_order]
        keeping = {hook: partial(keep, hook) for hook in hooks}
        with ExitStack() as stack:
            stack.enter_context(under_writing_hooks(copy, self.model))
            for edits in filter(None, [*earlier, own, keeping, *later]):
                stack.enter_context(editing(copy, edits, row_specific=True))
            yield captured
        for hook in hooks:
            if hook not in captured:
                raise never_reached(hook)

    @contextmanager
    def _idle_copy(self) -> Iterator[Transformer]:
        """An edit in one of the runner's passes may need another pass, and so another copy."""
        with torch.inference_mode(False):
            copy = self._idle.pop() if self._idle else self._copy.copy()
        for switch in SWITCHES:
            setattr(copy.cfg, switch, getattr(self.model.cfg, switch))
        try:
            yield copy
        finally:
            self._idle.append(copy)

    def _others(self, row_specific: bool) -> list[tuple[str, AttachedEdit]]:
        return [
            (hook, attached)
            for hook, attached in attached_edits(self.model)
            if attached.runner is not self and (row_specific or not attached.row_specific)
        ]


def source_runners(model: Transformer) -> list[SourceRunner]:
    """Those of the interventions that are on."""
    return [edit.runner for _, edit in attached_edits(model) if edit.runner is not None]


def _are_alike(model: Transformer, copy: Transformer) -> bool:
    first, second = ([*side.parameters(), *side.buffers()] for side in (model, copy))
    if model.changes() != copy.changes() or len(first) != len(second):
        return False
    return all(
        ours.type() == theirs.type() and torch.equal(ours, theirs)
        for ours, theirs in zip(first, second, strict=True)
    )
