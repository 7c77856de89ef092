"""How weights are drawn, padded, stored, and shown where a write to them would be lost."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from interp.errors import InputError
from interp.model.blueprint import built_in
from interp.model.config import Config
from interp.model.positions import N_GAP_FEATURES

_GAP_INIT = 0.1
_BIASES = ("b_Q", "b_K", "b_V", "b_O")
_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_WRITES = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())}


def linear_init(rng: torch.Generator, fan_in: int, *shape: int) -> nn.Parameter:
    """What `nn.Linear` draws for its weight and bias, from a generator of our own."""
    bound = fan_in**-0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound, generator=rng))


def pad_to(weights: Tensor, shape: Sequence[int]) -> Tensor:
    """`weights`, with zeros after the end of each axis."""
    missing = [size - has for size, has in zip(shape, weights.shape, strict=True)]
    return F.pad(weights, [amount for count in reversed(missing) for amount in (0, count)])


def check_scores_are_dot_products(cfg: Config, purpose: str) -> None:
    if cfg.label_gaps:
        raise InputError(
            f"{purpose} takes an attention score for q·k, and with label_gaps it has a term for "
            "the gap between two labels as well. Read hook_attn_scores and hook_gap_weights."
        )


@built_in()
class AttentionWeights(nn.Module):
    """The weights of `Attention`, with HookedTransformer's names.

    There are no biases. Unless it is learned, `W_O` is a fixed identity, so that each head owns a
    slice of the residual stream.
    """

    W_O: Tensor

    def __init__(self, cfg: Config, n_heads: int, rng: torch.Generator) -> None:
        super().__init__()
        self.cfg = cfg
        d_model, d_head = cfg.d_model, cfg.d_model // n_heads
        self.W_Q = linear_init(rng, d_model, n_heads, d_model, d_head)
        self.W_K = linear_init(rng, d_model, n_heads, d_model, d_head)
        self.W_V = linear_init(rng, d_model, n_heads, d_model, d_head)
        if cfg.output_projection:
            self.W_O = linear_init(rng, d_model, n_heads, d_head, d_model)
        else:
            self.register_buffer("W_O", self._identity())
        if cfg.label_gaps:
            self.W_gap = linear_init(rng, d_model, n_heads, d_model, N_GAP_FEATURES)
            self.W_gap.data *= _GAP_INIT
        for name in _BIASES:
            self.register_parameter(name, None)

    @property
    def concatenates(self) -> bool:
        """Whether `W_O` is still the identity and takes no gradient, so it need not be applied."""
        W_O = self.W_O.flatten(0, 1)
        if W_O.shape[0] != W_O.shape[1] or self.W_O.requires_grad:
            return False
        return int(W_O.count_nonzero()) == len(W_O) == int((W_O.diag() == 1).sum())

    @property
    def n_heads(self) -> int:
        return len(self.W_Q)

    @property
    def QK(self) -> FactoredMatrix:
        """Under RoPE, this is for a query and a key at one position."""
        check_scores_are_dot_products(self.cfg, "QK")
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def __getattr__(self, name: str) -> Any:
        """The biases, which this layer lacks, read as zeros that cannot be written to."""
        value = super().__getattr__(name)
        if value is None and name in _BIASES:
            n_heads, d_model, d_head = self.W_Q.shape
            return read_only(self.W_Q.new_zeros((d_model,) if name == "b_O" else (n_heads, d_head)))
        return value

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        has_stock_forward = self.forward.__module__ == "interp.model.layers"
        if has_stock_forward and name in _BIASES and param is not None:
            raise InputError(
                f"This attention never adds {name}. Give it a forward of your own first, or add "
                "the bias with interp.edit."
            )
        super().register_parameter(name, param)

    def _identity(self) -> Float[Tensor, "head d_head d_model"]:
        """`W_O` as it was built."""
        n_heads, d_model, d_head = self.W_V.shape
        return torch.eye(d_model).view(n_heads, d_head, d_model).to(self.W_V)

    # A state_dict holds W_O only if it was edited or is trained, so stock weights keep their keys.
    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        is_fixed = not (self.cfg.output_projection or self.W_O.requires_grad)
        if is_fixed and torch.equal(self.W_O, self._identity()):
            destination.pop(f"{prefix}W_O", None)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        has_the_others = all(f"{prefix}{name}" in state_dict for name in ("W_Q", "W_K", "W_V"))
        if has_the_others and not self.cfg.output_projection:
            state_dict.setdefault(f"{prefix}W_O", self._identity())
        super()._load_from_state_dict(state_dict, prefix, *args)


class ReadOnly(Tensor):
    """Weights that are built when asked for, and their views. Any result is a plain tensor."""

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
