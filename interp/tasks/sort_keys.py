"""Compare two items as a task's sort keys do, and say which key decides each step of an answer."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.tasks.layout import Layout
from interp.tasks.rules import POSITION, Task
from interp.tasks.vocabulary import NA

if TYPE_CHECKING:
    from interp.tasks.suite import Suite

# The first step has no current item to compare with.
FIRST = "first"

Values = Mapping[str, Int[np.ndarray, "..."]]


def sort_keys(suite: "Suite", task: Task) -> dict[str, int]:
    """The keys that can decide an order, coarsest first: 1 if ascending, and -1 if descending.

    Ties keep their input order, so "position" ends the list wherever items can tie. A task that
    is a function has no keys that compare two items alone.
    """
    if task.keys is None:
        return {}
    directions: dict[str, int] = {}
    for key in (*task.keys, POSITION):
        directions.setdefault(key.removeprefix("-"), -1 if key.startswith("-") else 1)
        names_one_item = directions.keys() >= set(suite.feature_names)
        if POSITION in directions or (names_one_item and not suite.repeats):
            break
    return directions


def check_can_compare(suite: "Suite", sort_key: str) -> None:
    if sort_key == POSITION and suite.labels == "none":
        raise InputError(
            "Without labels, an answer item does not hold its position in the input. "
            "Choose tasks that sort by every feature, or another sort key."
        )


def column_of(sort_key: str) -> str:
    """Where a token holds its value. Labels ascend in any task that goes by input position."""
    return "label" if sort_key == POSITION else sort_key


def compare(
    directions: Mapping[str, int], current: Values, other: Values
) -> Iterator[tuple[str, Bool[np.ndarray, "..."], Int[np.ndarray, "..."]]]:
    """For each key: whether the items tie on all keys before it, and how far `other` is ahead."""
    ties = np.array(True)
    for name, direction in directions.items():
        gap = direction * (other[name] - current[name])
        ties = ties & (current[name] != NA) & (other[name] != NA)
        yield name, ties, gap
        ties = ties & (gap == 0)


def _eligible(suite: "Suite", tokens: Int[Tensor, "batch pos"]) -> Bool[np.ndarray, "batch pos"]:
    """The input items that `where` and `distinct` leave. `first` only ends the answer early."""
    uncut = Layout(suite.replace(tasks=[task.replace(first=None) for task in suite.tasks]), tokens)
    return uncut.mask("input") & (uncut["rank"] != NA)


def deciding_keys(layout: Layout, tokens: Int[Tensor, "batch pos"]) -> pd.DataFrame:
    """The table of `Batch.deciding_keys`."""
    suite = layout.suite
    is_eligible = _eligible(suite, tokens) if suite.selects else layout.mask("input")
    rows, positions = np.nonzero(layout.has_step)
    decided_by = np.full(len(rows), FIRST, dtype=object)
    candidates, gaps = np.full((2, len(rows)), NA)
    prompt = slice(suite.vocab.prompt_size(layout.lengths.max()))

    for task in np.unique(layout.tasks):
        directions = sort_keys(suite, suite.tasks[task])
        if not directions:
            raise InputError(
                f"Task {suite.task_names[task]!r} is a function, so it has no sort keys to tell "
                "its steps apart. Choose rows of other tasks, or define it with Task(keys=...)."
            )
        check_can_compare(suite, list(directions)[-1])
        (steps,) = np.nonzero(layout.tasks[rows] == task)
        values = {name: layout[column_of(name)] for name in directions}
        current = {name: values[name][rows[steps], positions[steps], None] for name in directions}
        others = {name: values[name][rows[steps], prompt] for name in directions}
        for name, ties, gap in compare(directions, current, others):
            is_candidate = is_eligible[rows[steps], prompt] & ties & (gap > 0)
            has_any = is_candidate.any(axis=1)
            decided_by[steps[has_any]] = name
            candidates[steps[has_any]] = is_candidate.sum(axis=1)[has_any]
            gaps[steps[has_any]] = gap.min(axis=1, where=is_candidate, initial=2**30)[has_any]

    table = {"row": rows, "step": layout["step"][rows, positions], "decided_by": decided_by}
    counts = {"candidates": candidates, "gap": gaps}
    return pd.DataFrame(
        table | {name: pd.arrays.IntegerArray(count, count == NA) for name, count in counts.items()}
    )
