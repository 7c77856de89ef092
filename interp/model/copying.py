"""Copy a model with everything that its user has changed, and without its hooks."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformer_lens.hook_points import HookPoint

from interp.errors import InputError
from interp.execution.routes import example_row
from interp.network.network import Network
from interp.network.points import EditPoint, hook_tables, is_part_of_a_weight

Model = TypeVar("Model", bound=Network)


def copy_without_hooks(model: Model) -> Model:
    # deepcopy takes what its memo holds for an object's id as that object's copy.
    memo = {id(part): copied for module in model.modules() for part, copied in _unhooked(module)}
    memo |= {id(frozen): frozen for frozen in (model.suite, model.suite.vocab, model.architecture)}
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"This model holds something that cannot be copied: {error}") from error
    twin.is_caching, twin.context_level, twin.rules = False, 0, model.rules
    if any(change.code for change in twin.changes()):
        _check_stands_alone(twin, model)
    return twin


def _unhooked(module: nn.Module) -> Iterator[tuple[object, Any]]:
    """Each part of a module that has to do with hooks, and what the copy gets in its place."""
    for table in hook_tables(module):
        kept = {key: hook for key, hook in table.items() if is_part_of_a_weight(hook)}
        yield table, OrderedDict(kept)
    for value in vars(module).values():
        if isinstance(value, Tensor) and not value.is_leaf:
            yield value, value.detach().clone()
    if isinstance(module, HookPoint):
        yield from ((module.fwd_hooks, []), (module.bwd_hooks, []), (module.ctx, {}))
    if isinstance(module, EditPoint):
        yield module.edits, []


@torch.no_grad()
def _check_stands_alone(twin: Network, original: Network) -> None:
    """A function is not copied, so one that closes over the original would go on running it."""
    # On a copy of the copy, as a pass may change a module's state.
    trial, tokens = copy.deepcopy(twin), example_row(twin.suite).to(twin.cfg.device)
    with torch.random.fork_rng(), _WeightWatch(original) as watch:
        trial.eval()(tokens)
    if watch.used:
        raise InputError(
            "This model cannot be copied: a function patched into it would still use the "
            f"original's {watch.used[0]}. Write the patch as a subclass, or bind it with "
            "types.MethodType, and reach the weights through its first argument."
        )


class _WeightWatch(TorchFunctionMode):
    """Lists the weights of a model that any operation uses."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self.used: list[str] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        tensors = _tensors_in([args, list((kwargs or {}).values())])
        self.used += [self._names[id(tensor)] for tensor in tensors if id(tensor) in self._names]
        return func(*args, **(kwargs or {}))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors_in(part)
