"""Sequences of labelled items, before any task is applied, and how they are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from interp.digests import digest

# Random keys drawn at once: few enough to stay in the processor's cache.
_KEYS_AT_ONCE = 1 << 17
# Up to here, sorting the whole pool is as quick as picking from it.
_SMALL_POOL = 2_048


@dataclass(frozen=True, eq=False)
class Sequences:
    """Entries past a sequence's length mean nothing."""

    items: Integer[np.ndarray, "sequence item"]
    labels: Integer[np.ndarray, "sequence item"]
    lengths: Integer[np.ndarray, " sequence"]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, chosen: Int[np.ndarray, " row"]) -> "Sequences":
        """A copy of some, in wide integers. The drawn ones are as narrow as their pool allows."""
        parts = (self.items, self.labels, self.lengths)
        return Sequences(*(part[chosen].astype(int) for part in parts))

    @cached_property
    def digest(self) -> str:
        """Equal for equal sequences in the same order."""
        real = (self.lengths, self.items[self.is_real], self.labels[self.is_real])
        return digest(*(part.astype(np.int32) for part in real))

    def first_equal(self, chosen: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """For each of these sequences, the first of them that has the same items and labels."""
        used, places = np.unique(chosen, return_inverse=True)
        contents = np.hstack([self.items[used], self.labels[used]]).astype(np.int32)
        contents[~np.tile(self.is_real[used], 2)] = -1
        _, firsts, kinds = np.unique(contents, axis=0, return_index=True, return_inverse=True)
        return used[firsts[kinds.ravel()]][places]

    @property
    def is_real(self) -> Bool[np.ndarray, "sequence item"]:
        """Which entries lie within their sequence's length."""
        return np.arange(self.items.shape[1]) < self.lengths[:, None]


def joined(parts: Sequence[Sequences]) -> Sequences:
    """One after the other."""
    if len(parts) == 1:
        return parts[0]
    width = max(part.items.shape[1] for part in parts)

    def widened(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, 0), (0, width - array.shape[1])])

    return Sequences(
        np.concatenate([widened(part.items) for part in parts]),
        np.concatenate([widened(part.labels) for part in parts]),
        np.concatenate([part.lengths for part in parts]),
    )


def draw_with_repeats(
    rng: np.random.Generator,
    lengths: Integer[np.ndarray, " sequence"],
    pool: int,
    log_weights: Float[np.ndarray, "sequence pool"] | None = None,
) -> Integer[np.ndarray, "sequence item"]:
    """For each row, independent values of 0..pool-1."""
    shape, dtype = (len(lengths), lengths.max()), np.min_scalar_type(pool)
    if log_weights is None:
        return rng.integers(pool, size=shape, dtype=dtype)
    drawn = np.empty(shape, dtype)
    for row, logs in enumerate(log_weights):
        weights = np.exp(logs - logs.max())
        drawn[row] = rng.choice(pool, shape[1], p=weights / weights.sum())
    return drawn


def with_one_of(
    rng: np.random.Generator,
    sequences: Sequences,
    candidates: Int[np.ndarray, " candidate"],
    repeats: bool,
) -> Sequences:
    """Each sequence gets one of these items at a random place, unless that would repeat it."""
    items, lengths = sequences.items.copy(), sequences.lengths
    chosen, places = rng.choice(candidates, len(items)), rng.integers(lengths)
    has_it_already = (sequences.is_real & (items == chosen[:, None])).any(axis=1)
    (rows,) = np.nonzero(repeats | ~has_it_already)
    items[rows, places[rows]] = chosen[rows]
    return replace(sequences, items=items)


def draw_distinct(
    rng: np.random.Generator,
    lengths: Integer[np.ndarray, " sequence"],
    pool: int,
    log_weights: Float[np.ndarray, "sequence pool"] | None = None,
) -> Integer[np.ndarray, "sequence item"]:
    """For each row, values of 0..pool-1 without replacement, in random order."""
    drawn = np.empty((len(lengths), lengths.max()), dtype=np.min_scalar_type(pool))
    block = max(1, _KEYS_AT_ONCE // pool)
    for start in range(0, len(drawn), block):
        rows = slice(start, start + block)
        # The first arrivals of an exponential race are a weighted draw without replacement.
        # What a seed samples rests on one draw for every value of the pool.
        arrivals = rng.standard_exponential((len(drawn[rows]), pool))
        if log_weights is not None:
            arrivals = np.log(arrivals) - log_weights[rows]
        drawn[rows] = _earliest(arrivals, drawn.shape[1])
    return drawn


def _earliest(
    arrivals: Float[np.ndarray, "sequence pool"], count: int
) -> Int[np.ndarray, "sequence item"]:
    """The first `count` columns of an argsort."""
    pool = arrivals.shape[1]
    if pool <= _SMALL_POOL:
        return arrivals.argsort(axis=1)[:, :count]
    # Whatever is later than `count` arrivals in a part of the pool cannot be among the first.
    part = arrivals[:, : math.isqrt(count * pool)]
    deadlines = np.partition(part, count - 1, axis=1)[:, count - 1]
    earliest = np.empty((len(arrivals), count), dtype=int)
    for row, deadline in enumerate(deadlines):
        in_time = np.flatnonzero(arrivals[row] <= deadline)
        earliest[row] = in_time[arrivals[row, in_time].argsort()[:count]]
    return earliest


def ascending(
    labels: Integer[np.ndarray, "sequence item"], lengths: Integer[np.ndarray, " sequence"]
) -> Integer[np.ndarray, "sequence item"]:
    """Each row's first `length` labels, sorted."""
    padding = np.arange(labels.shape[1]) >= lengths[:, None]
    return np.sort(np.where(padding, labels.max(), labels), axis=1)


def lengths_in_turn(n: int, low: int, high: int) -> Int[np.ndarray, " sequence"]:
    """A last round that is cut short is spread over the range, so short lengths are not favoured.

    Examples:
        >>> lengths_in_turn(8, 1, 6).tolist()
        [1, 2, 3, 4, 5, 6, 2, 5]
    """
    span = high - low + 1
    rest = n % span
    spread = (2 * np.arange(rest) + 1) * span // max(2 * rest, 1)
    return low + np.append(np.arange(n - rest) % span, spread)
