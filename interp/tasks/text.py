"""Read typed text, such as "copy: red star solid, blue cross empty", as sequences and tokens."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, check_type, unknown
from interp.tasks.sequences import ItemsAndLabels, checked_sequence, read_each
from interp.tasks.vocabulary import PAD, Feature, fold

if TYPE_CHECKING:
    from interp.tasks.batch import Batch
    from interp.tasks.suite import Suite

Item = tuple[int, int | None]  # its number in the pool, and its label if it was given one

_BYTE_ORDER_MARK = "\ufeff"
_MOST_WORDS_LISTED = 100


def parse_sequences(
    suite: "Suite", texts: Sequence[str], tasks: list[int] | None
) -> list[tuple[ItemsAndLabels, list[int]]]:
    """For each text that is not blank, its sequence and the numbers of its tasks.

    A text that names a task goes under that one, and any other under `tasks`, or else under all.
    """
    parse_items = cache(partial(_parse_items, suite))

    def read(text: str) -> tuple[ItemsAndLabels, list[int]] | None:
        check_type(text, str, "each sequence as text")
        named_task, pieces = _task_and_items(suite, _unquoted(suite, text))
        if named_task is None and not pieces:
            return None
        if named_task is not None and tasks not in (None, [named_task]):
            raise InputError("Name the task once: before a colon, or as an argument.")
        sequence = _parse_sequence(suite, pieces, parse_items)
        if named_task is None:
            return sequence, tasks or list(range(len(suite.tasks)))
        return sequence, [named_task]

    parsed = [result for result in read_each(read, texts) if result is not None]
    if not parsed:
        raise _empty(suite)
    return parsed


def parse_prompt(suite: "Suite", text: str) -> "Batch":
    """One row, so the text must name its task if the suite has several."""
    batch = suite.parse(text)
    if len(batch) > 1:
        raise InputError(f"Start the text with a task, as in '{suite.task_names[0]}: {text}'.")
    return batch


def parse_tokens(suite: "Suite", text: str) -> Int[Tensor, " pos"]:
    """The prompt for "task: item, item", or exactly the tokens that `token_names` wrote."""
    if _is_written_as_tokens(suite, text):
        return torch.tensor([parse_token(suite, piece) for piece in _split(suite, text)])
    batch = parse_prompt(suite, text)
    return batch.tokens[0, : suite.vocab.prompt_size(batch.lengths[0])]


def parse_token(suite: "Suite", text: str) -> int:
    """The id of one token, such as "<eos>" or "red star solid #3"."""
    specials = [fold(name) for name in suite.vocab.special_names]
    if fold(text) in specials:
        return specials.index(fold(text))
    (item, label), *others = _parse_items(suite, fold(text))
    if others:
        raise InputError(f"{text!r} is several tokens. Put a comma between them.")
    if label is None and suite.labels != "none":
        raise InputError(f"To stand as a token, {text!r} needs a label, such as #3.")
    return suite.vocab.item_tokens(item, label or 0)


def _unquoted(suite: "Suite", text: str) -> str:
    """A line as it was typed. A spreadsheet saves a cell that holds commas in double quotes."""
    text = text.removeprefix(_BYTE_ORDER_MARK).strip()
    cell = re.fullmatch(r'"([^"]*)"[,;]*', text)
    return cell[1] if cell and not _names_hold('"', suite.features) else text


def _task_and_items(suite: "Suite", text: str) -> tuple[int | None, list[str]]:
    """The number of the task that a text names, if any, and the text of each item."""
    if not _is_written_as_tokens(suite, text):
        _check_is_one_sequence(text)
        task, items = split_off_task(text, suite.features, suite.task_names)
        return task, _split(suite, items)
    pieces = _split(suite, text)
    if "<eos>" in pieces[:-1]:
        raise InputError("A sequence is a prompt, without its answer. End it at the first <eos>.")
    tokens = [parse_token(suite, piece) for piece in pieces]
    starts_with_task = PAD < tokens[0] < suite.vocab.eos
    if tokens[-1] != suite.vocab.eos or starts_with_task != suite.task_tokens:
        start = "a task token, items" if suite.task_tokens else "items"
        raise InputError(f"These tokens are no prompt: write {start} and <eos>.")
    return (tokens[0] - 1, pieces[1:-1]) if suite.task_tokens else (0, pieces[:-1])


def _check_is_one_sequence(text: str) -> None:
    """A line break may part items, but where commas do that too, it may as well part sequences."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    has_commas_inside = any(re.search("[,;]", line.strip(",;")) for line in lines)
    has_bare_break = any(
        not line.endswith((",", ";", ":")) and not following.startswith((",", ";"))
        for line, following in pairwise(lines)
    )
    if has_commas_inside and has_bare_break:
        raise InputError(
            "These lines could be one sequence or several. For one a line, pass "
            "text.splitlines(). For one in all, end each line with a comma."
        )


