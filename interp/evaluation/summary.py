"""Means with intervals. Rows of one sequence are not independent, so they form one cluster."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from interp.digests import digest
from interp.errors import InputError, check_choice, check_choices
from interp.evaluation.intervals import RESAMPLES, SHARE, UNBOUNDED, Bounds, means_with_intervals
from interp.model.user_hooks import USER_HOOKS
from interp.runs.fingerprints import CHANGED

# Lines that differ in one of these are never pooled.
NEVER_POOLED = ("mode", "intervention", "model", "paired_by")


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

    docs/reference/scores.md says how intervals are made, and how often they cover the true mean.

    Args:
        table: Scores, with a `sequence` column. Each `sample` has sequences of its own. NaN is
            left out of a mean.
        by: The columns to group by. `mode`, `intervention`, `model` and `paired_by` are added.
        metrics: The columns to average. By default, every float or boolean one.
        bounds: The least and the most that a metric can be, by its name. By default a column that
            stays within 0 and 1 is taken for a share, and any other has no bounds.
        resamples: How often the bootstrap draws.
        seed: The bootstrap's seed.

    Returns:
        The table of means. One sequence gives no interval. If any score is NaN, as an empty
        answer's accuracy is, a column `left_out` counts those lines.

    Raises:
        InputError: For an unknown column, an empty table, a score outside its bounds, or two
            scores of one row under hooks or code of your own, which `by` must tell apart.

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

    provenance = [name for name in NEVER_POOLED if name in table and name not in keys]
    grouping = keys + provenance
    lines = [
        line | dict(zip(grouping, key, strict=True))
        for key, group in _groups(table, grouping)
        for line in _means(group, ranges, seed, resamples)
    ]
    counts = ["sequences", "left_out"] if table[names].isna().any(axis=None) else ["sequences"]
    columns = [*keys, "metric", "mean", "low", "high", *counts, *provenance]
    if "sample" in table and "sample" not in keys:
        columns.append("sample")
    return _in_order(pd.DataFrame(lines)[columns], table[keys])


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
    _check_is_one_measurement(group, list(bounds))
    sequence, named = pd.factorize(group["sequence"], sort=True)[0], {}
    if "sample" in group:
        sample, samples = pd.factorize(
            group["sample"].astype(str), sort=True, use_na_sentinel=False
        )
        sequence = pd.factorize(sample * len(group) + sequence, sort=True)[0]
        pooled = f"{len(samples)} samples ({digest(*map(str, samples))})"
        named["sample"] = samples[0] if len(samples) == 1 else pooled
    columns = group[list(bounds)].to_numpy(dtype=float, na_value=np.nan).T
    is_known = ~np.isnan(columns)
    sums = np.stack([np.bincount(sequence, column) for column in np.where(is_known, columns, 0)])
    counts = np.stack([np.bincount(sequence, column) for column in is_known])
    results = means_with_intervals(sums.T, counts.T, list(bounds.values()), seed, resamples)
    for name, (mean, low, high), count in zip(bounds, results, counts, strict=True):
        sequences = np.count_nonzero(count)
        line = {"metric": name, "mean": mean, "low": low, "high": high, "sequences": sequences}
        yield line | {"left_out": len(group) - int(count.sum())} | named


def _check_is_one_measurement(group: pd.DataFrame, metrics: list[str]) -> None:
    """No name says what a user's function computes, but two of them score one row differently."""
    names = " ".join(str(group[name].iloc[0]) for name in NEVER_POOLED if name in group)
    if "sample" not in group or (USER_HOOKS not in names and CHANGED not in names):
        return
    places = list(group.filter(["sample", "sequence", "task", "source_task", "step", "pos"]))
    if group.drop_duplicates([*places, *metrics]).duplicated(places).any():
        raise InputError(
            "These lines score the same rows under different hooks or code of your own. Give each "
            "table a column that says which, and name it in by=."
        )


def _in_order(summary: pd.DataFrame, keys: pd.DataFrame) -> pd.DataFrame:
    """Numbers and ordered categories ascend. Names keep the order in which they first appear."""
    ordered = {name: kind for name, kind in keys.dtypes.items() if getattr(kind, "ordered", False)}
    summary = summary.astype(ordered)

    def rank(column: pd.Series) -> pd.Series:
        has_order = column.name in ordered or pd.api.types.is_numeric_dtype(column)
        return column if has_order else pd.Series(pd.factorize(column)[0])

    if keys.columns.empty:
        return summary
    return summary.sort_values(list(keys), key=rank, kind="stable", ignore_index=True)
