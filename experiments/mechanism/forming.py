"""When each part of the carry forms during training."""

from pathlib import Path

import numpy as np
import pandas as pd

import interp
import training
from experiments.mechanism.division import LENGTHS, Serving, choosing_steps, serving_heads
from experiments.mechanism.steps import Steps, last_heads, tasks_with_keys
from experiments.mechanism.successors import read_tables, successor_lines
from experiments.records import record_file
from interp.files import write_csv

RECORD = record_file("forming")
SEEDS = (0, 1, 2)
_PARTS = ["right", "finds", "successor", "rests", "loudness"]


def parts(model: interp.Transformer, steps: Steps, serving: Serving) -> pd.DataFrame:
    """A line per key that has heads, with a column for each part of the carry.

    `right` is the share of the key's steps that are wholly right. `finds` is its heads' attention
    on its candidates at those steps, and `rests` their attention on EOS and the task tokens where a
    coarser key decides. `successor` and `loudness` are those of `successor_lines`.
    """
    attention, right = steps.attention(model), steps.right(model)
    table = successor_lines(read_tables(model, steps), steps.task, serving)
    lines = []
    for key in table["key"]:
        of_heads = attention[:, [last_heads(model).index(head) for head in serving[key]]].mean(1)
        decides = steps.decided_by(key)
        carries = steps.table["decided_by"].isin(steps.keys[: steps.keys.index(key)]).to_numpy()
        lines.append(
            {
                "right": right[decides.numpy()].mean(),
                "finds": (of_heads * steps.candidates[key]).sum(1)[decides].mean().item(),
                "rests": (of_heads * steps.resting_places).sum(1)[carries.copy()].mean().item(),
            }
        )
    table = table.join(pd.DataFrame(lines))
    return table[["task", "key", *_PARTS]]


def follow(run: Path, seed: int = 0) -> pd.DataFrame:
    """`parts` at each snapshot of a run, for the heads that serve each key at its end."""
    final = interp.load(run)
    samples = [
        (
            Steps.sample(final.suite, task, 40, LENGTHS, seed, "forming"),
            serving_heads(final, choosing_steps(final, task, seed)),
        )
        for task in tasks_with_keys(final.suite)
    ]
    served = [(steps, serving) for steps, serving in samples if any(serving.values())]

    def measure(model: interp.Transformer) -> pd.DataFrame:
        by_task = [parts(model, steps, serving) for steps, serving in served]
        return pd.concat(by_task, ignore_index=True)

    return interp.over_training(run, measure)


def half_way_steps(record: pd.DataFrame) -> pd.DataFrame:
    """For each seed, task and key: the step from which each part stays above half of its rise.

    That is NaN for a part that does not rise.
    """
    lines = []
    for (seed, task, key), run in record.groupby(["seed", "task", "key"], sort=False):
        line = {"seed": seed, "task": task, "key": key}
        for part in _PARTS:
            values = run[part].to_numpy()
            (below,) = np.nonzero(values < (values[0] + values[-1]) / 2)
            line[part] = run["step"].iloc[below[-1] + 1] if values[-1] > values[0] else np.nan
        lines.append(line)
    return pd.DataFrame(lines)


def write_record(folder: Path) -> None:
    tables = {}
    for seed in SEEDS:
        run = folder / f"six-task-fast-{seed}"
        training.train("six-task", seed=seed, out=run, resume=True, threads=1, snapshot_every="log")
        tables[seed] = follow(run)
    table = pd.concat(tables, names=["seed"]).reset_index("seed")
    write_csv(RECORD, table.reset_index(drop=True))
