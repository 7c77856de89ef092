"""An equivalent model whose layers all have the same heads, as TransformerLens's tools assume."""

from torch import nn

from interp.errors import InputError
from interp.model.copying import Model, copy_without_hooks
from interp.network.attention import pad_to
from interp.network.network import require_stock
from interp.network.points import is_hooked


def with_uniform_heads(model: Model) -> Model:
    if is_hooked(model):
        raise InputError(
            "The copy would lose this model's hooks. Make it first, and hook the copy."
        )
    require_stock(model, "with_uniform_heads", ["attn"])
    twin = copy_without_hooks(model)
    layers = [block.attn for block in twin.blocks]
    n_heads = max(attn.n_heads for attn in layers)
    d_model, d_head = twin.cfg.d_model, max(attn.W_Q.shape[-1] for attn in layers)
    twin.cfg.d_head = d_head

    shapes = dict.fromkeys(["W_Q", "W_K", "W_V"], (n_heads, d_model, d_head))
    shapes["W_O"] = (n_heads, d_head, d_model)
    for layer, attn in enumerate(layers):
        twin.padding_heads += [f"L{layer}H{head}" for head in range(attn.n_heads, n_heads)]
        attn.n_padding_heads += n_heads - attn.n_heads
        if attn.slopes:
            added_slopes = (0.0,) * (n_heads - attn.n_heads)
            attn.slopes += added_slopes
            twin.blueprint.settings[f"blocks.{layer}.attn"]["slopes"] += added_slopes
        for name, shape in shapes.items():
            weights = getattr(attn, name)
            padded = pad_to(weights.detach(), shape)
            if isinstance(weights, nn.Parameter):
                padded = nn.Parameter(padded, weights.requires_grad)
            setattr(attn, name, padded)
            twin.blueprint.shapes[f"blocks.{layer}.attn.{name}"] = padded.shape
    return twin
