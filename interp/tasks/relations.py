"""Named relations between a query position and a key position."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
from jaxtyping import Bool, Int

from interp.errors import InputError, check_choices
from interp.tasks.layout import Layout, Roles
from interp.tasks.suite import Suite
from interp.tasks.vocabulary import NA


class Positions:
    """The queries or the keys, as arrays that broadcast to [batch, query, key].

    `positions[name]` is a column of `batch.meta` as integers, with -1 for NA.
    """

    def __init__(self, layout: Layout, select: Callable[[np.ndarray], np.ndarray]) -> None:
        self._layout, self._select = layout, select
        self.read_answer = False

    def __getitem__(self, name: str) -> Int[np.ndarray, "batch _query _key"]:
        self.read_answer |= self._layout.needs_answer(name)
        return self._select(self._layout[name])

    def has_role(self, role: Roles) -> Bool[np.ndarray, "batch _query _key"]:
        return self._select(self._layout.mask(role))


RelationTest = Callable[[Positions, Positions], np.ndarray]


@dataclass(frozen=True)
class Relation:
    name: str
    test: RelationTest

    def mask(
        self, layout: Layout, queries: Int[np.ndarray, "batch query"] | None = None
    ) -> Bool[np.ndarray, "batch query key"]:
        """Where the relation holds between real tokens, and the query can see the key."""
        return self._apply(layout, queries)[0]

    @cache  # noqa: B019 - relations are few, and live as long as the process
    def uses_answer(self, suite: Suite) -> bool:
        """Whether the relation reads a column that is computed from the true answer."""
        return self._apply(suite.sample(1, length=min(2, suite.max_length)).layout, None)[1]

    def _apply(self, layout: Layout, queries: np.ndarray | None) -> tuple[np.ndarray, bool]:
        at = layout["pos"] if queries is None else queries
        query = Positions(layout, lambda grid: np.take_along_axis(grid, at, axis=1)[:, :, None])
        key = Positions(layout, lambda grid: grid[:, None, :])
        holds = np.asarray(self.test(query, key))
        if holds.dtype != bool:
            raise InputError(f"Relation {self.name!r} must return booleans, not {holds.dtype}.")
        visible = query.has_role(None) & (key["pos"] <= query["pos"])
        return holds & visible, query.read_answer or key.read_answer


RELATIONS: dict[str, Relation] = {}
Relations = str | Relation | Iterable[str | Relation]


def register_relation(test: RelationTest) -> Relation:
    """Add a relation, under the function's name, to those that every analysis knows."""
    existing = RELATIONS.get(test.__name__)
    if existing and existing.test.__module__ == __name__:
        raise InputError(f"Relation {test.__name__!r} is built in. Give yours another name.")
    RELATIONS[test.__name__] = Relation(test.__name__, test)
    return RELATIONS[test.__name__]


def find_relations(relations: Relations | None) -> list[Relation]:
    """Relations by name or as they are. None means every registered one."""
    if relations is None:
        return list(RELATIONS.values())
    given = [relations] if isinstance(relations, str | Relation) else list(relations)
    known = RELATIONS | {each.name: each for each in given if isinstance(each, Relation)}
    names = [each.name if isinstance(each, Relation) else each for each in given]
    return [known[name] for name in check_choices("relation", names, known)]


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
    return key.has_role("input") & (key["rank"] == query["step"])


@register_relation
def same_group(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("input") & (key["group"] == query["group"]) & (query["group"] != NA)


@register_relation
def not_yet_output(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("input") & query.has_role("predicting") & (key["rank"] >= query["step"])


@register_relation
def rest_of_group(query: Positions, key: Positions) -> np.ndarray:
    return same_group.test(query, key) & not_yet_output.test(query, key)


@register_relation
def next_group_first(query: Positions, key: Positions) -> np.ndarray:
    return key.has_role("input") & (key["rank"] == query["next_group_rank"])
