"""A task is a rule that gives the answer to a sequence: by sort keys, or by a user's function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int, Integer

from interp.digests import digest
from interp.errors import InputError
from interp.settings import Settings
from interp.tasks.columns import Columns, ValueNames

if TYPE_CHECKING:
    from interp.tasks.suite import Suite

POSITION = "position"

TaskNames = str | Iterable[str] | None
Items = Mapping[str, Int[np.ndarray, "sequence item"]]
KeyFunction = Callable[[Items], np.ndarray | Sequence[np.ndarray]]

_KEY_FUNCTIONS: dict[str, KeyFunction] = {}


class Task(Settings):
    """A rule that puts items in order: sort by each key in turn, with ties in input order.

    Attributes:
        name: What tables and prompts call it.
        keys: Each is a feature's name or "position", and a leading "-" reverses it. With None, the
            rule is the function registered under this name: see `register_task`.
    """

    name: str
    keys: tuple[str, ...] | None

    @property
    def function(self) -> KeyFunction | None:
        """The registered function, for a task without keys."""
        return _KEY_FUNCTIONS.get(self.name) if self.keys is None else None

    @property
    def has_rule(self) -> bool:
        """False for a function that this process has not registered."""
        return self.keys is not None or self.function is not None

    @property
    def group_by(self) -> str | None:
        """The feature whose values form runs in the answer, if there is one."""
        first = self.keys[0].removeprefix("-") if self.keys else POSITION
        return None if first == POSITION else first


def register_task(function: KeyFunction) -> Task:
    """Make a task from a function that returns a sort key, or a tuple of them.

    A model refuses a function of this name that gives other answers than it was made for.

    Args:
        function: It gets a [sequence, item] array of integers for each feature and for "position",
            all of one length. Its name becomes the task's.

    Returns:
        The task, for a `Suite`.

    Examples:
        >>> @register_task
        ... def odd_positions_last(items):
        ...     return items["position"] % 2
        >>> odd_positions_last
        Task(name='odd_positions_last', keys=None)
    """
    name = function_name("task", function)
    _KEY_FUNCTIONS[name] = function
    return Task(name=name, keys=None)


def function_name(kind: str, function: Callable) -> str:
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise InputError(f"A {kind} takes its function's name. Write the function with def.")
    return name


def answer_order(
    suite: "Suite",
    items: Integer[np.ndarray, "batch item"],
    lengths: Integer[np.ndarray, " batch"],
    tasks: Integer[np.ndarray, " batch"],
) -> Int[np.ndarray, "batch item"]:
    """The input position of each answer item, under each row's own task. Padding stays last.

    Every true answer comes from here: a batch's tokens, and the columns of its layout.
    """
    order = _unchecked_order(suite, items, lengths, tasks)
    if suite.labels == "shuffled" and any(task.keys is None for task in suite.tasks):
        # Shuffled labels hide the input's order, so the sorted input must give the same answer.
        is_real = np.arange(items.shape[1]) < lengths[:, None]
        sorted_input = np.take_along_axis(items, np.lexsort([items, ~is_real]), axis=1)
        sorted_order = _unchecked_order(suite, sorted_input, lengths, tasks)
        expected = np.take_along_axis(sorted_input, sorted_order, axis=1)
        differs = (is_real & (np.take_along_axis(items, order, axis=1) != expected)).any(axis=1)
        if differs.any():
            raise _needs_input_order([suite.task_names[task] for task in np.unique(tasks[differs])])
    return order


def _unchecked_order(
    suite: "Suite",
    items: Integer[np.ndarray, "batch item"],
    lengths: Integer[np.ndarray, " batch"],
    tasks: Integer[np.ndarray, " batch"],
) -> Int[np.ndarray, "batch item"]:
    position = np.broadcast_to(np.arange(items.shape[1]), items.shape)
    columns = suite.feature_values(items) | {POSITION: position}
    order = position.copy()
    for index in np.unique(tasks):
        rows = tasks == index
        chosen = {name: column[rows] for name, column in columns.items()}
        order[rows] = _task_order(
            suite.tasks[index], chosen, lengths[rows], suite.vocab.value_names
        )
    return order


def _task_order(
    task: Task, columns: Items, lengths: Int[np.ndarray, " sequence"], names: ValueNames
) -> Int[np.ndarray, "sequence item"]:
    """`answer_order`, for the sequences of one task."""
    position = columns[POSITION]
    if task.keys is not None:
        keys = [-columns[key[1:]] if key[0] == "-" else columns[key] for key in task.keys]
        return np.lexsort([*keys[::-1], position >= lengths[:, None]])
    # One call per length, so that a user's function never sees padding.
    order = position.copy()
    for length in np.unique(lengths):
        rows = lengths == length
        unpadded = ((name, column[rows, :length]) for name, column in columns.items())
        order[rows, :length] = np.lexsort(_function_keys(task, Columns(unpadded, names))[::-1])
    return order


def _function_keys(task: Task, columns: Items) -> list[np.ndarray]:
    """The sort keys that a task's function gives, checked."""
    if task.function is None:
        raise InputError(
            f"Task {task.name!r} is a Python function that this process has not registered. "
            "Import the file that defines it. On the command line: sortlens --import FILE ..."
        )
    result = task.function(columns)
    keys = [np.asarray(key) for key in (result if isinstance(result, Sequence) else [result])]
    shape = columns[POSITION].shape
    if not keys or any(key.shape != shape or np.isnan(key).any() for key in keys):
        raise InputError(
            f"Task {task.name!r} must return one or more sort keys of shape {shape} without "
            f"NaN. It returned shapes {[key.shape for key in keys]}."
        )
    return keys


