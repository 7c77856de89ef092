"""An ActivationCache whose stacks sum to the residual stream under post-norm.

With its scale as it was cached, a layer norm is affine. So each component is carried through the
linear part of every later norm, and each norm's bias becomes a component of its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
import transformer_lens
from jaxtyping import Float
from torch import Tensor
from transformer_lens.utilities import Slice

from interp.errors import InputError, check_choice, unknown
from interp.network.hook_names import position_axis
from interp.network.network import require_stock

Stack = Float[Tensor, "component *shape"]
Labelled = Stack | tuple[Stack, list[str]]
# Sublayers count in the order that they run: 2 * layer is attention, and 2 * layer + 1 the MLP.
_NORMS = ("ln1", "ln2")


class ActivationCache(transformer_lens.ActivationCache):
    """Each method is exact or refuses. The exact ones are of two kinds.

    *Carried* stacks give each component as it arrives at `layer`, through every norm on the way, so
    they sum to the stream there and `apply_ln` changes nothing. They are `decompose_resid`,
    `stack_head_results`, `stack_neuron_results` and `get_full_resid_decomposition`.

    *Raw* values are as the hooks saw them, so only they pair with gradients taken at the hooks.
    They are the entries, `stack_activation`, `accumulated_resid`, `compute_head_results` and
    `get_neuron_results`.
    """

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

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> Self:
        rows = _as_slice(batch_slice)
        if not self.has_batch_dim and rows.mode != "identity":
            raise InputError("This cache has no batch dimension to slice.")
        sliced = {name: rows.apply(tensor, dim=0) for name, tensor in self.items()}
        return type(self)(sliced, self.model, self.has_batch_dim and rows.mode != "int")

    def accumulated_resid(
        self,
        layer: int | None = None,
        incl_mid: bool = False,
        apply_ln: bool = False,
        pos_slice: Any = None,
        mlp_input: bool = False,
        return_labels: bool = False,
    ) -> Labelled:
        """The raw stream before each layer, up to `layer`.

        With `apply_ln`, each passes through the norms that are left before `layer`, as if nothing
        more were written. That is the logit lens.
        """
        end = self._depth(layer, mlp_input)
        depths = [depth for depth in range(end + 1) if incl_mid or depth % 2 == 0 or depth == end]
        labels = [f"{depth // 2}_{('pre', 'mid')[depth % 2]}" for depth in depths]
        if end == self._depth(None):
            labels[-1] = "final_post"
        streams = [self._stream(depth, pos_slice) for depth in depths]
        if apply_ln:
            streams = [
                self._normed(x, depth, end) for x, depth in zip(streams, depths, strict=True)
            ]
        stack = torch.stack(streams)
        return (stack, labels) if return_labels else stack

    def decompose_resid(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: str = "all",
        apply_ln: bool = False,
        pos_slice: Any = None,
        incl_embeds: bool = True,
        return_labels: bool = False,
    ) -> Labelled:
        """The embeddings, sublayer outputs and norm biases that sum to the input of `layer`."""
        kinds = {"all": ["attn", "mlp", "norm"], "attn": ["attn"], "mlp": ["mlp"]}
        check_choice("mode", mode, kinds)
        chosen = kinds[mode] + ["embed"] * incl_embeds
        stack, labels = self._decompose(self._depth(layer, mlp_input), chosen, pos_slice)
        return (stack, labels) if return_labels else stack

    def decompose_resid_labels(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: str = "all",
        incl_embeds: bool = True,
    ) -> list[str]:
        return list(self.decompose_resid(layer, mlp_input, mode, False, 0, incl_embeds, True)[1])

    def compute_head_results(self) -> None:
        """Add `hook_result`, as the heads wrote it, for each layer that lacks it."""
        for layer in range(self.model.cfg.n_layers):
            self.cache_dict[f"blocks.{layer}.attn.hook_result"] = self._head_results(layer, None)

    def stack_head_results(
        self,
        layer: int | None = -1,
        return_labels: bool = False,
        incl_remainder: bool = False,
        pos_slice: Any = None,
        apply_ln: bool = False,
    ) -> Labelled:
        """Each head's part of the input of `layer`."""
        stack, labels = self._decompose(self._depth(layer), ["head"], pos_slice, incl_remainder)
        return (stack, labels) if return_labels else stack

    def get_neuron_results(
        self,
        layer: int,
        neuron_slice: Any = None,
        pos_slice: Any = None,
        project_output_onto: Tensor | None = None,
    ) -> Tensor:
        """What each neuron adds to its own layer's `hook_mlp_out`, before any norm."""
        require_stock(self.model, "A neuron's result", ["mlp"])
        layer, neurons = self._layer(layer), _as_slice(neuron_slice)
        post = neurons.apply(self._at(f"blocks.{layer}.mlp.hook_post", pos_slice), dim=-1)
        results = post[..., None] * neurons.apply(
            self.model.blocks[layer].mlp.W_out.to(post), dim=0
        )
        return _project(results, project_output_onto)

    def stack_neuron_results(
        self,
        layer: int | None,
        pos_slice: Any = None,
        neuron_slice: Any = None,
        return_labels: bool = False,
        incl_remainder: bool = False,
        apply_ln: bool = False,
        project_output_onto: Tensor | None = None,
        mlp_input: bool = False,
    ) -> Labelled:
        """Each neuron's part of the input of `layer`."""
        depth = self._depth(layer, mlp_input)
        stack, labels = self._decompose(depth, ["neuron"], pos_slice, incl_remainder, neuron_slice)
        stack = _project(stack, project_output_onto)
        return (stack, labels) if return_labels else stack

    def get_full_resid_decomposition(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        expand_neurons: bool = True,
        apply_ln: bool = False,
        pos_slice: Any = None,
        return_labels: bool = False,
        project_output_onto: Tensor | None = None,
    ) -> Labelled:
        """Embeddings, heads, neurons (or MLPs) and biases, in the order that they are written."""
        kinds = ["embed", "head", "norm", *(["neuron", "mlp_bias"] if expand_neurons else ["mlp"])]
        stack, labels = self._decompose(self._depth(layer, mlp_input), kinds, pos_slice)
        stack = _project(stack, project_output_onto)
        return (stack, labels) if return_labels else stack

    def logit_attrs(
        self,
        residual_stack: Stack,
        tokens: Any,
        incorrect_tokens: Any = None,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool = True,
    ) -> Float[Tensor, " component *token"]:
        """Each component's part of a token's logit, which is the sum of its units' logits.

        The stack is a carried one from this cache, already cut to `pos_slice`. `tokens` is one
        token, or one for each row, position, or row and position. As in TransformerLens, a list
        that fits both is one for each row. `b_U` is not included.
        """
        directions = self.model.tokens_to_residual_directions(tokens)
        if incorrect_tokens is not None:
            incorrect = self.model.tokens_to_residual_directions(incorrect_tokens)
            if incorrect.shape != directions.shape:
                raise InputError("tokens and incorrect_tokens need the same shape.")
            directions = directions - incorrect
        rows, has_rows = _as_slice(batch_slice), has_batch_dim and self.has_batch_dim
        if has_rows:
            residual_stack = rows.apply(residual_stack, dim=1)
        elif rows.mode != "identity":
            raise InputError("This stack has no batch dimension to slice.")
        directions = _aligned(directions, residual_stack, has_rows and rows.mode != "int")
        return (residual_stack * directions.to(residual_stack)).sum(-1)

    def stack_activation(
        self, activation_name: str, layer: int | None = -1, sublayer_type: str | None = None
    ) -> Tensor:
        """One raw activation of each layer before `layer`."""
        layers = range(self._depth(layer) // 2)
        activations = [self[activation_name, index, sublayer_type] for index in layers]
        if not activations:
            raise InputError("No layer comes before layer 0. Pass a later one, or -1 for all.")
        if len({activation.shape for activation in activations}) > 1:
            raise NotImplementedError(
                "Layers with different head counts do not stack. Use model.with_uniform_heads()."
            )
        return torch.stack(activations)

    def apply_ln_to_stack(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "A post-norm model has no norm between the stream and what reads it. This cache's "
            "decompositions have already passed through every norm: use them as they are. For the "
            "logit lens, call accumulated_resid(apply_ln=True) or interp.logit_lens."
        )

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

    def _norm(self, sublayer: int) -> Any:
        return getattr(self.model.blocks[sublayer // 2], _NORMS[sublayer % 2])

    def _normed(self, stream: Tensor, start: int, end: int) -> Tensor:
        require_stock(self.model, "The logit lens", ["wiring", "ln1", "ln2"])
        for norm in map(self._norm, range(start, end)):
            gain, bias = norm.w.detach().to(stream), norm.b.detach().to(stream)
            stream = F.layer_norm(stream, gain.shape, gain, bias, norm.eps)
        return stream

    def _scale(self, sublayer: int, pos_slice: Any) -> Tensor:
        name = f"blocks.{sublayer // 2}.{_NORMS[sublayer % 2]}.hook_scale"
        if (self[name] <= 0).any():
            raise InputError(
                f"{name} is not positive, so this cache holds gradients or differences, which "
                "cannot be carried through a norm. Pair gradients with the raw activations, such "
                "as cache['z', layer]."
            )
        return self._at(name, pos_slice)

    def _at(self, name: str, pos_slice: Any) -> Tensor:
        return _as_slice(pos_slice).apply(self[name], dim=position_axis(name))

    def _stream(self, depth: int, pos_slice: Any) -> Tensor:
        if depth == self._depth(None):
            return self._at(f"blocks.{depth // 2 - 1}.hook_resid_post", pos_slice)
        return self._at(f"blocks.{depth // 2}.hook_resid_{('pre', 'mid')[depth % 2]}", pos_slice)

    def _head_results(self, layer: int, pos_slice: Any) -> Tensor:
        prefix = f"blocks.{layer}.attn"
        if f"{prefix}.hook_result" in self:
            return self._at(f"{prefix}.hook_result", pos_slice)
        require_stock(self.model, "A head's result", ["attn"])
        return self.model.blocks[layer].attn.results(self._at(f"{prefix}.hook_z", pos_slice))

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
            layer, norm_name = sublayer // 2, _NORMS[sublayer % 2]
            add(self._written(sublayer, kinds, pos_slice, neuron_slice))
            norm, scale = self._norm(sublayer), self._scale(sublayer, pos_slice)
            stack = (stack - stack.mean(-1, keepdim=True)) / scale * norm.w.to(like)
            if "norm" in kinds:
                add({f"{layer}_{norm_name}_bias": norm.b})
        if remainder:
            add({"remainder": self._stream(depth, pos_slice) - stack.sum(0)})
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
            results = self.get_neuron_results(layer, chosen, pos_slice).unbind(-2)
            parts |= {f"L{layer}N{n}": result for n, result in zip(numbers, results, strict=True)}
        if kind == "mlp" and "mlp_bias" in kinds:
            parts[f"{layer}_mlp_bias"] = self.model.blocks[layer].mlp.b_out
        return parts


_WHOLE_STREAM = ("embed", "_out", "_pre", "_mid", "_post", "_scale", "_normalized")
_RIGHT_AS_INHERITED = {*("keys", "values", "items", "to", "remove_batch_dim", "toggle_autodiff")}


def _as_slice(selection: Any) -> Slice:
    return selection if isinstance(selection, Slice) else Slice(selection)


def _aligned(directions: Tensor, stack: Stack, has_rows: bool) -> Tensor:
    """Token directions, with axes that broadcast against the stack's rows and positions."""
    token_shape, places = directions.shape[:-1], stack.shape[1:-1]
    if token_shape.numel() == 1:
        return directions.flatten()
    if has_rows and len(places) == 2 and token_shape == places[:1]:
        return directions[:, None]
    sizes = zip(reversed(token_shape), reversed(places), strict=False)
    if len(token_shape) > len(places) or any(size not in (1, place) for size, place in sizes):
        raise InputError(
            f"Tokens of shape {tuple(token_shape)} do not fit a stack whose rows and positions are "
            f"{tuple(places)}. Cut the tokens to batch_slice, and the stack to pos_slice."
        )
    return directions


def _project(stack: Tensor, onto: Tensor | None) -> Tensor:
    return stack if onto is None else stack @ onto.to(stack)


def _refuse(name: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"ActivationCache.{name} assumes another kind of model: one with a final norm and one "
            "softmax over tokens, or with state-space layers. See interp.logit_lens."
        )

    return refuse


# Methods differ between TransformerLens releases. One that we have not checked refuses to run.
for _name, _ in inspect.getmembers(transformer_lens.ActivationCache, inspect.isfunction):
    if not (_name[0] == "_" or _name in _RIGHT_AS_INHERITED or _name in vars(ActivationCache)):
        setattr(ActivationCache, _name, _refuse(_name))
