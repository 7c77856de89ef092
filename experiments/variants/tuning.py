"""One search for the learning rate, which every variant gets alike."""

import functools
from collections.abc import Callable
from pathlib import Path

import pandas as pd

import interp
import training
from experiments.records import record_file
from interp.files import write_csv
from training.presets import VARIANTS

RECORD = record_file("learning_rates")
# No recorded run has this seed.
_SEED = 100
_FIRST_RATES = (2.5e-3, 5e-3, 1e-2)
_MOST_RATES = 6


def search(score: Callable[[float], float]) -> dict[float, float]:
    """Scores by rate. The range grows by factors of two until the best rate is inside it."""
    scores = {rate: score(rate) for rate in _FIRST_RATES}
    while len(scores) < _MOST_RATES:
        best = max(scores, key=scores.__getitem__)
        if min(scores) < best < max(scores):
            break
        rate = best / 2 if best == min(scores) else best * 2
        scores[rate] = score(rate)
    return dict(sorted(scores.items()))


def validation_accuracy(name: str, folder: Path, rate: float) -> float:
    """Of items at the end of training, as the mean of the training and the longer lengths."""
    config = training.preset(name)
    recipe = config.recipe.replace(learning_rate=rate, evaluations=1, validation_rows=600)
    # The test scores are never read, so they get the smallest sample.
    config = config.replace(recipe=recipe, seed=_SEED, test_rows=1, decoded_rows=1)
    run = folder / f"{name}-{rate}"
    training.train(config, out=run, resume=True, threads=1)
    curves = interp.Runs(run).curves
    return curves.loc[curves["step"] == recipe.steps, "item_accuracy"].mean()


def write_record(folder: Path) -> None:
    table = pd.DataFrame(
        {"name": name, "learning_rate": rate, "item_accuracy": accuracy}
        for name in VARIANTS
        for rate, accuracy in search(functools.partial(validation_accuracy, name, folder)).items()
    )
    write_csv(RECORD, table)
