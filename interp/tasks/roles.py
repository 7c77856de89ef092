"""The names of what a position can be."""

from collections.abc import Iterable

from interp.errors import check_choices

ROLES = ("task", "input", "eos", "output")
PREDICTING = "predicting"
SEGMENTS = ("prompt", "answer")

# A feature cannot take a name that batch.meta, a relation or a result gives to something else.
RESERVED_NAMES = frozenset(
    {"row", "pos", "sequence", "task", "role", "segment", "length", "label", "kind", "item"}
    | {"step", "rank", "group", "position", "residual", "shared", "eos", PREDICTING, *ROLES}
    | {"mode", "intervention", "uses_answer"}
)

Roles = str | Iterable[str] | None


def check_roles(role: Roles) -> list[str]:
    return list(ROLES) if role is None else check_choices("role", role, (*ROLES, PREDICTING))
