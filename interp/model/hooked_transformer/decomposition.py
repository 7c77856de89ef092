"""Split the residual stream into components that sum to it.

With its scale as it was cached, a layer norm is affine. So under post-norm each component is
carried through the linear part of every later norm, and each norm's bias becomes a component of its
own. Otherwise the stream is a plain sum, and a norm matters only to what reads it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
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
from interp.model.blueprint import require_unchanged
from interp.model.config import NO_MLPS
from interp.model.embedding import FourierUnembed
from interp.model.inputs import as_ids
from interp.model.sites import position_axis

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
        if isinstance(model.unembed, FourierUnembed):  # whose W_U is built when asked for
            self._weights["unembed.W_U"] = model.unembed.W_U.detach()

    def __getitem__(self, key: Any) -> Tensor:
        try:
            return super().__getitem__(key)
        except KeyError as error:
            name = error.args[0]
        if name not in self.model.hook_dict:
            raise KeyError(str(unknown("cached hook", name, self.cache_dict)))
        call = self.model.cfg.how_to_switch_on(name)
        remedy = f"Call {call}" if call else "Include it in names_filter"
        raise KeyError(f"{name} was not cached. {remedy}, and run again.")

    def __contains__(self, key: Any) -> bool:
        return key in self.cache_dict

    def _depth(self, layer: int | None, mlp_input: bool = False) -> int:
        """How many sublayers come before the input of `layer`. An absent MLP counts as one."""
        if mlp_input:
            self._require_mlps("mlp_input")
        n_layers = self.model.cfg.n_layers
        layer = n_layers if layer is None or layer == -1 else layer
        check_choice("layer", layer, range(n_layers + (not mlp_input)))
        return 2 * layer + mlp_input

    def _require_mlps(self, purpose: str) -> None:
        if self.model.cfg.attn_only:
            raise InputError(f"{purpose} does not apply to this model. {NO_MLPS}")

    def _sublayers(self, start: int, end: int) -> range:
        """Those that the model has. Without MLPs, `start` is even."""
        return range(start, end, 2 if self.model.cfg.attn_only else 1)

    def _layer(self, layer: int) -> int:
        n_layers = self.model.cfg.n_layers
        check_choice("layer", layer, range(-n_layers, n_layers))
        return layer % n_layers

    def _weight(self, name: str, like: Tensor) -> Tensor:
        """As it was when the cache was made. A tied weight is listed under one name only."""
        weight = self._weights[name] if name in self._weights else attrgetter(name)(self.model)
        return weight.detach().to(like)

    def _directions(self, tokens: Any, like: Tensor) -> Tensor:
        require_unchanged(self.model, "A token's direction", ["unembed"])
        units = self.model.suite.vocab.multi_hot(as_ids(self.model, tokens))
        return units.to(like) @ self._weight("unembed.W_U", like).T

    def _reading_norm(self, depth: int) -> str | None:
        """The norm between the stream at `depth` and what reads it, which only pre-norm has."""
        if self.model.cfg.norm != "pre":
            return None
        return "ln_final" if depth == self._depth(None) else _norm_of(depth)

    def _normed(self, stream: Tensor, norms: Iterable[str]) -> Tensor:
        """Through whole norms, each of which finds its own scale."""
        require_unchanged(self.model, "The logit lens", ["wiring", "ln1", "ln2", "ln_final"])
        for norm in norms:
            gain, bias = self._weight(f"{norm}.w", stream), self._weight(f"{norm}.b", stream)
            eps = self.model.get_submodule(norm).eps
            stream = F.layer_norm(stream, gain.shape, gain, bias, eps)
        return stream

    def _lens(self, depth: int, end: int, pos_slice: Any) -> Tensor:
        """The stream at `depth` as it would be read at `end`, if nothing more were written."""
        stream = self._stream(depth, pos_slice)
        if not self.model.cfg.is_additive:
            return self._normed(stream, map(_norm_of, self._sublayers(depth, end)))
        if self._reading_norm(end) == "ln_final":
            return self._normed(stream, ["ln_final"])
        return self._as_read(stream, end, pos_slice)

    def _with_streams_carried(self, stack: Stack, pos_slice: Any) -> Stack:
        """Under post-norm, with each raw stream among the components as it reaches the end."""
        if self.model.cfg.is_additive:
            return stack
        end = self._depth(None)
        for depth in self._sublayers(0, end):
            if self._stream_name(depth) not in self:
                continue
            stream = self._stream(depth, pos_slice)
            is_stream = [torch.equal(component, stream) for component in stack]
            if any(is_stream):
                stack = stack.clone()
                stack[torch.tensor(is_stream)] = self._lens(depth, end, pos_slice)
        return stack

    def _as_read(self, stack: Stack, depth: int, pos_slice: Any, rows: Any = None) -> Stack:
        """Parts of the stream at `depth`, through the linear part of any norm that reads them."""
        norm = self._reading_norm(depth)
        if norm is None:
            return stack
        require_unchanged(self.model, "Scaling a stack", ["wiring", norm.rpartition(".")[2]])
        scale = self._scale(norm, pos_slice)
        if self.has_batch_dim:
            scale = as_slice(rows).apply(scale, dim=0)
        places = scale.shape[:-1]
        if stack.shape[-scale.ndim : -1] != places:
            raise InputError(
                f"A stack of shape {tuple(stack.shape)} does not fit this cache's rows and "
                f"positions, {tuple(places)}. Pass the pos_slice that the stack was cut to."
            )
        return self._through(norm, stack, scale)

    def _through(self, norm: str, stack: Stack, scale: Tensor) -> Stack:
        return (stack - stack.mean(-1, keepdim=True)) / scale * self._weight(f"{norm}.w", stack)

    def _scale(self, norm: str, pos_slice: Any) -> Tensor:
        name = f"{norm}.hook_scale"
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
        require_unchanged(self.model, "A head's result", ["attn"])
        z = self._at(f"{prefix}.hook_z", pos_slice)
        return torch.einsum("...hd,hdm->...hm", z, self._weight(f"{prefix}.W_O", z))

    def _neuron_results(self, layer: int, neuron_slice: Any, pos_slice: Any) -> Tensor:
        self._require_mlps("A neuron's result")
        require_unchanged(self.model, "A neuron's result", ["mlp"])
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
        apply_ln: bool = False,
    ) -> tuple[Stack, list[str]]:
        is_carried = not self.model.cfg.is_additive
        parts_used = ["wiring", "ln1", "ln2"] if is_carried else ["wiring"]
        require_unchanged(self.model, "A decomposition of the stream", parts_used)
        like = self._by_token(pos_slice)
        shape = (*like.shape[:-1], self.model.cfg.d_model)
        stack, labels = like.new_zeros(0, *shape), list[str]()

        def add(parts: dict[str, Tensor]) -> None:
            nonlocal stack
            stack = torch.cat(
                [stack, *(part.to(like).expand(1, *shape) for part in parts.values())]
            )
            labels.extend(parts)

        if "embed" in kinds:
            names = ["embed", "pos_embed"] if self.model.architecture.has_labels else ["embed"]
            add({name: self._at(f"hook_{name}", pos_slice) for name in names})
        for sublayer in self._sublayers(0, depth):
            add(self._written(sublayer, kinds, pos_slice, neuron_slice))
            if not is_carried:
                continue
            norm = _norm_of(sublayer)
            stack = self._through(norm, stack, self._scale(norm, pos_slice))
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
        if apply_ln:
            stack = self._as_read(stack, depth, pos_slice)
        return stack.detach(), labels

    def _by_token(self, pos_slice: Any) -> Tensor:
        """Any activation that is [batch, pos, something], to give a stack its shape."""
        for name in self:
            if name.endswith(_WHOLE_STREAM):
                return self._at(name, pos_slice)
        by_head = (name for name in self if name.endswith(("hook_z", "hook_result")))
        return self._at(next(by_head, "blocks.0.attn.hook_z"), pos_slice)[..., 0, :]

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


def _norm_of(sublayer: int) -> str:
    return f"blocks.{sublayer // 2}.{_NORMS[sublayer % 2]}"


def as_slice(selection: Any) -> Slice:
    return selection if isinstance(selection, Slice) else Slice(selection)
