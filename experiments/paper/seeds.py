"""From runs to what figures and claims need: a line per seed, or a mean over seeds."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

import interp
from interp.lab.runs import RUN_KEYS

SEED = ["recipe", "seed"]
TRAINING_LENGTHS = (5, 25)

Key = tuple[str, str, int]


def on_the_papers_model(runs: interp.Runs) -> interp.Runs:
    """Without the recipes that change the model, by adding length scaling."""
    return runs.without("exact").without("quick")


def section(function: Callable[..., dict]) -> interp.Experiment:
    """An experiment on the paper's model."""

    @functools.wraps(function)
    def on_the_papers_runs(runs: interp.Runs, **others: Any) -> dict:
        return function(on_the_papers_model(runs), **others)

    return interp.experiment(on_the_papers_runs)


def pick(table: pd.DataFrame, **columns: Any) -> pd.DataFrame:
    """The lines with these values, or with any of a list of them, in the order of `name`."""
    for column, wanted in columns.items():
        table = table[table[column].isin(wanted if isinstance(wanted, list) else [wanted])]
    names = columns.get("name")
    if not isinstance(names, list):
        return table
    return table.sort_values("name", key=lambda each: each.map(names.index), kind="stable")


def by_seed(table: pd.DataFrame, values: str, names: Iterable[str]) -> pd.DataFrame:
    """A line per recipe and seed, and a column of means per run name: NaN where none was run."""
    means = table.groupby(RUN_KEYS)[values].mean()
    return means.unstack("name").reindex(columns=list(names))


def over_seeds(table: pd.DataFrame, by: list[str], metrics: list[str]) -> pd.DataFrame:
    """As `interp.summarize`, but over seeds, with `low` and `high` a standard error away."""
    keys = ["recipe", *by]
    per_seed = table.groupby([*keys, "seed"], sort=False)[metrics].mean().reset_index()
    groups = per_seed.melt(keys, metrics, "metric").groupby([*keys, "metric"], sort=False)
    summary = groups["value"].agg(mean="mean", error="sem", seeds="count")
    error = summary.pop("error")
    return summary.assign(low=summary["mean"] - error, high=summary["mean"] + error).reset_index()


def measure(
    models: Mapping[Key, interp.Transformer], function: Callable[[interp.Transformer], pd.DataFrame]
) -> pd.DataFrame:
    return stacked({key: function(model) for key, model in models.items()})


def stacked(tables: Mapping[Key, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=RUN_KEYS).reset_index(RUN_KEYS).reset_index(drop=True)


def first_titles(keys: Iterable[Key]) -> dict[Key, str]:
    """A title for the lowest seed of each name and recipe. Pictures show it, never the best."""
    firsts: dict[tuple[str, str], Key] = {}
    for key in keys:
        firsts[key[:2]] = min(firsts.get(key[:2], key), key)
    return {key: "{}, {} recipe, seed {}".format(*key) for key in firsts.values()}


def first_seeds(models: Mapping[Key, Any]) -> dict[str, Any]:
    return {title: models[key] for key, title in first_titles(models).items()}


def judge(claim: interp.Claim, columns: Mapping[str, pd.Series], needs: str) -> dict[str, Any]:
    """The verdict on the seeds that have a value for `needs`, under the claim's name."""
    table = pd.DataFrame(dict(columns)).dropna(subset=needs).rename_axis(SEED)
    return {f"claim {claim.number}": claim.judge(table.reset_index())}


def not_run(*claims: interp.Claim) -> dict[str, Any]:
    verdicts = {f"claim {claim.number}": claim.judge() for claim in claims}
    return {"note": "The runs that this section needs are missing."} | verdicts


def figure(name: str, summary: pd.DataFrame, *args: Any, **options: Any) -> dict[str, Any]:
    """`plot_summary` and its data, or nothing if there are no such runs."""
    if summary.empty:
        return {}
    summary = summary.sort_values("recipe", kind="stable")  # a row of panels has one recipe
    return {name: interp.plot_summary(summary, *args, **options), f"{name}: data": summary}
