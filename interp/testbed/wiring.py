"""What writing a model down and grafting onto one have in common. Neither has norms."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.model.architecture import Architecture
from interp.model.layers import Attention
from interp.model.sites import components
from interp.model.transformer import Transformer
from interp.seeds import torch_stream
from interp.tasks import Suite

Dimensions = Float[Tensor, "_ d_model"]

_READERS = ("W_Q", "W_K", "W_V", "W_in", "W_U")
_OFF_THE_STREAM = ("b_in", "b_U")


def blank_model(suite: Suite, architecture: Architecture, name: str) -> Transformer:
    """All zeros, in float64 until `rotate_and_shuffle` is done with it."""
    model = Transformer(suite, architecture).double().eval()
    model.cfg.model_name = name
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model


def named_dimensions(width: int, sizes: Sequence[int]) -> list[Dimensions]:
    """Rows of the identity, in parts of these sizes."""
    return list(torch.eye(width, dtype=torch.float64)[: sum(sizes)].split(list(sizes)))


def add_decoy(
    attn: Attention, head: int, reads: Dimensions, junk: Dimensions, rng: torch.Generator
) -> None:
    """A head with random weights, which writes where nothing reads."""
    for weights in (attn.W_Q, attn.W_K, attn.W_V):
        drawn = torch.randn(len(reads), weights.shape[-1], generator=rng, dtype=torch.float64)
        weights[head] = reads.T @ drawn / 3
    attn.W_O[head, : len(junk)] = junk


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
