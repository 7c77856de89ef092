"""The weights as HookedTransformer shows them, and what follows from them alone."""

from itertools import chain
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens import FactoredMatrix
from transformer_lens.HookedRootModule import HookedRootModule
from transformer_lens.utilities import composition_scores

from interp import limits
from interp.errors import InputError, check_choice
from interp.model.blueprint import require_unchanged
from interp.model.parameters import check_scores_are_dot_products, pad_to, read_only

if TYPE_CHECKING:
    from interp.model.transformer import Transformer

_WRITING = (
    *(".W_item", ".b_item", ".W_task", ".b_task", ".W_pos", ".W_waves", ".b_pos"),
    *(".W_O", ".W_out", ".b_out"),
)


def _stacked(part: str, name: str) -> property:
    def stack(model: "Transformer") -> Tensor:
        weights = [getattr(getattr(block, part), name) for block in model.blocks]
        shape = [max(sizes) for sizes in zip(*(layer.shape for layer in weights), strict=True)]
        return read_only(torch.stack([pad_to(layer, shape) for layer in weights]))

    return property(
        stack, doc=f"A read-only copy of each layer's `{part}.{name}`, padded with zeros."
    )


class WeightsMixin(HookedRootModule):
    """Stacked weights, circuits of weights, and weight processing."""

    W_Q = _stacked("attn", "W_Q")
    W_K = _stacked("attn", "W_K")
    W_V = _stacked("attn", "W_V")
    W_O = _stacked("attn", "W_O")
    b_Q = _stacked("attn", "b_Q")
    b_K = _stacked("attn", "b_K")
    b_V = _stacked("attn", "b_V")
    b_O = _stacked("attn", "b_O")
    W_in = _stacked("mlp", "W_in")
    b_in = _stacked("mlp", "b_in")
    W_out = _stacked("mlp", "W_out")
    b_out = _stacked("mlp", "b_out")
    W_gate = None  # as in a HookedTransformer whose MLPs have no gate

    @property
    def W_U(self) -> Float[Tensor, "d_model d_out"]:
        """The unembedding's own weights. With a Fourier basis they are read-only."""
        return self.unembed.W_U

    @property
    def b_U(self) -> Float[Tensor, " d_out"]:
        """The unembedding's own bias. With a Fourier basis it is read-only."""
        return self.unembed.b_U

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        """`hook_embed` for every token id. It is read-only: edit `embed` instead."""
        size = self.cfg.d_vocab * (self.cfg.d_model + self.cfg.d_vocab_out)
        limits.check_size("W_E", size, limits.STORED_VALUES, "Use model.unit_embeddings.")
        tokens = torch.arange(self.cfg.d_vocab, device=self.cfg.device)
        return read_only(self.embed.forward(tokens))

    @property
    def W_pos(self) -> Float[Tensor, "label d_model"]:
        """`hook_pos_embed` for every label. It is read-only: edit `pos_embed` instead."""
        labels = torch.arange(self.suite.vocab.n_labels, device=self.cfg.device)
        return read_only(self.pos_embed.forward(self.suite.vocab.first_item + labels))

    @property
    def W_E_pos(self) -> Float[Tensor, "row d_model"]:
        """`W_E`, and then `W_pos`."""
        return read_only(torch.cat([self.W_E, self.W_pos]))

    @property
    def QK(self) -> FactoredMatrix:
        """[layer, head, d_model, d_model]. Scores are this over the layer's `attn_scale`.

        Under pre-norm it reads the output of `ln1`. Under RoPE and ALiBi it gives the score of a
        query and a key at one position. With label gaps it is refused.
        """
        check_scores_are_dot_products(self.cfg, "QK")
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        """[layer, head, d_model, d_model], without the norm before or after it."""
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def n_params_total(self) -> int:
        """The number of values in all parameters."""
        return sum(weight.numel() for weight in self.parameters())

    def all_head_labels(self) -> list[str]:
        """Each head's name, such as "L1H0", layer by layer."""
        counts = [block.attn.n_heads for block in self.blocks]
        return [f"L{layer}H{head}" for layer, count in enumerate(counts) for head in range(count)]

    def all_composition_scores(self, mode: str) -> Float[Tensor, "layer head layer head"]:
        """How much each head reads of what each earlier head writes (Elhage et al., 2021).

        Under post-norm, what a head writes is first taken through the centring and the gain of
        every norm on the way. Under pre-norm, a head's weights take in those of its own norm, as
        when TransformerLens folds it. A norm's scale would not change the score.

        Args:
            mode: What the later head reads it with: "Q", "K" or "V".

        Returns:
            [writing layer, head, reading layer, head]. It is 0 unless the reader comes later and
            both heads exist.

        Raises:
            InputError: For "Q" or "K" under RoPE or label gaps, where QK is not the score.
        """
        check_choice("mode", mode, ["Q", "K", "V"])
        require_unchanged(self, "all_composition_scores", ["wiring", "attn", "ln1", "ln2"])
        if mode != "V":
            check_scores_are_dot_products(self.cfg, f"{mode}-composition")
        if mode != "V" and self.cfg.positional_embedding_type == "rotary":
            raise InputError(
                "Under RoPE a head has another QK matrix at each distance, so it has no one "
                f"{mode}-composition score. Use interp.patching_effects(model, pairs, 'edges')."
            )
        W_Q, W_K, W_V, W_O = self.W_Q, self.W_K, self.W_V, self.W_O
        if self.cfg.norm == "pre":
            gains = torch.stack([block.ln1.w for block in self.blocks])[:, None, :, None]
            W_Q, W_K, W_V = (_centred(gains * W, dim=-2) for W in (W_Q, W_K, W_V))
            W_O = _centred(W_O)
        QK, OV = FactoredMatrix(W_Q, W_K.mT), FactoredMatrix(W_V, W_O)
        readers = {"Q": QK, "K": QK.T, "V": OV}[mode]

        scores = W_V.new_zeros(*W_V.shape[:2], *W_V.shape[:2])
        for writer in range(len(self.blocks)):
            written = W_O[writer]
            for reader in range(writer + 1, len(self.blocks)):
                for norm in self.blocks[reader - 1].norms_on_stream:
                    written = _centred(written) * norm.w
                writers = FactoredMatrix(W_V[writer], written)
                scores[writer, :, reader] = composition_scores(writers, readers[reader])
        return scores.where(_is_nonzero(OV)[:, :, None, None] & _is_nonzero(readers), 0.0)

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """As in HookedTransformer, with each MLP's `b_out`. There is no other bias.

        It is refused under post-norm, where the sum differs from token to token.
        """
        if not self.cfg.is_additive:
            raise NotImplementedError(
                "accumulated_bias does not apply to this model. Each norm rescales the biases "
                "before it, by an amount that depends on the token. "
                "cache.get_full_resid_decomposition has a row for each bias."
            )
        check_choice("layer", layer, range(len(self.blocks) + (not mlp_input)))
        require_unchanged(self, "accumulated_bias", ["wiring", "attn", "mlp"])
        if self.cfg.attn_only or not include_mlp_biases:
            return self.W_U.new_zeros(self.cfg.d_model)
        return self.b_out[:layer].sum(0)

    @torch.no_grad()
    def process_weights_(
        self,
        fold_ln: bool = True,
        center_writing_weights: bool = True,
        center_unembed: bool = False,
        refactor_factored_attn_matrices: bool = False,
    ) -> None:
        """Rewrite a pre-norm model's weights as TransformerLens's tools expect. The logits stay.

        Args:
            fold_ln: Move each norm's gain into the weights that read it. The norm keeps its bias,
                rescaled, because attention has none to take it.
            center_writing_weights: Give everything that is written to the stream a mean of zero.
                That edits a fixed `W_O`, so the model can then be saved only if `W_O` is learned.
            center_unembed: Must be false, because each field has its own softmax.
            refactor_factored_attn_matrices: Must be false.

        Raises:
            NotImplementedError: Unless the model is pre-norm, or for an option that must be false.
            InputError: If the layers were changed, or a gain is zero.
        """
        if self.cfg.norm != "pre":
            raise NotImplementedError(
                "process_weights_ does not apply to this model. Only under pre-norm does a norm "
                "stand between the stream and the weights that read it. The cache's stacks are "
                "exact as they are."
            )
        if center_unembed or refactor_factored_attn_matrices:
            raise NotImplementedError(
                "center_unembed and refactor_factored_attn_matrices do not apply to this model. "
                "Centre suite.split_logits's parts, and take model.QK.svd() or OV.svd()."
            )
        parts = ["wiring", "embed", "pos_embed", "attn", "mlp", "ln1", "ln2", "ln_final", "unembed"]
        require_unchanged(self, "process_weights_", parts)
        if fold_ln:
            _fold_gains(self)
        if center_writing_weights:
            for name, weight in chain(self.named_parameters(), self.named_buffers()):
                if name.endswith(_WRITING):
                    weight.copy_(_centred(weight))


def _fold_gains(model: "Transformer") -> None:
    readers = {model.ln_final: [weight for weight in model.unembed.parameters() if weight.ndim > 1]}
    for block in model.blocks:
        readers[block.ln1] = [block.attn.W_Q, block.attn.W_K, block.attn.W_V]
        if model.cfg.label_gaps:
            readers[block.ln1].append(block.attn.W_gap)
        if not model.cfg.attn_only:
            readers[block.ln2] = [block.mlp.W_in]
    if not all(norm.w.all() for norm in readers):
        raise InputError("A norm has a gain of zero, which cannot be folded. Pass fold_ln=False.")
    for norm, weights in readers.items():
        for weight in weights:
            weight.mul_(norm.w[:, None])
        norm.b.div_(norm.w)
        norm.w.fill_(1.0)


def _centred(weights: Tensor, dim: int = -1) -> Tensor:
    return weights - weights.mean(dim, keepdim=True)


def _is_nonzero(heads: FactoredMatrix) -> Bool[Tensor, "layer head"]:
    return heads.A.flatten(2).any(-1) & heads.B.flatten(2).any(-1)
