"""The tuned forward pass, for a stock model with no hooks. It gives the plain pass's logits.

- Rows are packed end to end, so nothing is computed for padding.
- The last layer runs only at the positions that are scored.
- Layer 0 has no norm before it, so it reads a token's units, which are fewer than d_model.
- A few wide heads attend to their input directly: W_K joins W_Q, and W_V is applied after mixing.
"""

import itertools

import einops
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.network.attention import Attention
from interp.network.loss import is_scored
from interp.network.network import Network
from interp.tasks import PAD

# Rows of one size: how many, and their queries and keys. The queries are the last of the keys.
Group = tuple[int, int, int]
_MANY_ROWS = 32
# A bfloat16 product compiles a kernel for each new shape, so filler keeps the token counts few.
_NARROW_MULTIPLE = 64


def packed_logits(
    model: Network, tokens: Int[Tensor, "batch pos"]
) -> Float[Tensor, "scored d_out"]:
    """The logits where `is_scored`, for whole teacher-forced rows. Sort the rows by size first."""
    stream, n_scored = packed_stream(model, tokens)
    return model.unembed(stream)[:n_scored]


def packed_stream(
    model: Network, tokens: Int[Tensor, "batch pos"]
) -> tuple[Float[Tensor, "scored_and_filler d_model"], int]:
    """What the unembedding reads, and how many of its rows come before the filler."""
    vocab = model.suite.vocab
    is_read = tokens[:, 1:] != PAD
    is_wanted = is_scored(vocab, tokens)
    wanted = is_wanted[is_read].nonzero()[:, 0]
    multiple = _NARROW_MULTIPLE if torch.is_autocast_enabled(tokens.device.type) else 1
    ids, positions, scored = (
        F.pad(each, (0, -len(each) % multiple))
        for each in (tokens[:, :-1][is_read], is_read.nonzero()[:, 1], wanted)
    )
    shapes = zip(is_wanted.sum(1).tolist(), is_read.sum(1).tolist(), strict=True)
    last_groups = [(len(list(rows)), *shape) for shape, rows in itertools.groupby(shapes)]
    groups = [(n_rows, n_keys, n_keys) for n_rows, _, n_keys in last_groups]

    source = vocab.multi_hot(ids).to(model.cfg.dtype)
    basis: Tensor | None = model.unit_embeddings
    for block in model.blocks:
        is_last = block is model.blocks[-1]
        x = source.index_select(0, scored) if is_last else source
        sharpness = block.attn.sharpness(positions[scored] if is_last else positions)
        sizes = last_groups if is_last else groups
        resid = _add_attention(block.attn, x, source, basis, sizes, sharpness)
        source, basis = block.after_attention(resid), None
    return source, len(wanted)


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
    _, width, d_head = W_Q.shape
    if isinstance(sharpness, float):
        W_Q, scaled = W_Q * sharpness, x
    else:
        scaled = x * sharpness[:, None]

    if width <= 2 * d_head:  # then W_Q @ W_K.mT is no larger than its two factors
        mixed = _attend(_project(scaled, W_Q @ W_K.mT), [source], groups)
        z = (mixed.transpose(0, 1) @ W_V).transpose(0, 1)
    else:
        z = _attend(_project(scaled, W_Q), [_project(source, W) for W in (W_K, W_V)], groups)
    return z.flatten(1) + x if basis is None else torch.addmm(z.flatten(1), x, basis)


def _project(
    x: Float[Tensor, "token width"], weights: Float[Tensor, "head width d_head"]
) -> Float[Tensor, "token head d_head"]:
    side_by_side = einops.rearrange(weights, "head width d_head -> width (head d_head)")
    return (x @ side_by_side).unflatten(1, (len(weights), -1))


def _attend(
    queries: Float[Tensor, "query head width"],
    memories: list[Float[Tensor, "key *head width"]],
    groups: list[Group],
) -> Float[Tensor, "query head width"]:
    """`memories` is each head's keys and values, or one tensor that serves all heads as both.

    In that case the heads are run as one, which has that many times the queries.
    Tokens after the last group are filler, and attend to nothing.
    """
    shape = memories[0].shape[1:]
    repeats, longest = queries[0].numel() // shape.numel(), max(size for _, _, size in groups)
    future = queries.new_full((longest, longest), -torch.inf).triu(1).repeat_interleave(repeats, 0)
    *own, filler = _split(queries, [n * size for n, size, _ in groups])
    parts = [own, *(_split(each, [n * size for n, _, size in groups])[:-1] for each in memories)]
    mixed = []
    for (n, n_queries, n_keys), *packed in zip(groups, *parts, strict=True):
        mask = future[repeats * (n_keys - n_queries) : repeats * n_keys, :n_keys]
        mixed.append(_mix(mask, *(each.view(n, -1, *shape) for each in packed)).flatten())
    mixed += [filler.flatten()] if len(filler) else []
    return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).view(queries.shape)


def _split(x: Float[Tensor, "token ..."], sizes: list[int]) -> tuple[Tensor, ...]:
    """Parts of these sizes, and then what is left."""
    return x.split([*sizes, len(x) - sum(sizes)])


def _mix(
    mask: Float[Tensor, "query key"],
    q: Float[Tensor, "batch query *head width"],
    *memories: Float[Tensor, "batch key *head width"],
) -> Float[Tensor, "batch query *head width"]:
    """On a CPU, bfloat16 pays only on many rows, and the fused kernel is very slow in it."""
    is_narrow = q.dtype == torch.bfloat16
    if is_narrow and len(q) < _MANY_ROWS:
        with torch.autocast(q.device.type, enabled=False):
            return _mix(*(each.float() for each in (mask, q, *memories))).bfloat16()
    if len(memories) == 1:
        return torch.baddbmm(mask, q, memories[0].mT).softmax(-1).bmm(memories[0])
    q, k, v = (each.transpose(1, 2) for each in (q, *memories))
    if is_narrow:
        return ((q @ k.mT + mask).softmax(-1) @ v).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=1.0).transpose(1, 2)
