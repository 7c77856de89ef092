"""Our own methods, in the form that `score_method` takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from interp.analyses.activations.collecting import collect
from interp.analyses.attention.heads import score_heads
from interp.analyses.causal import searches
from interp.analyses.causal.attribution import logit_attribution
from interp.analyses.causal.circuits import find_circuit
from interp.analyses.causal.effects import ablation_effects, patching_effects
from interp.analyses.causal.erasure import erase
from interp.analyses.probes.api import probe
from interp.digests import digest
from interp.evaluation.scores import item_fields
from interp.model.sites import components
from interp.model.transformer import Transformer
from interp.seeds import stream
from interp.tasks import Batch
from interp.tasks.relations import EVERYTHING

# What a method gives a number for, on each track.
TRACKS = {"parts": components, "edges": lambda model: model.edges, "features": item_fields}
_WHOLE_HEADS: dict[str, Any] = {"relations": EVERYTHING, "search_fraction": 0.5, "controls": 2}


def ablation(method: str, model: Transformer, batch: Batch) -> pd.Series:
    reference = None if method == "zero" else batch
    return _by_part(ablation_effects(model, batch, method=method, reference=reference), "log_prob")


def patching(model: Transformer, batch: Batch, **options: Any) -> pd.Series:
    effects = patching_effects(model, searches.other_lists(batch), at="every", **options)
    return _by_part(effects, "log_prob_diff")


def attribution(model: Transformer, batch: Batch) -> pd.Series:
    shares = logit_attribution(model, batch)
    return _by_part(shares[shares["component"].isin(components(model))], "logit")


def attention(model: Transformer, batch: Batch) -> pd.Series:
    """On the next item or the task token, whichever gets more. An MLP has none."""
    scores = score_heads(model, batch, ["next_item", "task_token"])
    return sizes(scores.groupby("head")["mean"].max().reindex(components(model), fill_value=0))


def probing(model: Transformer, batch: Batch, site: str) -> dict[str, float]:
    acts = collect(model, batch, site, "input")
    return {name: probe(acts, name, baselines=[])["accuracy"].item() for name in item_fields(model)}


def erasure(model: Transformer, batch: Batch, site: str) -> dict[str, float]:
    acts, wrong_steps = collect(model, batch, site, "input"), {}
    for name in item_fields(model):
        with erase(model, acts, name):
            wrong_steps[name] = 1 - searches.right_steps(model, batch[:32]).item()
    return wrong_steps


def at_random(track: str, model: Transformer, batch: Batch, *site: str) -> dict[str, float]:
    """Seeded by the tokens, which are the same on every machine. A rotated weight is not."""
    rng = stream(int(digest(batch.tokens), 16), "random ranking")
    return {name: rng.random() for name in TRACKS[track](model)}


def sizes(effects: pd.Series | dict[str, float]) -> pd.Series:
    """Unsigned, as shares of the largest, and rounded, so that float32's noise ranks nothing."""
    unsigned = pd.Series(effects).abs()
    return (unsigned / (unsigned.max() or 1)).round(4)


def _by_part(effects: pd.DataFrame, metric: str) -> pd.Series:
    return sizes(effects[effects["metric"] == metric].groupby("component")["mean"].mean())


METHODS: dict[str, dict[str, Callable[..., Any]]] = {
    "parts": {
        "pair_pruning": lambda *given: sizes(searches.pair_pruning(*given)),
        "find_circuit": partial(find_circuit, **_WHOLE_HEADS),
        **{name: partial(ablation, name) for name in ("zero", "mean", "resample")},
        **{name: partial(patching, method=name) for name in ("exact", "gradient")},
        "integrated": partial(patching, method="integrated", along="input"),
        "logit_attribution": attribution,
        "attention": attention,
        "random": partial(at_random, "parts"),
    },
    "edges": {
        "acdc": lambda *given: sizes(searches.acdc(*given)),
        "edge_attribution": lambda *given: sizes(searches.edge_attribution(*given)),
        "integrated": lambda *given: sizes(searches.edge_attribution(*given, steps=8)),
        "random": partial(at_random, "edges"),
    },
    "features": {"probe": probing, "erasure": erasure, "random": partial(at_random, "features")},
}
