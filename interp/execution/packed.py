"""The tuned forward pass, for a stock model with no hooks. It gives the plain pass's logits.

- Rows are packed end to end, so nothing is computed for padding.
- The last layer runs only at the positions that are scored.
- Unless a norm comes first, layer 0 reads a token's units, which are fewer than d_model.
- A few wide heads attend to their input directly: W_K joins W_Q, and W_V is applied after mixing.
"""

import itertools

import einops
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.network.embedding import FourierPosEmbed
from interp.network.layers import Block
from interp.network.loss import is_scored
from interp.network.network import Network
from interp.network.positions import rotated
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

    basis: Tensor | None
    source, basis = _embedding_factors(model, ids)
    if model.cfg.norm == "pre":
        # Under autocast the product is narrow, and the stream would stay so.
        source, basis = (source @ basis).to(model.cfg.dtype), None
    for block in model.blocks:
        queries, sizes = (scored, last_groups) if block is model.blocks[-1] else (None, groups)
        resid = _add_attention(block, source, basis, positions, queries, sizes)
        source, basis = block.after_attention(resid), None
    return model.before_unembedding(source), len(wanted)


def _embedding_factors(
    model: Network, ids: Int[Tensor, " token"]
) -> tuple[Float[Tensor, "token width"], Float[Tensor, "width d_model"]]:
    """The embeddings are their product. A Fourier basis takes the place of the labels' units."""
    units = model.suite.vocab.multi_hot(ids).to(model.cfg.dtype)
    pos_embed = getattr(model, "pos_embed", None)
    if not isinstance(pos_embed, FourierPosEmbed):
        return units, model.unit_embeddings
    labels, rows = model.suite.vocab.fields["label"], model.embed.by_unit()
    features, kinds = slice(labels.start), slice(labels.stop, None)
    waves_and_bias = units[:, labels] @ F.pad(pos_embed.basis, (0, 1), value=1.0)
    return (
        torch.cat([units[:, features], units[:, kinds], waves_and_bias], dim=1),
        torch.cat([rows[features], rows[kinds], pos_embed.W_waves, pos_embed.b_pos[None]]),
    )


def _add_attention(
    block: Block,
    stream: Float[Tensor, "key width"],
    basis: Float[Tensor, "width d_model"] | None,
    positions: Int[Tensor, " key"],
    queries: Int[Tensor, " query"] | None,
    groups: list[Group],
) -> Float[Tensor, "query d_model"]:
    """`stream @ basis` plus attention's output, at the tokens that are `queries` or else at all."""

    def at_queries(by_token: Tensor) -> Tensor:
        return by_token if queries is None else by_token.index_select(0, queries)

    attn, source, resid = block.attn, block.before_attention(stream), at_queries(stream)
    x = resid if source is stream else at_queries(source)
    W_Q, W_K, W_V = (W if basis is None else basis @ W for W in (attn.W_Q, attn.W_K, attn.W_V))
    _, width, d_head = W_Q.shape
    sharpness = attn.sharpness(at_queries(positions))
    if isinstance(sharpness, float):
        W_Q = W_Q * sharpness
    else:
        x = x * sharpness[:, None]

    # With so few dimensions, W_Q @ W_K.mT is no larger than its two factors.
    if width <= 2 * d_head and not (attn.rotary_dim or attn.slopes):
        mixed = _attend(_project(x, W_Q @ W_K.mT), [source], groups)
        z = (mixed.transpose(0, 1) @ W_V).transpose(0, 1)
    else:
        q, k, v = _project(x, W_Q), _project(source, W_K), _project(source, W_V)
        if attn.rotary_dim:
            q = rotated(q, at_queries(positions), attn.rotary_dim)
            k = rotated(k, positions, attn.rotary_dim)
        places = torch.arange(max(size for _, _, size in groups), device=q.device)[None]
        z = _attend(q, [k, v], groups, attn.distance_bias(places, places) if attn.slopes else None)

    out = z.flatten(1) @ attn.W_O.flatten(0, 1) if block.cfg.output_projection else z.flatten(1)
    return out + resid if basis is None else torch.addmm(out, resid, basis)


def _project(
    x: Float[Tensor, "token width"], weights: Float[Tensor, "head width d_head"]
) -> Float[Tensor, "token head d_head"]:
    side_by_side = einops.rearrange(weights, "head width d_head -> width (head d_head)")
    return (x @ side_by_side).unflatten(1, (len(weights), -1))


def _attend(
    queries: Float[Tensor, "query head width"],
    memories: list[Float[Tensor, "key *head width"]],
    groups: list[Group],
    bias: Float[Tensor, "1 head longest longest"] | None = None,
) -> Float[Tensor, "query head width"]:
    """`memories` is each head's keys and values, or one tensor that serves all heads as both.

    In that case the heads are run as one, which has that many times the queries.
    Tokens after the last group are filler, and attend to nothing.
    """
    shape = memories[0].shape[1:]
    repeats, longest = queries[0].numel() // shape.numel(), max(size for _, _, size in groups)
    future = queries.new_full((longest, longest), -torch.inf).triu(1).repeat_interleave(repeats, 0)
    if bias is not None:
        future = future + bias.to(future.dtype)
    *own, filler = _split(queries, [n * size for n, size, _ in groups])
    parts = [own, *(_split(each, [n * size for n, _, size in groups])[:-1] for each in memories)]
    mixed = []
    for (n, n_queries, n_keys), *packed in zip(groups, *parts, strict=True):
        mask = future[..., repeats * (n_keys - n_queries) : repeats * n_keys, :n_keys]
        mixed.append(_mix(mask, *(each.view(n, -1, *shape) for each in packed)).flatten())
    mixed += [filler.flatten()] if len(filler) else []
    return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).view(queries.shape)


def _split(x: Float[Tensor, "token ..."], sizes: list[int]) -> tuple[Tensor, ...]:
    """Parts of these sizes, and then what is left."""
    return x.split([*sizes, len(x) - sum(sizes)])


def _mix(
    mask: Float[Tensor, "... query key"],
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
