"""Means with bootstrap intervals. Rows of one sequence are not independent, so it is the unit."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from interp.errors import InputError, check_choices
from interp.limits import check_whole
from interp.seeds import stream

# Tables measured in different ways are never pooled.
_CONDITIONS = ("mode", "intervention")
RESAMPLES = 1_000
_DRAWS_AT_ONCE = 2_000_000


def summarize(
    table: pd.DataFrame,
    by: str | Iterable[str] = (),
    metrics: str | Iterable[str] | None = None,
    *,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> pd.DataFrame:
    """A line per group and metric: `mean`, its 95% interval `low` to `high`, and `sequences`.

    The metrics default to every float or boolean column. NaN is left out of a mean.

    >>> table = pd.DataFrame({"sequence": [0, 1, 2, 3], "score": [1.0, 0.0, 1.0, 1.0]})
    >>> summarize(table)
      metric  mean   low  high  sequences
    0  score  0.75  0.25   1.0          4
    """
    check_choices("column", "sequence", table.columns)
    by = [by] if isinstance(by, str) else list(by)
    keys = check_choices("column", by, table.columns) if by else []
    conditions = [name for name in _CONDITIONS if name in table and name not in keys]
    if metrics is None:
        metrics = [name for name in table.select_dtypes(["float", "bool"]) if name not in keys]
        metrics = [name for name in metrics if name != "uses_answer"]
    names = check_choices("metric", metrics, table.select_dtypes(["number", "bool"]).columns)
    if table.empty:
        raise InputError("The table is empty, so it has no mean. Keep at least one row.")

    grouping = keys + conditions
    groups = (
        table.groupby(grouping, observed=True, sort=False, dropna=False)
        if grouping
        else [((), table)]
    )
    lines = [
        dict(zip(grouping, key, strict=True)) | line
        for key, group in groups
        for line in _means(group, names, seed, resamples)
    ]
    summary = pd.DataFrame(lines)[
        [*keys, "metric", "mean", "low", "high", "sequences", *conditions]
    ]
    return _numbers_ascending(summary, keys)


def bootstrap_sums(
    values: Float[np.ndarray, "row column"],
    sequence: Int[np.ndarray, " row"],
    seed: int,
    resamples: int = RESAMPLES,
) -> Float[np.ndarray, "sample column"]:
    """Column sums: first of the data, then of each resample of `sequence`, which counts from 0."""
    by_sequence = np.stack([np.bincount(sequence, column) for column in values.T], axis=1)
    n, rng = len(by_sequence), stream(seed, "bootstrap")
    sums, block = [by_sequence.sum(axis=0, keepdims=True)], max(1, _DRAWS_AT_ONCE // n)
    for start in range(0, check_whole("resamples", resamples), block):
        drawn = rng.integers(n, size=(min(block, resamples - start), n))
        offsets = n * np.arange(len(drawn))[:, None]
        times = np.bincount((drawn + offsets).ravel(), minlength=drawn.size).reshape(-1, n)
        sums.append(times @ by_sequence)
    return np.concatenate(sums)


def interval(samples: Float[np.ndarray, " sample"], sequences: int) -> tuple[float, float, float]:
    """A statistic of `bootstrap_sums`, and its 95% percentile interval. One sequence gives none."""
    resampled = samples[1:][np.isfinite(samples[1:])]
    has_spread = sequences > 1 and len(resampled) > 0
    low, high = np.quantile(resampled, [0.025, 0.975]) if has_spread else (np.nan, np.nan)
    return samples[0], low, high


def _means(group: pd.DataFrame, names: list[str], seed: int, resamples: int) -> Iterator[dict]:
    sequence = pd.factorize(group["sequence"], sort=True)[0]
    values = group[names].to_numpy(dtype=float, na_value=np.nan)
    known = ~np.isnan(values)
    columns = np.hstack([np.where(known, values, 0.0), known])
    with np.errstate(invalid="ignore"):
        sums, counts = np.hsplit(bootstrap_sums(columns, sequence, seed, resamples), 2)
        means = sums / counts
    for index, name in enumerate(names):
        n = len(np.unique(sequence[known[:, index]]))
        mean, low, high = interval(means[:, index], n)
        yield {"metric": name, "mean": mean, "low": low, "high": high, "sequences": n}


def _numbers_ascending(summary: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Numbers ascend, and names keep the order in which they first appear."""

    def rank(column: pd.Series) -> pd.Series:
        is_number = pd.api.types.is_numeric_dtype(column)
        return column if is_number else pd.Series(pd.factorize(column)[0])

    return (
        summary.sort_values(keys, key=rank, kind="stable", ignore_index=True) if keys else summary
    )
