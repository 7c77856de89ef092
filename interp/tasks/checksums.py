"""A task that is a function is stored by name, so a checksum of its answers says which it was."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from interp.errors import InputError
from interp.tasks.definition import SuiteDefinition
from interp.tasks.rules import KeyFunction


def rule_checksums(suite: SuiteDefinition) -> dict[str, str]:
    """For each of the suite's functions that this process has registered."""
    return {
        task.name: _checksum(suite, index, task.function)
        for index, task in enumerate(suite.tasks)
        if task.function
    }


def check_rules(suite: SuiteDefinition, known: Mapping[str, str]) -> None:
    for name, checksum in rule_checksums(suite).items():
        if known.get(name, checksum) != checksum:
            raise InputError(
                f"Task {name!r} now gives other answers than it did for this model. Restore the "
                "function, or train a new model in another folder."
            )


@lru_cache(maxsize=64)
def _checksum(suite: SuiteDefinition, task: int, function: KeyFunction) -> str:
    """Run folders store this, so the sample must never change. RandomState's stream is frozen."""
    rng, longest = np.random.RandomState(0), min(12, suite.max_length)
    if suite.repeats:
        items = rng.randint(suite.vocab.n_items, size=(64, longest))
    else:
        items = np.stack([rng.permutation(suite.vocab.n_items)[:longest] for _ in range(64)])
    lengths, tasks = np.resize([min(8, longest), longest], len(items)), np.full(len(items), task)
    order = suite.answer_order(items, lengths, tasks)
    for row in range(len(items)):
        if (suite.answer_order(items[[row]], lengths[[row]], tasks[[row]]) != order[row]).any():
            raise InputError(
                f"Task {suite.tasks[task].name!r} gives a sequence another answer alone than in a "
                "batch. Draw nothing at random, and reduce along axis 1 only."
            )
    return hashlib.sha256(order.astype(np.uint8).tobytes()).hexdigest()[:16]
