"""Items that a suite keeps out of training, under one task or under all."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from interp.errors import InputError
from interp.tasks.text import read_words, split_off_task
from interp.tasks.vocabulary import Feature

if TYPE_CHECKING:
    from interp.tasks.suite import Suite

# What `batch.meta` gains in a suite that holds items out.
HELD_OUT_COLUMNS = ("held_out", "next_held_out")


@lru_cache(maxsize=8)
def held_out_mask(suite: "Suite") -> Bool[np.ndarray, "task pool"]:
    """Whether each task holds out each item of the pool."""
    mask = read_held_out(suite.held_out, suite.features, suite.task_names)
    mask.flags.writeable = False  # every caller gets this same array
    return mask


def held_out_groups(suite: "Suite", tasks: Sequence[int]) -> list[int]:
    """A number for each of these tasks. Those that hold out the same items share one."""
    mask = held_out_mask(suite)
    numbers: dict[bytes, int] = {}
    return [numbers.setdefault(mask[task].tobytes(), len(numbers)) for task in tasks]


def tasks_holding_out(suite: "Suite", tasks: list[int], must_all: bool) -> list[int]:
    """Those of these tasks that hold out any item."""
    if not suite.held_out:
        raise InputError("This suite holds nothing out. Train on one with held_out=[...].")
    holding = [task for task in tasks if held_out_mask(suite)[task].any()]
    if must_all and holding != tasks:
        name = suite.task_names[min(set(tasks) - set(holding))]
        raise InputError(
            f"Task {name!r} holds nothing out, only: {'; '.join(suite.held_out)}. "
            "Choose another task."
        )
    return holding


def read_held_out(
    descriptions: Sequence[str], features: Sequence[Feature], task_names: Sequence[str]
) -> Bool[np.ndarray, "task pool"]:
    """The mask for descriptions such as "red circle" and "sort_shape: blue"."""
    by_value = np.zeros([len(task_names), *(len(f.values) for f in features)], dtype=bool)
    for description in descriptions:
        try:
            by_value[_selection(description, features, task_names)] = True
        except InputError as error:
            raise InputError(f"held_out {description!r}: {error}") from None
    mask = by_value.reshape(len(task_names), -1)
    n_left = (~mask).sum(axis=1)
    if n_left.min() < 2:
        raise InputError(
            f"held_out leaves task {task_names[n_left.argmin()]!r} {n_left.min()} item(s) to put "
            "in order. Hold out fewer."
        )
    return mask


def _selection(
    description: str, features: Sequence[Feature], task_names: Sequence[str]
) -> tuple[int | slice, ...]:
    """An index into [task, *features]."""
    task, words = split_off_task(description, features, task_names)
    values: dict[str, int] = {}
    for field, index in read_words(features, words):
        if field == "label":
            raise InputError("A label cannot be held out. Name values of features only.")
        if field in values:
            raise InputError(f"No item has two values of {field}. Give each its own entry.")
        values[field] = index
    if not values:
        raise InputError(
            f"Name a value, such as {features[0].values[0]!r}. To train without a "
            "task, leave it out of tasks."
        )
    tasks = slice(None) if task is None else task
    return tasks, *(values.get(feature.name, slice(None)) for feature in features)
