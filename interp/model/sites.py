"""Places in a model, by name: "L1H2", "L1H2.q", "L0MLP", or any hook, with its tensor's axes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor, nn

from interp.digests import digest
from interp.errors import InputError, check_choices

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

SiteNames = str | Iterable[str]

_MOST_UNITS_NAMED = 8
_PER_HEAD = (
    *("hook_q", "hook_k", "hook_v", "hook_z", "hook_result"),
    *("hook_rot_q", "hook_rot_k", "hook_gap_weights", "hook_attn_in", "_input"),
)


@dataclass(frozen=True)
class Site:
    """A hook, or one head's slice of it. `units` are some of its coordinates, flattened."""

    name: str
    hook: str
    head: int | None = None
    units: tuple[int, ...] | None = None

    @property
    def label(self) -> str:
        """What results call it."""
        if self.units is None:
            return self.name
        if len(self.units) > _MOST_UNITS_NAMED:
            return f"{len(self.units)} units ({digest(repr(self.units), size=6)}) of {self.name}"
        return f"{self.name}[{', '.join(map(str, self.units))}]"

    @property
    def layer(self) -> int:
        """-1 outside the blocks."""
        return layer_of(self.hook)


EMBED = Site("embed", "blocks.0.hook_resid_pre")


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
    check_is_ours(model)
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
    return [_site(name) for name in check_choices("head or MLP", names, components(model))]


def find_sites(model: "Transformer", names: SiteNames) -> list[Site]:
    check_is_ours(model)
    model._refresh_hook_points()
    parts = [*"qkv", "gap"] if model.cfg.label_gaps else "qkv"
    inputs = [f"{head}.{part}" for head in heads(model) for part in parts]
    known = [*components(model), *model.hook_dict, *inputs]
    sites = [_site(name) for name in check_choices("site", names, known)]
    model.select_hooks([site.hook for site in sites])
    return sites


def with_gap_weights(model: "Transformer", sites: Iterable[Site]) -> list[Site]:
    """With label gaps, a head's whole query is `hook_q` and `hook_gap_weights` together."""
    whole = []
    for site in sites:
        whole.append(site)
        if model.cfg.label_gaps and site.name.endswith(".q") and site.units is None:
            whole.append(replace(site, hook=f"blocks.{site.layer}.attn.hook_gap_weights"))
    return whole


def senders(model: "Transformer") -> dict[str, Site]:
    """Where an edge can begin, in the order that they run."""
    return {"embed": EMBED} | {name: _site(name) for name in components(model)}


def receivers(model: "Transformer") -> dict[str, Site]:
    """Where an edge can end, in the order that they run."""
    found = {}
    for site in map(_site, components(model)):
        if site.head is None:
            found[site.name] = Site(site.name, f"blocks.{site.layer}.mlp.hook_pre")
        else:
            found |= {f"{site.name}.{part}": _site(f"{site.name}.{part}") for part in "qkv"}
    # Under pre-norm the final norm comes after this hook, so it too is recomputed.
    return found | {"logits": Site("logits", f"blocks.{len(model.blocks) - 1}.hook_resid_post")}


def depth(site: Site) -> int:
    """Of a sender or a receiver. A layer has three steps: heads, the MLP, the stream after them."""
    if site is EMBED:
        return -1
    if site.name == "logits":
        return 3 * site.layer + 2
    return 3 * site.layer + (1 if "mlp" in site.hook else 0)


def edges(model: "Transformer") -> list[str]:
    """Each sender's edge to each later receiver, by receiver."""
    sending = senders(model).values()
    return [
        f"{sender.name}->{receiver.name}"
        for receiver in receivers(model).values()
        for sender in sending
        if depth(sender) < depth(receiver)
    ]


def check_is_ours(model: object) -> None:
    if not (isinstance(model, nn.Module) and hasattr(model, "suite")):
        raise InputError(
            f"Pass a model from interp.load, not a {type(model).__name__}. For a language model, "
            "use interp.collect_text, and its own hooks to intervene."
        )


def _site(name: str) -> Site:
    if head := re.fullmatch(r"L(\d+)H(\d+)(?:\.([qkv]|gap))?", name):
        part = "gap_weights" if head[3] == "gap" else head[3] or "z"
        return Site(name, f"blocks.{head[1]}.attn.hook_{part}", int(head[2]))
    if mlp := re.fullmatch(r"L(\d+)MLP", name):
        return Site(name, f"blocks.{mlp[1]}.hook_mlp_out")
    return Site(name, name)
