"""Small random changes to lists, which keep to a suite's rules."""

import numpy as np
from jaxtyping import Bool, Int

from interp.tasks.batch import Batch
from interp.tasks.definition import SuiteDefinition
from interp.tasks.sequences import Sequences

Lists = Int[np.ndarray, "row item"]
PerRow = Int[np.ndarray, " row"]

_LABEL_SHARE = 0.6
_NUDGES = (-3, -2, -1, 1, 2, 3)


def changed(batch: Batch, rng: np.random.Generator) -> Batch:
    """Each row with one item or label changed. A change that would break a rule is not made."""
    suite, old = batch.suite, batch.sequences[batch.sequence]
    rows = np.arange(len(batch))
    place, other = rng.integers(old.lengths, size=(2, len(rows)))
    moves_label = rng.random(len(rows)) < _LABEL_SHARE

    item = _near_item(suite, old.items[rows, place], old.items[rows, other], rng)
    is_allowed = ~suite.held_out_items.items[batch.task, item]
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
        items, labels = _in_order(items, labels, old.is_real)
    new = Sequences(items, labels if has_free_labels else old.labels, old.lengths)
    return Batch(suite, new, rows, batch.task)


def _near_item(
    suite: SuiteDefinition, own: PerRow, other: PerRow, rng: np.random.Generator
) -> PerRow:
    """The item itself or another of its list, with a new value of one feature."""
    sizes = np.array(suite.vocab.feature_sizes)
    model_item = np.where(rng.random(len(own)) < 0.5, own, other)
    values = np.stack(np.unravel_index(model_item, sizes))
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


def _relabelled(labels: Lists, place: PerRow, new: PerRow) -> Lists:
    """An item that had the new label gets the old one in exchange."""
    rows = np.arange(len(labels))
    exchanged = np.where(labels == new[:, None], labels[rows, place, None], labels)
    exchanged[rows, place] = new
    return exchanged


def _in_order(
    items: Lists, labels: Lists, is_real: Bool[np.ndarray, "row item"]
) -> tuple[Lists, Lists]:
    order = np.lexsort([labels, ~is_real])
    return np.take_along_axis(items, order, 1), np.take_along_axis(labels, order, 1)
