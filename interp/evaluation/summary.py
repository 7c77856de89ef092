"""Means with intervals. Rows of one sequence are not independent, so they form one cluster."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from interp.errors import InputError, check_choice, check_choices
from interp.evaluation.intervals import RESAMPLES, SHARE, UNBOUNDED, Bounds, means_with_intervals

# Tables measured in different ways are never pooled.
_CONDITIONS = ("mode", "intervention")


def summarize(
    table: pd.DataFrame,
    by: str | Iterable[str] = (),
    metrics: str | Iterable[str] | None = None,
    *,
    bounds: Mapping[str, Bounds] | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> pd.DataFrame:
    """A line per group and metric: `mean`, its 95% interval `low` to `high`, and `sequences`.

    docs/concepts.md says how the intervals are made, and how often they cover the true mean.

    Args:
        table: Scores, with a `sequence` column. NaN is left out of a mean.
        by: The columns to group by. `mode` and `intervention` are always added.
        metrics: The columns to average. By default, every float or boolean one.
        bounds: The least and the most that a metric can be, by its name. By default a column that
            stays within 0 and 1 is taken for a share, and any other has no bounds.
        resamples: How often the bootstrap draws.
        seed: The bootstrap's seed.

    Returns:
        The table of means. One sequence gives no interval.

    Raises:
        InputError: For an unknown column, an empty table, or a score outside its bounds.

    Examples:
        >>> table = pd.DataFrame({"sequence": range(20), "exact": True})
        >>> summarize(table).round(2)
          metric  mean   low  high  sequences
        0  exact   1.0  0.83   1.0         20
    """
    check_choices("column", "sequence", table.columns)
    by = [by] if isinstance(by, str) else list(by)
    keys = check_choices("column", by, table.columns) if by else []
    names = _metric_names(table, metrics, keys)
    if table.empty:
        raise InputError("The table is empty, so it has no mean. Keep at least one row.")
    if table["sequence"].isna().any():
        raise InputError("Some lines have no `sequence`. Give each the number of its sequence.")
    for name in bounds or {}:
        check_choice("metric", name, names)
    ranges = {name: _bounds(table[name], (bounds or {}).get(name)) for name in names}

    conditions = [name for name in _CONDITIONS if name in table and name not in keys]
    grouping = keys + conditions
    lines = [
        dict(zip(grouping, key, strict=True)) | line
        for key, group in _groups(table, grouping)
        for line in _means(group, ranges, seed, resamples)
    ]
    columns = [*keys, "metric", "mean", "low", "high", "sequences", *conditions]
    return _numbers_ascending(pd.DataFrame(lines)[columns], keys)


def _metric_names(
    table: pd.DataFrame, metrics: str | Iterable[str] | None, keys: list[str]
) -> list[str]:
    if metrics is None:
        candidates = table.select_dtypes(["float", "bool"])
        metrics = [name for name in candidates if name not in (*keys, "uses_answer")]
    names = check_choices("metric", metrics, table.columns)
    if others := list(table[names].select_dtypes(exclude=["number", "bool"])):
        raise InputError(
            f"The metric {others[0]!r} does not hold numbers. Convert it with astype(float)."
        )
    return names


def _groups(table: pd.DataFrame, by: list[str]) -> Iterable[tuple[tuple, pd.DataFrame]]:
    if not by:
        return [((), table)]
    return table.groupby(by, observed=True, sort=False, dropna=False)


def _bounds(scores: pd.Series, given: Bounds | None) -> Bounds:
    values = scores.to_numpy(dtype=float, na_value=np.nan)
    least, most = given or SHARE
    is_inside = least < most and not ((values < least) | (values > most)).any()
    if given and not is_inside:
        raise InputError(f"{scores.name!r} does not stay within the bounds {given}. Widen them.")
    return (least, most) if is_inside else UNBOUNDED


def _means(
    group: pd.DataFrame, bounds: dict[str, Bounds], seed: int, resamples: int
) -> Iterator[dict]:
    sequence = pd.factorize(group["sequence"], sort=True)[0]
    columns = group[list(bounds)].to_numpy(dtype=float, na_value=np.nan).T
    is_known = ~np.isnan(columns)
    sums = np.stack([np.bincount(sequence, column) for column in np.where(is_known, columns, 0)])
    counts = np.stack([np.bincount(sequence, column) for column in is_known])
    results = means_with_intervals(sums.T, counts.T, list(bounds.values()), seed, resamples)
    for name, (mean, low, high), count in zip(bounds, results, counts, strict=True):
        sequences = np.count_nonzero(count)
        yield {"metric": name, "mean": mean, "low": low, "high": high, "sequences": sequences}


def _numbers_ascending(summary: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Numbers ascend, and names keep the order in which they first appear."""

    def rank(column: pd.Series) -> pd.Series:
        is_number = pd.api.types.is_numeric_dtype(column)
        return column if is_number else pd.Series(pd.factorize(column)[0])

    if not keys:
        return summary
    return summary.sort_values(keys, key=rank, kind="stable", ignore_index=True)
