"""When each part of the carry forms during training."""

from pathlib import Path

import numpy as np
import pandas as pd

import interp
import training
from experiments.measurements import Arguments, measurement
from experiments.mechanism.division import LENGTHS, HeadsByKey, choosing_steps, serving_heads
from experiments.mechanism.steps import Steps, last_heads, tasks_with_keys
from experiments.mechanism.successors import read_tables, successor_lines

SEEDS = (0, 1, 2)
_PARTS = ["right", "finds", "successor", "rests", "loudness"]


def parts(model: interp.Transformer, steps: Steps, serving: HeadsByKey) -> pd.DataFrame:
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


def _subjects() -> dict[str, Arguments]:
    configs = [training.preset("six-task").replace(seed=seed) for seed in SEEDS]
    return {config.run_name: {"config": config} for config in configs}


@measurement("forming", _subjects)
def train_and_follow(
    config: training.Config,
    folder: Path,
    seed: int = 0,
    n: int = 40,
    lengths: tuple[int, int] = LENGTHS,
) -> pd.DataFrame:
    """`parts` at each snapshot of a new run, for the heads that serve each key at its end."""
    run = folder / config.run_name
    final = training.train(config, out=run, resume=True, threads=1, snapshot_every="log")
    samples = [
        (
            Steps.sample(final.suite, task, n, lengths, seed, "forming"),
            serving_heads(final, choosing_steps(final, task, seed, lengths)),
        )
        for task in tasks_with_keys(final.suite)
    ]
    served = [(steps, serving) for steps, serving in samples if any(serving.values())]

    def measure(model: interp.Transformer) -> pd.DataFrame:
        by_task = [parts(model, steps, serving) for steps, serving in served]
        return pd.concat(by_task, ignore_index=True)

    return interp.over_training(run, measure).assign(seed=config.seed)


def half_way_steps(snapshots: pd.DataFrame) -> pd.DataFrame:
    """For each seed, task and key: the step from which each part stays above half of its rise.

    That is NaN for a part that does not rise.
    """
    lines = []
    for (seed, task, key), run in snapshots.groupby(["seed", "task", "key"], sort=False):
        line = {"seed": seed, "task": task, "key": key}
        for part in _PARTS:
            values = run[part].to_numpy()
            (below,) = np.nonzero(values < (values[0] + values[-1]) / 2)
            line[part] = run["step"].iloc[below[-1] + 1] if values[-1] > values[0] else np.nan
        lines.append(line)
    return pd.DataFrame(lines)
