"""Learning curves on a validation sample, and final scores on a separate test sample."""

from typing import Any

import pandas as pd

from interp import Batch, Suite, Transformer, evaluate
from interp.evaluation.decoding import MODES, decode_answers
from interp.evaluation.scores import row_table, token_table
from training.config import Config

_CURVES = ["item_accuracy", "label_accuracy"]
_SCORES = [*_CURVES, "exact", "items_exact", "items_95", "eos_accuracy", "eos_accuracy_paper"]


def validation_batches(config: Config, suite: Suite) -> dict[str, Batch]:
    rows = config.recipe.validation_rows
    return {
        split: _sample(suite, rows, ends, "validation") for split, ends in config.splits.items()
    }


def curve_points(model: Transformer, batches: dict[str, Batch], step: int) -> list[dict[str, Any]]:
    """Teacher-forced accuracy per split and task."""
    points = []
    for split, batch in batches.items():
        means = evaluate(model, batch).groupby("task", sort=False)[_CURVES].mean()
        for task, scores in means.iterrows():
            points.append({"step": step, "lengths": split, "task": task, **scores.to_dict()})
    return points


def selection_score(points: list[dict[str, Any]]) -> float:
    """Label accuracy on the longest lengths, which is what the paper picks checkpoints by."""
    table = pd.DataFrame(points)
    return float(table["label_accuracy"][table["lengths"] == points[-1]["lengths"]].mean())


def final_scores(model: Transformer, config: Config) -> tuple[dict[str, Any], pd.DataFrame]:
    """Means by split, mode and task (or "all"), and a table of them by length and by step."""
    metrics: dict[str, Any] = {}
    tables = []
    for split, lengths in config.splits.items():
        metrics[split] = {"lengths": lengths}
        for mode in MODES:
            rows = config.test_rows if mode == "teacher" else config.decoded_rows
            batch = _sample(model.suite, rows, lengths, "test")
            decoded = list(decode_answers(model, batch, mode))
            scores = row_table(model, batch, mode, decoded)
            measured = [name for name in _SCORES if name in scores]
            means = scores.groupby("task", sort=False)[measured].mean().round(6)
            metrics[split][mode] = {"all": means.mean().round(6).to_dict()} | means.to_dict("index")
            if mode != "free":
                tokens = token_table(model, batch, mode, decoded)
                for table, by, names in ((scores, "length", measured), (tokens, "step", _CURVES)):
                    tables.append(_means_by(table, by, names).assign(lengths=split, mode=mode))
    return metrics, pd.concat(tables)[["lengths", "mode", "task", "by", "at", *measured]]


def _sample(suite: Suite, rows: int, lengths: tuple[int, int], purpose: str) -> Batch:
    return suite.sample(-(-rows // len(suite.tasks)), lengths, even_lengths=True, purpose=purpose)


def _means_by(table: pd.DataFrame, by: str, names: list[str]) -> pd.DataFrame:
    means = table.groupby(["task", table[by].rename("at")], sort=False)[names].mean()
    return means.round(4).reset_index().assign(by=by)
