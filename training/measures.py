"""Learning curves on a validation sample, and final scores on a separate test sample."""

from typing import Any

import pandas as pd

from interp import Batch, Suite, Transformer, evaluate
from interp.evaluation.decoding import MODES
from training.config import Config

_CURVES = ["item_accuracy", "label_accuracy"]
_SCORES = [*_CURVES, "exact", "eos_accuracy"]


def validation_batches(config: Config, suite: Suite) -> dict[str, Batch]:
    n = -(-config.recipe.validation_rows // len(suite.tasks))
    return {
        split: suite.sample(n, lengths, even_lengths=True, purpose="validation")
        for split, lengths in config.splits.items()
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


def final_scores(model: Transformer, config: Config) -> dict[str, Any]:
    """Means by split, mode and task. The task "all" is the mean over tasks."""
    scores: dict[str, Any] = {}
    for split, lengths in config.splits.items():
        batch = model.suite.sample(
            config.test_sequences, lengths, even_lengths=True, purpose="test"
        )
        scores[split] = {"lengths": lengths}
        for mode in MODES:
            means = evaluate(model, batch, mode).groupby("task", sort=False)[_SCORES].mean()
            scores[split][mode] = {"all": means.mean().to_dict(), **means.to_dict("index")}
    return scores
