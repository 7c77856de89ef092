"""Places in a model, by name: "L1H2", "L1H2.q", "L0MLP", or any hook."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from interp.errors import check_choices
from interp.model.transformer import Transformer

SiteNames = str | Iterable[str]


@dataclass(frozen=True)
class Site:
    """A hook, or one head's slice of it."""

    name: str
    hook: str
    head: int | None = None

    @property
    def layer(self) -> int:
        """-1 for the embeddings."""
        return int(self.hook.split(".")[1]) if self.hook.startswith("blocks.") else -1


def heads(model: Transformer) -> list[str]:
    """Every head's name, without the padding of `with_uniform_heads`."""
    return [name for name in model.all_head_labels() if name not in model.padding_heads]


def components(model: Transformer) -> list[str]:
    """Every head and MLP, in the order that they run."""
    return [
        name
        for layer, count in enumerate(model.cfg.heads)
        for name in (*(f"L{layer}H{head}" for head in range(count)), f"L{layer}MLP")
    ]


def find_heads(model: Transformer, names: SiteNames) -> list[Site]:
    return [_site(name) for name in check_choices("head", names, heads(model))]


def find_components(model: Transformer, names: SiteNames) -> list[Site]:
    return [_site(name) for name in check_choices("head or MLP", names, components(model))]


def find_sites(model: Transformer, names: SiteNames) -> list[Site]:
    inputs = [f"{head}.{part}" for head in heads(model) for part in "qkv"]
    known = [*components(model), *model.hook_dict, *inputs]
    sites = [_site(name) for name in check_choices("site", names, known)]
    model.select_hooks([site.hook for site in sites])
    return sites


def is_attention_map(hook: str) -> bool:
    """Whether a hook is [batch, head, query, key], where all others are [batch, pos, ...]."""
    return hook.endswith(("hook_pattern", "hook_attn_scores"))


def _site(name: str) -> Site:
    if head := re.fullmatch(r"L(\d+)H(\d+)(?:\.([qkv]))?", name):
        return Site(name, f"blocks.{head[1]}.attn.hook_{head[3] or 'z'}", int(head[2]))
    if mlp := re.fullmatch(r"L(\d+)MLP", name):
        return Site(name, f"blocks.{mlp[1]}.hook_mlp_out")
    return Site(name, name)
