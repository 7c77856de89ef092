"""Split rows for a probe, so that the test holds nothing that training has been shown.

Groups are dealt out whole. Two more things tie rows together: that the model saw the same tokens
to compute them, and that `map` made one row from several groups.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Integer, UInt8, UInt64
from scipy import sparse

from interp.errors import InputError
from interp.seeds import stream

Rows = Bool[np.ndarray, " token"]
Units = Int[np.ndarray, " token"]
Seen = UInt64[np.ndarray, " token"]
# A bit for each fold of the groups that a row was made from.
Folds = UInt8[np.ndarray, " token"]
# From values to mapped values, or None if they come out as other lines.
Mapping = Callable[[np.ndarray], np.ndarray | None]

_FOLDS = 8
ALL_FOLDS = np.uint8(2**_FOLDS - 1)
# A fold that moves a row by less than this share of what another does is in a statistic only.
_LEAST_INFLUENCE = 0.25
# More different numbers than this in one row have not come from the table.
_FEW_VALUES = 15


@dataclass(frozen=True)
class Split:
    """A row may be on neither side. Rows of different `units` are independent, if there are any."""

    is_train: Rows
    is_test: Rows
    units: Units | None


def prefixes(tokens: Integer[np.ndarray, "batch pos"]) -> UInt64[np.ndarray, "batch pos"]:
    """A hash of each row's tokens up to each position."""
    weights = stream(0, "prefixes").integers(2**64, size=tokens.shape[1], dtype=np.uint64)
    return ((tokens.astype(np.uint64) + np.uint64(1)) * weights).cumsum(axis=1)


def units_of_groups(group: Units, n_groups: int, seen: Seen | None) -> Int[np.ndarray, " group"]:
    """A number for each group. One with no row of its own joins those that share its rarest row.

    So equal prompts go together, and prompts that only begin alike do not.
    """
    if seen is None:
        return np.arange(n_groups)
    held = pd.DataFrame({"group": group, "row": pd.factorize(seen)[0]}).drop_duplicates()
    holders = held.groupby("row")["group"].transform("size")
    rarest = held["row"][holders == holders.groupby(held["group"]).transform("min")]
    links = held[held["row"].isin(rarest)]
    size = n_groups + len(seen)
    edges = (np.ones(len(links)), (links["group"], n_groups + links["row"]))
    _, joined = sparse.csgraph.connected_components(sparse.coo_array(edges, (size, size)), False)
    return pd.factorize(joined[:n_groups])[0]


def split_units(units: Units, n_units: int, seen: Seen | None, fraction: float, seed: int) -> Split:
    """Where no groups are joined, a batch's test rows are `Batch.split`'s."""
    is_test = np.isin(units, _deal(n_units, fraction, seed))
    is_new = True if seen is None else ~np.isin(seen, seen[~is_test])
    return Split(~is_test, is_test & is_new, units)


def split_folds(folds: Folds, fraction: float, seed: int) -> Split:
    """A row that was made from both sides is left out."""
    in_use = np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(folds)[None], bitorder="little"))
    tested = np.uint8((1 << in_use[_deal(len(in_use), fraction, seed)]).sum())
    is_train = (folds & tested) == 0
    is_test = ((folds & ~tested) == 0) & ~is_train
    if not (is_train.any() and is_test.any()):
        raise InputError(
            "No split keeps the test's groups out of training: map has made these rows from too "
            "many groups, by a draw without a seed, or from other activations than it was passed. "
            "Make each row from one group or two of those, and seed any draw inside the function."
        )
    return Split(is_train, is_test, None)


def _deal(count: int, fraction: float, seed: int) -> Int[np.ndarray, " tested"]:
    n_tested = round(fraction * count) if 0 < fraction < 1 else 0
    if not 0 < n_tested < count:
        raise InputError(
            f"A fraction of {fraction} of {count} independent groups leaves none on one side. "
            "Sample more, or read later tokens: groups that the model saw alike count as one."
        )
    return stream(seed, "split").permutation(count)[:n_tested]


def folds_of(units: Units) -> Folds:
    places = stream(0, "folds").permutation(units.max() + 1)
    return (1 << places[units] % _FOLDS).astype(np.uint8)


def has_outside_values(mapping: Mapping, values: np.ndarray, mapped: np.ndarray) -> bool:
    """Whether some dimensions look like activations, and do not follow those that were passed."""
    noise = stream(0, "outside").normal(size=values.shape) * values.std()
    result = mapping((values + noise).astype(values.dtype))
    unmoved = mapped[:, (result == mapped).all(axis=0)] if result is not None else mapped[:, :0]
    return len(np.unique(unmoved[0])) > _FEW_VALUES and bool(np.ptp(unmoved, axis=0).any())


def may_mix(mapping: Mapping, values: np.ndarray, mapped: np.ndarray, folds: Folds) -> bool:
    """Whether some new row follows rows of both halves of the groups.

    Rows trade places within a half, which a statistic of all rows, such as a mean, does not notice.
    """
    rng, follows_both = stream(0, "mixing"), np.ones(len(mapped), dtype=bool)
    in_first_half = (folds & 0b01010101) > 0
    for half in (in_first_half, ~in_first_half):
        rows, traded = rng.permutation(np.flatnonzero(half)), values.copy()
        traded[rows] = values[np.roll(rows, 1)]
        if (result := mapping(traded)) is None:
            return True
        follows_both &= np.abs(result - mapped).max(axis=1) > 1e-3 * np.abs(mapped).max()
    return bool(follows_both.any())


def traced(mapping: Mapping, values: np.ndarray, mapped: np.ndarray, folds: Folds) -> Folds | None:
    """The folds that each new row moves with, or None if the function does not repeat itself."""
    again = mapping(values)
    if again is None or not np.allclose(again, mapped):
        return None
    noise = stream(0, "tracing").choice([-0.5, 0.5], values.shape) * values.std()
    moves = np.empty((len(mapped), _FOLDS))
    for fold in range(_FOLDS):
        is_moved = (folds >> fold & 1)[:, None]
        if (result := mapping((values + noise * is_moved).astype(values.dtype))) is None:
            return None
        moves[:, fold] = np.linalg.norm(result - mapped, axis=1)
    is_source = moves > _LEAST_INFLUENCE * moves.max(axis=1, keepdims=True)
    return np.packbits(is_source, axis=1, bitorder="little")[:, 0]
