"""Match a user's table or column to the lines of `meta`, by index and never by luck."""

from typing import TypeVar

import numpy as np
import pandas as pd

from interp.errors import InputError

Indexed = TypeVar("Indexed", pd.Series, pd.DataFrame)


def aligned(table: Indexed, meta: pd.DataFrame, what: str) -> Indexed:
    """`table` in the order of `meta`, and with its index.

    A selection numbers its lines afresh, so the same filter of the earlier table has another index.
    It is taken in order if its index still ascends, and no column contradicts `meta`.
    """
    if len(table) != len(meta):
        raise InputError(
            f"{what} must have {len(meta)} lines, one per activation, and not {len(table)}."
        )
    if table.index.equals(meta.index):
        return table
    if table.index.is_unique and meta.index.is_unique and meta.index.isin(table.index).all():
        matched = table.reindex(meta.index)
        if isinstance(table.index, pd.RangeIndex) and not _is_confirmed(matched, meta):
            raise InputError(
                f"{what} is numbered from 0, and the activations' index is in another order, so it "
                "could go by label or by place. Say which, with .loc[meta.index] or with "
                ".set_axis(meta.index)."
            )
        return matched

    index = table.index
    ascends = index.dtype.kind in "iu" and index.is_unique and index.is_monotonic_increasing
    is_in_order = ascends and meta.index.is_monotonic_increasing
    if is_in_order and not differing_columns(pd.DataFrame(table), meta):
        return table.set_axis(meta.index)
    raise InputError(
        f"{what} has another index than the activations' table, so their lines cannot be matched. "
        "Build it from acts.meta, or give it that index with set_axis if the order is the same."
    )


def is_only_numbered(table: pd.DataFrame) -> bool:
    """Whether a table's index just counts its lines, and so is not the user's own."""
    return table.index.equals(pd.RangeIndex(len(table)))


def kept_lines(derived: pd.DataFrame, meta: pd.DataFrame) -> np.ndarray | None:
    """Of a table made from the numbered lines of `meta`: which it holds, or None if others."""
    lines = derived.index
    is_subset = lines.dtype.kind in "iu" and lines.is_unique and lines.isin(range(len(meta))).all()
    return lines.to_numpy() if is_subset and _is_confirmed(derived, meta.iloc[lines]) else None


def _is_confirmed(table: pd.Series | pd.DataFrame, meta: pd.DataFrame) -> bool:
    """Whether the two have a column in common, and agree in all such, line by line."""
    columns = pd.DataFrame(table)
    return bool(columns.columns.isin(meta.columns).any()) and not differing_columns(columns, meta)


def differing_columns(first: pd.DataFrame, second: pd.DataFrame) -> list[str]:
    """The columns that two tables of one length both have, and that differ line by line."""
    shared = [name for name in first.columns if name in second.columns]
    return [name for name in shared if not _same_values(first[name], second[name])]


def _same_values(first: pd.Series, second: pd.Series) -> bool:
    is_known = first.notna().to_numpy()
    if not np.array_equal(is_known, second.notna().to_numpy()):
        return False
    values = [column.to_numpy(dtype=object)[is_known].tolist() for column in (first, second)]
    try:
        return values[0] == values[1]
    except ValueError:  # cells that hold arrays
        return all(map(np.array_equal, *values))
