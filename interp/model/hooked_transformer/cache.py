"""TransformerLens's ActivationCache, with each method made exact for our models or refused."""

from __future__ import annotations

import inspect
from typing import Any, Self

import torch
import transformer_lens
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError, check_choice
from interp.model.hooked_transformer.decomposition import DecomposingCache, Stack, as_slice
from interp.model.hooked_transformer.refusals import refusing

Labelled = Stack | tuple[Stack, list[str]]


class ActivationCache(DecomposingCache):
    """Each method is exact or refuses.

    Under post-norm the exact ones are of two kinds. *Carried* stacks give each component as it
    arrives at `layer`, through every norm on the way, so they sum to the stream there and
    `apply_ln` changes nothing. They are `decompose_resid`, `stack_head_results`,
    `stack_neuron_results` and `get_full_resid_decomposition`. If hooks changed the stream itself,
    the first and last of these end with a row named "edits".

    *Raw* values are as the hooks saw them, so only they pair with gradients taken at the hooks.
    They are the entries, `stack_activation`, `accumulated_resid`, `compute_head_results` and
    `get_neuron_results`.

    Under pre-norm, and with no norm, every stack is raw and `apply_ln` is `apply_ln_to_stack`.
    """

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> Self:
        """As in TransformerLens: a cache of some rows."""
        rows = as_slice(batch_slice)
        if not self.has_batch_dim and rows.mode != "identity":
            raise InputError("This cache has no batch dimension to slice.")
        sliced = {name: rows.apply(tensor, dim=0) for name, tensor in self.items()}
        cache = type(self)(sliced, self.model, self.has_batch_dim and rows.mode != "int")
        cache._weights = self._weights
        return cache

    def accumulated_resid(
        self,
        layer: int | None = None,
        incl_mid: bool = False,
        apply_ln: bool = False,
        pos_slice: Any = None,
        mlp_input: bool = False,
        return_labels: bool = False,
    ) -> Labelled:
        """As in TransformerLens: the raw stream before each layer.

        `apply_ln` passes each through the norms that are left before `layer`, as if nothing more
        were written. That is the logit lens. Under pre-norm, a `layer` before the end gets
        `apply_ln_to_stack`.
        """
        end = self._depth(layer, mlp_input)
        depths = [depth for depth in self._sublayers(0, end) if incl_mid or depth % 2 == 0] + [end]
        labels = [f"{depth // 2}_{('pre', 'mid')[depth % 2]}" for depth in depths]
        if end == self._depth(None):
            labels[-1] = "final_post"
        if apply_ln:
            stack = torch.stack([self._lens(depth, end, pos_slice) for depth in depths])
        else:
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
        """As in TransformerLens. Under post-norm it is carried, with a row for each norm's bias."""
        kinds = {"all": ["attn", "mlp", "norm"], "attn": ["attn"], "mlp": ["mlp"]}
        check_choice("mode", mode, kinds)
        chosen = [*kinds[mode], "embed"] if incl_embeds else kinds[mode]
        if mode == "mlp":
            self._require_mlps("mode='mlp'")
        depth = self._depth(layer, mlp_input)
        stack, labels = self._decompose(depth, chosen, pos_slice, apply_ln=apply_ln)
        return (stack, labels) if return_labels else stack

    def decompose_resid_labels(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: str = "all",
        incl_embeds: bool = True,
    ) -> list[str]:
        """As in TransformerLens: the names of the components of `decompose_resid`."""
        _, labels = self.decompose_resid(layer, mlp_input, mode, False, None, incl_embeds, True)
        return list(labels)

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
        """As in TransformerLens. Under post-norm it is carried."""
        stack, labels = self._decompose(
            self._depth(layer), ["head"], pos_slice, incl_remainder, apply_ln=apply_ln
        )
        return (stack, labels) if return_labels else stack

    def get_neuron_results(
        self,
        layer: int,
        neuron_slice: Any = None,
        pos_slice: Any = None,
        project_output_onto: Tensor | None = None,
    ) -> Tensor:
        """As in TransformerLens: what each neuron adds to `hook_mlp_out`, before any norm."""
        results = self._neuron_results(layer, neuron_slice, pos_slice)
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
        """As in TransformerLens. Under post-norm it is carried."""
        self._require_mlps("stack_neuron_results")
        depth = self._depth(layer, mlp_input)
        stack, labels = self._decompose(
            depth, ["neuron"], pos_slice, incl_remainder, neuron_slice, apply_ln
        )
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
        """As in TransformerLens, but in the order of writing, and with a row for each bias."""
        kinds = ["embed", "head", "norm", *(["neuron", "mlp_bias"] if expand_neurons else ["mlp"])]
        depth = self._depth(layer, mlp_input)
        stack, labels = self._decompose(depth, kinds, pos_slice, apply_ln=apply_ln)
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
        """As in TransformerLens, but a token's logit is the sum of its units' logits.

        The stack is made without `apply_ln`, and already cut to `pos_slice`. `b_U` is not included,
        nor is the bias of a final norm. Under post-norm, a whole stream, as from
        `accumulated_resid`, first passes through the later norms.
        """
        directions = self._directions(tokens, residual_stack)
        if incorrect_tokens is not None:
            incorrect = self._directions(incorrect_tokens, residual_stack)
            if incorrect.shape != directions.shape:
                raise InputError("tokens and incorrect_tokens need the same shape.")
            directions = directions - incorrect
        residual_stack = self._with_streams_carried(residual_stack, pos_slice)
        rows, has_rows = as_slice(batch_slice), has_batch_dim and self.has_batch_dim
        if has_rows:
            residual_stack = rows.apply(residual_stack, dim=1)
        elif rows.mode != "identity":
            raise InputError("This stack has no batch dimension to slice.")
        residual_stack = self._as_read(residual_stack, self._depth(None), pos_slice, rows)
        directions = _aligned(directions, residual_stack, has_rows and rows.mode != "int")
        return (residual_stack * directions).sum(-1)

    def stack_activation(
        self, activation_name: str, layer: int | None = -1, sublayer_type: str | None = None
    ) -> Tensor:
        """As in TransformerLens. Layers with different head counts need `with_uniform_heads`."""
        layers = range(self._depth(layer) // 2)
        activations = [self[activation_name, index, sublayer_type] for index in layers]
        if not activations:
            raise InputError("No layer comes before layer 0. Pass a later one, or -1 for all.")
        if len({activation.shape for activation in activations}) > 1:
            raise NotImplementedError(
                "Layers with different head counts do not stack. Use model.with_uniform_heads()."
            )
        return torch.stack(activations)

    def apply_ln_to_stack(
        self,
        residual_stack: Stack,
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool = True,
        recompute_ln: bool = False,
    ) -> Stack:
        """As in TransformerLens, but with the norm's gain, which need not be folded.

        With `recompute_ln`, each part gets the final norm's bias too. A model with no norm gives
        the stack back. It is refused under post-norm, where nothing reads the stream through a
        norm.
        """
        self._require_additive("apply_ln_to_stack")
        depth = self._depth(layer, mlp_input)
        if has_batch_dim and self.has_batch_dim:
            residual_stack = as_slice(batch_slice).apply(residual_stack, dim=1)
        if recompute_ln and self._reading_norm(depth) == "ln_final":
            return self._normed(residual_stack, ["ln_final"])
        return self._as_read(residual_stack, depth, pos_slice, batch_slice)

    def _require_additive(self, method: str) -> None:
        if not self.model.cfg.is_additive:
            raise NotImplementedError(
                f"{method} does not apply: a post-norm model has no norm between the stream and "
                "what reads it. This cache's decompositions have already passed through every "
                "norm: use them as they are. For the logit lens, call "
                "accumulated_resid(apply_ln=True) or interp.logit_lens."
            )


_RIGHT_AS_INHERITED = {"keys", "values", "items", "to", "remove_batch_dim", "toggle_autodiff"}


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


_OF_ANOTHER_MODEL = (
    "assumes another kind of model: one with a final norm and one softmax over tokens, or with "
    "state-space layers. See interp.logit_lens."
)
# Methods differ between TransformerLens releases. One that we have not checked refuses to run.
for _name, _ in inspect.getmembers(transformer_lens.ActivationCache, inspect.isfunction):
    if not (_name[0] == "_" or _name in _RIGHT_AS_INHERITED or _name in vars(ActivationCache)):
        setattr(ActivationCache, _name, refusing(f"ActivationCache.{_name} {_OF_ANOTHER_MODEL}"))
