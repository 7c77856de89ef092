"""Attach the library's edits to a model, for the length of a `with` block."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from interp.errors import InputError
from interp.network.network import Network
from interp.network.points import AttachedEdit, Edit, EditPoint, never_reached

_turns = itertools.count()


@dataclass(eq=False)
class editing:
    """Edits by hook name. It can be entered again.

    Results list the `note`. It may be a function, for an edit that can change while it is on.
    Edits may borrow activations from a `twin`, and may be `of_rows`: made for one batch alone.
    """

    model: Network = field(repr=False)
    edits: Mapping[str, Edit] = field(repr=False)
    note: str | Callable[[], str] = ""
    twin: object = field(default=None, repr=False)
    of_rows: bool = field(default=False, repr=False)
    _entered: list[ExitStack] = field(default_factory=list, init=False, repr=False)

    def __enter__(self) -> None:
        self.model.refresh_hook_points()
        turn = next(_turns)
        with ExitStack() as stack:
            for name, edit in self.edits.items():
                point = self._point(name)
                attached = AttachedEdit(edit, turn, self.note, self.twin, self.of_rows)
                point.edits.append(attached)
                stack.callback(point.edits.remove, attached)
            self._entered.append(stack.pop_all())

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()

    def _point(self, name: str) -> EditPoint:
        if name not in self.model.hook_dict:
            raise never_reached(name)
        point = self.model.hook_dict[name]
        if not isinstance(point, EditPoint):
            kind = type(point).__name__
            raise InputError(f"{name} is a {kind}. Interventions need a plain HookPoint there.")
        return point
