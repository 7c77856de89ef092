"""Typed words as the values of features."""

import re
from collections.abc import Iterator, Sequence

from interp.errors import InputError, unknown
from interp.tasks.rules import Feature, fold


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
