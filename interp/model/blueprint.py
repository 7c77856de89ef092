"""Tell a stock model from one that its user has subclassed, patched or rebuilt.

A model keeps a `Blueprint` of itself as it was built. Comparing the two finds every change to its
code or shape, including one that does not yet change a logit, such as an adapter that starts at 0.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from interp.errors import InputError

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

# By stock class: its methods and properties as they were at import, and the names of its settings.
_MEMBERS: dict[type, dict[str, Any]] = {}
_SETTINGS: dict[type, Collection[str]] = {}


@dataclass(frozen=True)
class Change:
    """`part` is a module's path, or "" for the model itself.

    A change that is not to the `code` is to a setting, which the stock code reads.
    """

    part: str
    what: str
    code: bool = True

    def __str__(self) -> str:
        return f"{self.part or 'the model'} {self.what}"


def built_in(
    settings: Collection[str] = (), may_differ: Collection[str] = ()
) -> Callable[[ModuleClass], ModuleClass]:
    """Mark a class as part of the stock model.

    `settings` are the attributes, beside weights, that decide what it computes. The members in
    `may_differ` have no part in its logits, and nor have those of a base class that is not marked.
    """

    def register(kind: ModuleClass) -> ModuleClass:
        bases = [base for base in kind.__mro__ if base in _MEMBERS]
        names = {name for owner in (kind, *bases) for name in vars(owner)}
        members = {name: getattr(kind, name, None) for name in {*names, "__call__", "forward"}}
        _MEMBERS[kind] = {
            name: member
            for name, member in members.items()
            if name not in may_differ and (inspect.isfunction(member) or type(member) is property)
        }
        _SETTINGS[kind] = [*settings, *(name for base in bases for name in _SETTINGS[base])]
        return kind

    return register


built_in()(nn.ModuleList)


class Blueprint:
    """The classes, settings and tensor shapes of a model, by path."""

    def __init__(self, model: nn.Module) -> None:
        modules = dict(model.named_modules())
        self.classes = {path: _built_in_class(module) for path, module in modules.items()}
        self.settings = {
            path: {name: getattr(modules[path], name) for name in _SETTINGS.get(kind, ())}
            for path, kind in self.classes.items()
        }
        self.shapes = {path: tensor.shape for path, tensor in _tensors(model).items()}

    def changes(self, model: nn.Module) -> list[Change]:
        modules, tensors = dict(model.named_modules()), _tensors(model)
        changes = [
            *_added_or_removed(self.classes, modules),
            *_added_or_removed(self.shapes, tensors),
        ]
        for path, module in modules.items():
            if path in self.classes:
                changes += self._module_changes(path, module)
        for path, tensor in tensors.items():
            owner, _, name = path.rpartition(".")
            is_shadowed = owner in modules and getattr(modules[owner], name) is not tensor
            if is_shadowed or tensor.shape != self.shapes.get(path, tensor.shape):
                changes.append(Change(owner, f"has another kind or shape of {name}"))
        return changes

    def _module_changes(self, path: str, module: nn.Module) -> Iterator[Change]:
        kind = self.classes[path]
        if kind not in _MEMBERS or not isinstance(module, kind):
            yield Change(path, f"is a {type(module).__name__}")
            return
        for name, member in _MEMBERS[kind].items():
            if is_overridden(module, name, member):
                yield Change(path, f"has its own {name}")
        for name, built in self.settings[path].items():
            value = getattr(module, name, None)
            if type(value) is not type(built) or value != built:
                # A tensor in a number's place may have an axis for rows or positions.
                yield Change(path, f"has another {name}", code=isinstance(value, Tensor))


def is_overridden(module: nn.Module, name: str, member: Any) -> bool:
    """Whether a subclass, or a patch to the class or the object, has taken `member`'s place."""
    if name in vars(module):
        return bool(vars(module)[name] != MethodType(member, module))
    return getattr(type(module), name, None) is not member


def _built_in_class(module: nn.Module) -> type:
    return next((kind for kind in type(module).__mro__ if kind in _MEMBERS), type(module))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    weights = model.named_parameters(remove_duplicate=False)
    return dict(chain(weights, model.named_buffers(remove_duplicate=False)))


def _added_or_removed(built: Collection[str], present: Collection[str]) -> Iterator[Change]:
    for paths, others, what in ((present, built, "has gained"), (built, present, "has lost")):
        for path in paths:
            if path not in others:
                owner, _, name = path.rpartition(".")
                yield Change(owner, f"{what} {name}")


def require_unchanged(model: "Transformer", purpose: str, parts: Sequence[str]) -> None:
    """Refuse work that takes the stock code for granted in some `parts`, if that has changed.

    A part is "embed", "pos_embed", "attn", "mlp", "ln1", "ln2", "ln_final", "unembed", or
    "wiring": the model's and the blocks' own forward, which joins the others.
    """
    for change in model.changes():
        names = change.part.split(".")  # the model's own code has no name
        path = [name for name in names if name not in ("", "blocks") and not name.isdigit()]
        if change.code and (path[0] if path else "wiring") in parts:
            raise InputError(
                f"{purpose} holds only for the stock layers, and {change}. Ablation, patching and "
                "interp.collect run the model as it is."
            )
