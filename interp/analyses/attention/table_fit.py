"""One layer's heads under one task, as look-up tables over the values of a query and a key."""

from collections.abc import Callable
from dataclasses import dataclass

import einops
import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analyses.attention.terms import TermFit, Terms
from interp.model.running.capture import Captured, capture_chunks, widened
from interp.model.sites import heads as all_heads
from interp.model.transformer import Transformer
from interp.tasks import Batch, Layout, Selection

Scores = Float[Tensor, "batch head query key"]


@dataclass(frozen=True, eq=False)
class HeadTables:
    """All that is needed to work out the heads' attention and logits without the model.

    `scores` is what a term of the query and a term of the key add to a head's score. `logits` is
    what a term of the key adds to the logits, when the head gives that key all its attention.
    `by_position` has what depends on positions alone: length scaling, ALiBi and the causal mask.
    RoPE mixes positions with values, so under it only `logits` means anything.
    """

    heads: list[str]
    query_terms: Terms
    key_terms: Terms
    query_was_seen: Bool[np.ndarray, " query_term"]
    key_was_seen: Bool[np.ndarray, " key_term"]
    scores: Float[np.ndarray, "head query_term key_term"]
    logits: Float[np.ndarray, "head key_term d_out"]
    by_position: Callable[[Scores], Scores]

    def attention_scores(self, layout: Layout) -> Scores:
        """What the tables give for `hook_attn_scores`."""
        by_key_term = self.query_terms.add_up(layout, self.scores.swapaxes(0, 1))
        n_rows, n_positions = layout["pos"].shape
        keys = self.key_terms.design_matrix(layout)
        sums = [
            keys[row * n_positions : (row + 1) * n_positions]
            @ by_key_term[row].reshape(-1, len(self.key_terms)).T
            for row in range(n_rows)
        ]
        axes = "batch key (query head) -> batch head query key"
        scores = einops.rearrange(torch.from_numpy(np.stack(sums)), axes, query=n_positions)
        return self.by_position(scores)

    def direct_logits(
        self, layout: Layout, pattern: Scores
    ) -> Float[Tensor, "batch query head d_out"]:
        """What the tables say that each head adds to the logits, if it attends like this."""
        by_key = torch.from_numpy(self.key_terms.add_up(layout, self.logits.swapaxes(0, 1)))
        return (pattern @ by_key.transpose(1, 2).to(pattern)).transpose(1, 2)


def fit_tables(
    model: Transformer,
    batch: Batch,
    layer: int,
    interactions: tuple[tuple[str, ...], ...] = (),
    chosen: Selection | None = None,
) -> HeadTables:
    """Fit each head's query, key and value as a sum over terms, on a batch of one task."""
    chosen = chosen or Selection.of(model.suite, "predicting")
    attn = model.blocks[layer].attn
    heads = _heads(model, layer)
    query_terms = Terms(model.suite, interactions)
    key_terms = Terms(model.suite, interactions, by_segment=True)
    queries = TermFit(query_terms)
    keys_and_values = TermFit(key_terms)
    gains = []
    hooks = [f"blocks.{layer}.attn.hook_{name}" for name in "qkv"]
    for rows, part, captured in capture_chunks(model, batch, hooks + _scale_hooks(model, layer)):
        q, k, v = (captured[hook][:, :, : len(heads)].numpy() for hook in hooks)
        is_query = chosen.mask(part.layout, rows)
        queries.add(part.layout, is_query, q)
        keys_and_values.add(part.layout, part.layout.mask(), np.stack([k, v], axis=2))
        gains.append(_gain(model, layer, captured, torch.from_numpy(is_query)))

    q = queries.solve().swapaxes(0, 1)  # [head, term, d_head], as k and v are
    k, v = keys_and_values.solve().transpose(1, 2, 0, 3)
    to_logits = torch.cat(gains).mean() * _to_logits(model, layer)
    return HeadTables(
        heads=heads,
        query_terms=query_terms,
        key_terms=key_terms,
        query_was_seen=queries.was_seen,
        key_was_seen=keys_and_values.was_seen,
        scores=q @ k.mT / attn.attn_scale,
        logits=v @ to_logits.float().numpy(),
        by_position=_position_rule(model, layer),
    )


