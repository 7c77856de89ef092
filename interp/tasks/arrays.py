"""A user's own items and labels, checked and made into sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError
from interp.tasks.definition import SuiteDefinition
from interp.tasks.sequences import Sequences

_RAGGED = "For sequences of different lengths, pass a list of them without padding."


def sequences_from_arrays(
    suite: SuiteDefinition, items: Any, labels: Any, n_tasks: int
) -> Sequences:
    rows = _rows("items", items)
    suite.check_batch_size(len(rows) * n_tasks, max(map(len, map(np.atleast_1d, rows))))
    item_rows = [_item_numbers(suite, row) for row in rows]
    given: list[list[int]] = [[] for _ in item_rows]
    if labels is not None:
        label_rows = _rows("labels", labels)
        if [row.shape for row in label_rows] != [row.shape for row in item_rows]:
            raise InputError("Pass one label for each item of each sequence, or pass none.")
        given = [row.tolist() for row in label_rows]
    for number, row in enumerate(item_rows):
        if not suite.repeats and len(np.unique(row)) < len(row):
            raise InputError(
                f"Sequence {number} holds an item twice. Items must be distinct, unless the suite "
                "has repeats=True."
            )
    return as_sequences(suite, [row.tolist() for row in item_rows], given, n_tasks)


def as_sequences(
    suite: SuiteDefinition, items: Sequence[list[int]], labels: Sequence[list[int]], n_tasks: int
) -> Sequences:
    """A sequence whose list of labels is empty gets the default ones."""
    lengths = np.array([len(row) for row in items])
    suite.length_range(lengths.max())
    suite.check_batch_size(len(items) * n_tasks, int(lengths.max()))
    padded_items, padded_labels = np.zeros((2, len(items), lengths.max()), dtype=int)
    for row, length in enumerate(lengths.tolist()):
        padded_items[row, :length] = items[row]
        padded_labels[row, :length] = _checked_labels(suite, labels[row], length)
    return Sequences(padded_items, padded_labels, lengths)


def _checked_labels(suite: SuiteDefinition, given: list[int], length: int) -> list[int]:
    if suite.labels == "none":
        if any(given):
            raise InputError(f"This suite has no labels, so {given} will not do. Leave them out.")
        return [0] * length
    if suite.labels == "index":
        if given and given != list(range(length)):
            raise InputError(f"This suite labels items by position, not {given}. Leave labels out.")
        return list(range(length))
    if not given:
        return [(2 * place + 1) * suite.n_labels // (2 * length) for place in range(length)]
    if min(given) < 0 or max(given) >= suite.n_labels:
        raise InputError(f"Labels {given} will not do: they run from 0 to {suite.n_labels - 1}.")
    must_ascend = suite.labels != "shuffled"
    if len(set(given)) < length or (must_ascend and given != sorted(given)):
        rule = "ascending" if must_ascend else "all different"
        raise InputError(f"Labels {given} will not do: give each item one, {rule}, or give none.")
    return given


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


def _item_numbers(suite: SuiteDefinition, row: np.ndarray) -> Int[np.ndarray, " item"]:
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
