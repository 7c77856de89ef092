"""The tuned forward pass, for a stock model with no hooks. It gives the plain pass's logits.

- Rows are packed end to end, so nothing is computed for padding.
- The last layer runs only at the positions that are scored.
- Unless a norm comes first, layer 0 reads a token's units, which are fewer than d_model.
- A few wide heads attend to their input directly: W_K joins W_Q, and W_V is applied after mixing.
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import einops
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from interp.model.embedding import FourierPosEmbed
from interp.model.layers import GAP_GAIN, Attention, Block
from interp.model.loss import is_scored
from interp.model.positions import gap_scores, rotated
from interp.tasks import PAD

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

# The fields of `Architecture` that this file computes. Add a new one once it does.
PACKED_FIELDS = {
    *("heads", "d_model", "d_mlp", "encoding", "length_scaling", "norm"),
    *("output_projection", "label_basis", "label_gaps"),
}

_MANY_ROWS = 32
# A bfloat16 product compiles a kernel for each new shape, so filler keeps the token counts few.
_NARROW_MULTIPLE = 64


class Group(NamedTuple):
    """Neighbouring rows of one size. A row's queries are the last of its keys."""

    n_rows: int
    n_queries: int
    n_keys: int


def packed_logits(
    model: "Transformer", tokens: Int[Tensor, "batch pos"]
) -> Float[Tensor, "scored d_out"]:
    """The logits where `is_scored`, for whole teacher-forced rows. Sort the rows by size first."""
    stream, n_scored = packed_stream(model, tokens)
    return model.unembed(stream)[:n_scored]


def packed_stream(
    model: "Transformer", tokens: Int[Tensor, "batch pos"]
) -> tuple[Float[Tensor, "scored_and_filler d_model"], int]:
    """What the unembedding reads, and how many of its rows come before the filler."""
    is_read = tokens[:, 1:] != PAD
    is_wanted = is_scored(model.suite.vocab, tokens)
    ids = _with_filler(tokens[:, :-1][is_read])
    positions = _with_filler(is_read.nonzero()[:, 1])
    labels = model.suite.vocab.labels(ids)
    wanted = is_wanted[is_read].nonzero()[:, 0]
    last_groups = _groups(is_wanted, is_read)
    groups = [group._replace(n_queries=group.n_keys) for group in last_groups]

    # While there is a basis, the residual stream is `stream @ basis`.
    basis: Tensor | None
    stream, basis = _embedding_factors(model, ids)
    if model.cfg.norm == "pre":
        # Under autocast the product is narrow, and the stream would stay so.
        stream, basis = (stream @ basis).to(model.cfg.dtype), None
    for block in model.blocks:
        if block is model.blocks[-1]:
            queries = _with_filler(wanted)
            resid = _add_attention(block, stream, basis, positions, labels, last_groups, queries)
        else:
            resid = _add_attention(block, stream, basis, positions, labels, groups)
        stream, basis = block.after_attention(resid), None
    return model._before_unembedding(stream), len(wanted)


def _with_filler(by_token: Int[Tensor, " token"]) -> Int[Tensor, " token_and_filler"]:
    multiple = _NARROW_MULTIPLE if torch.is_autocast_enabled(by_token.device.type) else 1
    return F.pad(by_token, (0, -len(by_token) % multiple))


def _groups(is_query: Bool[Tensor, "batch pos"], is_key: Bool[Tensor, "batch pos"]) -> list[Group]:
    row_shapes = zip(is_query.sum(1).tolist(), is_key.sum(1).tolist(), strict=True)
    return [
        Group(len(list(rows)), n_queries, n_keys)
        for (n_queries, n_keys), rows in itertools.groupby(row_shapes)
    ]


