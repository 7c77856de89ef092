"""Named relations between a query token and a key token: the attention patterns to look for."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from interp.errors import InputError, check_choice, check_choices, check_type, is_collection
from interp.tasks.layout import Layout
from interp.tasks.rules import POSITION, function_name
from interp.tasks.selection import Positions
from interp.tasks.sort_keys import check_can_compare, column_of, compare, sort_keys
from interp.tasks.suite import Suite
from interp.tasks.vocabulary import NA, Roles

_LATER = "later_"
_TRIAL_SEQUENCES, _TRIAL_LENGTH = 32, 25


RelationTest = Callable[[Positions, Positions], np.ndarray]


@dataclass(frozen=True)
class Relation:
    """A named test of a query and a key. `register_relation` makes one from a function.

    Attributes:
        name: What tables call it.
        test: From the `Positions` of the queries and of the keys, to booleans.
    """

    name: str
    test: RelationTest

    @classmethod
    def from_sort_keys(cls, suite: Suite) -> "list[Relation]":
        """The relations that follow from the tasks' sort keys. None of them reads the answer.

        "later_color" holds for the input items that tie with the query's item on the keys that its
        task puts before color, and come after it on color. It holds nowhere in a task without that
        key. "first_step" holds for every input item at step 0, which has no item to compare with.
        Analyses know these by name too, but leave them out of their defaults.

        Args:
            suite: Whose tasks to read. One that is a function has no keys.

        Returns:
            "first_step", and a relation for each key that some task has.

        Examples:
            >>> relations = Relation.from_sort_keys(Suite(tasks=["group_color"]))
            >>> print(*(relation.name for relation in relations))
            first_step later_color later_position
        """
        used = {name for task in suite.tasks for name in sort_keys(suite, task)}
        if suite.labels == "none":
            used.discard(POSITION)
        keys = [name for name in [*suite.feature_names, POSITION] if name in used]
        return [_FIRST_STEP, *(cls(_LATER + name, _Later(name)) for name in keys)]

    def mask(
        self, layout: Layout, queries: Int[np.ndarray, "batch query"] | None = None
    ) -> Bool[np.ndarray, "batch query key"]:
        """Mark where the relation holds between real tokens, and the query can see the key.

        Args:
            layout: A batch's `layout`.
            queries: The positions to ask for in each row. By default, all.

        Returns:
            Booleans, [batch, query, key].

        Raises:
            InputError: If the test gives anything but booleans.
        """
        return self._apply(layout, queries)[0]

    @cache  # noqa: B019 - relations are few, and live as long as the process
    def uses_answer(self, suite: Suite) -> bool:
        """Say whether the relation reads a column that is computed from the true answer.

        Args:
            suite: The suite to try it on.

        Returns:
            True if it does.
        """
        return self._apply(_trial_layout(suite), None)[1]

    def __reduce__(self) -> tuple:
        # pickle finds a function by its name, which `@register_relation` gave to the relation.
        module = sys.modules.get(getattr(self.test, "__module__", ""))
        if getattr(module, self.name, None) is self:
            self.test.__qualname__ = f"{self.name}.test"
        return Relation, (self.name, self.test)

    def _apply(self, layout: Layout, queries: np.ndarray | None) -> tuple[np.ndarray, bool]:
        """The mask, and whether the test read the answer."""
        at = layout["pos"] if queries is None else queries
        query = Positions(layout, lambda grid: np.take_along_axis(grid, at, axis=1)[:, :, None])
        key = Positions(layout, lambda grid: grid[:, None, :])
        holds = np.asarray(self.test(query, key))
        if holds.dtype != bool:
            raise InputError(f"Relation {self.name!r} must return booleans, not {holds.dtype}.")
        visible = query.has_role(None) & (key["pos"] <= query["pos"])
        return holds & visible, query.read_answer or key.read_answer


@dataclass(frozen=True)
class _Later:
    """The test of "later_..." for one sort key."""

    sort_key: str

    def __call__(self, query: Positions, key: Positions) -> np.ndarray:
        suite = query.suite
        check_choice("sort key", self.sort_key, [*suite.feature_names, POSITION])
        check_can_compare(suite, self.sort_key)
        holds = np.zeros(np.broadcast_shapes(query["pos"].shape, key["pos"].shape), dtype=bool)
        tasks = np.asarray(query["task"])[:, 0, 0]
        for task in suite.tasks:
            rows, directions = tasks == task.name, sort_keys(suite, task)
            if self.sort_key not in directions or not rows.any():
                continue
            current, others = (
                {name: np.asarray(side[column_of(name)])[rows] for name in directions}
                for side in (query, key)
            )
            for name, ties, gap in compare(directions, current, others):
                if name == self.sort_key:
                    holds[rows] = ties & (gap > 0)
        return holds & query.has_role("output") & key.has_role("input")


def _first_step(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("input") & (query["pos"] == query.suite.vocab.first_step(query["length"]))


def _everything(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role(None)


_FIRST_STEP = Relation("first_step", _first_step)
EVERYTHING = Relation("everything", _everything)
RELATIONS: dict[str, Relation] = {}
Relations = str | Relation | Iterable[str | Relation]


def register_relation(test: RelationTest) -> Relation:
    """Add a relation, under the function's name, to those that every analysis knows.

    Args:
        test: From the `Positions` of the queries and of the keys, to booleans.

    Returns:
        The relation.

    Raises:
        InputError: If the function has no name, or that of a built-in relation.
    """
    name = function_name("relation", test)
    if name in RELATIONS and is_built_in(RELATIONS[name]):
        raise InputError(f"Relation {name!r} is built in. Give yours another name.")
    RELATIONS[name] = Relation(name, test)
    return RELATIONS[name]


def find_relations(relations: Relations | None) -> list[Relation]:
    """Relations by name or as they are. None means every registered one."""
    if relations is None:
        return list(RELATIONS.values())
    given: Any = relations if is_collection(relations) else [relations]
    by_name: dict[str, Relation] = {}
    for relation in map(_as_relation, given):
        if by_name.setdefault(relation.name, relation) != relation:
            raise InputError(f"Two relations are named {relation.name!r}. Rename one.")
    return [by_name[name] for name in check_choices("relation", by_name, by_name)]


def _as_relation(relation: str | Relation) -> Relation:
    if isinstance(relation, Relation):
        return relation
    check_type(relation, str, "a relation's name, or the result of register_relation")
    return _named(relation)


def _named(name: str) -> Relation:
    known = {_FIRST_STEP.name: _FIRST_STEP} | RELATIONS
    if name not in known and name.startswith(_LATER):
        return Relation(name, _Later(name.removeprefix(_LATER)))
    check_choice("relation", name, known)
    return known[name]


def check_can_hold(relations: Sequence[Relation], suite: Suite, role: Roles) -> None:
    """Refuse built-in relations that select nothing. A user's may need a rare sequence to hold."""
    example = _trial_layout(suite)
    queries = example.mask(role)
    for relation in relations:
        if not is_built_in(relation) or relation.mask(example)[queries].any():
            return
    names = " or ".join(relation.name for relation in relations)
    raise InputError(
        f"In this suite, no query with role {role or 'any'} has a key in {names}. "
        "Choose another relation or role."
    )


