"""Learning curves on a validation sample, and final scores on a separate test sample."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from interp import Batch, Suite, Transformer
from interp.evaluation.answers import MODES, Answers, decode_answers
from interp.evaluation.scores import row_table, token_table
from interp.model.running.routes import TOKENS_PER_DECODING, Route
from training.config import Config, splits_after

_CURVES = ["item_accuracy", "label_accuracy"]
_SCORES = [*_CURVES, "exact", "items_exact", "items_95", "eos_accuracy", "eos_accuracy_paper"]
# Most items of a held-out sequence are familiar. These count only the steps that want the others.
HELD_OUT_SCORES = [f"held_out_{name}" for name in _CURVES]
_COUNT = "count of "


def validation_batches(config: Config, model: Transformer) -> dict[str, Batch]:
    rows = config.recipe.validation_rows
    return {
        split: _sample(model.suite, split, rows, lengths, "validation")
        for split, lengths in _scored_splits(config, model).items()
    }


def curve_points(model: Transformer, batches: dict[str, Batch], step: int) -> list[dict[str, Any]]:
    """Teacher-forced accuracy per split and task."""
    points = []
    for split, batch in batches.items():
        table = row_scores(model, batch, "teacher", split)
        names = [name for name in [*_CURVES, *HELD_OUT_SCORES] if name in table]
        means = table.groupby("task", sort=False)[names].mean()
        for task, scores in means.iterrows():
            points.append({"step": step, "lengths": split, "task": task, **scores.to_dict()})
    return points


def selection_score(points: list[dict[str, Any]], has_labels: bool = True) -> tuple[float, float]:
    """Label accuracy on the longest lengths, as in the paper. Without labels, item accuracy.

    Item accuracy then settles ties, since labels can be perfect long before the items are.
    """
    table = pd.DataFrame(points)
    split = "longer" if (table["lengths"] == "longer").any() else "training"
    longest = table[table["lengths"] == split]
    metric = "label_accuracy" if has_labels else "item_accuracy"
    return float(longest[metric].mean()), float(longest["item_accuracy"].mean())


def row_scores(
    model: Transformer, batch: Batch, mode: str, split: str, decoded: Sequence[Answers] = ()
) -> pd.DataFrame:
    """What `interp.evaluate` gives, and in the split "held_out" also `HELD_OUT_SCORES`."""
    if split != "held_out":
        return row_table(model, batch, mode, decoded or decode_answers(model, batch, mode))
    decoded = decoded or list(decode_answers(model, batch, mode))
    is_held_out = batch.layout["next_held_out"][batch.layout.has_step] == 1
    steps = token_table(model, batch, mode, decoded)[is_held_out]
    means = steps.groupby("row")[_CURVES].mean().set_axis(HELD_OUT_SCORES, axis=1)
    return row_table(model, batch, mode, decoded).join(means)


def final_scores(model: Transformer, config: Config) -> tuple[dict[str, Any], pd.DataFrame]:
    """Means by split, mode and task (or "all"), and a table of them by length and by step."""
    metrics: dict[str, Any] = {}
    tables = []
    for split, lengths in _scored_splits(config, model).items():
        metrics[split] = {"lengths": lengths}
        for mode in MODES:
            rows = config.test_rows if mode == "teacher" else config.decoded_rows
            batch = _sample(model.suite, split, rows, lengths, "test")
            by_length, by_step = _totals(model, batch, mode, split)
            by_task = by_length.groupby("task", sort=False).sum()
            means = _means(by_task)
            metrics[split][mode] = _for_the_record(means)
            if mode != "free":
                for by, totals in {"length": by_length, "step": by_step}.items():
                    table = _means(totals).reset_index()
                    tables.append(table.assign(by=by, lengths=split, mode=mode))
    return metrics, pd.concat(tables)[["lengths", "mode", "task", "by", "at", *means.columns]]


def _for_the_record(means: pd.DataFrame) -> dict[str, dict[str, float | None]]:
    """By task, with "all" first. JSON has no NaN, so a score that does not apply is None."""
    table = pd.concat([means.mean().to_frame("all").T, means])
    return table.astype(object).where(table.notna(), None).to_dict("index")


def _scored_splits(config: Config, model: Transformer) -> dict[str, tuple[int, int]]:
    """Held-out items are scored at the training lengths, so that they alone are new."""
    splits = splits_after(config, model.history)
    were_seen = any(run.showed_what_is_held_out(model.suite) for run in model.history)
    if model.suite.held_out and not were_seen:
        splits["held_out"] = config.recipe.lengths
    return splits


def _totals(
    model: Transformer, batch: Batch, mode: str, split: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Sums of scores by task and length, and by task and step. Only one part's logits are held.

    Hooks that took part in training cope with any rows, so a hooked model gets parts too.
    """
    by_length = by_step = None
    for rows, part in Route(chunked=True).split(batch, TOKENS_PER_DECODING):
        decoded = list(decode_answers(model, part, mode))
        scores = row_scores(model, part, mode, split, decoded).assign(row=rows)
        by_length = _add_to_totals(by_length, scores, "length", [*_SCORES, *HELD_OUT_SCORES])
        if mode != "free":  # which has no table by step
            tokens = token_table(model, part, mode, decoded)
            tokens["row"] = rows[tokens["row"]]
            by_step = _add_to_totals(by_step, tokens, "step", _CURVES)
    return by_length, by_step


def _add_to_totals(
    totals: pd.DataFrame | None, table: pd.DataFrame, by: str, names: list[str]
) -> pd.DataFrame:
    """Totals by `task` and `at`, in the order in which they first occur in the batch."""
    measured = [name for name in names if name in table]
    lines = table[measured].astype(float)
    # A score is NaN where it does not apply, as to an empty answer, so each has its own count.
    lines = lines.join(lines.notna().astype(int).add_prefix(_COUNT))
    summed = list(lines)
    lines = lines.assign(row=table["row"], task=table["task"], at=table[by])
    if totals is not None:
        lines = pd.concat([totals.reset_index(), lines])
    groups = lines.groupby(["task", "at"])
    sums = groups[summed].sum()
    return sums.assign(row=groups["row"].min()).sort_values(["row", "at"])


def _means(totals: pd.DataFrame) -> pd.DataFrame:
    names = [name for name in totals if _COUNT + name in totals]
    return pd.DataFrame({name: totals[name] / totals[_COUNT + name] for name in names})


def _sample(suite: Suite, split: str, rows: int, lengths: tuple[int, int], purpose: str) -> Batch:
    n = math.ceil(rows / len(suite.tasks))
    drawn = "held_out" if split == "held_out" else "seen"
    return suite.sample(n, lengths, even_lengths=True, purpose=purpose, split=drawn)
