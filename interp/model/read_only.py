"""Weights that are built when they are asked for. A write to one would be lost, so it raises."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from interp.errors import InputError

_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_WRITES = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())}


class ReadOnly(Tensor):
    """So are its views. Whatever is computed or cloned from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = next(iter([*args, *kwargs.values()]), None)
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        is_write |= bool(kwargs.get("inplace"))
        if isinstance(kwargs.get("out"), cls) or (is_write and isinstance(first, cls)):
            raise InputError(
                "This tensor is built from the model's weights, so a write to it would change "
                "nothing. Edit one of model.named_parameters(), such as model.blocks[0].attn.W_Q "
                "or model.embed.W_item, or take a clone()."
            )
        result = func(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})
        return _guarded(result, _plain(first)) if isinstance(first, cls) else result

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)


def read_only(weights: Tensor) -> Tensor:
    return weights.as_subclass(ReadOnly)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.as_subclass(Tensor) if isinstance(value, ReadOnly) else value


def _guarded(result: Any, source: Tensor) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_guarded(part, source) for part in result)
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        return result.copy()
    is_view = isinstance(result, Tensor) and not result.is_sparse
    is_view = is_view and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    return read_only(result) if is_view else result