def scores_explained(
    tables: HeadTables, model: Transformer, batch: Batch, layer: int, queries: Selection
) -> Float[np.ndarray, " head"]:
    """R squared of the real scores, each less its query's mean, which softmax ignores."""
    hook = f"blocks.{layer}.attn.hook_attn_scores"
    residual = total = torch.zeros(len(tables.heads), dtype=torch.float64)
    for rows, part, captured in capture_chunks(model, batch, [hook]):
        chosen = torch.from_numpy(queries.mask(part.layout, rows))
        real = captured[hook][:, : len(tables.heads)].transpose(1, 2)[chosen]
        fitted = tables.attention_scores(part.layout).transpose(1, 2)[chosen]
        real = real.masked_fill(real.isinf(), torch.nan)
        residual = residual + _squares_about_mean(real - fitted)
        total = total + _squares_about_mean(real)
    return _r_squared(residual, total)


def logits_explained(
    tables: HeadTables, model: Transformer, batch: Batch, layer: int, queries: Selection
) -> Float[np.ndarray, " head"]:
    """R squared of what each head really adds to the logits, given its real attention."""
    z_hook, pattern_hook = (f"blocks.{layer}.attn.hook_{name}" for name in ("z", "pattern"))
    hooks = [z_hook, pattern_hook, *_scale_hooks(model, layer)]
    to_logits = _to_logits(model, layer)
    n_heads, n_queries = len(tables.heads), 0
    residual = squares = sums = torch.zeros((), dtype=torch.float64)
    for rows, part, captured in capture_chunks(model, batch, hooks):
        chosen = torch.from_numpy(queries.mask(part.layout, rows))
        n_queries += int(chosen.sum())
        z = captured[z_hook][chosen][:, :n_heads]
        gain = _gain(model, layer, captured, chosen)
        real = (torch.einsum("thd,hdu->thu", z, to_logits.to(z)) * gain[:, None]).double()
        fitted = tables.direct_logits(part.layout, captured[pattern_hook][:, :n_heads])[chosen]
        residual = residual + (real - fitted).square().sum((0, 2))
        squares = squares + real.square().sum((0, 2))
        sums = sums + real.sum(0)
    about_the_mean = squares - sums.square().sum(1) / n_queries
    return _r_squared(residual, about_the_mean)


def _squares_about_mean(scores: Float[Tensor, "query head key"]) -> Float[Tensor, " head"]:
    return (scores - scores.nanmean(-1, keepdim=True)).square().nansum((0, 2))


def _r_squared(residual: Tensor, total: Tensor) -> Float[np.ndarray, " head"]:
    """NaN for a head that has no variance to explain."""
    return (1 - residual / total).where(total > 0, torch.nan).numpy()


def _heads(model: Transformer, layer: int) -> list[str]:
    return [name for name in all_heads(model) if name.startswith(f"L{layer}H")]


@torch.no_grad()
def _position_rule(model: Transformer, layer: int) -> Callable[[Scores], Scores]:
    attn = model.blocks[layer].attn
    positions = torch.arange(model.cfg.n_ctx)
    factor = torch.ones(len(positions)) * attn.sharpness(positions) * attn.attn_scale
    slopes = torch.tensor(attn.slopes or (0.0,))[: len(_heads(model, layer)), None, None]

    def by_position(scores: Scores) -> Scores:
        size = scores.shape[-1]
        distances = positions[:size, None] - positions[:size]
        scores = scores * factor[:size, None] - slopes * distances
        return scores.masked_fill(distances < 0, -torch.inf)

    return by_position


def _later_norms(model: Transformer, layer: int) -> list[str]:
    """The norms between a head's output and the logits."""
    if model.cfg.norm == "pre":
        return ["ln_final"]
    names = {module: name for name, module in model.named_modules()}
    return [names[norm] for block in model.blocks[layer:] for norm in block.norms_on_stream]


def _scale_hooks(model: Transformer, layer: int) -> list[str]:
    return [f"{norm}.hook_scale" for norm in _later_norms(model, layer)]


def _gain(
    model: Transformer, layer: int, captured: Captured, chosen: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "token 1"]:
    """What the later norms multiply each chosen token by."""
    gain = torch.ones(int(chosen.sum()), 1)
    for hook in _scale_hooks(model, layer):
        gain = gain / captured[hook][chosen]
    return gain


@torch.no_grad()
def _to_logits(model: Transformer, layer: int) -> Float[Tensor, "head d_head d_out"]:
    """The direct path, but for `_gain`. Each field's mean logit is taken off."""
    rows = widened(model.blocks[layer].attn.W_O[: len(_heads(model, layer))])
    for norm in _later_norms(model, layer):
        rows = (rows - rows.mean(-1, keepdim=True)) * model.get_submodule(norm).w
    fields = model.suite.split_logits(rows @ widened(model.W_U))
    centred = [logits - logits.mean(-1, keepdim=True) for logits in fields.values()]
    return torch.cat(centred, -1).cpu()
