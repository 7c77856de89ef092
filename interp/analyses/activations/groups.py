"""Which rows a split must keep together, and which of them it holds out.

A row's context is a hash of the tokens that the model had read when it computed the row. A unit
is a group, or several groups that the model cannot tell apart, such as equal prompts.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Int, Integer, UInt64
from scipy import sparse

from interp.errors import InputError
from interp.seeds import stream

if TYPE_CHECKING:
    from interp.analyses.activations.core import Activations

ByRow = Integer[np.ndarray, " _"]
ByUnit = Int[np.ndarray, " unit"]

# A class that more than this share of the groups hold is on both sides of any split.
_COMMON = 0.8


def prefixes(tokens: Integer[np.ndarray, "batch pos"]) -> UInt64[np.ndarray, "batch pos"]:
    """A hash of each row's tokens up to each position."""
    weights = stream(0, "prefixes").integers(2**64, size=tokens.shape[1], dtype=np.uint64)
    return ((tokens.astype(np.uint64) + np.uint64(1)) * weights).cumsum(axis=1)


def text_contexts(meta: pd.DataFrame) -> ByRow:
    """Where nothing else says what the model read: from a column "text", or else all different."""
    if "text" not in meta or not pd.api.types.is_string_dtype(meta["text"]):
        return np.arange(len(meta))
    return pd.util.hash_pandas_object(meta.filter(["text", "pos"]), index=False).to_numpy()


def contexts_of_new_rows(acts: Activations, meta: pd.DataFrame, group: str) -> ByRow:
    """For lines that `map` made from `acts`: their old units, so that equal prompts stay joined."""
    units = None if acts.groups is None else units_in(meta, acts.group, group_units(acts))
    if units is None or meta.groupby(group)[acts.group].nunique().max() > 1:
        return np.arange(len(meta))
    return units


def units_in(meta: pd.DataFrame, group: str, by_group: pd.Series) -> ByRow | None:
    """Each line's unit, if all have a known group."""
    is_known = group in meta and meta[group].isin(by_group.index).all()
    return by_group.reindex(meta[group].to_numpy()).to_numpy() if is_known else None


def row_units(acts: Activations) -> ByRow:
    return group_units(acts).reindex(acts.meta[acts.group].to_numpy()).to_numpy()


def group_units(acts: Activations) -> pd.Series:
    """Each group's unit. A group with no context of its own joins those that share its rarest one.

    So equal prompts go together, and prompts that only begin alike do not.
    """
    if (groups := acts.groups) is None:
        raise InputError(
            f"Probes split by {acts.group!r}, and this table has no such column. Use "
            "interp.collect, or give Activations.from_arrays the group= that keeps related "
            "rows together. If the rows are independent, that is a column that numbers them."
        )
    group = groups.get_indexer(acts.meta[acts.group])
    context = pd.factorize(acts._contexts)[0]
    held = pd.DataFrame({"group": group, "context": context}).drop_duplicates()
    holders = held.groupby("context")["group"].transform("size")
    rarest = held["context"][holders == holders.groupby(held["group"]).transform("min")]
    links = held[held["context"].isin(rarest)]
    size = len(groups) + len(context)
    edges = (np.ones(len(links)), (links["group"], len(groups) + links["context"]))
    graph = sparse.coo_array(edges, (size, size))
    _, joined = sparse.csgraph.connected_components(graph, directed=False)
    return pd.Series(pd.factorize(joined[: len(groups)])[0], groups)


def rarest_classes(classes: pd.DataFrame, n_units: int) -> ByUnit:
    """Each unit's stratum: its rarest class, numbered from the rarest. `classes` is by unit."""
    held = classes.astype(object).melt(ignore_index=False)
    kind = held.groupby(["variable", "value"], sort=False).ngroup().to_numpy()
    pairs = pd.DataFrame({"unit": held.index, "kind": kind}).drop_duplicates()
    holders = pairs["kind"].value_counts(sort=False).sort_values(kind="stable")
    uncommon = holders.index[holders <= _COMMON * pairs["unit"].nunique()]
    rarity = pairs["kind"].map(pd.Series(range(len(uncommon)), uncommon)).fillna(len(uncommon))
    # Units that a selection has dropped go last with the common ones, so most keep one split.
    rarest = rarity.groupby(pairs["unit"]).min()
    return rarest.reindex(range(n_units), fill_value=len(uncommon)).to_numpy(int)


def held_out_units(strata: ByUnit, fraction: float, seed: int) -> Int[np.ndarray, " tested"]:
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
