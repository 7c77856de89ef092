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