def check_ignore_input_order(suite: "Suite") -> None:
    """Refuse tasks whose answers depend on the order of the input, which shuffled labels hide."""
    if suite.repeats:
        raise InputError(
            "With repeats=True, equal items keep their input order under every task, and "
            "shuffled labels do not show that order. Drop repeats, or labels='shuffled'."
        )
    leaving_ties = [
        task.name
        for task in suite.tasks
        if task.keys is not None and not _sorts_by_all(task.keys, suite.feature_names)
    ]
    if leaving_ties:
        raise _needs_input_order(leaving_ties)
    rule_checksums(suite)  # which runs each function, and `answer_order` checks all its answers


def _sorts_by_all(keys: Sequence[str], features: Sequence[str]) -> bool:
    """Whether each feature is a sort key before "position" is."""
    names = [key.removeprefix("-") for key in (*keys, POSITION)]
    return set(features) <= set(names[: names.index(POSITION)])


def _needs_input_order(task_names: list[str]) -> InputError:
    return InputError(
        f"The answers of {', '.join(task_names)} depend on the order of the input, which shuffled "
        "labels do not show. Pass tasks= that sort by every feature and so leave no ties, as "
        "sort_shape and sort_color do."
    )


def rule_checksums(suite: "Suite") -> dict[str, str]:
    """A checksum of the answers of each function task that this process has registered."""
    return {
        task.name: _checksum(suite, index, task.function)
        for index, task in enumerate(suite.tasks)
        if task.function
    }


def check_rules(suite: "Suite", known: Mapping[str, str]) -> None:
    """Refuse a function whose answers have changed since a model stored these checksums."""
    for name, checksum in rule_checksums(suite).items():
        if known.get(name, checksum) != checksum:
            raise InputError(
                f"Task {name!r} now gives other answers than it did for this model. Restore the "
                "function, or train a new model in another folder."
            )


@lru_cache(maxsize=64)
def _checksum(suite: "Suite", task: int, function: KeyFunction) -> str:
    """Run folders store this, so the sample must never change. RandomState's stream is frozen."""
    rng, longest = np.random.RandomState(0), min(12, suite.max_length)
    if suite.repeats:
        items = rng.randint(suite.vocab.n_items, size=(64, longest))
    else:
        items = np.stack([rng.permutation(suite.vocab.n_items)[:longest] for _ in range(64)])
    lengths, tasks = np.resize([min(8, longest), longest], len(items)), np.full(len(items), task)
    order = answer_order(suite, items, lengths, tasks)
    for row in range(len(items)):
        if (answer_order(suite, items[[row]], lengths[[row]], tasks[[row]]) != order[row]).any():
            raise InputError(
                f"Task {suite.tasks[task].name!r} gives a sequence another answer alone than in a "
                "batch. Draw nothing at random, and reduce along axis 1 only."
            )
    return digest(order.astype(np.uint8), size=16)
