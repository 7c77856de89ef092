"""Selecting lines, averaging over seeds, and writing numbers for people to read."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

Formatter = Callable[[float], str]
MISSING = "\N{EN DASH}"


def pick(table: pd.DataFrame, **columns: Any) -> pd.DataFrame:
    """The lines with these values, or with any of a list of them, in the order of `name`."""
    for column, wanted in columns.items():
        table = table[table[column].isin(wanted if isinstance(wanted, list) else [wanted])]
    names = columns.get("name")
    if not isinstance(names, list):
        return table
    return table.sort_values("name", key=lambda column: column.map(names.index), kind="stable")


def stacked(tables: Mapping[Any, pd.DataFrame], *names: str) -> pd.DataFrame:
    """One table, with the keys in columns of these names."""
    return pd.concat(tables, names=list(names)).reset_index(list(names)).reset_index(drop=True)


def wrong_steps(scores: pd.DataFrame) -> pd.Series:
    """Which lines of `interp.evaluate_tokens` have a wrong feature, or a wrong label."""
    return (scores[["item_accuracy", "label_accuracy"]] < 1).any(axis=1)


def over_seeds(table: pd.DataFrame, by: list[str], metrics: list[str]) -> pd.DataFrame:
    """As `interp.summarize`, but over seeds, with `low` and `high` a standard error away."""
    per_seed = table.groupby([*by, "seed"], sort=False)[metrics].mean().reset_index()
    groups = per_seed.melt(by, metrics, "metric").groupby([*by, "metric"], sort=False)
    summary = groups["value"].agg(mean="mean", error="sem", seeds="count")
    error = summary.pop("error")
    return summary.assign(low=summary["mean"] - error, high=summary["mean"] + error).reset_index()


def plain_means(table: pd.DataFrame, by: list[str], metrics: list[str]) -> pd.DataFrame:
    """As `interp.summarize`, for recorded means, which have no interval."""
    means = table.melt(by, metrics, "metric").groupby([*by, "metric"], sort=False)["value"].mean()
    return pd.DataFrame({"mean": means, "low": means, "high": means}).reset_index()


def mean_and_deviation(by_seed: pd.Series) -> str:
    """Shares, in percent and as the paper writes them: "99.48 ± 0.13"."""
    spread = f" ± {100 * by_seed.std():.2f}" if len(by_seed) > 1 else ""
    return f"{100 * by_seed.mean():.2f}{spread}"


def span(shares: pd.Series) -> str:
    low, high = percent(shares.min()), percent(shares.max())
    return low if low == high else f"{low} to {high}"


def _formatter(pattern: str, scale: float = 1) -> Formatter:
    def write(value: float) -> str:
        if math.isnan(value):
            return MISSING
        return pattern.format(value * scale).replace("-", "\N{MINUS SIGN}")

    return write


accuracy = _formatter("{:.2%}")
tenths = _formatter("{:.1%}")
_whole_percent = _formatter("{:z.0%}")
points = _formatter("{:z.1f} points", 100)
fine_points = _formatter("{:z.2f} points", 100)
plain = _formatter("{:z.2f}")
signed = _formatter("{:+z.2f}")
count = _formatter("{:.2g}")
whole = _formatter("{:,.0f}")
times = _formatter("{:.1f} times")
steps = _formatter("{:z,.0f} steps")


def percent(share: float) -> str:
    """A whole number, unless that would pass a share off as all."""
    return accuracy(share) if 0.995 <= share < 0.99995 else _whole_percent(share)