def _embedding_factors(
    model: "Transformer", ids: Int[Tensor, " token"]
) -> tuple[Float[Tensor, "token width"], Float[Tensor, "width d_model"]]:
    """The embeddings are their product. A Fourier basis takes the place of the labels' units."""
    units = model.suite.vocab.multi_hot(ids).to(model.cfg.dtype)
    pos_embed = getattr(model, "pos_embed", None)
    if not isinstance(pos_embed, FourierPosEmbed):
        return units, model._unit_embeddings()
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
    labels: Int[Tensor, " key"],
    groups: list[Group],
    queries: Int[Tensor, " query"] | None = None,
) -> Float[Tensor, "query d_model"]:
    """`stream @ basis` plus attention's output, at the tokens that are `queries` or else at all."""

    def at_queries(by_token: Tensor) -> Tensor:
        return by_token if queries is None else by_token.index_select(0, queries)

    attn = block.attn
    key_input = block.before_attention(stream)
    resid = at_queries(stream)
    query_input = resid if key_input is stream else at_queries(key_input)
    query_positions = at_queries(positions)
    W_Q, W_K, W_V = (W if basis is None else basis @ W for W in (attn.W_Q, attn.W_K, attn.W_V))

    sharpness = attn.sharpness(query_positions)
    biases = None
    if block.cfg.label_gaps:
        W_gap = attn.W_gap if basis is None else basis @ attn.W_gap
        length_factor = attn.sharpness(query_positions[:, None, None]) * attn.attn_scale
        weights = GAP_GAIN * _project(query_input, W_gap) * length_factor
        biases = _gap_biases(weights, labels, groups)
    if isinstance(sharpness, float):
        W_Q = W_Q * sharpness
    else:
        query_input = query_input * sharpness[:, None]

    # With so few dimensions, W_Q @ W_K.mT is no larger than its two factors.
    _, width, d_head = W_Q.shape
    if width <= 2 * d_head and not (attn.rotary_dim or attn.slopes or biases):
        mixed = _attend(_project(query_input, W_Q @ W_K.mT), [key_input], groups)
        z = (mixed.transpose(0, 1) @ W_V).transpose(0, 1)
    else:
        q, k, v = _project(query_input, W_Q), _project(key_input, W_K), _project(key_input, W_V)
        if attn.rotary_dim:
            q = rotated(q, query_positions, attn.rotary_dim)
            k = rotated(k, positions, attn.rotary_dim)
        if attn.slopes:
            biases = _distance_biases(attn, groups, q.dtype)
        z = _attend(q, [k, v], groups, biases)

    out = z.flatten(1)
    if block.cfg.output_projection:
        out = out @ attn.W_O.flatten(0, 1)
    return out + resid if basis is None else torch.addmm(out, resid, basis)


def _distance_biases(
    attn: Attention, groups: list[Group], dtype: torch.dtype
) -> Iterator[Float[Tensor, "1 head query key"]]:
    for group in groups:
        positions = torch.arange(group.n_keys, device=attn.W_Q.device)[None]
        yield attn.distance_bias(positions[:, -group.n_queries :], positions).to(dtype)


def _gap_biases(
    weights: Float[Tensor, "query head feature"], labels: Int[Tensor, " key"], groups: list[Group]
) -> Iterator[Float[Tensor, "row head query key"]]:
    weights_by_group = _split(weights, [group.n_rows * group.n_queries for group in groups])
    labels_by_group = _split(labels, [group.n_rows * group.n_keys for group in groups])
    for group, of_queries, of_keys in zip(groups, weights_by_group, labels_by_group, strict=False):
        by_row = of_keys.view(group.n_rows, -1)
        of_queries = of_queries.unflatten(0, (group.n_rows, -1))
        yield gap_scores(of_queries, by_row[:, -group.n_queries :], by_row)


def _project(
    x: Float[Tensor, "token width"], weights: Float[Tensor, "head width d_head"]
) -> Float[Tensor, "token head d_head"]:
    side_by_side = einops.rearrange(weights, "head width d_head -> width (head d_head)")
    return (x @ side_by_side).unflatten(1, (len(weights), -1))


def _attend(
    queries: Float[Tensor, "query head width"],
    memories: list[Float[Tensor, "key *head width"]],
    groups: list[Group],
    biases: Iterator[Tensor] | None = None,
) -> Float[Tensor, "query head width"]:
    """`memories` is each head's keys and values, or one tensor that serves all heads as both.

    In that case the heads are run as one, which has that many times the queries.
    `biases` gives what is added to each group's scores. Tokens after the last group are filler,
    and attend to nothing.
    """
    key_shape = memories[0].shape[1:]
    # The number of heads if they are run as one, and otherwise 1.
    repeats = queries[0].numel() // key_shape.numel()
    longest = max(group.n_keys for group in groups)
    future = queries.new_full((longest, longest), -torch.inf).triu(1).repeat_interleave(repeats, 0)

    query_counts = [group.n_rows * group.n_queries for group in groups]
    key_counts = [group.n_rows * group.n_keys for group in groups]
    *queries_by_group, filler = _split(queries, query_counts)
    memories_by_group = [_split(memory, key_counts)[:-1] for memory in memories]

    mixed = []
    for group, *parts in zip(groups, queries_by_group, *memories_by_group, strict=True):
        first_query = group.n_keys - group.n_queries
        mask = future[repeats * first_query : repeats * group.n_keys, : group.n_keys]
        if biases is not None:
            mask = mask + next(biases)
        by_row = [part.view(group.n_rows, -1, *key_shape) for part in parts]
        mixed.append(_mix(mask, *by_row).flatten())
    if len(filler):
        mixed.append(filler.flatten())
    return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).view(queries.shape)


def _split(x: Shaped[Tensor, "token ..."], sizes: list[int]) -> tuple[Tensor, ...]:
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
            return _mix(*(tensor.float() for tensor in (mask, q, *memories))).bfloat16()
    if len(memories) == 1:
        return torch.baddbmm(mask, q, memories[0].mT).softmax(-1).bmm(memories[0])
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, *memories))
    if is_narrow:
        return ((q @ k.mT + mask).softmax(-1) @ v).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=1.0).transpose(1, 2)
