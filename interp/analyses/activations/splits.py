"""Split rows for a probe, so that the test holds nothing that training has been shown.

Groups are dealt out whole. Two more things tie rows together: that the model saw the same tokens
to compute them, and that `map` made one row from several groups.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Integer, UInt8, UInt64
from scipy import sparse

from interp.analyses.activations.alignment import differing_columns
from interp.analyses.activations.baselines import Transform
from interp.errors import InputError
from interp.seeds import stream

Rows = Bool[np.ndarray, " token"]
Units = Int[np.ndarray, " token"]
# A bit for each fold of the groups that a row was made from.
Folds = UInt8[np.ndarray, " token"]

_FOLDS = 8
_ALL_FOLDS = np.uint8(2**_FOLDS - 1)
# A fold that moves a row by less than this share of what another does is in a statistic only.
_LEAST_INFLUENCE = 0.25
# More different numbers than this in one row have not come from the table.
_FEW_VALUES = 15
# A class that more than this share of the groups hold is on both sides of any split.
_COMMON = 0.8


@dataclass(frozen=True)
class Split:
    """A row may be on neither side. Rows of different `units` are independent, if there are any.

    `seen` is equal for rows that the model computed from the same tokens.
    """

    is_train: Rows
    is_test: Rows
    units: Units | None
    seen: Integer[np.ndarray, " token"]


@dataclass(frozen=True, eq=False)
class Mapped:
    """What `map` did. Trying its function on other values shows which rows it mixes.

    `lines` are the old lines that it kept, or None if it made new ones.
    """

    transform: Transform
    old_values: np.ndarray
    old_meta: pd.DataFrame
    values: np.ndarray
    meta: pd.DataFrame
    lines: np.ndarray | None

    def has_outside_values(self) -> bool:
        """Whether some dimensions look like activations, and follow none of those passed."""
        result = self._on(self.old_values + self._noise())
        if result is None:
            return False
        unmoved = self.values[:, (result == self.values).all(axis=0)]
        return len(np.unique(unmoved[0])) > _FEW_VALUES and bool(np.ptp(unmoved, axis=0).any())

    def may_mix(self, folds: Folds) -> bool:
        """Whether some new row follows rows of both halves of the groups.

        Rows trade places within a half, which a statistic of all rows, such as a mean, ignores.
        """
        rng, follows_both = stream(0, "mixing"), np.ones(len(self.values), dtype=bool)
        in_first_half = (folds & 0b01010101) > 0
        rounding = 1e-3 * np.abs(self.values).max()
        for half in (in_first_half, ~in_first_half):
            rows, traded = rng.permutation(np.flatnonzero(half)), self.old_values.copy()
            traded[rows] = self.old_values[np.roll(rows, 1)]
            if (result := self._on(traded)) is None:
                return True
            follows_both &= np.abs(result - self.values).max(axis=1) > rounding
        return bool(follows_both.any())

    def traced(self, folds: Folds) -> Folds | None:
        """The folds that each new row moves with, or None if the function does not repeat."""
        again = self._on(self.old_values)
        if again is None or not np.allclose(again, self.values):
            return None
        noise, moves = self._noise(), np.empty((len(self.values), _FOLDS))
        for fold in range(_FOLDS):
            is_moved = (folds >> fold & 1).reshape(-1, *[1] * (noise.ndim - 1))
            if (result := self._on(self.old_values + noise * is_moved)) is None:
                return None
            moves[:, fold] = np.linalg.norm(result - self.values, axis=1)
        is_source = moves > _LEAST_INFLUENCE * moves.max(axis=1, keepdims=True)
        return np.packbits(is_source, axis=1, bitorder="little")[:, 0]

    def _noise(self) -> np.ndarray:
        signs = stream(0, "tracing").choice([-1, 1], self.old_values.shape)
        return signs * self.old_values.std() / 2

    def _on(self, values: np.ndarray) -> np.ndarray | None:
        """None if they come out as other lines."""
        with suppress(Exception):  # a user's function, on values that it was not made for
            result, table = self.transform(values.astype(self.old_values.dtype), self.old_meta)
            if result.shape == self.values.shape and not differing_columns(table, self.meta):
                return result
        return None


@dataclass(frozen=True, eq=False)
class Ties:
    """`table` has a line for each row, and either column only where it is known.

    "seen" is equal where the model saw the same tokens. "folds" says what `map` made a row from.
    """

    table: pd.DataFrame = field(default_factory=pd.DataFrame)

    @classmethod
    def of_seen(cls, seen: UInt64[np.ndarray, " token"]) -> "Ties":
        return cls(pd.DataFrame({"seen": seen}))

    @classmethod
    def of_text(cls, meta: pd.DataFrame) -> "Ties":
        """Where nothing else says what the model saw."""
        if "text" not in meta or not pd.api.types.is_string_dtype(meta["text"]):
            return cls(pd.DataFrame(index=range(len(meta))))
        seen = pd.util.hash_pandas_object(meta.filter(["text", "pos"]), index=False)
        return cls.of_seen(seen.to_numpy())

    def __getitem__(self, rows: np.ndarray) -> "Ties":
        return Ties(self.table.iloc[rows])

    def row_specific(self, row: Units) -> "Ties":
        """For whole rows, whose tokens are in order and numbered by `row`."""
        by_row = self.table.groupby(row)
        rules = {"seen": "last", "folds": np.bitwise_or.reduce}
        columns = {name: by_row[name].agg(rules[name]) for name in self.table}
        return Ties(pd.DataFrame(columns, index=range(row.max() + 1)))

    def split(
        self,
        group: pd.Series,
        groups: pd.Index,
        fraction: float,
        seed: int,
        classes: pd.DataFrame | None,
    ) -> Split:
        """`group` is each row's. `classes` has those of some rows, by their place."""
        if "folds" in self.table:
            return _split_folds(self.table["folds"].to_numpy(), fraction, seed)
        by_group = self._units(group, groups)
        units = by_group.reindex(group.to_numpy()).to_numpy()
        strata = _strata(units, by_group.max() + 1, classes)
        is_test = np.isin(units, _deal(strata, fraction, seed))
        seen = self.table["seen"].to_numpy() if "seen" in self.table else np.arange(len(units))
        return Split(~is_test, is_test & ~np.isin(seen, seen[~is_test]), units, seen)

    def after(self, mapped: Mapped, group: str, groups: pd.Index | None, new_group: str) -> "Ties":
        """For the rows that `map` has made. `group` and `new_group` name the grouping columns."""
        meta, lines = mapped.meta, mapped.lines
        table = pd.DataFrame(index=range(len(meta))) if lines is None else self.table.iloc[lines]
        if groups is None:
            return Ties(table)
        units = self._units(mapped.old_meta[group], groups)
        if lines is None and group in meta:
            new_units = units.reindex(meta[group].to_numpy())
            if meta.groupby(new_group)[group].nunique().eq(1).all() and new_units.notna().all():
                table["seen"] = new_units.to_numpy(np.uint64)
        if lines is None and mapped.has_outside_values():
            return Ties(table.assign(folds=_ALL_FOLDS))

        was_mixed = "folds" in self.table
        folds = _folds_of(units.reindex(mapped.old_meta[group].to_numpy()).to_numpy())
        folds = self.table["folds"].to_numpy() if was_mixed else folds
        if not (was_mixed or mapped.may_mix(folds)):
            return Ties(table)
        traced = mapped.traced(folds)
        if traced is None:
            return Ties(table if lines is not None else table.assign(folds=_ALL_FOLDS))
        counts = np.bitwise_count(traced)
        # Means over many groups, under a grouping of their own, are new things.
        is_regrouped = new_group != group and np.median(counts) > 2
        if is_regrouped or not (was_mixed or (counts > 1).any()):
            return Ties(table)
        return Ties(table.assign(folds=traced))

    def _units(self, group: pd.Series, groups: pd.Index) -> pd.Series:
        """A number for each group. One with no row of its own joins those with its rarest row.

        So equal prompts go together, and prompts that only begin alike do not.
        """
        if "seen" not in self.table:
            return pd.Series(np.arange(len(groups)), groups)
        rows = pd.factorize(self.table["seen"])[0]
        held = pd.DataFrame({"group": groups.get_indexer(group), "row": rows}).drop_duplicates()
        holders = held.groupby("row")["group"].transform("size")
        rarest = held["row"][holders == holders.groupby(held["group"]).transform("min")]
        links = held[held["row"].isin(rarest)]
        size = len(groups) + len(rows)
        edges = (np.ones(len(links)), (links["group"], len(groups) + links["row"]))
        graph = sparse.coo_array(edges, (size, size))
        _, joined = sparse.csgraph.connected_components(graph, directed=False)
        return pd.Series(pd.factorize(joined[: len(groups)])[0], groups)


