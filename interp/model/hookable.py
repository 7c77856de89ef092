"""TransformerLens's hook methods, made strict about names and safe about storage."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformer_lens.utilities import Slice

from interp.errors import InputError, check_choices
from interp.model.cache import ActivationCache
from interp.network.config import ADDITIVE_TOOLS, NO_MLPS
from interp.network.hook_names import has_head_axis, position_axis
from interp.network.network import Network
from interp.network.points import is_hooked

Names = str | Iterable[str] | Callable[[str], bool] | None
Hooks = Sequence[tuple[Any, Callable]]

_SWITCHES = {
    "hook_result": "use_attn_result",
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
}
_ONLY_FOR_ADDITIVE_TOOLS = r"attn\.hook_[qkv]_input$|hook_(attn|mlp)_in$"
_ONLY_WITH_MLPS = r"\.(hook_mlp_(in|out)$|hook_resid_mid$|mlp\.|ln2\.)"


class MissingHeadError(InputError, IndexError):
    """A hook indexed a head that its layer does not have."""


class Hookable(Network):
    # Whether something may yet edit an activation in place, after a cache has been given it.
    _may_edit = True

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        """Switch `attn.hook_result` on or off.

        Args:
            use_attn_result: True for on.
        """
        self.cfg.use_attn_result = use_attn_result

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        """Switch `hook_q_input`, `hook_k_input` and `hook_v_input` on or off.

        Args:
            use_split_qkv_input: True for on.
        """
        self.cfg.use_split_qkv_input = use_split_qkv_input

    def set_use_attn_in(self, use_attn_in: bool) -> None:
        """Switch `hook_attn_in` on or off.

        Args:
            use_attn_in: True for on.

        Raises:
            InputError: For True under post-norm, where the tools that ask for it are wrong.
        """
        self.cfg.use_attn_in = use_attn_in

    def set_use_hook_mlp_in(self, use_hook_mlp_in: bool) -> None:
        """Switch `hook_mlp_in` on or off.

        Args:
            use_hook_mlp_in: True for on.

        Raises:
            InputError: For True without MLPs, or under post-norm, where the tools that ask for it
                are wrong.
        """
        self.cfg.use_hook_mlp_in = use_hook_mlp_in

    def set_ungroup_grouped_query_attention(self, ungroup_grouped_query_attention: bool) -> None:
        """Does nothing, because every head has its own keys and values already.

        Args:
            ungroup_grouped_query_attention: Accepted for HookedTransformer's sake.
        """

    def select_hooks(self, names: Names) -> list[str]:
        """List the hooks that a filter selects.

        Args:
            names: A hook's name, a list of them, or a test of a name.

        Returns:
            Their names. A test of a name leaves out the hooks that are switched off.

        Raises:
            InputError: If none matches, or one that is named is unknown or switched off.
        """
        self.refresh_hook_points()
        return self._select(names)

    def switch_needed(self, name: str) -> str | None:
        """For the library: the switch of `cfg` that is off and keeps this hook from running, if
        there is one.
        """
        switch = _SWITCHES.get(name.rpartition(".")[2])
        return None if switch is None or getattr(self.cfg, switch) else switch

    def how_to_switch_on(self, name: str) -> str | None:
        """For the library: the call that a hook needs before it can be used, if it needs one."""
        if switch := self.switch_needed(name):
            return f"model.set_{switch}(True)"
        if self.cfg.norm == "pre" and ".ln1." in name:
            # While each head has an input of its own, this norm has no one value for a token.
            for switch in ("use_split_qkv_input", "use_attn_in"):
                if getattr(self.cfg, switch):
                    return f"model.set_{switch}(False)"
        return None

    def add_hook(
        self,
        name: Names,
        hook: Callable,
        dir: str = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
    ) -> None:
        """Attach a hook until `reset_hooks`, as in TransformerLens.

        Args:
            name: A hook's name, a list of them, or a test of a name.
            hook: Gets the activation and `hook=`, and may return another activation.
            dir: "fwd" for activations, or "bwd" for their gradients.
            is_permanent: Keep it through `reset_hooks`.
            level: The depth of `hooks` blocks that it belongs to.
            prepend: Put it first among your hooks. The library's edits still come before it.

        Raises:
            InputError: For a hook that is unknown or switched off.
        """
        for selected in self.select_hooks(name):
            super().add_hook(selected, hook, dir, is_permanent, level, prepend)

    def hooks(
        self,
        fwd_hooks: Hooks = (),
        bwd_hooks: Hooks = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Any:
        """Attach hooks inside a `with` block, as in TransformerLens.

        Args:
            fwd_hooks: Pairs of a name or a filter, and a function of the activation and `hook=`.
            bwd_hooks: The same, for gradients.
            reset_hooks_end: Remove them afterwards.
            clear_contexts: Clear each hook's `ctx` afterwards.

        Returns:
            A context manager.

        Raises:
            InputError: For a hook that is unknown or switched off.
        """
        self.refresh_hook_points()
        forward, backward = (
            [
                (self._place(name, hook), hook)
                for names, hook in hooks
                for name in self._select(names)
            ]
            for hooks in (fwd_hooks, bwd_hooks)
        )
        return super().hooks(forward, backward, reset_hooks_end, clear_contexts)

    def run_with_hooks(
        self,
        *model_args: Any,
        fwd_hooks: Hooks = (),
        bwd_hooks: Hooks = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        **model_kwargs: Any,
    ) -> Any:
        """Run the model once with some hooks attached.

        Args:
            *model_args: For `forward`.
            fwd_hooks: Pairs of a name or a filter, and a function of the activation and `hook=`.
            bwd_hooks: The same, for gradients.
            reset_hooks_end: Remove them afterwards.
            clear_contexts: Clear each hook's `ctx` afterwards.
            **model_kwargs: For `forward`.

        Returns:
            What `forward` returns.

        Raises:
            InputError: For a hook that is unknown or switched off, or that indexes a head which its
                layer does not have.
        """
        with self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts):
            try:
                return self(*model_args, **model_kwargs)
            except IndexError as error:
                names = [name for names, _ in fwd_hooks for name in self._select(names)]
                counts = [block.attn.n_heads for block in self.blocks]
                if len(set(counts)) == 1 or not any(map(has_head_axis, names)):
                    raise
                raise MissingHeadError(
                    f"{error}. This model's layers have {counts} heads, and TransformerLens's "
                    "per-head tools expect one count. Run them on model.with_uniform_heads(), with "
                    "a cache from that model, or use interp.patching_effects."
                ) from error

    def run_with_cache(
        self,
        *model_args: Any,
        names_filter: Names = None,
        device: Any = None,
        remove_batch_dim: bool = False,
        incl_bwd: bool = False,
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        pos_slice: Any = None,
        return_cache_object: bool = True,
        **model_kwargs: Any,
    ) -> tuple[Any, ActivationCache | dict[str, Tensor]]:
        """Run the model, and keep its activations.

        Args:
            *model_args: For `forward`.
            names_filter: A hook's name, a list of them, or a test of a name. By default, all.
            incl_bwd: Also keep gradients, as NAME_grad. The output must be one number.
            device: Where to keep them. By default, where they are.
            remove_batch_dim: Drop the batch axis, which must have one row.
            reset_hooks_end: Remove the caching hooks afterwards.
            clear_contexts: Clear each hook's `ctx` afterwards.
            pos_slice: The positions to keep.
            return_cache_object: Give an `ActivationCache`, and not a plain dict.
            **model_kwargs: For `forward`.

        Returns:
            The model's output, and the cache. No later edit changes the cache.

        Raises:
            InputError: For a hook that is unknown or switched off.
        """
        stored, forward, backward = self.get_caching_hooks(
            names_filter, incl_bwd, device, remove_batch_dim, pos_slice=pos_slice
        )
        may_return_stream = model_kwargs.get("stop_at_layer") is not None or len(model_args) > 3
        self._may_edit = may_return_stream or is_hooked(self) or bool(self.changes())
        try:
            with self.hooks(forward, backward, reset_hooks_end, clear_contexts):
                output = self(*model_args, **model_kwargs)
                if incl_bwd:
                    output.backward()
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
        """Make hooks that fill a dict with activations, without attaching them.

        Args:
            names_filter: A hook's name, a list of them, or a test of a name. By default, all.
            incl_bwd: Also keep gradients, as NAME_grad. The output must be one number.
            device: Where to keep them. By default, where they are.
            remove_batch_dim: Drop the batch axis, which must have one row.
            cache: The dict to fill. By default, a new one.
            pos_slice: The positions to keep.

        Returns:
            The dict, the forward hooks and the backward hooks.
        """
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
            is_shared = any(kept.data_ptr() == other.data_ptr() for other in stored.values())
            copy = self._may_edit or is_shared or bool(suffix) or kept.shape != tensor.shape
            kept = kept[0] if remove_batch_dim else kept
            stored[hook.name + suffix] = kept.to(device, copy=copy)

        self.is_caching = True
        forward = [(name, partial(store, suffix="")) for name in names]
        backward = [(name, partial(store, suffix="_grad")) for name in names if incl_bwd]
        return stored, forward, backward

    def add_caching_hooks(
        self,
        names_filter: Names = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Any = None,
    ) -> dict[str, Tensor]:
        """Attach hooks that fill a dict with the activations of each later pass.

        Args:
            names_filter: A hook's name, a list of them, or a test of a name. By default, all.
            incl_bwd: Also keep gradients, as NAME_grad. The output must be one number.
            device: Where to keep them. By default, where they are.
            remove_batch_dim: Drop the batch axis, which must have one row.
            cache: The dict to fill. By default, a new one.
            pos_slice: The positions to keep.

        Returns:
            The dict.
        """
        stored, forward, backward = self.get_caching_hooks(
            names_filter, incl_bwd, device, remove_batch_dim, cache, pos_slice
        )
        for direction, hooks in (("fwd", forward), ("bwd", backward)):
            for name, hook in hooks:
                self.add_hook(name, hook, dir=direction)
        return stored

    def _place(self, name: str, hook: Callable) -> str:
        """Where a hook goes. Two of TransformerLens's tools would be wrong where they ask for."""
        tool = str(getattr(hook, "__module__", "")).removeprefix("transformer_lens.tools.analysis.")
        if tool == "attribution_patching" and name == "hook_embed":
            return "blocks.0.hook_resid_pre"  # it means the whole embedding, with the label's part
        if tool == "direct_path_patching" and not self._is_processed():
            raise InputError(
                "TransformerLens 3.9's direct path needs a pre-norm model after "
                "process_weights_(). interp.patch_path is exact in any model."
            )
        return name

    def _is_processed(self) -> bool:
        return self.cfg.norm == "pre" and all(
            (block.ln1.w == 1).all() and block.attn.W_O.mean(-1).abs().max() < 1e-5
            for block in self.blocks
        )

    def _select(self, names: Names) -> list[str]:
        if names is None or callable(names):
            matched = [name for name in self.hook_dict if names is None or names(name)]
            if not matched:
                raise InputError("That filter matches no hook. See model.hook_dict for the names.")
            names = [name for name in matched if not self.how_to_switch_on(name)] or matched
        names = [names] if isinstance(names, str) else list(names)
        for name in (name for name in names if name not in self.hook_dict):
            if self.cfg.attn_only and re.search(_ONLY_WITH_MLPS, str(name)):
                raise InputError(f"This model has no hook {name}. {NO_MLPS}")
            if not self.cfg.is_additive and re.search(_ONLY_FOR_ADDITIVE_TOOLS, str(name)):
                raise InputError(f"There is no hook {name}. {ADDITIVE_TOOLS}")
        selected = check_choices("hook", names, self.hook_dict)
        for name in selected:
            if call := self.how_to_switch_on(name):
                raise InputError(f"{name} is switched off. Call {call} first.")
        return selected