def is_built_in(relation: Relation) -> bool:
    return getattr(relation.test, "__module__", None) == __name__


@lru_cache(maxsize=8)
def _trial_layout(suite: Suite) -> Layout:
    """Two items that differ in one feature, for each feature, so that every key decides a step."""
    tasks = [task.name for task in suite.tasks if task.has_rule]
    sequences = []
    for item in np.eye(len(suite.features), dtype=int):
        sequences.append([np.zeros_like(item), item])
        if suite.repeats:
            sequences.append([item, item])
    trial = suite.batch(np.array(sequences)[:, : suite.max_length], task=tasks or None)
    if suite.selects:  # then it takes long lists for every answer to have items
        length = min(_TRIAL_LENGTH, suite.max_length)
        trial += suite.sample(_TRIAL_SEQUENCES, length, task=tasks or None, purpose="trial")
    return trial.layout


@register_relation
def task_token(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("task")


@register_relation
def eos(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("eos")


@register_relation
def self(query: Positions, key: Positions) -> np.ndarray:
    return key["pos"] == query["pos"]


@register_relation
def input_items(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("input")


@register_relation
def output_items(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("output")


@register_relation
def next_item(query: Positions, key: Positions) -> np.ndarray:
    return key["pos"] == query["next_pos"]


@register_relation
def same_group(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("input") & (key["group"] == query["group"]) & (query["group"] != NA)


@register_relation
def not_yet_output(query: Positions, key: Positions) -> np.ndarray:
    is_to_come = key["last_rank"] >= query["step"]
    return key.has_role("input") & (query["step"] != NA) & is_to_come


@register_relation
def rest_of_group(query: Positions, key: Positions) -> np.ndarray:
    return same_group.test(query, key) & not_yet_output.test(query, key)


@register_relation
def next_group_first(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("input") & (key["rank"] == query["next_group_rank"]) & (key["rank"] != NA)
