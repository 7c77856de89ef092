"""How often do the 95% intervals cover the true mean? A simulation on a model's real scores.

The scores of many sequences stand for the truth, and small samples are drawn from them.
"""

import argparse

import numpy as np
import pandas as pd

import interp

CONDITIONS = [
    ("copy", 30, "teacher"),
    ("group_shape", 20, "teacher"),
    ("sort_color", 30, "teacher"),
    ("reverse", 50, "teacher"),
    ("sort_shape", 30, "rollout"),
]
METRICS = ["item_accuracy", "label_accuracy", "exact", "log_prob"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="six-task")
parser.add_argument("--sequences", type=int, default=2_000)
parser.add_argument("--samples", type=int, default=500)
parser.add_argument("--seed", type=int, default=3)
options = parser.parse_args()

model = interp.load(options.model)
rng = np.random.default_rng(options.seed)
lines = []
for task, length, mode in CONDITIONS:
    batch = model.suite.sample(options.sequences, length, task=task, seed=options.seed)
    scores = interp.evaluate(model, batch, mode).filter(METRICS)
    for size in (10, 20, 100):
        numbers = np.arange(size * options.samples)
        drawn = scores.iloc[rng.integers(len(scores), size=len(numbers))]
        summary = interp.summarize(drawn.assign(sequence=numbers, sample=numbers // size), "sample")
        truth = summary["metric"].map(scores.mean())
        covers = (summary["low"] <= truth) & (truth <= summary["high"])
        for metric, coverage in covers.groupby(summary["metric"]).mean().items():
            lines.append((metric, f"{task}, {length}, {mode}", size, coverage))

table = pd.DataFrame(lines, columns=["metric", "condition", "sequences", "coverage"])
print(table.pivot(index=["metric", "condition"], columns="sequences", values="coverage"))
