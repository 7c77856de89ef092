"""Hook points. Each runs the library's edits, then forward hooks, then taps the gradient."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint

from interp.errors import InputError
from interp.model.blueprint import built_in
from interp.model.passes import LOOSE_TOKENS, Pass, current_pass
from interp.tasks import Selection

if TYPE_CHECKING:
    from interp.interventions.source_runs import SourceRunner
    from interp.model.transformer import Transformer

# (activation, the pass that it is from) -> the activation that goes on
Edit = Callable[[Tensor, Pass], Tensor]

_HOOK_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SPLICE = (
    "Make its module a part of the model, as in "
    "model.blocks[0].mlp = torch.nn.Sequential(model.blocks[0].mlp, module)."
)
_orders = itertools.count()


@dataclass(frozen=True, eq=False)
class StepwiseEdit:
    """An edit that may read later tokens, or draws noise, so a draft cannot stand for it."""

    edit: Edit

    def __call__(self, activation: Tensor, forward_pass: Pass) -> Tensor:
        return self.edit(activation, forward_pass)


@dataclass(frozen=True, eq=False)
class AttachedEdit:
    """The edits of one intervention share an `order`, which counts up. `editing` has the rest."""

    edit: Edit
    order: int
    note: str | Callable[[], str]
    runner: "SourceRunner | None"
    row_specific: bool
    tokens: Selection | None

    @property
    def is_stepwise(self) -> bool:
        """A user's test is given whole rows, so under teacher forcing it could read ahead."""
        has_test = self.tokens is not None and self.tokens.test is not None
        return has_test or isinstance(self.edit, StepwiseEdit)

    @property
    def may_change(self) -> bool:
        return callable(self.note)

    def describe(self) -> str:
        return self.note() if callable(self.note) else self.note


@built_in()
class EditPoint(HookPoint):
    """A `HookPoint` with a place for the library's edits, which `reset_hooks` leaves alone.

    `saved` says that autograd keeps the activation, so a hook must not edit it in place.
    """

    def __init__(self, saved: bool = False) -> None:
        super().__init__()
        self._equip(saved)

    @classmethod
    def adopt(cls, point: HookPoint) -> None:
        """Make an `EditPoint` of a plain `HookPoint` in a user's module."""
        point.__class__ = cls
        point._equip(saved=True)

    def _equip(self, saved: bool) -> None:
        self.saved = saved
        self.edits: list[AttachedEdit] = []
        self.times_edited = 0
        self.gradient_hooks: OrderedDict[int, Callable] = OrderedDict()

    def __call__(self, x: Tensor) -> Tensor:
        if self.edits and current_pass() is LOOSE_TOKENS:
            raise InputError(
                f"{self.name} is called by the function of an interp.edit, whose tokens have no "
                f"row or position, so no intervention can act there. {_SPLICE}"
            )
        for attached in self.edits:
            x = attached.edit(x, current_pass())
        if self.edits:
            self.times_edited += 1
        if (self.saved or self.edits) and x.requires_grad and any(hook_tables(self)):
            x = x.clone()
        x = super().__call__(x)
        if self.gradient_hooks and torch.is_grad_enabled():
            x = (x if x.requires_grad else x.detach().requires_grad_()).clone()
            x.register_hook(partial(self._on_gradient, list(self.gradient_hooks.values())))
        return x

    def register_full_backward_hook(self, hook: Callable, prepend: bool = False) -> RemovableHandle:
        """Hook the gradient of what this point passes on.

        A hook of torch's would wrap the forward hooks, and what it returned would skip them.
        """
        handle = RemovableHandle(self.gradient_hooks)
        self.gradient_hooks[handle.id] = hook
        self.gradient_hooks.move_to_end(handle.id, last=not prepend)
        return handle

    def _on_gradient(self, hooks: list[Callable], gradient: Tensor) -> Tensor:
        for hook in hooks:
            # A copy, because a sum gives all of its terms one and the same gradient tensor.
            given = (gradient.clone(),)
            (gradient,) = hook(self, given, given) or given
        return gradient


def hook_tables(module: nn.Module | None) -> list[dict[int, Any]]:
    """Where a module's hooks are kept, or with None the global ones."""
    if module is None:
        return [getattr(torch_modules, f"_global{kind}") for kind in _HOOK_KINDS]
    tables = [getattr(module, kind) for kind in _HOOK_KINDS]
    return [*tables, module.gradient_hooks] if isinstance(module, EditPoint) else tables


def is_part_of_a_weight(hook: object) -> bool:
    """torch's pruning and weight norms are hooks that compute a weight."""
    return type(hook).__module__.startswith("torch.nn.utils.")


def is_idle(point: nn.Module) -> bool:
    """Whether a pass may skip this point, as nothing would read or change what goes through it."""
    is_unchanged = type(point) is EditPoint and "forward" not in vars(point)
    return is_unchanged and not (point.edits or any(hook_tables(point)) or any(hook_tables(None)))


def has_user_hooks(model: nn.Module) -> bool:
    return any(any(hook_tables(module)) for module in (None, *model.modules()))


def attached_edits(model: nn.Module) -> list[tuple[str, AttachedEdit]]:
    """Each edit with the name of its hook, in the order in which they were attached."""
    points = (module for module in model.modules() if isinstance(module, EditPoint))
    edits = [(point.name, attached) for point in points for attached in point.edits]
    return sorted(edits, key=lambda pair: pair[1].order)


def is_hooked(model: nn.Module) -> bool:
    """Whether a model has hooks of the user's, or edits of the library's."""
    return has_user_hooks(model) or bool(attached_edits(model))


@contextmanager
def reaching(points: Iterable[HookPoint]) -> Iterator[None]:
    """Refuse a pass that skips an edit at one of `points`: results would still name that edit."""
    edited = [point for point in points if isinstance(point, EditPoint) and point.edits]
    before = {point: point.times_edited for point in edited}
    yield
    for point, times in before.items():
        if point.times_edited == times:
            raise never_reached(point.name)


def never_reached(hook: str) -> InputError:
    return InputError(
        f"This model's forward pass never reaches {hook}, so nothing can be read or edited there. "
        f"A call from a hook or an interp.edit does not count. {_SPLICE} Or choose another site."
    )


@dataclass(eq=False)
class editing:
    """What every intervention returns: a context manager that puts edits on, by hook name.

    Results list the `note`. It may be a function, for an edit that can change while it is on.
    Edits may take activations from a `runner`, and may be `row_specific`: for one batch alone.
    Those that choose `tokens` by booleans always are.
    """

    model: "Transformer" = field(repr=False)
    edits: Mapping[str, Edit] = field(repr=False)
    note: str | Callable[[], str] = ""
    runner: "SourceRunner | None" = field(default=None, repr=False)
    row_specific: bool = field(default=False, repr=False)
    tokens: Selection | None = field(default=None, repr=False)
    _entered: list[ExitStack] = field(default_factory=list, init=False, repr=False)

    def __enter__(self) -> None:
        self.model._refresh_hook_points()
        order = next(_orders)
        has_booleans = self.tokens is not None and self.tokens.booleans is not None
        row_specific = self.row_specific or has_booleans
        with ExitStack() as stack:
            for name, edit in self.edits.items():
                point = self._point(name)
                attached = AttachedEdit(
                    edit, order, self.note, self.runner, row_specific, self.tokens
                )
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
