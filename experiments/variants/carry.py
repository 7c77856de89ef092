"""The test for the carry in other architectures. It is stored, as their weights are not kept."""

from pathlib import Path

import pandas as pd

import training
from experiments.measurements import Arguments, measurement
from experiments.mechanism import division_of_labor, verdicts
from experiments.mechanism.division import LENGTHS
from experiments.presenting import stacked
from training.api import resolve_config

ARCHITECTURES = {
    "six-task": "post-norm, as in the paper",
    "six-task-prenorm": "pre-norm",
    "six-task-attention-only": "no MLPs",
}
SEEDS = (0, 1, 2)
TASKS = ("group_shape", "group_color", "sort_shape", "sort_color")


def judged(ablations: pd.DataFrame) -> pd.DataFrame:
    """`verdicts`, with a line per name, seed and task."""
    runs = ablations.groupby(["name", "seed"], sort=False)
    return stacked({run: verdicts(lines) for run, lines in runs}, "name", "seed")


def _subjects() -> dict[str, Arguments]:
    configs = [resolve_config(name, "quick", seed) for name in ARCHITECTURES for seed in SEEDS]
    return {config.run_name: {"config": config} for config in configs}


@measurement("carry", _subjects)
def train_and_ablate(
    config: training.Config,
    folder: Path,
    seed: int = 0,
    tasks: tuple[str, ...] = TASKS,
    n: int = 60,
    lengths: tuple[int, int] = LENGTHS,
) -> pd.DataFrame:
    model = training.train(config, out=folder / config.run_name, resume=True, threads=1)
    ablations = division_of_labor(model, tasks, n=n, lengths=lengths, seed=seed)
    return ablations.assign(name=config.name, seed=config.seed)
