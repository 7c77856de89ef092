"""Rank steps by how likely a mistake is, from the tables alone."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from sklearn.ensemble import HistGradientBoostingClassifier

import interp
from experiments.mechanism.steps import Steps, tasks_with_keys
from experiments.mechanism.successors import loudness, read_tables
from interp.analyses.attention.table_fit import HeadTables
from interp.seeds import stream

LENGTHS = (26, 50)
TABLES, COMBINED, ALL_TASKS = "the tables", "those below, task and key", "all tasks"
SIMPLE = {
    "length": "length",
    "step": "place in the answer",
    "gap": "gap to the nearest value",
    "candidates": "number of candidates",
}
_FITTED_SEQUENCES, _ROWS_AT_ONCE, _RESAMPLES = 300, 50, 300


def doubt(tables: HeadTables, steps: Steps) -> Float[np.ndarray, " step"]:
    """Minus the lead of the best candidate over the second, among those of the deciding key.

    Each head votes for an item with the attention that the tables give it, times its loudness.
    This has no model to run, and is not told which candidate is right.
    """
    weights = torch.tensor(loudness(tables).to_numpy())
    leads = []
    for start in range(0, len(steps.batch), _ROWS_AT_ONCE):
        part = Steps(steps.batch[start : start + _ROWS_AT_ONCE])
        attention = part.of_pattern(tables.attention_scores(part.batch.layout).softmax(-1))
        in_play = [mask & part.decided_by(key)[:, None] for key, mask in part.candidates.items()]
        votes = (weights @ attention) * torch.stack(in_play).any(0)
        best, second = votes.topk(2).values.T
        leads.append(best - second)
    return -torch.cat(leads).numpy()


def ranked_steps(model: interp.Transformer, n: int, seed: int) -> pd.DataFrame:
    """Fresh steps, with each predictor's score and whether the model then got them `wrong`.

    The simple predictors get their sign, and their combination its training, from the model's
    mistakes on the sample that the tables are fitted on.
    """
    fitted, fresh = [], []
    for task in tasks_with_keys(model.suite):
        fitting = Steps.sample(model.suite, task, _FITTED_SEQUENCES, LENGTHS, seed, "tables")
        steps = Steps.sample(model.suite, task, n, LENGTHS, seed, "ranking")
        scores = {TABLES: doubt(read_tables(model, fitting, jointly=True), steps)}
        fitted.append(fitting.table.assign(wrong=~fitting.right(model)))
        fresh.append(steps.table.assign(**scores, wrong=~steps.right(model)))
    return _with_simple_predictors(pd.concat(fitted), pd.concat(fresh, ignore_index=True), seed)


def _with_simple_predictors(fitted: pd.DataFrame, fresh: pd.DataFrame, seed: int) -> pd.DataFrame:
    both = pd.concat([fitted, fresh], ignore_index=True)
    features = both[list(SIMPLE)].fillna(0).astype(float)
    features["kind"] = (both["task"] + both["decided_by"]).astype("category").cat.codes
    known, new, wrong = features[: len(fitted)], features[len(fitted) :], fitted["wrong"].to_numpy()

    scores = {}
    for column, name in SIMPLE.items():
        sign = -1 if auc(known[column].to_numpy(), wrong) < 0.5 else 1
        scores[name] = sign * new[column].to_numpy()
    trees = HistGradientBoostingClassifier(
        max_iter=60, max_depth=4, categorical_features=["kind"], random_state=seed
    )
    has_both = 1 < wrong.sum() < len(wrong) - 1
    scores[COMBINED] = trees.fit(known, wrong).decision_function(new) if has_both else 0.0
    return fresh[["task", "sequence", "wrong", TABLES]].assign(**scores)


def auc(scores: Float[np.ndarray, " step"], wrong: Bool[np.ndarray, " step"]) -> float:
    """The chance that a wrong step scores above a right one. Ties count half."""
    return float(_aucs(scores, wrong, np.zeros(len(wrong), dtype=int), np.ones((1, 1)))[0])


def auc_table(ranked: pd.DataFrame, predictors: Sequence[str], seed: int) -> pd.DataFrame:
    """The AUC per task and over all, with a 95% interval from resampling whole sequences."""
    lines = []
    for task, steps in [(ALL_TASKS, ranked), *ranked.groupby("task", sort=False)]:
        wrong = steps["wrong"].to_numpy()
        sequence = steps.groupby(["task", "sequence"]).ngroup().to_numpy()
        count = sequence.max() + 1
        draws = stream(seed, "auc").multinomial(count, np.full(count, 1 / count), _RESAMPLES)
        for predictor in predictors:
            weights = np.vstack([np.ones(count), draws])
            mean, *resampled = _aucs(steps[predictor].to_numpy(), wrong, sequence, weights)
            low, high = pd.Series(resampled).quantile([0.025, 0.975])
            lines.append(
                {"task": task, "predictor": predictor, "auc": mean, "low": low, "high": high}
                | {"steps": len(wrong), "mistakes": wrong.sum()}
            )
    return pd.DataFrame(lines)


def _aucs(
    scores: Float[np.ndarray, " step"],
    wrong: Bool[np.ndarray, " step"],
    sequence: np.ndarray,
    weights: Float[np.ndarray, "draw sequence"],
) -> Float[np.ndarray, " draw"]:
    """The AUC when each sequence counts as often as a draw says. NaN without both outcomes."""
    order = np.argsort(scores[~wrong])
    right_scores, right_sequence = scores[~wrong][order], sequence[~wrong][order]
    below, up_to = (right_scores.searchsorted(scores[wrong], side) for side in ("left", "right"))
    aucs = []
    for weight in weights:
        right_so_far = np.append(0, weight[right_sequence].cumsum())
        beaten, counts = (right_so_far[below] + right_so_far[up_to]) / 2, weight[sequence[wrong]]
        pairs = counts.sum() * right_so_far[-1]
        aucs.append(counts @ beaten / pairs if pairs else np.nan)
    return np.array(aucs)
