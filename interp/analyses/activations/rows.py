"""Choose and arrange rows: by a mask, by values of `meta`, or stacked into whole lists."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp.analyses.activations.alignment import aligned, differing_columns, is_only_numbered
from interp.analyses.activations.baselines import Baselines, baselines_of
from interp.analyses.activations.groups import ByRow
from interp.analyses.activations.mapping import with_step
from interp.errors import InputError, check_choice

if TYPE_CHECKING:
    from interp.analyses.activations.core import Activations


def masked(acts: Activations, mask: Any) -> Activations:
    if isinstance(mask, pd.Series) and len(mask) == len(acts):
        mask = mask.sort_index() if is_only_numbered(acts.meta) else mask
        # Without its name, as a condition on a column is not that column.
        mask = aligned(mask.rename(None), acts.meta, "The condition")
    chosen = np.array(pd.Series(mask).fillna(False).infer_objects())
    if chosen.shape != (len(acts),) or chosen.dtype != bool or not chosen.any():
        raise InputError("Select with one boolean per row of meta, at least one of them true.")
    lines, meta = np.flatnonzero(chosen), acts.meta[chosen]
    if is_only_numbered(acts.meta):
        meta = meta.reset_index(drop=True)
    return _arranged(acts, itemgetter(lines), lines, meta)


def matching(acts: Activations, columns: dict[str, Any]) -> Activations:
    wanted = {}
    for name, given in columns.items():
        check_choice("column", name, acts.meta.columns)
        wanted[name] = list(given) if isinstance(given, list | tuple | range) else [given]
        for value in wanted[name]:
            check_choice(name, value, acts.meta[name].dropna().unique())
    selected = masked(acts, _matches(wanted, acts.meta))
    if acts._step is None:
        return selected
    # Unlike a mask, this fits whatever lines `map` makes on one side of a split.
    return with_step(acts, selected, transform=partial(_keep_matching, wanted))


def stacked(acts: Activations, columns: dict[str, tuple[str, Any]]) -> Activations:
    if acts.values.ndim == 3:
        raise InputError("These are whole rows already. Call by_row once.")
    row, meta = _row_numbers(acts.meta, acts.group), acts.meta
    order = np.lexsort([meta["pos"] if "pos" in meta else np.arange(len(meta)), row])
    last_tokens = order[np.bincount(row).cumsum() - 1]
    table = _row_table(meta.iloc[order], row[order], columns)
    whole = _arranged(acts, partial(_padded, order, row[order]), last_tokens, table)
    return replace(whole, site=f"{acts.site}, by row", model=None, item=None)


def _arranged(
    acts: Activations, arrange: Callable, lines: ByRow, meta: pd.DataFrame
) -> Activations:
    """`arrange` picks or stacks values, and `lines` has an old line for each new row."""
    values, contexts = arrange(acts.values), acts._contexts[lines]
    baselines = Baselines.of(values, baselines_of(acts).changed_by(arrange))
    after = replace(acts, values=values, meta=meta, _baselines=baselines, _contexts=contexts)
    return after if acts._step is None else with_step(acts, after, arrange=arrange, lines=lines)


def _matches(wanted: dict[str, list], meta: pd.DataFrame) -> np.ndarray:
    return meta[list(wanted)].isin(wanted).all(axis=1).to_numpy(dtype=bool)


def _keep_matching(
    wanted: dict[str, list], values: np.ndarray, meta: pd.DataFrame
) -> tuple[np.ndarray, pd.DataFrame]:
    mask = _matches(wanted, meta)
    return values[mask], meta.reset_index(drop=True)[mask]


def _row_numbers(meta: pd.DataFrame, group: str) -> ByRow:
    """The row that each token is in, counted from 0."""
    keys = [name for name in dict.fromkeys(["row", "prompt", group]) if name in meta]
    if not keys:
        raise InputError("by_row needs a column that names each token's row. Pass it as group=.")
    # Equal prompts share a number, and the second of them repeats each position.
    repeat = [meta.groupby([*keys, "pos"]).cumcount()] if "pos" in meta else []
    return meta.groupby([*keys, *repeat], sort=False, dropna=False).ngroup().to_numpy()


def _padded(
    order: ByRow, row: ByRow, values: Float[np.ndarray, "token width"]
) -> Float[np.ndarray, "row place width"]:
    """`order` sorts the tokens by row and position, and `row` is in that order."""
    place = np.arange(len(row)) - np.searchsorted(row, row)
    by_row = np.zeros((row[-1] + 1, place.max() + 1, values.shape[1]), np.float32)
    by_row[row, place] = values[order]
    return by_row


def _row_table(meta: pd.DataFrame, row: ByRow, more: dict[str, tuple[str, Any]]) -> pd.DataFrame:
    by_row = meta.groupby(row)
    first, last = by_row.first(skipna=False), by_row.last(skipna=False)
    varying = differing_columns(meta, first.iloc[row])
    columns = dict(first.drop(columns=varying).items())
    for name in varying:
        columns.setdefault(f"first_{name}", first[name])
        columns.setdefault(f"last_{name}", last[name])
    for name, (column, function) in more.items():
        check_choice("column", column, meta.columns)
        columns[name] = by_row[column].agg(function)
    return pd.DataFrame({"tokens": by_row.size()} | columns).reset_index(drop=True)
