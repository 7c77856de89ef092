"""TransformerLens's hook methods, made strict about names and safe about storage."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformer_lens.HookedRootModule import HookedRootModule
from transformer_lens.utilities import Slice

from interp.errors import InputError, check_choices
from interp.model.architecture import Config
from interp.model.cache import ActivationCache, position_axis
from interp.model.passes import is_hooked

Names = str | Iterable[str] | Callable[[str], bool] | None
Hooks = Sequence[tuple[Any, Callable]]

_SWITCHES = {
    "hook_result": "use_attn_result",
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
}


class Hookable(HookedRootModule):
    cfg: Config
    # Whether something may yet edit an activation in place, after a cache has been given it.
    _may_edit = True

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        self.cfg.use_attn_result = use_attn_result

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        self.cfg.use_split_qkv_input = use_split_qkv_input

    def select_hooks(self, names: Names) -> list[str]:
        """The hooks that a name, a list or a filter selects. Naming one that is off is an error."""
        if names is None or callable(names):
            matched = [name for name in self.hook_dict if names is None or names(name)]
            if not matched:
                raise InputError("That filter matches no hook. See model.hook_dict for the names.")
            names = [name for name in matched if not self.switch_needed(name)] or matched
        selected = check_choices("hook", names, self.hook_dict)
        for name in selected:
            if switch := self.switch_needed(name):
                raise InputError(f"{name} is switched off. Call model.set_{switch}(True) first.")
        return selected

    def add_hook(self, name: Names, hook: Callable, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(name, str):
            name = self.select_hooks(name).__contains__
        else:
            self.select_hooks(name)
        return super().add_hook(name, hook, *args, **kwargs)

    def hooks(self, fwd_hooks: Hooks = (), bwd_hooks: Hooks = (), *args: Any, **kwargs: Any) -> Any:
        forward, backward = (
            [(name, hook) for names, hook in hooks for name in self.select_hooks(names)]
            for hooks in (fwd_hooks, bwd_hooks)
        )
        return super().hooks(forward, backward, *args, **kwargs)

    def run_with_cache(
        self,
        *args: Any,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, ActivationCache | dict[str, Tensor]]:
        self._may_edit = is_hooked(self) or kwargs.get("stop_at_layer") is not None
        try:
            output, stored = super().run_with_cache(
                *args, remove_batch_dim=remove_batch_dim, **kwargs
            )
        finally:
            self._may_edit = True
        cache = ActivationCache(stored, self, has_batch_dim=not remove_batch_dim)
        return output, cache if return_cache_object else stored

    def get_caching_hooks(
        self,
        names_filter: Names = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Any = None,
    ) -> tuple[dict[str, Tensor], Hooks, Hooks]:
        names = self.select_hooks(names_filter)
        stored = {} if cache is None else cache
        positions = Slice.unwrap(pos_slice)

        def store(tensor: Tensor, hook: Any, suffix: str) -> None:
            if remove_batch_dim and len(tensor) != 1:
                raise InputError(
                    f"remove_batch_dim needs one row, and this batch has {len(tensor)}."
                )
            kept = positions.apply(tensor.detach(), dim=position_axis(hook.name))
            # Each entry owns its memory, and a slice does not keep the whole alive.
            is_shared = any(kept.data_ptr() == each.data_ptr() for each in stored.values())
            copy = self._may_edit or is_shared or bool(suffix) or kept.shape != tensor.shape
            kept = kept[0] if remove_batch_dim else kept
            stored[hook.name + suffix] = kept.to(device, copy=copy)

        self.is_caching = True
        forward = [(name, partial(store, suffix="")) for name in names]
        backward = [(name, partial(store, suffix="_grad")) for name in names if incl_bwd]
        return stored, forward, backward

    def add_caching_hooks(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        stored, forward, backward = self.get_caching_hooks(*args, **kwargs)
        for direction, hooks in (("fwd", forward), ("bwd", backward)):
            for name, hook in hooks:
                self.add_hook(name, hook, dir=direction)
        return stored

    def switch_needed(self, name: str) -> str | None:
        switch = _SWITCHES.get(name.rpartition(".")[2])
        return None if switch is None or getattr(self.cfg, switch) else switch
