"""Items that a suite keeps out of training, under one task or under all."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from interp.errors import InputError
from interp.tasks.rules import Feature, read_words, split_off_task

# What `batch.meta` gains in a suite that holds items out.
COLUMNS = ("held_out", "next_held_out")


class HeldOut:
    """Read from descriptions such as "red circle" and "sort_shape: blue"."""

    def __init__(
        self, descriptions: Sequence[str], features: Sequence[Feature], task_names: Sequence[str]
    ) -> None:
        self._features, self._task_names = features, task_names
        by_value = np.zeros([len(task_names), *(len(f.values) for f in features)], dtype=bool)
        for description in descriptions:
            try:
                by_value[self._selection(description)] = True
            except InputError as error:
                raise InputError(f"held_out {description!r}: {error}") from None
        self.items: Bool[np.ndarray, "task pool"] = by_value.reshape(len(task_names), -1)
        self.fewest_left = int((~self.items).sum(axis=1).min())
        if descriptions and self.fewest_left < 2:
            name = task_names[self.items.sum(axis=1).argmax()]
            raise InputError(
                f"held_out leaves task {name!r} {self.fewest_left} item(s) to put in order. "
                "Hold out fewer."
            )

    def groups(self, tasks: Sequence[int]) -> list[int]:
        """A number for each task. Those that hold out the same items share one."""
        numbers: dict[bytes, int] = {}
        return [numbers.setdefault(self.items[task].tobytes(), len(numbers)) for task in tasks]

    def _selection(self, description: str) -> tuple[int | slice, ...]:
        """An index into [task, *features]."""
        task, words = split_off_task(description, self._features, self._task_names)
        values: dict[str, int] = {}
        for field, index in read_words(self._features, words):
            if field == "label":
                raise InputError("A label cannot be held out. Name values of features only.")
            if field in values:
                raise InputError(f"No item has two values of {field}. Give each its own entry.")
            values[field] = index
        if not values:
            raise InputError(
                f"Name a value, such as {self._features[0].values[0]!r}. To train without a "
                "task, leave it out of tasks."
            )
        tasks = slice(None) if task is None else task
        return tasks, *(values.get(feature.name, slice(None)) for feature in self._features)
