"""An ActivationCache whose stacks sum to the residual stream under post-norm.

With its scale as it was cached, a layer norm is affine. So each component is carried through the
linear part of every later norm, and each norm's bias becomes a component of its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any, NoReturn, Self

import torch
import transformer_lens
from jaxtyping import Float
from torch import Tensor
from transformer_lens.utilities import Slice

from interp.errors import InputError, check_choice, unknown

Stack = Float[Tensor, "component *shape"]
Labelled = Stack | tuple[Stack, list[str]]
# Sublayers count in the order that they run: 2 * layer is attention, and 2 * layer + 1 the MLP.
_NORMS = ("ln1", "ln2")


def position_axis(name: str) -> int:
    """Where a hook's tensor has its positions (its queries, for attention), from the end."""
    per_head = ("hook_q", "hook_k", "hook_v", "hook_z", "hook_result", "_input")
    return -3 if name.endswith(per_head) else -2


class ActivationCache(transformer_lens.ActivationCache):
    """`apply_ln` changes nothing here: every layer and the unembedding read the stream as it is."""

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
        """The stream before each layer, up to `layer`."""
        end = self._depth(layer, mlp_input)
        depths = [depth for depth in range(end + 1) if incl_mid or depth % 2 == 0 or depth == end]
        labels = [f"{depth // 2}_{('pre', 'mid')[depth % 2]}" for depth in depths]
        if end == self._depth(None):
            labels[-1] = "final_post"
        stack = torch.stack([self._stream(depth, pos_slice) for depth in depths])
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
        neurons = _as_slice(neuron_slice)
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

        The stack comes from this cache, already cut to `pos_slice`. `b_U` is not included.
        """
        directions = self.model.tokens_to_residual_directions(tokens)
        if incorrect_tokens is not None:
            directions = directions - self.model.tokens_to_residual_directions(incorrect_tokens)
        if has_batch_dim and self.has_batch_dim:
            residual_stack = _as_slice(batch_slice).apply(residual_stack, dim=1)
        return (residual_stack * directions.to(residual_stack)).sum(-1)

    def apply_ln_to_stack(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "A post-norm model has no norm between the stream and what reads it. This cache's "
            "stacks have already passed through every norm: use them as they are."
        )

    def _depth(self, layer: int | None, mlp_input: bool = False) -> int:
        """How many sublayers have run before the input of `layer`."""
        n_layers = self.model.cfg.n_layers
        layer = n_layers if layer is None or layer == -1 else layer
        check_choice("layer", layer, range(n_layers + (not mlp_input)))
        return 2 * layer + mlp_input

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
        return self.model.blocks[layer].attn.results(self._at(f"{prefix}.hook_z", pos_slice))

    def _decompose(
        self,
        depth: int,
        kinds: Collection[str],
        pos_slice: Any,
        remainder: bool = False,
        neuron_slice: Any = None,
    ) -> tuple[Stack, list[str]]:
        like = self._at(next(name for name in self if name.endswith(_WHOLE_STREAM)), pos_slice)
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
            norm = getattr(self.model.blocks[layer], norm_name)
            scale = self._at(f"blocks.{layer}.{norm_name}.hook_scale", pos_slice)
            stack = (stack - stack.mean(-1, keepdim=True)) / scale * norm.w.to(like)
            if "norm" in kinds:
                add({f"{layer}_{norm_name}_bias": norm.b})
        if remainder:
            add({"remainder": self._stream(depth, pos_slice) - stack.sum(0)})
        return stack.detach(), labels

    def stack_activation(self, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return super().stack_activation(*args, **kwargs)
        except RuntimeError as error:
            raise NotImplementedError(
                f"Layers with different head counts do not stack ({error}). "
                "Use model.with_uniform_heads()."
            ) from None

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


# Hooks whose tensors are [batch, pos, something]: any of them gives a stack its shape.
_WHOLE_STREAM = ("embed", "_out", "_pre", "_mid", "_post", "_scale", "_normalized")
_RIGHT_AS_INHERITED = {*("keys", "values", "items", "to", "remove_batch_dim", "toggle_autodiff")}


def _as_slice(selection: Any) -> Slice:
    return selection if isinstance(selection, Slice) else Slice(selection)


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
