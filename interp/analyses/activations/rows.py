"""From a line for each token to a line for each whole list or prompt."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from interp.analyses.activations.alignment import differing_columns
from interp.errors import InputError, check_choice

ByToken = Int[np.ndarray, " token"]


def row_numbers(meta: pd.DataFrame, group: str) -> ByToken:
    """The row that each token is in, counted from 0."""
    keys = [name for name in dict.fromkeys(["row", "prompt", group]) if name in meta]
    if not keys:
        raise InputError("by_row needs a column that names each token's row. Pass it as group=.")
    # Equal prompts share a number, and the second of them repeats each position.
    repeat = [meta.groupby([*keys, "pos"]).cumcount()] if "pos" in meta else []
    return meta.groupby([*keys, *repeat], sort=False, dropna=False).ngroup().to_numpy()


def padded(
    order: ByToken, row: ByToken, values: Float[np.ndarray, "token width"]
) -> Float[np.ndarray, "row place width"]:
    """`order` sorts the tokens by row and position, and `row` is in that order."""
    place = np.arange(len(row)) - np.searchsorted(row, row)
    by_row = np.zeros((row[-1] + 1, place.max() + 1, values.shape[1]), np.float32)
    by_row[row, place] = values[order]
    return by_row


def row_table(meta: pd.DataFrame, row: ByToken, more: dict[str, tuple[str, Any]]) -> pd.DataFrame:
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
