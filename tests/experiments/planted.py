"""Runs whose records and measurements are planted, in place of training any."""

from types import SimpleNamespace

import pandas as pd

from experiments.paper.study import MissingRun, Study
from training import Config, preset
from training.recipes import named_recipe

SCORES = ["item_accuracy", "label_accuracy", "items_95", "eos_accuracy", "eos_accuracy_paper"]
KEYS = ["name", "recipe", "seed", "task", "lengths", "mode", "by", "at", "step"]


def line(name, score=None, **others):
    """A line of any of the recorded tables. `score` stands for every score not given."""
    where = {"name": name, "recipe": "paper", "seed": 0, "task": "all", "lengths": "longer"}
    return where | {"mode": "teacher"} | dict.fromkeys(SCORES, score) | others


def planted_runs(metrics=(), scores=(), curves=(), models=()):
    tables = {
        name: pd.DataFrame(lines, columns=KEYS + SCORES).astype(dict.fromkeys(SCORES, float))
        for name, lines in {"metrics": metrics, "scores": scores, "curves": curves}.items()
    }
    every = pd.DataFrame([*metrics, *scores, *curves, *map(line, models)])
    table = every[["name", "recipe", "seed"]].drop_duplicates().assign(has_weights=True)
    records = {
        (name, recipe, seed): {
            "step": 0,
            "weights_sha256": "planted",
            "architecture": Config(recipe=recipe).architecture.model_dump(),
            "training": {"recipe": named_recipe(recipe, preset(name).suite).model_dump()},
        }
        for name, recipe, seed in table[["name", "recipe", "seed"]].itertuples(index=False)
    }
    return SimpleNamespace(table=table, records=records, **tables)


def one_seed(measured=None, **tables):
    """`measured` has the result of each (measure, name)."""
    measured = measured or {}

    class Planted(Study):
        def measured(self, measure, name, seed):
            if (measure, name) not in measured:
                raise MissingRun(name)
            return measured[measure, name]

    runs = planted_runs(models=[name for _, name in measured], **tables)
    return Planted(runs, "paper").seeds[0]
