"""Tools for writing weights down, in a model without norms whose directions have names."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.model.architecture import Architecture
from interp.model.layers import Attention
from interp.model.sites import components
from interp.model.transformer import Transformer
from interp.seeds import torch_stream
from interp.tasks import Suite
from interp.tasks.vocabulary import Vocabulary

Directions = Float[Tensor, "_ d_model"]

# The gap in attention score between the best key and the next, and in logit between values.
MARGIN = 20.0
_READERS = ("W_Q", "W_K", "W_V", "W_in", "W_U")
_OFF_THE_STREAM = ("b_in", "b_U")


class UnitDirections:
    """A direction for each unit of a token. Every token has a 1 along `one`."""

    def __init__(self, vocab: Vocabulary, directions: Directions) -> None:
        self.all = directions
        kinds = directions[vocab.fields["kind"]]
        self.eos, self.item, self.one = kinds[vocab.eos_kind], kinds[vocab.item_kind], kinds.sum(0)
        self.tasks = kinds[: vocab.eos_kind]


def width_for(sizes: dict[Any, int], heads: Iterable[int]) -> int:
    """The least width that holds all, and that each layer's heads divide."""
    multiple = math.lcm(*heads)
    return multiple * math.ceil(sum(sizes.values()) / multiple)


def named_directions(sizes: dict[Any, int], width: int) -> dict[Any, Directions]:
    """For each name, that many rows of the identity."""
    rows = torch.eye(sum(sizes.values()), width, dtype=torch.float64)
    return dict(zip(sizes, rows.split(list(sizes.values())), strict=True))


def blank_model(suite: Suite, architecture: Architecture, name: str) -> Transformer:
    """All zeros, in float64 until `rotate_and_shuffle` is done with it."""
    model = Transformer(suite, architecture).double().eval()
    model.cfg.model_name = name
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model


def embed_units(model: Transformer, token: UnitDirections) -> None:
    fields = model.suite.vocab.fields
    model.embed.W_item.add_(token.all[: fields["label"].start])
    model.embed.W_task.add_(torch.vstack([token.tasks, token.eos]))
    model.embed.b_item.add_(token.item)
    if model.architecture.has_labels:
        model.pos_embed.W_pos.add_(token.all[fields["label"]])


def write_head(attn: Attention, head: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """Each row is a direction that the head reads or writes. Its scores are q·k, unscaled."""
    for weights, reads in ((attn.W_Q, q * attn.attn_scale), (attn.W_K, k), (attn.W_V, v)):
        weights[head, :, : len(reads)] = reads.T
    attn.W_O[head, : len(out)] = out


def copy_the_task(attn: Attention, head: int, token: UnitDirections, writes: Directions) -> None:
    """Attend to the task token, and write that task's row of `writes` at every position."""
    # Twice the usual margin, because later layers multiply any leak.
    query, key = 2 * MARGIN * token.one[None], token.tasks.sum(0, keepdim=True)
    write_head(attn, head, query, key, token.tasks, writes)


@torch.no_grad()
def rotate_and_shuffle(model: Transformer, seed: int, shuffle: bool = True) -> dict[str, str]:
    """Rotate the stream and shuffle each layer's heads, in place. Gives each part's new name."""
    rng, width = torch_stream(seed, "disguise"), model.cfg.d_model
    rotation = torch.linalg.qr(torch.randn(width, width, generator=rng, dtype=torch.float64)).Q
    for name, weight in model.named_parameters():
        if name.endswith(_READERS):
            weight.copy_(rotation.T @ weight)
        elif not name.endswith(_OFF_THE_STREAM):
            weight.copy_(weight @ rotation)

    names = {part: part for part in components(model)}
    for layer, block in enumerate(model.blocks if shuffle else ()):
        order = torch.randperm(block.attn.n_heads, generator=rng)
        for weight in block.attn.parameters():
            weight.copy_(weight[order])
        names |= {f"L{layer}H{old}": f"L{layer}H{new}" for new, old in enumerate(order.tolist())}
    model.float()
    return names
