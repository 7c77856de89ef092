"""TransformerLens's hook methods, made strict about names and safe about storage."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule
from transformer_lens.utilities import Slice

from interp.errors import InputError, check_choices
from interp.model.config import ADDITIVE_TOOLS, NO_MLPS
from interp.model.hook_points import is_hooked
from interp.model.hooked_transformer.cache import ActivationCache
from interp.model.sites import has_head_axis, position_axis

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

Names = str | Iterable[str] | Callable[[str], bool] | None
Hooks = Sequence[tuple[Any, Callable]]

_ONLY_FOR_ADDITIVE_TOOLS = r"attn\.hook_[qkv]_input$|hook_(attn|mlp)_in$"
_ONLY_WITH_MLPS = r"\.(hook_mlp_(in|out)$|hook_resid_mid$|mlp\.|ln2\.)"


class MissingHeadError(InputError, IndexError):
    """A hook indexed a head that its layer does not have."""


class HooksMixin(HookedRootModule):
    """Adding hooks, and caching activations."""

    # Whether something may yet edit an activation in place, after a cache has been given it.
    _may_edit = True
    hook_dict: dict[str, HookPoint]
    mod_dict: dict[str, nn.Module]

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        """As in HookedTransformer: switch `attn.hook_result` on or off."""
        self.cfg.use_attn_result = use_attn_result

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        """As in HookedTransformer: switch `hook_q_input` and its two siblings on or off."""
        self.cfg.use_split_qkv_input = use_split_qkv_input

    def set_use_attn_in(self, use_attn_in: bool) -> None:
        """As in HookedTransformer, but refused under post-norm, where its tools are wrong."""
        self.cfg.use_attn_in = use_attn_in

    def set_use_hook_mlp_in(self, use_hook_mlp_in: bool) -> None:
        """As in HookedTransformer, but refused under post-norm and without MLPs."""
        self.cfg.use_hook_mlp_in = use_hook_mlp_in

    def set_ungroup_grouped_query_attention(self, ungroup_grouped_query_attention: bool) -> None:
        """As in HookedTransformer. Every head has its own keys and values already."""

    def _refresh_hook_points(self) -> None:
        """Bring `hook_dict` up to date with modules that were changed."""
        points = [module for module in self.modules() if isinstance(module, HookPoint)]
        if points == list(self.hook_dict.values()):
            return
        old_names = {point: name for name, point in self.hook_dict.items()}
        self.setup()
        # A hook keeps its name when its module is only wrapped in another.
        for name, point in self.hook_dict.items():
            old_name = old_names.get(point, name)
            if old_name not in self.hook_dict and old_name.split(".")[:2] == name.split(".")[:2]:
                point.name = old_name
        self.hook_dict = {point.name: point for point in self.hook_dict.values()}
        self.mod_dict |= self.hook_dict

    def select_hooks(self, names: Names) -> list[str]:
        """List the hooks that a filter selects.

        Args:
            names: A hook's name, a list of them, or a test of a name.

        Returns:
            Their names. A test of a name leaves out the hooks that are switched off.

        Raises:
            InputError: If none matches, or one that is named is unknown or switched off.
        """
        self._refresh_hook_points()
        return _select(self, names)

    def add_hook(
        self,
        name: Names,
        hook: Callable,
        dir: str = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
    ) -> None:
        """As in TransformerLens, but a hook that is unknown or switched off is an error.

        `name` may be a list too. The library's edits come before a hook even with `prepend`.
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
        """As in TransformerLens, but a hook that is unknown or switched off is an error."""
        self._refresh_hook_points()
        forward, backward = (
            [
                (_place(self, name, hook), hook)
                for names, hook in hooks
                for name in _select(self, names)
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
        """As in TransformerLens, but a hook that is unknown or switched off is an error."""
        with self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts):
            try:
                return self(*model_args, **model_kwargs)
            except IndexError as error:
                names = [name for names, _ in fwd_hooks for name in _select(self, names)]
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
        """As in HookedTransformer, but no later edit changes the cache.

        A filter that matches no hook is an error, and so is `remove_batch_dim` with several rows.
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
        """As in TransformerLens, but each entry owns its memory."""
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
        """As in TransformerLens, but each entry owns its memory."""
        stored, forward, backward = self.get_caching_hooks(
            names_filter, incl_bwd, device, remove_batch_dim, cache, pos_slice
        )
        for direction, hooks in (("fwd", forward), ("bwd", backward)):
            for name, hook in hooks:
                self.add_hook(name, hook, dir=direction)
        return stored


def _place(model: "Transformer", name: str, hook: Callable) -> str:
    """Where a hook goes. Two of TransformerLens's tools would be wrong where they ask for."""
    tool = str(getattr(hook, "__module__", "")).removeprefix("transformer_lens.tools.analysis.")
    if tool == "attribution_patching" and name == "hook_embed":
        return "blocks.0.hook_resid_pre"  # it means the whole embedding, with the label's part
    if tool == "direct_path_patching" and not _is_processed(model):
        raise InputError(
            "TransformerLens 3.9's direct path needs a pre-norm model after "
            "process_weights_(). interp.patch_path is exact in any model."
        )
    return name


def _is_processed(model: "Transformer") -> bool:
    return model.cfg.norm == "pre" and all(
        (block.ln1.w == 1).all() and block.attn.W_O.mean(-1).abs().max() < 1e-5
        for block in model.blocks
    )


def _select(model: "Transformer", names: Names) -> list[str]:
    if names is None or callable(names):
        matched = [name for name in model.hook_dict if names is None or names(name)]
        if not matched:
            raise InputError("That filter matches no hook. See model.hook_dict for the names.")
        names = [name for name in matched if not model.cfg.how_to_switch_on(name)] or matched
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name in model.hook_dict:
            continue
        if model.cfg.attn_only and re.search(_ONLY_WITH_MLPS, str(name)):
            raise InputError(f"This model has no hook {name}. {NO_MLPS}")
        if not model.cfg.is_additive and re.search(_ONLY_FOR_ADDITIVE_TOOLS, str(name)):
            raise InputError(f"There is no hook {name}. {ADDITIVE_TOOLS}")
    selected = check_choices("hook", names, model.hook_dict)
    for name in selected:
        if call := model.cfg.how_to_switch_on(name):
            raise InputError(f"{name} is switched off. Call {call} first.")
    return selected
