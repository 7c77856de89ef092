"""Predict the model's mistakes from its heads' QK and OV tables, and score that by AUC."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from sklearn.ensemble import HistGradientBoostingClassifier

import interp
from experiments.mechanism.steps import Steps, tasks_with_keys
from experiments.mechanism.successors import loudness, read_tables
from experiments.presenting import wrong_steps
from interp.analyses.attention.table_fit import HeadTables
from interp.evaluation.answers import Answers, decode_answers
from interp.evaluation.scores import item_fields, token_table
from interp.seeds import stream
from interp.tasks.sort_keys import column_of

LENGTHS = (26, 50)
ALL_TASKS = "all tasks"
CONFIDENCE, BOTH, TABLES, TREES = PREDICTORS = (
    "the model's own confidence",
    "the trees, given the tables",
    "the tables",
    "the trees",
)
_ROWS_AT_ONCE, _RESAMPLES = 50, 300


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


def ranked_steps(
    model: interp.Transformer,
    n: int,
    seed: int,
    n_fitted: int = 300,
    lengths: tuple[int, int] = LENGTHS,
    tasks: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Fresh steps, with each predictor's score and whether the model then got them `wrong`.

    The trees are trained on the model's mistakes in the sample that the tables are fitted on.
    """
    fitted, fresh = [], []
    for task in tasks or tasks_with_keys(model.suite):
        fitting = Steps.sample(model.suite, task, n_fitted, lengths, seed, "tables")
        steps = Steps.sample(model.suite, task, n, lengths, seed, "ranking")
        tables = read_tables(model, fitting, jointly=True)
        fitted.append(_observed(model, tables, fitting))
        fresh.append(_observed(model, tables, steps))
    known, new = pd.concat(fitted, ignore_index=True), pd.concat(fresh, ignore_index=True)

    both = pd.concat([known, new], ignore_index=True)
    kinds = both[["task", "decided_by"]].astype("category")
    simple = ["length", "step", "candidates", "gap", "second_gap", *item_fields(model)]
    for name, numbers in {TREES: simple, BOTH: [*simple, TABLES]}.items():
        features = kinds.join(both[numbers].astype(float))
        trees = HistGradientBoostingClassifier(max_iter=100, max_depth=5, random_state=seed)
        new[name] = 0.0
        if 1 < known["wrong"].sum() < len(known) - 1:
            trees.fit(features[: len(known)], known["wrong"])
            new[name] = trees.decision_function(features[len(known) :])
    return new[["task", "sequence", "wrong", *PREDICTORS]]


def _observed(model: interp.Transformer, tables: HeadTables, steps: Steps) -> pd.DataFrame:
    """Each step, with the current item's values, from one pass of the model."""
    decoded = list(decode_answers(model, steps.batch, "teacher"))
    scores = token_table(model, steps.batch, "teacher", decoded)
    current = {name: steps.of_tokens(name) for name in item_fields(model)}
    return steps.table.assign(
        **current,
        second_gap=second_gaps(steps),
        wrong=wrong_steps(scores),
        **{TABLES: doubt(tables, steps), CONFIDENCE: -_confidence(model, decoded)},
    )


def _confidence(model: interp.Transformer, decoded: list[Answers]) -> Float[np.ndarray, " step"]:
    """The log-probability of the item that the model predicts, right or wrong."""
    vocab, rows, values = model.suite.vocab, [], []
    for answers in decoded:
        is_item = answers.targets >= vocab.first_item
        fields = vocab.split(answers.logits[is_item].double())
        values.append(sum(fields[name].log_softmax(1).amax(1) for name in item_fields(model)))
        rows.append(answers.rows[answers.owner[is_item].numpy()])
    return np.concatenate(values)[np.concatenate(rows).argsort(kind="stable")]


def second_gaps(steps: Steps) -> Float[np.ndarray, " step"]:
    """From the deciding key's nearest candidate to its second. NaN without one, and at step 0."""
    gaps = np.full(len(steps.table), np.nan)
    for key in steps.keys:
        is_decided = steps.decided_by(key).numpy()
        values = steps.batch.layout[column_of(key)][steps.table["row"][is_decided]]
        ahead = np.abs(values - steps.of_tokens(column_of(key))[is_decided, None])
        nearest = np.sort(np.where(steps.candidates[key][is_decided], ahead, np.nan), axis=1)
        gaps[is_decided] = nearest[:, 1] - nearest[:, 0]
    return gaps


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
