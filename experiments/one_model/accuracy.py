import numpy as np
import pandas as pd

import interp
from experiments.findings import Number, draw_numbers, draw_summary
from experiments.presenting import pick, tenths
from experiments.samples import lengths_from

_ROWS_A_LENGTH = 12
_FURTHEST = 250


@interp.experiment
def accuracy(model: interp.Transformer, seed: int) -> dict:
    """Accuracy by length

    Twelve fresh sequences of each length to 50, under each task, and of four lengths up to 250 if
    the model has room for them. Teacher forcing feeds the model the true answer so far. Rollout
    feeds it its own items, so one slip can spoil the rest, and free decoding also leaves it to
    decide when to stop. "exact" is the share of answers that are wholly right. The shading marks
    the paper's training lengths. Twelve sequences make a point rough, even with no mistake among
    them: the table has each one's 95% interval.
    """
    low, high = lengths_from(model, 5, 50)
    n_sequences = _ROWS_A_LENGTH * (high - low + 1)
    batches = [model.suite.sample(n_sequences, (low, high), seed=seed, even_lengths=True)]
    further = _lengths_beyond(high, min(model.suite.max_length, _FURTHEST))
    batches += [model.suite.sample(_ROWS_A_LENGTH, length, seed=seed) for length in further]
    scores = pd.concat(
        interp.evaluate(model, batch, mode)
        for batch in batches
        for mode in ("teacher", "rollout", "free")
    )
    metrics = ["item_accuracy", "label_accuracy", "exact"]
    by_length = interp.summarize(scores, ["task", "length"], metrics, seed=seed)
    scores["lengths"] = [_range_of(length, high) for length in scores["length"]]
    overall = interp.summarize(scores, "lengths", [*metrics, "eos_accuracy"], seed=seed)

    forced = pick(scores, mode="teacher")
    item_accuracy = forced.loc[forced["length"] <= high, "item_accuracy"].mean()
    finding = (
        f"On lengths {low} to {high}, the model gets {tenths(item_accuracy)} of item features "
        "right under teacher forcing."
    )
    numbers = [Number(f"item features, lengths {low} to {high}", item_accuracy, tenths)]
    if further:
        last = further[-1]
        items, exact = pick(forced, length=last)[["item_accuracy", "exact"]].mean()
        finding += (
            f" At length {last} it gets {tenths(items)}, and {tenths(exact)} of whole answers."
        )
        numbers.append(Number(f"item features, length {last}", items, tenths))
        numbers.append(Number(f"whole answers, length {last}", exact, tenths))
    return {
        "finding": finding,
        "right under teacher forcing": draw_numbers(numbers),
        "accuracy by length": draw_summary(
            by_length, "length", "task", shade=(low, min(25, high)), bands=False
        ),
        "The data": {"overall": overall},
    }


def _lengths_beyond(last: int, furthest: int) -> list[int]:
    evenly_spaced = np.linspace(last, furthest, 5).round().astype(int)
    return sorted(set(evenly_spaced.tolist()) - {last})


def _range_of(length: int, last: int) -> str:
    if length <= 25:
        return "up to 25"
    return f"26 to {last}" if length <= last else str(length)