def prefixes(tokens: Integer[np.ndarray, "batch pos"]) -> UInt64[np.ndarray, "batch pos"]:
    """A hash of each row's tokens up to each position."""
    weights = stream(0, "prefixes").integers(2**64, size=tokens.shape[1], dtype=np.uint64)
    return ((tokens.astype(np.uint64) + np.uint64(1)) * weights).cumsum(axis=1)


def _split_folds(folds: Folds, fraction: float, seed: int) -> Split:
    """A row that was made from both sides is left out."""
    in_use = np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(folds)[None], bitorder="little"))
    tested = np.uint8((1 << in_use[_deal(np.zeros(len(in_use), int), fraction, seed)]).sum())
    is_train = (folds & tested) == 0
    is_test = ((folds & ~tested) == 0) & ~is_train
    if not (is_train.any() and is_test.any()):
        raise InputError(
            "No split keeps the test's groups out of training: map has made these rows from too "
            "many groups, by a draw without a seed, or from other activations than it was passed. "
            "Make each row from one group or two of those, and seed any draw inside the function."
        )
    return Split(is_train, is_test, None, np.arange(len(folds)))


def _strata(units: Units, count: int, classes: pd.DataFrame | None) -> Int[np.ndarray, " unit"]:
    """Each unit's rarest class, numbered from the rarest. Units with none to spread come last."""
    if classes is None:
        return np.zeros(count, int)
    held = classes.astype(object).set_axis(units[classes.index]).melt(ignore_index=False)
    kind = held.groupby(["variable", "value"], sort=False).ngroup().to_numpy()
    pairs = pd.DataFrame({"unit": held.index, "kind": kind}).drop_duplicates()
    holders = pairs["kind"].value_counts(sort=False).sort_values(kind="stable")
    uncommon = holders.index[holders <= _COMMON * pairs["unit"].nunique()]
    rarity = pairs["kind"].map(pd.Series(range(len(uncommon)), uncommon)).fillna(len(uncommon))
    # Those that a selection has dropped go with the common ones, so most keep one split.
    return (
        rarity.groupby(pairs["unit"])
        .min()
        .reindex(range(count), fill_value=len(uncommon))
        .to_numpy(int)
    )


def _deal(
    strata: Int[np.ndarray, " unit"], fraction: float, seed: int
) -> Int[np.ndarray, " tested"]:
    """Each stratum gives its share, and keeps one. With one stratum, these are `Batch.split`'s."""
    count = len(strata)
    n_tested = round(fraction * count) if 0 < fraction < 1 else 0
    if not 0 < n_tested < count:
        raise InputError(
            f"A fraction of {fraction} of {count} independent groups leaves none on one side. "
            "Sample more, or read later tokens: groups that the model saw alike count as one."
        )
    order, tested = stream(seed, "split").permutation(count), list[int]()
    for stratum, so_far in enumerate(np.bincount(strata).cumsum()):
        members = order[strata[order] == stratum]
        owed = math.ceil(n_tested * so_far / count) - len(tested)
        tested += members[: max(0, min(owed, len(members) - 1))].tolist()
    rest = order[~np.isin(order, tested)]
    return np.array([*tested, *rest[: n_tested - len(tested)]])


def _folds_of(units: Units) -> Folds:
    places = stream(0, "folds").permutation(units.max() + 1)
    return (1 << places[units] % _FOLDS).astype(np.uint8)
