"""Tokens as readable text, and typed text as sequences."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, check_choice, unknown
from interp.tasks.batch import Batch
from interp.tasks.definition import SuiteDefinition, TaskNames
from interp.tasks.rules import fold
from interp.tasks.sequences import Sequences


def token_names(suite: SuiteDefinition, tokens: Int[Tensor, " pos"]) -> list[str]:
    """Such as "<copy>", "circle red solid #7" and "<eos>"."""
    suite.vocab.check(tokens)
    specials = _special_names(suite)
    names = []
    for token, (*values, label, _) in zip(
        tokens.tolist(), suite.vocab.decode(tokens).tolist(), strict=True
    ):
        words = [f.values[value] for f, value in zip(suite.features, values, strict=True)]
        names.append(specials[token] if token < len(specials) else f"{' '.join(words)} #{label}")
    return names


def parse_tokens(suite: SuiteDefinition, text: str) -> Int[Tensor, " pos"]:
    """The prompt for "task: item, item", or exactly the tokens that `token_names` wrote."""
    specials = [fold(name) for name in _special_names(suite)]
    pieces = _split(suite, text)
    if any(piece in specials for piece in pieces):
        return torch.tensor([parse_token(suite, piece) for piece in pieces])
    batch = parse_prompt(suite, text)
    return batch.tokens[0, : suite.prompt_size(batch.lengths[0])]


def parse_prompt(suite: SuiteDefinition, text: str) -> Batch:
    """One row for "task: item, item". A suite with one task needs no task's name."""
    named, colon, items = text.rpartition(":")
    tasks = {fold(name): name for name in suite.task_names}
    if colon:
        check_choice("task", fold(named), tasks)
    elif len(tasks) > 1:
        raise InputError(f"Start the text with a task, as in '{suite.task_names[0]}: {text}'.")
    return parse_batch(suite, [items], tasks[fold(named)] if colon else None)


def parse_batch(suite: SuiteDefinition, texts: Sequence[str], task: TaskNames) -> Batch:
    sequences = _parse_sequences(suite, texts)
    origin = f"{len(texts)} typed sequences"
    return Batch.crossed(suite, sequences, suite.task_indices(task), origin)


def parse_token(suite: SuiteDefinition, text: str) -> int:
    specials = [fold(name) for name in _special_names(suite)]
    if fold(text) in specials:
        return specials.index(fold(text))
    item, label = _parse_item(suite, fold(text))
    if label is None:
        raise InputError(f"To stand as a token, {text!r} needs a label, such as #3.")
    return suite.vocab.first_item + item * suite.n_labels + label


def _parse_sequences(suite: SuiteDefinition, texts: Sequence[str]) -> Sequences:
    parsed = [[_parse_item(suite, piece) for piece in _split(suite, text)] for text in texts]
    if not parsed or not all(parsed):
        example = " ".join(feature.values[0] for feature in suite.features)
        raise InputError(f"A sequence is empty. Type items such as '{example}', between commas.")
    lengths = np.array([len(sequence) for sequence in parsed])
    suite.length_range(lengths.max())

    items, labels = np.zeros((2, len(texts), lengths.max()), dtype=int)
    for row, (text, sequence) in enumerate(zip(texts, parsed, strict=True)):
        ids = [item for item, _ in sequence]
        for place, item in enumerate(ids):
            if item in ids[:place]:
                piece = _split(suite, text)[place]
                raise InputError(f"{piece!r} appears twice. Items must be distinct.")
        items[row, : len(ids)] = ids
        labels[row, : len(ids)] = _labels(suite, [label for _, label in sequence])
    return Sequences(items, labels, lengths)


def _special_names(suite: SuiteDefinition) -> list[str]:
    return [f"<{name}>" for name in ("pad", *suite.vocab.task_names, "eos")]


def _split(suite: SuiteDefinition, text: str) -> list[str]:
    """The items. A full stop at the end is dropped, unless it belongs to a value such as "Jr."."""
    text = text.rstrip()
    values = [fold(value) for feature in suite.features for value in feature.values]
    dotted = [re.escape(value) for value in values if value.endswith(".")]
    if not any(re.search(rf"(^|[ ,;=]){value}$", fold(text)) for value in dotted):
        text = text.removesuffix(".")
    return [fold(piece) for piece in re.split(r"[,;\n]", text) if piece.strip()]


def _parse_item(suite: SuiteDefinition, piece: str) -> tuple[int, int | None]:
    """An item's number in the pool, and its label if it has one."""
    meanings: dict[str, list[tuple[str, int]]] = {}
    for feature in suite.features:
        for index, value in enumerate(feature.values):
            for word in (value, f"{feature.name}={value}"):
                meanings.setdefault(fold(word), []).append((feature.name, index))
    # Longest first, so that "light blue" is not read as "light" and "blue".
    phrases = "|".join(map(re.escape, sorted(meanings, key=len, reverse=True)))

    found: dict[str, int] = {}
    for word in re.findall(rf"(?:{phrases})(?!\S)|\S+", piece):
        if word not in meanings and not re.fullmatch(r"#?[0-9]{1,9}", word):
            raise unknown("word", word, [value for f in suite.features for value in f.values])
        (field, index), *others = meanings.get(word) or [("label", int(word.lstrip("#")))]
        if others:
            raise InputError(f"{word!r} is a value of several features. Write '{field}={word}'.")
        if field in found:
            raise InputError(f"{piece!r} gives {field} twice. Put a comma between items.")
        found[field] = index

    for feature in suite.features:
        if feature.name not in found:
            raise InputError(
                f"{piece!r} has no {feature.name}. Add one of: {', '.join(feature.values)}."
            )
    if found.get("label", 0) >= suite.n_labels:
        raise InputError(f"The label in {piece!r} is too large: the last is {suite.n_labels - 1}.")
    values = [found[name] for name in suite.feature_names]
    sizes = [len(feature.values) for feature in suite.features]
    return int(np.ravel_multi_index(values, sizes)), found.get("label")


def _labels(suite: SuiteDefinition, typed: list[int | None]) -> list[int]:
    n, given = len(typed), [label for label in typed if label is not None]
    if suite.labels == "index":
        if given and given != list(range(n)):
            raise InputError(f"This suite labels items by position, not {given}. Leave labels out.")
        return list(range(n))
    if not given:
        return [(2 * place + 1) * suite.n_labels // (2 * n) for place in range(n)]
    if len(given) < n or given != sorted(set(given)):
        raise InputError(
            f"Labels {given} will not do: give each item one, ascending, or give none."
        )
    return given
