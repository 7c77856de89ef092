"""Copies of a model, with everything that its user has changed and without its hooks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformer_lens.hook_points import HookPoint

from interp.errors import InputError
from interp.model.blueprint import built_in, require_unchanged
from interp.model.hook_points import EditPoint, hook_tables, is_hooked, is_part_of_a_weight
from interp.model.layers import Attention
from interp.model.parameters import pad_to
from interp.model.running.routes import example_row
from interp.seeds import forked_generators

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

Model = TypeVar("Model", bound="Transformer")


def copy(model: Model, share_weights: bool = False) -> Model:
    """With `share_weights`, the copy has the model's own parameters and `cfg`."""
    # deepcopy takes what its memo holds for an object's id as that object's copy.
    memo = {id(part): new for module in model.modules() for part, new in _unhooked(module)}
    memo |= {id(frozen): frozen for frozen in (model.suite, model.suite.vocab, model.architecture)}
    if share_weights:
        memo |= {id(shared): shared for shared in (model.cfg, *model.parameters())}
    try:
        copied = deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"This model holds something that cannot be copied: {error}") from error
    copied.is_caching, copied.context_level, copied.rules = False, 0, model.rules
    if any(change.code for change in copied.changes()):
        _check_stands_alone(copied, model)
    return copied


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
def _check_stands_alone(copied: "Transformer", original: "Transformer") -> None:
    """A function is not copied, so one that closes over the original would go on running it."""
    # On a copy of the copy, as a pass may change a module's state.
    trial, tokens = deepcopy(copied), example_row(copied.suite).to(copied.cfg.device)
    with forked_generators(tokens.device), _WeightWatch(original) as watch:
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
        given = tree_leaves([args, kwargs])
        self.used += [self._names[id(value)] for value in given if id(value) in self._names]
        return func(*args, **(kwargs or {}))


@built_in()
class PaddedAttention(Attention):
    """Attention whose weights are padded with zeros. The added heads attend to nothing."""

    unpadded_shape: torch.Size  # of W_O

    def scores(self, *args: Any) -> Float[Tensor, "batch head query key"]:
        scores = super().scores(*args)
        scores[:, self.unpadded_shape[0] :] = -torch.inf
        return scores

    def _identity(self) -> Float[Tensor, "head d_head d_model"]:
        identity = torch.eye(self.cfg.d_model).view(self.unpadded_shape)
        return pad_to(identity, self.W_V.mT.shape).to(self.W_V)


def with_uniform_heads(model: Model) -> Model:
    if is_hooked(model):
        raise InputError(
            "The copy would lose this model's hooks. Make it first, and hook the copy."
        )
    require_unchanged(model, "with_uniform_heads", ["attn"])
    copied = copy(model)
    layers = [block.attn for block in copied.blocks]
    n_heads = max(attn.n_heads for attn in layers)
    d_model, d_head = copied.cfg.d_model, max(attn.W_Q.shape[-1] for attn in layers)
    copied.cfg.d_head = d_head

    shapes = dict.fromkeys(["W_Q", "W_K", "W_V"], (n_heads, d_model, d_head))
    shapes["W_O"] = (n_heads, d_head, d_model)
    if copied.cfg.label_gaps:
        shapes["W_gap"] = (n_heads, *layers[0].W_gap.shape[1:])
    for layer, attn in enumerate(layers):
        copied.padding_heads += [f"L{layer}H{head}" for head in range(attn.n_heads, n_heads)]
        if not isinstance(attn, PaddedAttention):
            attn.__class__, attn.unpadded_shape = PaddedAttention, attn.W_O.shape
            copied.blueprint.classes[f"blocks.{layer}.attn"] = PaddedAttention
        if attn.slopes:
            added_slopes = (0.0,) * (n_heads - attn.n_heads)
            attn.slopes += added_slopes
            copied.blueprint.settings[f"blocks.{layer}.attn"]["slopes"] += added_slopes
        for name, shape in shapes.items():
            weights = getattr(attn, name)
            padded = pad_to(weights.detach(), shape)
            if isinstance(weights, nn.Parameter):
                padded = nn.Parameter(padded, weights.requires_grad)
            setattr(attn, name, padded)
            copied.blueprint.shapes[f"blocks.{layer}.attn.{name}"] = padded.shape
    return copied
