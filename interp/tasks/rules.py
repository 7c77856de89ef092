"""Features describe items, a task is a rule that puts them in order, and words name both."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from jaxtyping import Int
from pydantic import model_validator

from interp.errors import InputError, unknown
from interp.settings import Settings
from interp.tasks.columns import Columns, ValueNames

POSITION = "position"

Items = Mapping[str, Int[np.ndarray, "sequence item"]]
KeyFunction = Callable[[Items], np.ndarray | Sequence[np.ndarray]]

_KEY_FUNCTIONS: dict[str, KeyFunction] = {}


class Feature(Settings):
    """A property that every item has.

    Attributes:
        name: Such as "size".
        values: Two or more names. They sort in the order given.
    """

    name: str
    values: tuple[str, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.values) < 2:
            raise InputError(f"Feature {self.name!r} needs at least two values.")
        check_names(f"value of {self.name!r}", self.values)
        if self.name.startswith("-"):
            raise InputError(f"Rename feature {self.name!r}: '-' marks a descending sort key.")
        return self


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

    def ranks_by(self, features: Sequence[str]) -> bool:
        """For the library: whether each of these features is a sort key before "position" is."""
        keys = [key.removeprefix("-") for key in (*(self.keys or ()), POSITION)]
        return set(features) <= set(keys[: keys.index(POSITION)])

    def order(
        self, columns: Items, lengths: Int[np.ndarray, " sequence"], names: ValueNames
    ) -> Int[np.ndarray, "sequence item"]:
        """For the library: the input position of each answer item. Padding stays last."""
        position = columns[POSITION]
        if self.keys is not None:
            keys = [-columns[key[1:]] if key[0] == "-" else columns[key] for key in self.keys]
            return np.lexsort([*keys[::-1], position >= lengths[:, None]])
        # One call per length, so that a user's function never sees padding.
        order = position.copy()
        for length in np.unique(lengths):
            rows = lengths == length
            unpadded = ((name, column[rows, :length]) for name, column in columns.items())
            order[rows, :length] = np.lexsort(self._computed_keys(Columns(unpadded, names))[::-1])
        return order

    def _computed_keys(self, columns: Items) -> list[np.ndarray]:
        if self.function is None:
            raise InputError(
                f"Task {self.name!r} is a Python function that this process has not registered. "
                "Import the file that defines it. On the command line: sortlens --import FILE ..."
            )
        result = self.function(columns)
        keys = [np.asarray(key) for key in (result if isinstance(result, Sequence) else [result])]
        shape = columns[POSITION].shape
        if not keys or any(key.shape != shape or np.isnan(key).any() for key in keys):
            raise InputError(
                f"Task {self.name!r} must return one or more sort keys of shape {shape} without "
                f"NaN. It returned shapes {[key.shape for key in keys]}."
            )
        return keys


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


def check_names(kind: str, names: Sequence[str]) -> None:
    """Typed sequences ignore letter case and spacing, so names must differ in more than that."""
    seen = set()
    for name in names:
        folded = fold(name)
        if not folded:
            raise InputError(f"A {kind} has an empty name.")
        if folded in seen:
            raise InputError(f"The {kind} {name!r} appears twice. Give each its own name.")
        seen.add(folded)


def fold(text: str) -> str:
    """Unicode's caseless match, with accents composed and spacing evened."""
    folded = unicodedata.normalize("NFD", text).casefold()
    return " ".join(unicodedata.normalize("NFC", folded).split())


def read_words(features: Sequence[Feature], text: str) -> Iterator[tuple[str, int]]:
    """The feature and the value that each word names. A number that is no value is a "label"."""
    meanings: dict[str, list[tuple[str, int]]] = {}
    for feature in features:
        for index, value in enumerate(feature.values):
            for word in (value, f"{feature.name}={value}"):
                meanings.setdefault(fold(word), []).append((feature.name, index))
    # Longest first, so that "light blue" is not read as "light" and "blue".
    phrases = "|".join(map(re.escape, sorted(meanings, key=len, reverse=True)))

    for word in re.findall(rf"(?:{phrases})(?!\S)|\S+", fold(text)):
        if word not in meanings and not re.fullmatch(r"#?[0-9]{1,9}", word):
            raise unknown("word", word, [value for f in features for value in f.values])
        (field, index), *others = meanings.get(word) or [("label", int(word.lstrip("#")))]
        if others:
            raise InputError(f"{word!r} is a value of several features. Write '{field}={word}'.")
        yield field, index


def written_words(features: Sequence[Feature]) -> list[list[str]]:
    """Each feature's values as `read_words` takes them. One that two features have says whose."""
    times = Counter(fold(value) for feature in features for value in feature.values)
    return [
        [
            value if times[fold(value)] == 1 else f"{feature.name}={value}"
            for value in feature.values
        ]
        for feature in features
    ]


def split_off_task(
    text: str, features: Sequence[Feature], task_names: Sequence[str]
) -> tuple[int | None, str]:
    """For "task: words", the task's number and the words. Names may hold colons themselves."""
    tasks = [fold(name) for name in task_names]
    colons = [place for place, letter in enumerate(text) if letter == ":"]
    for colon in reversed(colons):
        if fold(text[:colon]) in tasks:
            return tasks.index(fold(text[:colon])), text[colon + 1 :]
    words = (word for feature in features for word in (feature.name, *feature.values))
    if colons and not any(":" in word for word in words):
        raise unknown("task", text[: colons[0]].strip(), task_names)
    return None, text
