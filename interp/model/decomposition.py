"""Split the residual stream into components that sum to it under post-norm.

With its scale as it was cached, a layer norm is affine. So each component is carried through the
linear part of every later norm, and each norm's bias becomes a component of its own.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
import transformer_lens
from jaxtyping import Float
from torch import Tensor
from transformer_lens.utilities import Slice

from interp.errors import InputError, check_choice, unknown
from interp.network.hook_names import position_axis
from interp.network.inputs import check_ids
from interp.network.network import require_stock

Stack = Float[Tensor, "component *shape"]
# Sublayers count in the order that they run: 2 * layer is attention, and 2 * layer + 1 the MLP.
_NORMS = ("ln1", "ln2")
_WHOLE_STREAM = ("embed", "_out", "_pre", "_mid", "_post", "_scale", "_normalized")
_WEIGHTS_READ = (".w", ".b", ".W_O", ".W_out", ".b_out", ".W_U")


class DecomposingCache(transformer_lens.ActivationCache):
    """The arithmetic behind `ActivationCache`, which has TransformerLens's methods."""

    def __init__(self, cache_dict: dict, model: Any, has_batch_dim: bool = True) -> None:
        super().__init__(cache_dict, model, has_batch_dim)
        # Copies, so that training the model further does not falsify this cache's stacks.
        self._weights = {
            name: weight.detach().clone()
            for name, weight in chain(model.named_parameters(), model.named_buffers())
            if name.endswith(_WEIGHTS_READ)
        }

    def __getitem__(self, key: Any) -> Tensor:
        try:
            return super().__getitem__(key)
        except KeyError as error:
            name = error.args[0]
        if name not in self.model.hook_dict:
            raise KeyError(str(unknown("cached hook", name, self.cache_dict)))
        switch = self.model.switch_needed(name)
        remedy = f"Call model.set_{switch}(True)" if switch else "Include it in names_filter"
        raise KeyError(f"{name} was not cached. {remedy}, and run again.")

    def __contains__(self, key: Any) -> bool:
        return key in self.cache_dict

    def _depth(self, layer: int | None, mlp_input: bool = False) -> int:
        """How many sublayers have run before the input of `layer`."""
        n_layers = self.model.cfg.n_layers
        layer = n_layers if layer is None or layer == -1 else layer
        check_choice("layer", layer, range(n_layers + (not mlp_input)))
        return 2 * layer + mlp_input

    def _layer(self, layer: int) -> int:
        n_layers = self.model.cfg.n_layers
        check_choice("layer", layer, range(-n_layers, n_layers))
        return layer % n_layers

    def _weight(self, name: str, like: Tensor) -> Tensor:
        """As it was when the cache was made. A tied weight is listed under one name only."""
        weight = self._weights[name] if name in self._weights else attrgetter(name)(self.model)
        return weight.detach().to(like)

    def _directions(self, tokens: Any, like: Tensor) -> Tensor:
        require_stock(self.model, "A token's direction", ["unembed"])
        ids = self.model.to_single_token(tokens) if isinstance(tokens, str) else tokens
        units = self.model.suite.vocab.multi_hot(check_ids(self.model.suite, ids))
        return units.to(like) @ self._weight("unembed.W_U", like).T

    def _normed(self, stream: Tensor, start: int, end: int) -> Tensor:
        require_stock(self.model, "The logit lens", ["wiring", "ln1", "ln2"])
        for norm in map(_norm_after, range(start, end)):
            gain, bias = self._weight(f"{norm}.w", stream), self._weight(f"{norm}.b", stream)
            eps = self.model.get_submodule(norm).eps
            stream = F.layer_norm(stream, gain.shape, gain, bias, eps)
        return stream

    def _scale(self, sublayer: int, pos_slice: Any) -> Tensor:
        name = f"{_norm_after(sublayer)}.hook_scale"
        if (self[name] <= 0).any():
            raise InputError(
                f"{name} is not positive, so this cache holds gradients or differences, which "
                "cannot be carried through a norm. Pair gradients with the raw activations, such "
                "as cache['z', layer]."
            )
        return self._at(name, pos_slice)

    def _at(self, name: str, pos_slice: Any) -> Tensor:
        return as_slice(pos_slice).apply(self[name], dim=position_axis(name))

    def _stream_name(self, depth: int) -> str:
        if depth == self._depth(None):
            return f"blocks.{depth // 2 - 1}.hook_resid_post"
        return f"blocks.{depth // 2}.hook_resid_{('pre', 'mid')[depth % 2]}"

    def _stream(self, depth: int, pos_slice: Any) -> Tensor:
        return self._at(self._stream_name(depth), pos_slice)

    def _head_results(self, layer: int, pos_slice: Any) -> Tensor:
        prefix = f"blocks.{layer}.attn"
        if f"{prefix}.hook_result" in self:
            return self._at(f"{prefix}.hook_result", pos_slice)
        require_stock(self.model, "A head's result", ["attn"])
        z = self._at(f"{prefix}.hook_z", pos_slice)
        return torch.einsum("...hd,hdm->...hm", z, self._weight(f"{prefix}.W_O", z))

    def _neuron_results(self, layer: int, neuron_slice: Any, pos_slice: Any) -> Tensor:
        require_stock(self.model, "A neuron's result", ["mlp"])
        layer, neurons = self._layer(layer), as_slice(neuron_slice)
        post = neurons.apply(self._at(f"blocks.{layer}.mlp.hook_post", pos_slice), dim=-1)
        W_out = self._weight(f"blocks.{layer}.mlp.W_out", post)
        return post[..., None] * neurons.apply(W_out, dim=0)

    def _decompose(
        self,
        depth: int,
        kinds: Collection[str],
        pos_slice: Any,
        remainder: bool = False,
        neuron_slice: Any = None,
    ) -> tuple[Stack, list[str]]:
        require_stock(self.model, "A decomposition of the stream", ["wiring", "ln1", "ln2"])
        # Any hook that is [batch, pos, something] gives a stack its shape.
        names = (name for name in self if name.endswith(_WHOLE_STREAM))
        like = self._at(next(names, "blocks.0.ln1.hook_scale"), pos_slice)
        shape = (*like.shape[:-1], self.model.cfg.d_model)
        stack, labels = like.new_zeros(0, *shape), list[str]()

        def add(parts: dict[str, Tensor]) -> None:
            nonlocal stack
            stack = torch.cat(
                [stack, *(part.to(like).expand(1, *shape) for part in parts.values())]
            )
            labels.extend(parts)

        if "embed" in kinds:
            add({name: self._at(f"hook_{name}", pos_slice) for name in ("embed", "pos_embed")})
        for sublayer in range(depth):
            add(self._written(sublayer, kinds, pos_slice, neuron_slice))
            norm, scale = _norm_after(sublayer), self._scale(sublayer, pos_slice)
            stack = (stack - stack.mean(-1, keepdim=True)) / scale * self._weight(f"{norm}.w", like)
            if "norm" in kinds:
                label = f"{sublayer // 2}_{_NORMS[sublayer % 2]}_bias"
                add({label: self._weight(f"{norm}.b", like)})
        if remainder:
            add({"remainder": self._stream(depth, pos_slice) - stack.sum(0)})
        elif {"embed", "norm"} <= set(kinds) and self._stream_name(depth) in self:
            stream = self._stream(depth, pos_slice)
            rounding = max(1e-3, 8 * torch.finfo(self.model.cfg.dtype).eps) * stream.abs().max()
            if (edits := stream - stack.sum(0)).abs().max() > rounding:
                add({"edits": edits})
        return stack.detach(), labels

    def _written(
        self, sublayer: int, kinds: Collection[str], pos_slice: Any, neuron_slice: Any
    ) -> dict[str, Tensor]:
        """What one sublayer adds to the stream, in the parts that `kinds` asks for."""
        layer, kind = sublayer // 2, ("attn", "mlp")[sublayer % 2]
        parts = {}
        if kind in kinds:
            parts[f"{layer}_{kind}_out"] = self._at(f"blocks.{layer}.hook_{kind}_out", pos_slice)
        if kind == "attn" and "head" in kinds:
            heads = self._head_results(layer, pos_slice).unbind(-2)
            parts |= {f"L{layer}H{head}": result for head, result in enumerate(heads)}
        if kind == "mlp" and "neuron" in kinds:
            chosen = Slice.unwrap(neuron_slice)
            numbers = chosen.apply(torch.arange(self.model.cfg.d_mlp), dim=0).tolist()
            results = self._neuron_results(layer, chosen, pos_slice).unbind(-2)
            parts |= {f"L{layer}N{n}": result for n, result in zip(numbers, results, strict=True)}
        if kind == "mlp" and "mlp_bias" in kinds:
            like = self[f"blocks.{layer}.mlp.hook_post"]
            parts[f"{layer}_mlp_bias"] = self._weight(f"blocks.{layer}.mlp.b_out", like)
        return parts


def _norm_after(sublayer: int) -> str:
    return f"blocks.{sublayer // 2}.{_NORMS[sublayer % 2]}"


def as_slice(selection: Any) -> Slice:
    return selection if isinstance(selection, Slice) else Slice(selection)
