"""Random sequences that keep to a suite's rules: fresh ones, and mutations for a search.

Stored results rest on what a seed gives, so the order of the draws must never change.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from interp.errors import InputError
from interp.tasks.batch import Batch
from interp.tasks.held_out import held_out_groups, held_out_mask
from interp.tasks.sequences import Sequences, joined

if TYPE_CHECKING:
    from interp.tasks.suite import Suite

PerRow = Int[np.ndarray, " row"]
PerItem = Int[np.ndarray, "row item"]

# Random keys drawn at once: few enough to stay in the processor's cache.
_KEYS_AT_ONCE = 1 << 17
# Up to here, sorting the whole pool is as quick as picking from it.
_SMALL_POOL = 2_048
# Of mutations, the share that move a label. The others replace an item.
_LABEL_SHARE = 0.6
_NUDGES = (-3, -2, -1, 1, 2, 3)


def draw_batch(
    suite: "Suite",
    rng: np.random.Generator,
    lengths: Int[np.ndarray, " sequence"],
    tasks: Sequence[int],
    split: str = "seen",
    origin: str = "custom sequences",
) -> Batch:
    """`Suite.sample`, with the lengths and the tasks' numbers given.

    Tasks that hold out the same items form a group, which shares its sequences.
    """
    groups = np.array([0] * len(tasks) if split == "shared" else held_out_groups(suite, tasks))
    parts = []
    for group in range(groups.max() + 1):
        members = np.array(tasks)[groups == group]
        held_out = held_out_mask(suite)[members].any(axis=0)
        if split == "held_out":
            sequences = suite.draw(rng, lengths, left_out=np.zeros_like(held_out))
            parts.append(_with_one_of(rng, sequences, held_out.nonzero()[0], suite.repeats))
        else:
            parts.append(suite.draw(rng, lengths, left_out=held_out))
    sequence = np.arange(len(lengths))[:, None] + len(lengths) * groups
    return Batch(suite, joined(parts), sequence.ravel(), np.tile(tasks, len(lengths)), origin)


def draw(
    suite: "Suite",
    rng: np.random.Generator,
    lengths: Int[np.ndarray, " sequence"],
    item_log_weights: Float[np.ndarray, "sequence item_pool"] | None,
    label_log_weights: Float[np.ndarray, "sequence label_pool"] | None,
    left_out: Bool[np.ndarray, "*sequences item_pool"] | None,
) -> Sequences:
    """The sequences of `Suite.draw`."""
    if left_out is None:
        left_out = np.asarray(held_out_mask(suite).any(axis=0))
    if left_out.any():
        n_left = (~left_out).sum(axis=-1)
        if (n_left < (1 if suite.repeats else lengths)).any():
            raise InputError(
                f"Between them these tasks hold out all but {n_left.min()} items, too few for a "
                f"length of {lengths.max()}. Choose fewer tasks, or shorter sequences."
            )
        given = 0 if item_log_weights is None else item_log_weights
        weights = np.where(left_out, -np.inf, given)
        item_log_weights = np.broadcast_to(weights, (len(lengths), suite.vocab.n_items))
    draw_items = draw_with_repeats if suite.repeats else draw_distinct
    items = draw_items(rng, lengths, suite.vocab.n_items, item_log_weights)
    if suite.labels == "none":
        return Sequences(items, np.zeros_like(items), lengths)
    if suite.labels == "index":
        indices = np.broadcast_to(np.arange(items.shape[1]), items.shape)
        return Sequences(items, indices, lengths)
    labels = draw_distinct(rng, lengths, suite.n_labels, label_log_weights)
    if suite.labels != "shuffled":
        labels = ascending(labels, lengths)
    return Sequences(items, labels, lengths)


def _with_one_of(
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


def cycled_lengths(n: int, low: int, high: int) -> Int[np.ndarray, " sequence"]:
    """`n` lengths that cycle from `low` to `high`.

    A last cycle that is cut short is spread over the range, so short lengths are not favoured.

    Examples:
        >>> cycled_lengths(8, 1, 6).tolist()
        [1, 2, 3, 4, 5, 6, 2, 5]
    """
    span = high - low + 1
    rest = n % span
    spread = (2 * np.arange(rest) + 1) * span // max(2 * rest, 1)
    return low + np.append(np.arange(n - rest) % span, spread)


def mutate(batch: Batch, rng: np.random.Generator) -> Batch:
    """Each row with one item or label changed. A change that would break a rule is not made."""
    suite, old = batch.suite, batch.sequences[batch.sequence]
    rows = np.arange(len(batch))
    place, other = rng.integers(old.lengths, size=(2, len(rows)))
    moves_label = rng.random(len(rows)) < _LABEL_SHARE

    item = _near_item(suite, old.items[rows, place], old.items[rows, other], rng)
    is_allowed = ~held_out_mask(suite)[batch.task, item]
    if not suite.repeats:
        is_allowed &= ~(old.is_real & (old.items == item[:, None])).any(axis=1)
    items = old.items.copy()
    items[rows, place] = np.where(is_allowed & ~moves_label, item, items[rows, place])

    # Without labels to choose, an item's place serves as one, so that a move is a swap.
    has_free_labels = suite.labels in ("random", "shuffled")
    labels = old.labels if has_free_labels else np.indices(items.shape)[1]
    pool = np.full(len(rows), suite.n_labels) if has_free_labels else old.lengths
    label = _near_label(labels[rows, place], labels[rows, other], pool, rng)
    labels = _relabelled(labels, place, np.where(moves_label, label, labels[rows, place]))
    if suite.labels != "shuffled":
        order = np.lexsort([labels, ~old.is_real])
        items, labels = np.take_along_axis(items, order, 1), np.take_along_axis(labels, order, 1)
    new = Sequences(items, labels if has_free_labels else old.labels, old.lengths)
    return Batch(suite, new, rows, batch.task)


def _near_item(suite: "Suite", own: PerRow, other: PerRow, rng: np.random.Generator) -> PerRow:
    """The item itself or another of its sequence, with a new value of one feature."""
    sizes = np.array(suite.vocab.feature_sizes)
    template = np.where(rng.random(len(own)) < 0.5, own, other)
    values = np.stack(np.unravel_index(template, sizes))
    feature = rng.integers(len(sizes), size=len(own))
    values[feature, np.arange(len(own))] = rng.integers(sizes[feature])
    return np.ravel_multi_index(tuple(values), sizes)


def _near_label(own: PerRow, other: PerRow, pool: PerRow, rng: np.random.Generator) -> PerRow:
    """Any label, one near the item's own, or one next to another item's."""
    count = len(own)
    options = [
        rng.integers(pool),
        own + rng.choice(_NUDGES, count),
        other + rng.choice([-1, 1], count),
    ]
    return np.choose(rng.integers(len(options), size=count), options).clip(0, pool - 1)


def _relabelled(labels: PerItem, place: PerRow, new: PerRow) -> PerItem:
    """An item that had the new label gets the old one in exchange."""
    rows = np.arange(len(labels))
    exchanged = np.where(labels == new[:, None], labels[rows, place, None], labels)
    exchanged[rows, place] = new
    return exchanged
