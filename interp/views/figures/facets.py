"""Check a table, and cut it into what each panel shows. Nothing is averaged or left out."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from interp.errors import InputError, check_choice, check_choices
from interp.views import words

Metrics = str | Iterable[str] | None
_PROVENANCE = (
    *("model", "mode", "method", "site", "role", "estimator"),
    *("paired_by", "intervention", "sample", "train_task", "train_target"),
)


class Facet(NamedTuple):
    """One panel's lines of a table, and what they have in common, in words, by column."""

    names: dict[str, str]
    table: pd.DataFrame

    def title(self, without: str | None = None) -> str:
        names = (name for column, name in self.names.items() if column != without)
        return ", ".join(filter(None, names))


def require(table: pd.DataFrame, *columns: str) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise InputError("There is nothing to plot. Pass the table that the analysis returned.")
    for name in columns:
        check_choice("column", name, table.columns)


def with_metrics(table: pd.DataFrame, metric: Metrics) -> pd.DataFrame:
    require(table, "metric", "mean")
    if metric is None:
        return table
    return table[table["metric"].isin(check_choices("metric", metric, table["metric"].unique()))]


def split(table: pd.DataFrame, by: Iterable[str], cell: Iterable[str] = ()) -> list[Facet]:
    """`table` by those of these columns that it has, in its own order.

    The columns in `cell` place a line within a panel. If two lines would share a place and differ
    in model, intervention or the like, that column divides the panels too.
    """
    keys = [name for name in dict.fromkeys(by) if name in table]
    places = [name for name in cell if name in table]
    for name in table.filter(_PROVENANCE):
        taken = list(dict.fromkeys([*keys, *places]))
        if not places or name in taken:
            continue
        if table.groupby(taken, observed=True, dropna=False)[name].nunique(dropna=False).max() > 1:
            keys.append(name)
    if not keys:
        return [Facet({}, table)]
    return [
        Facet(dict(zip(keys, map(words.value, keys, values), strict=True)), lines)
        for values, lines in table.groupby(keys, sort=False, observed=True, dropna=False)
    ]


def split_effects(
    effects: pd.DataFrame, metric: Metrics, by: list[str], cell: list[str]
) -> list[Facet]:
    """`split` for ablations and patches. A metric's name says if it is a drop or an estimate."""
    # A table of patches has the one, and a table of ablations the other.
    default = [
        name for name in ("log_prob_diff", "item_accuracy") if name in set(effects["metric"])
    ]
    effects = with_metrics(effects, metric or default or None)
    if "effect" in effects:
        metrics = names("metric", effects["metric"])
        effects = effects.assign(metric=effects["effect"].astype(str) + " in " + metrics)
    if "method" in effects:  # which ablations lack
        effects = effects.assign(method=effects["method"].fillna("exact"))
    is_estimated = "method" in effects and (effects["method"] != "exact").any()
    kinds = ["mode", "method", "metric"] if is_estimated else ["mode", "metric"]
    return split(effects, [*by, *kinds], cell)


def grid(table: pd.DataFrame, rows: str, columns: str, values: str) -> pd.DataFrame:
    """A pivot that keeps the table's order."""
    require(table, rows, columns, values)
    if table.duplicated([rows, columns]).any():
        raise InputError(f"Several lines share a {rows} and a {columns}. Filter the table first.")
    cells = table.pivot(index=rows, columns=columns, values=values)
    return cells.loc[table[rows].unique(), table[columns].unique()]


def names(column: str, values: Iterable[object]) -> list[str]:
    return [words.value(column, value) for value in values]
