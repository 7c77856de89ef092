"""Representational similarity between two sets of activations: CKA and RSA."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats

from interp.analyses.activations.alignment import differing_columns
from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.activations.matrices import centred, check_values
from interp.analyses.activations.tables import columns_of
from interp.errors import InputError, check_choice
from interp.limits import check_whole
from interp.seeds import stream


def compare_representations(
    acts: Activations,
    other_acts: Activations,
    method: str = "cka",
    *,
    on: str | Iterable[str] | None = None,
    max_rows: int = 2_000,
    seed: int = 0,
) -> float:
    """The similarity of two sets of activations, which may differ in width. 1 is the most.

    Args:
        acts: One set, from any model.
        other_acts: Another, of the same tokens.
        method: "cka" is linear centred kernel alignment (Kornblith et al., 2019). It ignores
            rotation and overall scale, and is well above 0 for noise unless the rows far outnumber
            the dimensions. "rsa" is Spearman's correlation, over pairs of rows, of the two sets'
            correlation distances (Kriegeskorte et al., 2008).
        on: The columns that identify a row in both tables. By default rows are matched by `row` and
            `pos`, or else by index, and must then agree in every column that both tables have.
        max_rows: "rsa" compares every pair of rows, so it draws this many if there are more.
        seed: The seed of that draw.

    Returns:
        The similarity.

    Raises:
        InputError: If the two are not of the same tokens, or one is constant.
    """
    check_choice("method", method, ["cka", "rsa"])
    check_whole("max_rows", max_rows, least=3)
    for given in (acts, other_acts):
        check_collected(given)
        check_values(given.values)
    if len(acts) < 3:
        raise InputError("Any two rows look alike in every representation. Collect more.")
    first = acts.values
    second = other_acts.values[_matching_rows(acts.meta, other_acts.meta, on)]
    if method == "cka":
        return _linear_cka(centred(first), centred(second))

    rows = stream(seed, "rsa").permutation(len(first))[:max_rows]
    distances = [_correlation_distances(values[rows]) for values in (first, second)]
    return float(stats.spearmanr(*distances).statistic)


def _matching_rows(
    meta: pd.DataFrame, other: pd.DataFrame, on: str | Iterable[str] | None
) -> Int[np.ndarray, " token"]:
    """For each line of `meta`, the place of the same token in `other`."""
    tables = (meta, other)
    if on is not None:
        on = [on] if isinstance(on, str) else list(on)
        keys = [pd.MultiIndex.from_frame(columns_of(table, on)) for table in tables]
    elif all(_has_places(table) for table in tables):
        keys = [pd.MultiIndex.from_frame(table[["row", "pos"]]) for table in tables]
    else:
        keys = [table.index for table in tables]
    if not all(key.is_unique for key in keys):
        raise InputError("Several rows have one key. Name columns that identify a row with on=.")
    rows = keys[1].get_indexer(keys[0])
    if len(meta) != len(other) or (rows < 0).any():
        raise InputError(
            f"These are not the same tokens: of {len(meta)} and {len(other)} rows, "
            f"{(rows >= 0).sum()} match. Collect both from one batch, with the same role."
        )
    if on is None and (differing := differing_columns(meta, other.iloc[rows])):
        raise InputError(
            f"These are not the same tokens: their {differing[0]!r} differs. Collect both from one "
            "batch, or name the columns that identify a row with on=."
        )
    return rows


def _has_places(meta: pd.DataFrame) -> bool:
    return {"row", "pos"} <= set(meta.columns) and not meta.duplicated(["row", "pos"]).any()


def _linear_cka(
    first: Float[np.ndarray, "token first"], second: Float[np.ndarray, "token second"]
) -> float:
    if len(first) < max(first.shape[1], second.shape[1]):  # the same value, from smaller matrices
        kernels = first @ first.T, second @ second.T
        shared = (kernels[0] * kernels[1]).sum()
    else:
        kernels = first.T @ first, second.T @ second
        shared = np.linalg.norm(first.T @ second) ** 2
    return float(shared / np.linalg.norm(kernels[0]) / np.linalg.norm(kernels[1]))


def _correlation_distances(values: Float[np.ndarray, "token width"]) -> Float[np.ndarray, " pair"]:
    if not np.ptp(values, axis=1).all():
        raise InputError(
            "A row is the same in every dimension, so it has no correlation. Use 'cka'."
        )
    # Rounded, so that repeated rows tie, and are not ranked by their last bits.
    distances = (1 - np.corrcoef(values)[np.triu_indices(len(values), k=1)]).round(12)
    if not np.ptp(distances):
        raise InputError("All rows are equally far apart, so there is no order. Use 'cka'.")
    return distances
