"""Sequences of labelled items, before any task is applied, and the checks on a user's own."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from jaxtyping import Bool, Int, Integer
from torch import Tensor

from interp import limits
from interp.digests import digest
from interp.errors import InputError

if TYPE_CHECKING:
    from interp.tasks.suite import Suite

Length = int | tuple[int, int]
# One sequence: its items' numbers in the pool, and their labels.
ItemsAndLabels = tuple[list[int], list[int]]
Result = TypeVar("Result")

_RAGGED = "For sequences of different lengths, pass a list of them without padding."


@dataclass(frozen=True, eq=False)
class Sequences:
    """Items by their numbers in the pool, and labels. Entries past a length are padding."""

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
    """The sequences of all the parts, in order."""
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


def padded(suite: "Suite", sequences: Sequence[ItemsAndLabels], n_tasks: int) -> Sequences:
    """Checked sequences as arrays, if a batch of each under `n_tasks` tasks would fit."""
    lengths = np.array([len(items) for items, _ in sequences])
    suite.vocab.check_batch_size(len(sequences) * n_tasks, int(lengths.max()))
    items, labels = np.zeros((2, len(sequences), lengths.max()), dtype=int)
    for row, length in enumerate(lengths):
        items[row, :length], labels[row, :length] = sequences[row]
    return Sequences(items, labels, lengths)


def read_each(read: Callable[[Any], Result], sequences: Sequence[Any]) -> list[Result]:
    """`read` of each sequence. Among several, an error says which one is at fault."""
    results = []
    for number, sequence in enumerate(sequences, start=1):
        try:
            results.append(read(sequence))
        except InputError as error:
            if len(sequences) == 1:
                raise
            place = f"Sequence {number} of {len(sequences)}"
            if isinstance(sequence, str):
                place += f" ({textwrap.shorten(sequence, 60, placeholder=' ...')!r})"
            raise InputError(f"{place}: {error}") from None
    return results


def length_range(suite: "Suite", length: Any) -> tuple[int, int]:
    """One length or a (low, high) pair, as a pair that the suite can hold."""
    ends = length if isinstance(length, tuple | list) else (length, length)
    if len(ends) != 2:
        raise InputError(f"A length is a number or a (low, high) pair, not {length!r}.")
    low, high = (limits.check_whole("A length", end) for end in ends)
    if low > high:
        raise InputError(f"The length range {length!r} is empty. Write it as (low, high).")
    if high > suite.max_length:
        items = "distinct items that are not held out" if suite.held_out else "distinct items"
        pool = "labels" if high > suite.n_labels else items
        raise InputError(
            f"Length {high} needs more {pool} than the suite has. "
            f"Use a length of at most {suite.max_length}."
        )
    return low, high


def checked_sequence(
    suite: "Suite", items: list[int], labels: Sequence[int | None]
) -> ItemsAndLabels:
    """A typed or given sequence that the suite can hold. A label that is None gets a default."""
    length_range(suite, len(items))
    if not suite.repeats and len(set(items)) < len(items):
        repeated = max(items, key=items.count)
        values = suite.feature_values(np.array(repeated))
        name = " ".join(feature.values[values[feature.name]] for feature in suite.features)
        raise InputError(
            f"{name!r} appears twice. Items must be distinct, unless the suite has repeats=True."
        )
    return items, _checked_labels(suite, labels)


def _checked_labels(suite: "Suite", labels: Sequence[int | None]) -> list[int]:
    given, places = [label for label in labels if label is not None], range(len(labels))
    if suite.labels == "none":
        if any(given):
            raise InputError(f"This suite has no labels, so {given} will not do. Leave them out.")
        return [0] * len(labels)
    if suite.labels == "index":
        if any(labels[place] not in (None, place) for place in places):
            raise InputError(f"This suite labels items by position, not {given}. Leave labels out.")
        return list(places)
    if any(not 0 <= label < suite.n_labels for label in given):
        raise InputError(f"Labels {given} will not do: they run from 0 to {suite.n_labels - 1}.")
    must_ascend = suite.labels != "shuffled"
    if len(set(given)) < len(given) or (must_ascend and given != sorted(given)):
        rule = "ascending" if must_ascend else "all different"
        raise InputError(f"Labels {given} will not do: they must be {rule}.")
    if not must_ascend:
        free = [label for label in range(suite.n_labels) if label not in given]
        defaults = iter(_spread(free, len(labels) - len(given)))
        return [next(defaults) if label is None else label for label in labels]

    filled, waiting = [-1], 0
    for label in [*labels, suite.n_labels]:
        if label is None:
            waiting += 1
            continue
        between = range(filled[-1] + 1, label)
        if len(between) < waiting:
            raise InputError(f"Labels {given} leave no room for the other items. Space them out.")
        filled, waiting = [*filled, *_spread(between, waiting), label], 0
    return filled[1:-1]


def _spread(labels: Sequence[int], count: int) -> list[int]:
    """So many of them, evenly spaced."""
    return [labels[(2 * place + 1) * len(labels) // (2 * count)] for place in range(count)]


def sequences_from_arrays(suite: "Suite", items: Any, labels: Any, n_tasks: int) -> Sequences:
    """The sequences of `Suite.batch`."""
    item_rows = _rows("items", items)
    longest = max(len(np.atleast_1d(row)) for row in item_rows)
    suite.vocab.check_batch_size(len(item_rows) * n_tasks, longest)
    label_rows = [] if labels is None else _rows("labels", labels)
    if label_rows and len(label_rows) != len(item_rows):
        raise InputError("Pass one label for each item of each sequence, or pass none.")

    def read(row: int) -> ItemsAndLabels:
        numbers = _item_numbers(suite, item_rows[row])
        if not label_rows:
            return checked_sequence(suite, numbers.tolist(), [None] * len(numbers))
        if label_rows[row].shape != numbers.shape:
            raise InputError("Pass one label for each item, or pass none.")
        return checked_sequence(suite, numbers.tolist(), label_rows[row].tolist())

    return padded(suite, read_each(read, range(len(item_rows))), n_tasks)


def _rows(name: str, values: Any) -> list[np.ndarray]:
    """An array of integers for each sequence. A flat list is one sequence."""
    if isinstance(values, str):
        raise InputError(f"The {name} are integers. For text, use suite.parse.")
    rows = values if isinstance(values, list | tuple) else _integers(name, values)
    if np.isscalar(rows) or getattr(rows, "ndim", 1) == 0 or len(rows) == 0:
        raise InputError(f"Pass the {name} as [sequence, item], with at least one sequence.")
    arrays = [_integers(name, row) for row in rows]
    if all(array.ndim == 0 for array in arrays):
        return [np.array(arrays)]
    return arrays


def _integers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError):
        raise InputError(f"The {name} do not make an array of integers. {_RAGGED}") from None
    if array.size == 0:
        raise InputError(f"A sequence has no {name}. Give each at least one.")
    if array.dtype.kind not in "iu":
        remedy = "For text, use suite.parse." if array.dtype.kind == "U" else _RAGGED
        raise InputError(f"The {name} must be integers, not {array.dtype}. {remedy}")
    return array


def _item_numbers(suite: "Suite", row: np.ndarray) -> Int[np.ndarray, " item"]:
    """From one sequence's numbers in the pool, or from its values of each feature."""
    sizes = suite.vocab.feature_sizes
    if row.ndim == 1:
        _check_range("Item", row, suite.vocab.n_items)
        return row.astype(int)
    if row.shape[1:] != (len(sizes),):
        raise InputError(
            f"A sequence has shape {row.shape}. Pass items as [sequence, item], or as [sequence, "
            f"item, feature] with the features {', '.join(suite.feature_names)}."
        )
    for name, values, size in zip(suite.feature_names, row.T, sizes, strict=True):
        _check_range(f"The {name}", values, size)
    return np.ravel_multi_index(tuple(row.T.astype(int)), sizes)


def _check_range(what: str, values: np.ndarray, size: int) -> None:
    for value in (values.min(), values.max()):
        if not 0 <= value < size:
            remedy = f" {_RAGGED}" if value < 0 else ""
            raise InputError(f"{what} {value} is outside its range, 0 to {size - 1}.{remedy}")
