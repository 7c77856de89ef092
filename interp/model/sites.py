"""Places in a model, by name: "L1H2", "L1H2.q", "L0MLP", or any hook, with its tensor's axes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from interp.errors import InputError, check_choices, is_collection

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

SiteNames = str | Iterable[str]

_PER_HEAD = (
    *("hook_q", "hook_k", "hook_v", "hook_z", "hook_result"),
    *("hook_rot_q", "hook_rot_k", "hook_gap_weights", "hook_attn_in", "_input"),
)


@dataclass(frozen=True)
class Site:
    """A hook, or one head's slice of it."""

    name: str
    hook: str
    head: int | None = None

    @property
    def layer(self) -> int:
        """-1 outside the blocks."""
        return layer_of(self.hook)


def layer_of(hook: str) -> int:
    """-1 outside the blocks: for the embeddings and the final norm."""
    return int(hook.split(".")[1]) if hook.startswith("blocks.") else -1


def is_attention_map(hook: str) -> bool:
    """Whether a hook is [batch, head, query, key], where all others are [batch, pos, ...]."""
    return hook.endswith(("hook_pattern", "hook_attn_scores"))


def has_head_axis(hook: str) -> bool:
    return is_attention_map(hook) or hook.endswith(_PER_HEAD)


def position_axis(hook: str) -> int:
    """Where a hook's tensor has its positions (its queries, for attention), from the end."""
    return -3 if hook.removesuffix("_grad").endswith(_PER_HEAD) else -2


def positions_first(hook: str, activation: Tensor) -> Tensor:
    """[batch, pos, ...] for any hook. It is its own inverse."""
    return activation.transpose(1, 2) if is_attention_map(hook) else activation


def heads(model: "Transformer") -> list[str]:
    """Every head's name, without the padding of `with_uniform_heads`."""
    _check_is_ours(model)
    return [name for name in model.all_head_labels() if name not in model.padding_heads]


def components(model: "Transformer") -> list[str]:
    """Every head and MLP, in the order that they run."""
    real, names = heads(model), []
    for layer in range(len(model.blocks)):
        names += [head for head in real if head.startswith(f"L{layer}H")]
        if not model.cfg.attn_only:
            names.append(f"L{layer}MLP")
    return names


def find_heads(model: "Transformer", names: SiteNames) -> list[Site]:
    return [_site(name) for name in check_choices("head", names, heads(model))]


def find_components(model: "Transformer", names: SiteNames) -> list[Site]:
    names = list(names) if is_collection(names) else [str(names)]
    for name in names:
        # The nearest head, which the usual error would suggest, is another experiment.
        if re.fullmatch(r"L\d+H\d+\.[qkv]|(.+\.)?hook_\w+", str(name)):
            raise InputError(f"{name!r} is not a head or an MLP. Change it with interp.edit.")
    return [_site(name) for name in check_choices("head or MLP", names, components(model))]


def find_sites(model: "Transformer", names: SiteNames) -> list[Site]:
    _check_is_ours(model)
    model._refresh_hook_points()
    inputs = [f"{head}.{part}" for head in heads(model) for part in "qkv"]
    known = [*components(model), *model.hook_dict, *inputs]
    sites = [_site(name) for name in check_choices("site", names, known)]
    model.select_hooks([site.hook for site in sites])
    return sites


def _check_is_ours(model: object) -> None:
    if not hasattr(model, "suite"):
        raise InputError(
            f"Pass a model from interp.load, not a {type(model).__name__}. For a language model, "
            "use interp.collect_text, and its own hooks to intervene."
        )


def _site(name: str) -> Site:
    if head := re.fullmatch(r"L(\d+)H(\d+)(?:\.([qkv]))?", name):
        return Site(name, f"blocks.{head[1]}.attn.hook_{head[3] or 'z'}", int(head[2]))
    if mlp := re.fullmatch(r"L(\d+)MLP", name):
        return Site(name, f"blocks.{mlp[1]}.hook_mlp_out")
    return Site(name, name)
