"""One search for the learning rate, which every variant gets alike."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

import interp
import training
from experiments.measurements import Arguments, measurement
from training.presets import VARIANTS

# No shipped run has this seed.
_SEED = 100
_FIRST_RATES = (2.5e-3, 5e-3, 1e-2)
_MOST_RATES = 6


def search(
    score: Callable[[float], float], first: Sequence[float] = _FIRST_RATES, most: int = _MOST_RATES
) -> dict[float, float]:
    """Scores by rate. The range grows by factors of two until the best rate is inside it."""
    scores = {rate: score(rate) for rate in first}
    while len(scores) < most:
        best = max(scores, key=scores.__getitem__)
        if min(scores) < best < max(scores):
            break
        rate = best / 2 if best == min(scores) else best * 2
        scores[rate] = score(rate)
    return dict(sorted(scores.items()))


def validation_accuracy(config: training.Config, folder: Path, rate: float, steps: int) -> float:
    """Of items at the end of training, as the mean of the training and the longer lengths."""
    config = config.replace(recipe={"learning_rate": rate, "steps": steps})
    run = folder / f"{config.name}-{rate}-{steps}"
    training.train(config, out=run, resume=True, threads=1)
    curves = interp.Runs(run).curves
    return curves.loc[curves["step"] == steps, "item_accuracy"].mean()


def _subjects() -> dict[str, Arguments]:
    # The search sets the rate. The test scores are never read, so they get the smallest sample.
    recipe = {"learning_rate": _FIRST_RATES[0], "evaluations": 1, "validation_rows": 600}
    changes = {"recipe": recipe, "seed": _SEED, "test_rows": 1, "decoded_rows": 1}
    return {name: {"config": training.preset(name).replace(**changes)} for name in VARIANTS}


@measurement("rates", _subjects)
def search_rates(
    config: training.Config,
    folder: Path,
    first: Sequence[float] = _FIRST_RATES,
    most: int = _MOST_RATES,
    short_steps: int = 60,
) -> pd.DataFrame:
    """A line per rate, and one for a short run, which the tests can afford to repeat."""
    steps = config.recipe.steps
    scores = search(lambda rate: validation_accuracy(config, folder, rate, steps), first, most)
    lines = [(rate, steps, accuracy) for rate, accuracy in scores.items()]
    short = validation_accuracy(config, folder, first[-1], short_steps)
    lines.append((first[-1], short_steps, short))
    return pd.DataFrame(lines, columns=["learning_rate", "steps", "item_accuracy"])


def full_runs() -> pd.DataFrame:
    """The stored accuracies by `name` and `learning_rate`, without the short runs."""
    table = search_rates.table().rename_axis("name").reset_index()
    return table[table["steps"] == table.groupby("name")["steps"].transform("max")]
