"""The test for the carry in other architectures. It is recorded, as their weights are not kept."""

from pathlib import Path

import pandas as pd

import training
from experiments.mechanism import division_of_labor, verdicts
from experiments.records import record_file
from interp.files import write_csv

RECORD = record_file("carry_in_variants")
ARCHITECTURES = {
    "six-task": "post-norm, as in the paper",
    "six-task-prenorm": "pre-norm",
    "six-task-attention-only": "no MLPs",
}
SEEDS = (0, 1, 2)
TASKS = ["group_shape", "group_color", "sort_shape", "sort_color"]


def judged(record: pd.DataFrame) -> pd.DataFrame:
    """`verdicts`, with a line per name, seed and task."""
    by_run = {run: verdicts(lines) for run, lines in record.groupby(["name", "seed"], sort=False)}
    return _stacked(by_run)


def write_record(folder: Path) -> None:
    divisions = {}
    for name in ARCHITECTURES:
        for seed in SEEDS:
            run = folder / f"{name}-quick-{seed}"
            model = training.train(name, recipe="quick", seed=seed, out=run, resume=True, threads=1)
            divisions[name, seed] = division_of_labor(model, TASKS)
    write_csv(RECORD, _stacked(divisions))


def _stacked(by_run: dict[tuple[str, int], pd.DataFrame]) -> pd.DataFrame:
    keys = ["name", "seed"]
    return pd.concat(by_run, names=keys).reset_index(keys).reset_index(drop=True)
