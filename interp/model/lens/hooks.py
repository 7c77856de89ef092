"""TransformerLens's hook methods, made strict about names and safe about storage."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule
from transformer_lens.utilities import Slice

from interp.errors import InputError, check_choices
from interp.model.config import ADDITIVE_TOOLS, NO_MLPS
from interp.model.hook_names import has_head_axis, position_axis
from interp.model.hook_points import is_hooked
from interp.model.lens.cache import ActivationCache
from interp.model.network import Network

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


def set_use_attn_result(model: Network, use_attn_result: bool) -> None:
    """As in HookedTransformer: switch `attn.hook_result` on or off."""
    model.cfg.use_attn_result = use_attn_result


def set_use_split_qkv_input(model: Network, use_split_qkv_input: bool) -> None:
    """As in HookedTransformer: switch `hook_q_input` and its two siblings on or off."""
    model.cfg.use_split_qkv_input = use_split_qkv_input


def set_use_attn_in(model: Network, use_attn_in: bool) -> None:
    """As in HookedTransformer, but refused under post-norm, where its tools are wrong."""
    model.cfg.use_attn_in = use_attn_in


def set_use_hook_mlp_in(model: Network, use_hook_mlp_in: bool) -> None:
    """As in HookedTransformer, but refused under post-norm and without MLPs."""
    model.cfg.use_hook_mlp_in = use_hook_mlp_in


def set_ungroup_grouped_query_attention(
    model: Network, ungroup_grouped_query_attention: bool
) -> None:
    """As in HookedTransformer. Every head has its own keys and values already."""


def refresh_hook_points(model: Network) -> None:
    """For the library: bring `hook_dict` up to date with modules that were changed."""
    points = [module for module in model.modules() if isinstance(module, HookPoint)]
    if points == list(model.hook_dict.values()):
        return
    old_names = {point: name for name, point in model.hook_dict.items()}
    model.setup()
    # A hook keeps its name when its module is only wrapped in another.
    for name, point in model.hook_dict.items():
        old_name = old_names.get(point, name)
        if old_name not in model.hook_dict and old_name.split(".")[:2] == name.split(".")[:2]:
            point.name = old_name
    model.hook_dict = {point.name: point for point in model.hook_dict.values()}
    model.mod_dict |= model.hook_dict


def select_hooks(model: Network, names: Names) -> list[str]:
    """List the hooks that a filter selects.

    Args:
        names: A hook's name, a list of them, or a test of a name.

    Returns:
        Their names. A test of a name leaves out the hooks that are switched off.

    Raises:
        InputError: If none matches, or one that is named is unknown or switched off.
    """
    model.refresh_hook_points()
    return _select(model, names)


def switch_needed(model: Network, name: str) -> str | None:
    """For the library: the switch of `cfg` that is off and keeps this hook from running, if
    there is one.
    """
    switch = _SWITCHES.get(name.rpartition(".")[2])
    return None if switch is None or getattr(model.cfg, switch) else switch


def how_to_switch_on(model: Network, name: str) -> str | None:
    """For the library: the call that a hook needs before it can be used, if it needs one."""
    if switch := model.switch_needed(name):
        return f"model.set_{switch}(True)"
    if model.cfg.norm == "pre" and ".ln1." in name:
        # While each head has an input of its own, this norm has no one value for a token.
        for switch in ("use_split_qkv_input", "use_attn_in"):
            if getattr(model.cfg, switch):
                return f"model.set_{switch}(False)"
    return None


def add_hook(
    model: Network,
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
    for selected in model.select_hooks(name):
        HookedRootModule.add_hook(model, selected, hook, dir, is_permanent, level, prepend)


def hooks(
    model: Network,
    fwd_hooks: Hooks = (),
    bwd_hooks: Hooks = (),
    reset_hooks_end: bool = True,
    clear_contexts: bool = False,
) -> Any:
    """As in TransformerLens, but a hook that is unknown or switched off is an error."""
    model.refresh_hook_points()
    forward, backward = (
        [
            (_place(model, name, hook), hook)
            for names, hook in hooks
            for name in _select(model, names)
        ]
        for hooks in (fwd_hooks, bwd_hooks)
    )
    return HookedRootModule.hooks(model, forward, backward, reset_hooks_end, clear_contexts)


def run_with_hooks(
    model: Network,
    *model_args: Any,
    fwd_hooks: Hooks = (),
    bwd_hooks: Hooks = (),
    reset_hooks_end: bool = True,
    clear_contexts: bool = False,
    **model_kwargs: Any,
) -> Any:
    """As in TransformerLens, but a hook that is unknown or switched off is an error."""
    with model.hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts):
        try:
            return model(*model_args, **model_kwargs)
        except IndexError as error:
            names = [name for names, _ in fwd_hooks for name in _select(model, names)]
            counts = [block.attn.n_heads for block in model.blocks]
            if len(set(counts)) == 1 or not any(map(has_head_axis, names)):
                raise
            raise MissingHeadError(
                f"{error}. This model's layers have {counts} heads, and TransformerLens's "
                "per-head tools expect one count. Run them on model.with_uniform_heads(), with "
                "a cache from that model, or use interp.patching_effects."
            ) from error


def run_with_cache(
    model: Network,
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
    stored, forward, backward = model.get_caching_hooks(
        names_filter, incl_bwd, device, remove_batch_dim, pos_slice=pos_slice
    )
    may_return_stream = model_kwargs.get("stop_at_layer") is not None or len(model_args) > 3
    model._may_edit = may_return_stream or is_hooked(model) or bool(model.changes())
    try:
        with model.hooks(forward, backward, reset_hooks_end, clear_contexts):
            output = model(*model_args, **model_kwargs)
            if incl_bwd:
                output.backward()
    finally:
        model._may_edit = True
    cache = ActivationCache(stored, model, has_batch_dim=not remove_batch_dim)
    return output, cache if return_cache_object else stored


def get_caching_hooks(
    model: Network,
    names_filter: Names = None,
    incl_bwd: bool = False,
    device: Any = None,
    remove_batch_dim: bool = False,
    cache: dict[str, Tensor] | None = None,
    pos_slice: Any = None,
) -> tuple[dict[str, Tensor], Hooks, Hooks]:
    """As in TransformerLens, but each entry owns its memory."""
    names = model.select_hooks(names_filter)
    stored = {} if cache is None else cache
    positions = Slice.unwrap(pos_slice)

    def store(tensor: Tensor, hook: Any, suffix: str) -> None:
        if remove_batch_dim and len(tensor) != 1:
            raise InputError(f"remove_batch_dim needs one row, and this batch has {len(tensor)}.")
        kept = positions.apply(tensor.detach(), dim=position_axis(hook.name))
        # Each entry owns its memory, and a slice does not keep the whole alive.
        is_shared = any(kept.data_ptr() == other.data_ptr() for other in stored.values())
        copy = model._may_edit or is_shared or bool(suffix) or kept.shape != tensor.shape
        kept = kept[0] if remove_batch_dim else kept
        stored[hook.name + suffix] = kept.to(device, copy=copy)

    model.is_caching = True
    forward = [(name, partial(store, suffix="")) for name in names]
    backward = [(name, partial(store, suffix="_grad")) for name in names if incl_bwd]
    return stored, forward, backward


def add_caching_hooks(
    model: Network,
    names_filter: Names = None,
    incl_bwd: bool = False,
    device: Any = None,
    remove_batch_dim: bool = False,
    cache: dict[str, Tensor] | None = None,
    pos_slice: Any = None,
) -> dict[str, Tensor]:
    """As in TransformerLens, but each entry owns its memory."""
    stored, forward, backward = model.get_caching_hooks(
        names_filter, incl_bwd, device, remove_batch_dim, cache, pos_slice
    )
    for direction, hooks in (("fwd", forward), ("bwd", backward)):
        for name, hook in hooks:
            model.add_hook(name, hook, dir=direction)
    return stored


def _place(model: Network, name: str, hook: Callable) -> str:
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


def _is_processed(model: Network) -> bool:
    return model.cfg.norm == "pre" and all(
        (block.ln1.w == 1).all() and block.attn.W_O.mean(-1).abs().max() < 1e-5
        for block in model.blocks
    )


def _select(model: Network, names: Names) -> list[str]:
    if names is None or callable(names):
        matched = [name for name in model.hook_dict if names is None or names(name)]
        if not matched:
            raise InputError("That filter matches no hook. See model.hook_dict for the names.")
        names = [name for name in matched if not model.how_to_switch_on(name)] or matched
    names = [names] if isinstance(names, str) else list(names)
    for name in (name for name in names if name not in model.hook_dict):
        if model.cfg.attn_only and re.search(_ONLY_WITH_MLPS, str(name)):
            raise InputError(f"This model has no hook {name}. {NO_MLPS}")
        if not model.cfg.is_additive and re.search(_ONLY_FOR_ADDITIVE_TOOLS, str(name)):
            raise InputError(f"There is no hook {name}. {ADDITIVE_TOOLS}")
    selected = check_choices("hook", names, model.hook_dict)
    for name in selected:
        if call := model.how_to_switch_on(name):
            raise InputError(f"{name} is switched off. Call {call} first.")
    return selected
