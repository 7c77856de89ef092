"""Our own methods, in the form that `score_method` takes. Each gives a size, without its sign."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from interp.analyses.activations.collecting import collect
from interp.analyses.attention.heads import score_heads
from interp.analyses.causal.attribution import logit_attribution
from interp.analyses.causal.circuits import Circuit, find_circuit
from interp.analyses.causal.effects import ablation_effects, patching_effects
from interp.analyses.causal.erasure import erasure_effects
from interp.analyses.probes.api import probe
from interp.digests import digest
from interp.evaluation.scores import item_fields
from interp.model.sites import components
from interp.model.transformer import Transformer
from interp.runs.fingerprints import model_name
from interp.seeds import stream
from interp.tasks import Batch


def ablation(method: str, model: Transformer, batch: Batch) -> pd.Series:
    return _sizes(ablation_effects(model, batch, method=method), "log_prob")


def patching(method: str, model: Transformer, batch: Batch) -> pd.Series:
    """From the same lists under another task."""
    pairs = model.suite.pairs(batch, "task")
    return _sizes(patching_effects(model, pairs, at="every", method=method), "base_log_prob")


def attribution(model: Transformer, batch: Batch) -> pd.Series:
    shares = logit_attribution(model, batch)
    return _sizes(shares[shares["component"].isin(components(model))], "logit")


def attention(model: Transformer, batch: Batch) -> pd.Series:
    """On the next item or the task token, whichever gets more. An MLP has none."""
    scores = score_heads(model, batch, ["next_item", "task_token"])
    return scores.groupby("head")["mean"].max().round(6).reindex(components(model), fill_value=0)


def circuit_search(model: Transformer, batch: Batch) -> Circuit:
    return find_circuit(model, batch, controls=2)


def probing(model: Transformer, batch: Batch, site: str) -> dict[str, float]:
    acts = collect(model, batch, site, "input")
    return {name: probe(acts, name, baselines=[])["accuracy"].item() for name in item_fields(model)}


def erasure(model: Transformer, batch: Batch, site: str) -> dict[str, float]:
    effects = {
        name: erasure_effects(model, batch, site, name, controls=1) for name in item_fields(model)
    }
    return {name: table["drop"].mean() for name, table in effects.items()}


def at_random(model: Transformer, batch: Batch, site: str | None = None) -> pd.Series:
    names = components(model) if site is None else item_fields(model)
    seed = int(digest(model_name(model), batch.tokens), 16)
    return pd.Series(stream(seed, "random ranking").random(len(names)), names)


def _sizes(effects: pd.DataFrame, metric: str) -> pd.Series:
    """As shares of the largest, and rounded, so that float32's noise ranks nothing."""
    sizes = effects[effects["metric"] == metric].groupby("component")["mean"].mean().abs()
    return (sizes / (sizes.max() or 1)).round(6)


Methods = dict[str, Callable[..., Any]]
_FOR_PARTS: Methods = {
    **{name: partial(ablation, name) for name in ("zero", "mean", "resample")},
    **{name: partial(patching, name) for name in ("exact", "gradient", "integrated")},
    "logit_attribution": attribution,
    "attention": attention,
    "find_circuit": circuit_search,
    "random": at_random,
}
_FOR_FEATURES: Methods = {"probe": probing, "erasure": erasure, "random": at_random}
METHODS = {"parts": _FOR_PARTS, "features": _FOR_FEATURES}
