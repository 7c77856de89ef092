"""Typed text as tokens and sequences."""

import re
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, check_type
from interp.tasks.arrays import as_sequences
from interp.tasks.batch import Batch
from interp.tasks.definition import SuiteDefinition, TaskNames
from interp.tasks.layout import Layout
from interp.tasks.rules import fold, read_words, split_off_task
from interp.tasks.sequences import Sequences


def parse_tokens(suite: SuiteDefinition, text: str) -> Int[Tensor, " pos"]:
    """The prompt for "task: item, item", or exactly the tokens that `token_names` wrote."""
    if _is_written_as_tokens(suite, text):
        return torch.tensor([parse_token(suite, piece) for piece in _split(suite, text)])
    batch = parse_prompt(suite, text)
    return batch.tokens[0, : suite.prompt_size(batch.lengths[0])]


def parse_prompt(suite: SuiteDefinition, text: str) -> Batch:
    """One row, so the text must name its task if the suite has several."""
    batch = parse_batch(suite, [text], None)
    if len(batch) > 1:
        raise InputError(f"Start the text with a task, as in '{suite.task_names[0]}: {text}'.")
    return batch


def parse_batch(suite: SuiteDefinition, texts: Sequence[str], task: TaskNames) -> Batch:
    """A text that names a task goes under that one, and any other under each of `task`."""
    tasks = suite.task_indices(task)
    named, lists = [], []
    for text in texts:
        check_type(text, str, "each sequence as text")
        own_task, items = _task_and_items(suite, text)
        if task is not None and own_task is not None and tasks != [own_task]:
            raise InputError("Name the task once: before a colon, or as an argument.")
        named.append(tasks if own_task is None else [own_task])
        lists.append(items)
    sequences = _parse_sequences(suite, lists, max(map(len, named), default=1))
    sequence = np.repeat(np.arange(len(texts)), [len(of_text) for of_text in named])
    return Batch(suite, sequences, sequence, np.concatenate(named), f"{len(texts)} typed sequences")


def _task_and_items(suite: SuiteDefinition, text: str) -> tuple[int | None, list[str]]:
    if not _is_written_as_tokens(suite, text):
        task, items = split_off_task(text, suite.features, suite.task_names)
        return task, _split(suite, items)
    pieces = _split(suite, text)
    if "<eos>" in pieces[:-1]:
        raise InputError("A sequence is a prompt, without its answer. End it at the first <eos>.")
    tokens = [parse_token(suite, piece) for piece in pieces]
    layout = Layout(suite, torch.tensor([tokens]))  # which refuses what is no prompt
    return int(layout.tasks[0]), pieces[int(suite.task_tokens) : -1]


def _is_written_as_tokens(suite: SuiteDefinition, text: str) -> bool:
    return not set(map(fold, suite.vocab.special_names)).isdisjoint(_split(suite, text))


def parse_token(suite: SuiteDefinition, text: str) -> int:
    specials = [fold(name) for name in suite.vocab.special_names]
    if fold(text) in specials:
        return specials.index(fold(text))
    item, label = _parse_item(suite, fold(text))
    if label is None and suite.labels != "none":
        raise InputError(f"To stand as a token, {text!r} needs a label, such as #3.")
    return suite.vocab.first_item + item * suite.vocab.n_labels + (label or 0)


def _parse_sequences(suite: SuiteDefinition, lists: list[list[str]], n_tasks: int) -> Sequences:
    parse_item = cache(partial(_parse_item, suite))
    parsed = [[parse_item(piece) for piece in pieces] for pieces in lists]
    if not parsed or not all(parsed):
        example = " ".join(feature.values[0] for feature in suite.features)
        raise InputError(f"A sequence is empty. Type items such as '{example}', between commas.")
    items = [[item for item, _ in sequence] for sequence in parsed]
    for pieces, numbers in zip(lists, items, strict=True):
        for place, item in enumerate(numbers):
            if not suite.repeats and item in numbers[:place]:
                raise InputError(
                    f"{pieces[place]!r} appears twice. Items must be distinct, unless "
                    "the suite has repeats=True."
                )
    labels = [[label for _, label in sequence if label is not None] for sequence in parsed]
    return as_sequences(suite, items, labels, n_tasks)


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
    named: dict[str, int] = {}
    for field, index in read_words(suite.features, piece):
        if field in named:
            raise InputError(f"{piece!r} gives {field} twice. Put a comma between items.")
        named[field] = index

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
