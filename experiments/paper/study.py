"""The runs of one recipe, as claims and figures read them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import pandas as pd

import interp
from experiments.measurements import describe
from experiments.presenting import pick
from training import Recipe, preset
from training.measures import selection_score
from training.presets import TABLE_S2, TABLE_S3
from training.recipes import RECIPES, named_recipe

# The paper's own training, as its text and as its authors' code describe it.
PAPERS_RECIPES = ("paper", "authors")

Result = TypeVar("Result")
# From a model and the seed of its sample.
Measure = Callable[[interp.Transformer, int], Result]


class MissingRun(Exception):
    """A run that is needed has not been trained, or its weights were not kept."""


@dataclass(eq=False)
class Study:
    """Every seed of one recipe. `seed` is for samples, and `full` allows slow figures."""

    runs: interp.Runs
    recipe: str
    seed: int = 0
    full: bool = False
    _measured: dict[tuple[Measure, str, int], Any] = field(default_factory=dict)

    @cached_property
    def changes(self) -> list[str]:
        """How the runs of the paper's tables depart from the recipe whose name they carry."""
        names_by_setting = defaultdict(set)
        for (name, recipe, _), record in self.runs.records.items():
            if recipe == self.recipe and recipe in RECIPES and name in TABLE_S2 | TABLE_S3:
                for setting in _changed_settings(name, Recipe(**record["training"]["recipe"])):
                    names_by_setting[setting].add(name)
        return [
            f"{setting} in {', '.join(sorted(names))}"
            for setting, names in names_by_setting.items()
        ]

    @property
    def title(self) -> str:
        """An altered recipe is not the paper's training, so under this title it decides nothing."""
        return f"altered {self.recipe}" if self.changes else self.recipe

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return pick(self.runs.metrics, recipe=self.recipe)

    @cached_property
    def curves(self) -> pd.DataFrame:
        return pick(self.runs.curves, recipe=self.recipe)

    @cached_property
    def scores(self) -> pd.DataFrame:
        return pick(self.runs.scores, recipe=self.recipe)

    @cached_property
    def seeds(self) -> dict[int, "SeedRuns"]:
        table = pick(self.runs.table, recipe=self.recipe)
        return {
            seed: SeedRuns(self, dict.fromkeys(names, seed))
            for seed, names in table.groupby("seed")["name"]
        }

    @cached_property
    def best(self) -> "SeedRuns":
        """Of each name, the kept model that the paper would pick. No test data has a say."""
        kept = pick(self.runs.table, recipe=self.recipe, has_weights=True)
        best = {
            name: max(seeds, key=lambda seed: self._validation_score(name, seed))
            for name, seeds in kept.groupby("name")["seed"]
        }
        return SeedRuns(self, best)

    def model(self, name: str, seed: int) -> interp.Transformer:
        if pick(self.runs.table, name=name, recipe=self.recipe, seed=seed, has_weights=True).empty:
            raise MissingRun(name)
        return interp.load(self.runs.folders[name, self.recipe, seed])

    def measured(self, measure: Measure[Result], name: str, seed: int) -> Result:
        """Claims and figures share each measurement, so it is taken once."""
        if (measure, name, seed) not in self._measured:
            self._measured[measure, name, seed] = measure(self.model(name, seed), self.seed)
        return self._measured[measure, name, seed]

    def measured_by_seed(self, measure: Measure[pd.DataFrame], name: str) -> pd.DataFrame:
        """The tables of all the kept models of a name, with a `seed` column."""
        kept = pick(self.runs.table, name=name, recipe=self.recipe, has_weights=True)
        if kept.empty:
            raise MissingRun(name)
        tables = [self.measured(measure, name, seed).assign(seed=seed) for seed in kept["seed"]]
        return pd.concat(tables, ignore_index=True)

    def _validation_score(self, name: str, seed: int) -> tuple[float, float]:
        """What training picks checkpoints by, at the step whose weights were kept."""
        step = self.runs.records[name, self.recipe, seed]["step"]
        points = pick(self.curves, name=name, seed=seed, step=step)
        return selection_score(points.to_dict("records"))


def _changed_settings(name: str, used: Recipe) -> list[str]:
    named = named_recipe(used.name, preset(name).suite)
    return [
        f"{key} = {value}"
        for key, value in used
        if key != "precision" and value != getattr(named, key)
    ]


@dataclass(frozen=True)
class SeedRuns:
    """One run of each name: all of one seed, or each name's best.

    A number from a run that is missing is NaN, which leaves out the tests that read it. A table
    from such a run raises `MissingRun`, which leaves out the seed.
    """

    study: Study
    seeds: Mapping[str, int]

    def accuracy(self, name: str, metric: str = "item_accuracy", **where: Any) -> float:
        """A test score: by default over all tasks, teacher-forced, on the longer lengths."""
        where = {"lengths": "longer", "mode": "teacher", "task": "all"} | where
        return self._mean(self.study.metrics, name, metric, where)

    def accuracy_at(self, name: str, metric: str, by: str, at: range, **where: Any) -> float:
        """The mean test score over some lengths or answer steps, by default teacher-forced."""
        where = {"mode": "teacher", "by": by, "at": list(at)} | where
        return self._mean(self.study.scores, name, metric, where)

    def curve_height(self, name: str, metric: str, lengths: str) -> float:
        """The mean of a learning curve."""
        return self._mean(self.study.curves, name, metric, {"lengths": lengths})

    def curves(self, name: str, lengths: str) -> pd.DataFrame:
        return pick(self.study.curves, name=name, seed=self._seed(name), lengths=lengths)

    def model(self, name: str) -> interp.Transformer:
        return self.study.model(name, self._seed(name))

    def measured(self, measure: Measure[Result], name: str) -> Result:
        return self.study.measured(measure, name, self._seed(name))

    def number(self, measure: Measure[Mapping[str, float]], name: str, key: str) -> float:
        """One of the numbers that `measure` gives."""
        try:
            return self.measured(measure, name)[key]
        except MissingRun:
            return math.nan

    def _seed(self, name: str) -> int:
        if name not in self.seeds:
            raise MissingRun(name)
        return self.seeds[name]

    def _mean(self, table: pd.DataFrame, name: str, metric: str, where: dict[str, Any]) -> float:
        return pick(table, name=name, seed=self.seeds.get(name), **where)[metric].mean()


@describe.register
def _sample_and_weights(runs: SeedRuns) -> dict[str, Any]:
    """The samples' seed, and the kept weights of those runs that the paper's tables name."""
    study, weights = runs.study, {}
    kept = pick(study.runs.table, recipe=study.recipe, has_weights=True)
    for name, seed in zip(kept["name"], kept["seed"], strict=True):
        if name in TABLE_S2 | TABLE_S3 and runs.seeds.get(name) == seed:
            weights[name] = study.runs.records[name, study.recipe, seed]["weights_sha256"][:16]
    return {"seed": study.seed, "weights": weights}


def studies(runs: interp.Runs, seed: int = 0, full: bool = False) -> list[Study]:
    """The paper's recipes first. Those that add length scaling train another model, so are out."""
    recipes = {
        recipe
        for (_, recipe, _), record in runs.records.items()
        if not record["architecture"]["length_scaling"]
    }
    ordered = [*PAPERS_RECIPES, *sorted(recipes - set(PAPERS_RECIPES))]
    return [Study(runs, recipe, seed, full) for recipe in ordered if recipe in recipes]