def _is_written_as_tokens(suite: "Suite", text: str) -> bool:
    return not set(map(fold, suite.vocab.special_names)).isdisjoint(_split(suite, text))


def _split(suite: "Suite", text: str) -> list[str]:
    """The items. A full stop at the end is dropped, unless it belongs to a value such as "Jr."."""
    text = text.rstrip()
    values = [fold(value) for feature in suite.features for value in feature.values]
    dotted = [re.escape(value) for value in values if value.endswith(".")]
    if not any(re.search(rf"(^|[ ,;=]){value}$", fold(text)) for value in dotted):
        text = text.removesuffix(".")
    return [fold(piece) for piece in re.split(r"[,;\r\n]", text) if piece.strip()]


def _parse_sequence(
    suite: "Suite", pieces: list[str], parse_items: Callable[[str], list[Item]]
) -> ItemsAndLabels:
    if not pieces:
        raise _empty(suite)
    items, labels = zip(*(item for piece in pieces for item in parse_items(piece)), strict=True)
    return checked_sequence(suite, list(items), labels)


def _empty(suite: "Suite") -> InputError:
    example = " ".join(feature.values[0] for feature in suite.features)
    return InputError(f"The sequence is empty. Type items such as '{example}', between commas.")


def _parse_items(suite: "Suite", piece: str) -> list[Item]:
    """One item, or several whole ones: a text box turns pasted line breaks into spaces."""
    items: list[dict[str, int]] = [{}]
    for field, index in read_words(suite.features, piece):
        if field in items[-1]:
            items.append({})
        items[-1][field] = index
    fields = [set(item) for item in items]
    # Unless all have the same fields, a word could belong to either of two neighbours.
    is_plain = fields[0] >= set(suite.feature_names) and fields.count(fields[0]) == len(fields)
    if len(items) > 1 and not is_plain:
        twice = next(iter(items[1]))
        raise InputError(f"{piece!r} gives {twice} twice. Put a comma between items.")
    return [_checked_item(suite, piece, item) for item in items]


def _checked_item(suite: "Suite", piece: str, named: dict[str, int]) -> Item:
    for feature in suite.features:
        if feature.name not in named:
            raise InputError(
                f"{piece!r} has no {feature.name}. Add one of: {', '.join(feature.values)}."
            )
    if "label" in named and suite.labels == "none":
        raise InputError(f"This suite has no labels. Leave the number out of {piece!r}.")
    if named.get("label", 0) >= suite.n_labels:
        raise InputError(f"The label in {piece!r} is too large: the last is {suite.n_labels - 1}.")
    values = [named[name] for name in suite.feature_names]
    return int(np.ravel_multi_index(values, suite.vocab.feature_sizes)), named.get("label")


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
            words = [value for feature in features for value in feature.values]
            raise unknown("word", word, words, _MOST_WORDS_LISTED)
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
    if colons and not _names_hold(":", features):
        raise unknown("task", text[: colons[0]].strip(), task_names)
    return None, text


def _names_hold(letter: str, features: Sequence[Feature]) -> bool:
    """Whether a character is part of a feature's name or value, and so is no punctuation."""
    return any(letter in name for feature in features for name in (feature.name, *feature.values))
