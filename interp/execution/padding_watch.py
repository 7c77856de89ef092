"""Notice a hook that edits only padding during decoding, as one on position -1 does."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jaxtyping import Int
from torch import Tensor, nn

from interp.network.hook_names import positions_first
from interp.network.points import hook_tables
from interp.tasks import PAD


@contextmanager
def watching_padding(model: nn.Module, tokens: Int[Tensor, "batch pos"]) -> Iterator[None]:
    """Warn at the end of hooks that changed padding and nothing else. `tokens` fills meanwhile."""
    hooked = {name: module for name, module in model.named_modules() if any(hook_tables(module))}
    watches = [_Watch(name, tokens) for name in hooked]
    with ExitStack() as stack:
        for watch, module in zip(watches, hooked.values(), strict=True):
            stack.enter_context(module.register_forward_hook(watch.before_hooks, prepend=True))
            stack.enter_context(module.register_forward_hook(watch.after_hooks))
        yield
    if idle := [watch.name for watch in watches if watch.hit_padding and not watch.hit_tokens]:
        warnings.warn(
            f"Your hook on {', '.join(idle)} changed only padding, so it did nothing. While "
            "decoding, positions that are not yet generated are padding, and -1 is one of them. "
            "For hooks to see the growing prefix, call model.generate(..., padded=False).",
            stacklevel=2,
        )


class _Watch:
    """Compares one module's output before and after its hooks."""

    def __init__(self, name: str, tokens: Int[Tensor, "batch pos"]) -> None:
        self.name, self.tokens = name or "the model", tokens
        self.hit_padding = self.hit_tokens = False
        self._before: Tensor | None = None

    def before_hooks(self, module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and not self.hit_tokens:
            self._before = output.clone()

    def after_hooks(self, module: nn.Module, inputs: object, output: object) -> None:
        before, self._before = self._before, None
        if before is None or not isinstance(output, Tensor) or output.shape != before.shape:
            return
        changed = positions_first(self.name, output != before)
        if changed.shape[:2] == self.tokens.shape:
            self.hit_tokens = bool(changed[self.tokens != PAD].any())
            self.hit_padding |= bool(changed[self.tokens == PAD].any())
