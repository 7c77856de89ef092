"""An equivalent model whose layers all have the same heads, as TransformerLens's tools assume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor, nn

from interp.errors import InputError
from interp.model.passes import is_hooked

if TYPE_CHECKING:
    from interp.model.transformer import Transformer


def with_uniform_heads(model: Transformer) -> Transformer:
    """A copy with the same logits, zero-padded to the largest head count and head size.

    `padding_heads` lists the heads that were added. Their patterns mean nothing.
    """
    if is_hooked(model):
        raise InputError(
            "The copy would lose this model's hooks. Make it first, and hook the copy."
        )
    twin = model.copy()
    pad_heads(twin)
    return twin


def pad_heads(model: Transformer) -> None:
    cfg = model.cfg
    cfg.d_head = cfg.d_model // min(cfg.heads)
    model.padding_heads = [
        f"L{layer}H{head}"
        for layer, count in enumerate(cfg.heads)
        for head in range(count, cfg.n_heads)
    ]
    for block in model.blocks:
        for name in ("W_Q", "W_K", "W_V"):
            padded = pad_to(getattr(block.attn, name), (cfg.n_heads, cfg.d_model, cfg.d_head))
            setattr(block.attn, name, nn.Parameter(padded.detach()))
        block.attn.W_O = pad_to(block.attn.W_O, (cfg.n_heads, cfg.d_head, cfg.d_model))


def pad_to(weights: Tensor, shape: Sequence[int]) -> Tensor:
    missing = [size - has for size, has in zip(shape, weights.shape, strict=True)]
    return F.pad(weights, [amount for count in reversed(missing) for amount in (0, count)])
