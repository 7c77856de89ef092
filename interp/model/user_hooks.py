"""A user's own hooks: their name, which of them write, and whether they reach a real token."""

import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from interp.digests import digest
from interp.errors import InputError
from interp.model.hook_points import hook_tables, is_part_of_a_weight
from interp.model.sites import positions_first
from interp.tasks import PAD

USER_HOOKS = "your own hooks"
_THIS_IMPORT = uuid.uuid4().hex


def name_user_hooks(model: nn.Module) -> str:
    """Nothing shows what a function will compute, so each registration has a name of its own."""
    modules = (None, *model.modules())
    handles = [handle for module in modules for table in hook_tables(module) for handle in table]
    return f"{USER_HOOKS} ({digest(_THIS_IMPORT, repr([os.getpid(), handles]))})"


def without_hook_codes(intervention: str) -> str:
    """As another process would put it, for a run's record."""
    return re.sub(rf"{USER_HOOKS} \(\w+\)", USER_HOOKS, intervention)


class Reader(partial):
    """A hook of the library's, which is known to write nothing."""


class WatchedHook:
    """Stands in for a forward hook. With `tokens`, it notes in which rows it changed what."""

    def __init__(self, name: str, hook: Callable, tokens: Int[Tensor, "batch pos"] | None) -> None:
        self.name, self._hook, self._tokens = name or "the model", hook, tokens
        self.unwatched: Callable = getattr(hook, "unwatched", hook)
        self.has_written = False
        self.hit_tokens = self.hit_padding = torch.tensor(False)

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        output = arguments[-1]
        if not isinstance(output, Tensor):
            self.has_written = True
            return self._hook(module, *arguments)
        before, version = output.detach().clone(), _version(output)
        result = self._hook(module, *arguments)
        after = output if result is None else result
        # A write that changes nothing here may still change other rows.
        self.has_written |= after is not output or _version(output) != version
        if isinstance(after, Tensor) and after.shape == before.shape:
            self._note((after != before) & ~before.isnan())
        return result

    def _note(self, changed: Bool[Tensor, "..."]) -> None:
        self.has_written |= bool(changed.any())
        if self._tokens is None or changed.ndim < 3:
            return
        by_token = positions_first(self.name, changed).flatten(2).any(2)
        is_real = self._tokens[:, : by_token.shape[1]] != PAD
        if by_token.shape == is_real.shape:
            self.hit_tokens = self.hit_tokens | (by_token & is_real).any(1)
            self.hit_padding = self.hit_padding | (by_token & ~is_real).any(1)


@contextmanager
def watching(
    model: nn.Module, tokens: Int[Tensor, "batch pos"] | None = None
) -> Iterator[list[WatchedHook]]:
    """Put a `WatchedHook` in the place of each forward hook. `tokens` may fill meanwhile."""
    replaced = [
        (module._forward_hooks, key, hook, WatchedHook(name, hook, tokens))
        for name, module in model.named_modules()
        for key, hook in module._forward_hooks.items()
    ]
    for table, key, _, watched in replaced:
        table[key] = watched
    try:
        yield [watched for *_, watched in replaced]
    finally:
        for table, key, hook, _ in replaced:
            if key in table:  # a hook may remove itself
                table[key] = hook


@contextmanager
def refusing_edits_of_padding(
    model: nn.Module, tokens: Int[Tensor, "batch pos"], ends: Int[Tensor, " batch"] | None = None
) -> Iterator[None]:
    """Refuse a hook that changes a row's padding and nothing else, as one on position -1 does.

    While `tokens` is filled up to `ends`, a row that stops early may never reach a hook's place.
    """
    if ends is None and (tokens != PAD).all():
        yield
        return
    with watching(model, tokens) as hooks:
        yield
    is_whole = torch.tensor(True) if ends is None else (tokens != PAD).sum(1) == ends
    for hook in hooks:
        only_padding = hook.hit_padding & ~hook.hit_tokens
        if (only_padding & (is_whole | ~hook.hit_tokens.any())).any():
            raise InputError(
                f"In some rows your hook on {hook.name} changed only padding, which follows each "
                "row's last token so far. Give it rows of one length, or choose tokens with "
                "interp.edit(role=...). Position -1 is the newest token only in model.generate."
            )


def writing_hooks(model: nn.Module) -> list[tuple[str, Callable, bool, bool]]:
    """All but those seen only to read: where, what, and whether it is a pre-hook, with kwargs."""
    hooks = []
    for name, module in model.named_modules():
        for key, hook in module._forward_pre_hooks.items():
            if not is_part_of_a_weight(hook):
                hooks.append((name, hook, True, key in module._forward_pre_hooks_with_kwargs))
        for key, hook in module._forward_hooks.items():
            if hook.has_written if isinstance(hook, WatchedHook) else not isinstance(hook, Reader):
                hooks.append((name, hook, False, key in module._forward_hooks_with_kwargs))
    return hooks


@contextmanager
def under_writing_hooks(copy: nn.Module, model: nn.Module) -> Iterator[None]:
    """Give a copy the model's hooks, less those that only read: they are for its own rows."""
    with ExitStack() as stack:
        for name, hook, is_before, with_kwargs in writing_hooks(model):
            module = copy.get_submodule(name)
            register = (
                module.register_forward_pre_hook if is_before else module.register_forward_hook
            )
            unwatched = hook.unwatched if isinstance(hook, WatchedHook) else hook
            stack.enter_context(register(unwatched, with_kwargs=with_kwargs))
        yield


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
