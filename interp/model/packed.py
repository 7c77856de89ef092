"""The tuned forward pass, for a model with no hooks. It gives the plain pass's logits.

- Rows are packed end to end, so nothing is computed for padding.
- The last layer runs only at the positions that are scored.
- Layer 0 has no norm before it, so it reads a token's units, which are fewer than d_model.
- A wide head attends to its input directly: W_K joins W_Q, and W_V is applied after mixing.
"""

import einops
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.model.layers import Attention
from interp.model.loss import is_scored
from interp.model.passes import is_hooked
from interp.model.transformer import Transformer
from interp.tasks import PAD

# Rows of one size: how many, and their queries and keys. The queries are the last of the keys.
Group = tuple[int, int, int]
_MANY_ROWS = 16


def can_pack(model: Transformer) -> bool:
    return not is_hooked(model) and all(block.attn.concatenates for block in model.blocks)


def packed_logits(
    model: Transformer, tokens: Int[Tensor, "batch pos"]
) -> Float[Tensor, "scored d_out"]:
    """The logits where `is_scored`, for whole teacher-forced rows. Sort the rows by size first."""
    vocab = model.suite.vocab
    is_read = tokens[:, 1:] != PAD
    positions = is_read.nonzero()[:, 1]
    scored = is_scored(vocab, tokens)[is_read].nonzero()[:, 0]
    sizes, counts = (
        each.tolist() for each in is_read.sum(1).unique_consecutive(return_counts=True)
    )

    source = vocab.multi_hot(tokens[:, :-1][is_read]).to(model.cfg.dtype)
    basis: Tensor | None = model.unit_embeddings
    for block in model.blocks:
        is_last = block is model.blocks[-1]
        groups = [(n, k // 2 + 1 if is_last else k, k) for n, k in zip(counts, sizes, strict=True)]
        x = source.index_select(0, scored) if is_last else source
        sharpness = block.attn.sharpness(positions[scored] if is_last else positions)
        resid = _add_attention(block.attn, x, source, basis, groups, sharpness)
        source, basis = block.after_attention(resid), None
    return model.unembed(source)


def _add_attention(
    attn: Attention,
    x: Float[Tensor, "query width"],
    source: Float[Tensor, "key width"],
    basis: Float[Tensor, "width d_model"] | None,
    groups: list[Group],
    sharpness: Float[Tensor, " query"] | float,
) -> Float[Tensor, "query d_model"]:
    """The stream plus attention's output, where the stream is `x @ basis`."""
    W_Q, W_K, W_V = (W if basis is None else basis @ W for W in (attn.W_Q, attn.W_K, attn.W_V))
    n_heads, width, d_head = W_Q.shape
    if isinstance(sharpness, float):
        W_Q, scaled = W_Q * sharpness, x
    else:
        scaled = x * sharpness[:, None]

    if n_heads == 1 and d_head >= width:
        keys = source[:, None]
        z = _attend(_project(scaled, W_Q @ W_K.mT), keys, keys, groups) @ W_V[0]
    else:
        z = _attend(_project(scaled, W_Q), _project(source, W_K), _project(source, W_V), groups)
    return z + x if basis is None else torch.addmm(z, x, basis)


def _project(
    x: Float[Tensor, "token width"], weights: Float[Tensor, "head width d_head"]
) -> Float[Tensor, "token head d_head"]:
    side_by_side = einops.rearrange(weights, "head width d_head -> width (head d_head)")
    return (x @ side_by_side).unflatten(1, (len(weights), -1))


def _attend(
    q: Float[Tensor, "query head d_head"],
    k: Float[Tensor, "key head d_head"],
    v: Float[Tensor, "key head d_head"],
    groups: list[Group],
) -> Float[Tensor, "query width"]:
    longest = max(n_keys for _, _, n_keys in groups)
    future = q.new_full((longest, longest), -torch.inf).triu(1)

    def by_group(packed: Tensor, sizes: list[int]) -> list[Tensor]:
        parts = zip(groups, packed.split(sizes), strict=True)
        return [part.view(n, -1, *part.shape[1:]).transpose(1, 2) for (n, _, _), part in parts]

    queries = by_group(q, [n * size for n, size, _ in groups])
    keys = by_group(k, key_sizes := [n * size for n, _, size in groups])
    values = keys if v is k else by_group(v, key_sizes)
    mixed = []
    for (n, n_queries, n_keys), q, k, v in zip(groups, queries, keys, values, strict=True):
        mask = future[n_keys - n_queries : n_keys, :n_keys]
        mixed.append(_mix(q, k, v, mask).transpose(1, 2).reshape(n * n_queries, -1))
    return torch.cat(mixed) if len(mixed) > 1 else mixed[0]


def _mix(
    q: Float[Tensor, "batch head query d_head"],
    k: Float[Tensor, "batch head key d_head"],
    v: Float[Tensor, "batch head key d_head"],
    mask: Float[Tensor, "query key"],
) -> Float[Tensor, "batch head query d_head"]:
    """On a CPU the fused kernel is very slow in bfloat16, but in float32 it wins on a few rows."""
    if q.dtype == torch.bfloat16 and len(q) >= _MANY_ROWS:
        return (q @ k.mT + mask).softmax(-1) @ v
    with torch.autocast(q.device.type, enabled=False):
        wide = torch.promote_types(q.dtype, torch.float32)
        z = F.scaled_dot_product_attention(
            q.to(wide), k.to(wide), v.to(wide), mask.to(wide), scale=1.0
        )
    return z.to(q.dtype)
