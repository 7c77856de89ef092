"""What ablating or patching each component does to the answer."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch

from interp.errors import InputError, check_choices
from interp.evaluation import evaluate, summarize
from interp.evaluation.decoding import MODES, decode_answers
from interp.evaluation.intervals import UNBOUNDED
from interp.evaluation.scores import with_conditions
from interp.interventions import ablate, patch, patch_path
from interp.interventions.patching import check_pairs, find_senders
from interp.model import Transformer
from interp.model.sites import SiteNames, components, find_components, find_sites
from interp.network.loss import is_scored
from interp.tasks import Batch, Pairs, Roles

_PAIR_METRICS = [
    "base_accuracy",
    "source_accuracy",
    "base_log_prob",
    "source_log_prob",
    "log_prob_diff",
]


def ablation_effects(
    model: Transformer,
    batch: Batch,
    sites: SiteNames | None = None,
    *,
    mode: str | Iterable[str] = "teacher",
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """The drop in each score when one head or MLP at a time is ablated, per task and mode.

    `mean`, `low` and `high` describe the drop, taken row by row, and `baseline` is the score
    without the ablation. `options` go to `ablate`.
    """
    names = [
        site.name for site in find_components(model, components(model) if sites is None else sites)
    ]
    summaries = []
    for each_mode in check_choices("mode", mode, MODES):
        metrics = ["item_accuracy", "label_accuracy", "exact"] + ["log_prob"] * (
            each_mode == "teacher"
        )
        intact = evaluate(model, batch, each_mode)
        baseline = intact.groupby("task")[metrics].mean().rename_axis(columns="metric").stack()
        for name in names:
            with ablate(model, name, seed=seed, **options):
                drops = evaluate(model, batch, each_mode).assign(component=name)
            drops[metrics] = intact[metrics].astype(float) - drops[metrics].astype(float)
            summary = _summarize_changes(drops, metrics, seed)
            summaries.append(summary.join(baseline.rename("baseline"), on=["task", "metric"]))
    return _labelled(summaries, "drop")


def evaluate_pairs(model: Transformer, pairs: Pairs) -> pd.DataFrame:
    """Teacher-force `pairs.base`, and score it against both answers where they differ.

    A line per row, with means over the answer items that differ (NaN if none does). An accuracy
    needs the whole item and its label, and `log_prob_diff` is the source's less the base's.
    """
    check_pairs(model, pairs)
    vocab, columns = model.suite.vocab, np.empty((len(pairs.base), len(_PAIR_METRICS)))
    for answers in decode_answers(model, pairs.base, "teacher"):
        tokens = pairs.source[answers.rows].tokens
        both = torch.stack([answers.targets, tokens[:, 1:][is_scored(vocab, tokens)]])
        differs = (both[0] != both[1]) & (both[0] >= vocab.first_item)
        right = (vocab.best_values(answers.logits) == vocab.decode(both))[..., :-1].all(-1)
        log_probs = vocab.log_probs(answers.logits.expand(2, -1, -1), both)[..., :-1].sum(-1)
        by_token = torch.cat([right, log_probs, log_probs.diff(dim=0)]).T.double()
        sums = by_token.new_zeros(len(tokens), len(_PAIR_METRICS))
        sums.index_add_(0, answers.owner[differs], by_token[differs])
        counts = torch.bincount(answers.owner[differs], minlength=len(tokens))
        columns[answers.rows] = (sums / counts[:, None]).numpy()
    table = pairs.base.rows.assign(source_task=pairs.source.rows["task"])
    table[_PAIR_METRICS] = columns
    return with_conditions(table, model, "teacher")


def patching_effects(
    model: Transformer,
    pairs: Pairs,
    sites: SiteNames | None = None,
    *,
    to: SiteNames | None = None,
    role: Roles = None,
    seed: int = 0,
) -> pd.DataFrame:
    """The rise in each of `evaluate_pairs`'s scores when one site at a time is patched.

    With `to`, only the site's direct path to those receivers is patched. The sites default to
    every head and MLP (that comes before them). `baseline` is the score without patching.
    """
    if to is None:
        names = [
            site.name for site in find_sites(model, components(model) if sites is None else sites)
        ]
    else:
        names = [site.name for site in find_senders(model, sites, to)]
    intact = evaluate_pairs(model, pairs)
    if intact["log_prob_diff"].isna().all():
        raise InputError("The two answers are the same in every pair. Sample longer sequences.")
    baseline = intact.groupby("task")[_PAIR_METRICS].mean().rename_axis(columns="metric").stack()

    summaries = []
    for name in names:
        with (
            patch(model, pairs, name, role=role)
            if to is None
            else patch_path(model, pairs, name, to, role=role)
        ):
            changes = evaluate_pairs(model, pairs).assign(component=name)
        changes[_PAIR_METRICS] -= intact[_PAIR_METRICS]
        summary = _summarize_changes(changes, _PAIR_METRICS, seed)
        summaries.append(summary.join(baseline.rename("baseline"), on=["task", "metric"]))
    return _labelled(summaries, "rise")


def _summarize_changes(changes: pd.DataFrame, metrics: list[str], seed: int) -> pd.DataFrame:
    """A change can have either sign, though a sample may show only one."""
    bounds = {name: UNBOUNDED if "log_prob" in name else (-1.0, 1.0) for name in metrics}
    return summarize(changes, ["component", "task"], metrics, bounds=bounds, seed=seed)


def _labelled(summaries: list[pd.DataFrame], effect: str) -> pd.DataFrame:
    """Say beside `mean` that it is no score, and which way it counts."""
    table = pd.concat(summaries, ignore_index=True)
    table.insert(table.columns.get_loc("mean"), "effect", effect)
    return table
