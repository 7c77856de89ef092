"""The weights as HookedTransformer shows them, and what follows from them alone."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens import FactoredMatrix
from transformer_lens.utilities import composition_scores

from interp import limits
from interp.errors import check_choice
from interp.network.attention import pad_to
from interp.network.network import Network, require_stock


def _stacked(part: str, name: str) -> property:
    def stack(model: Network) -> Tensor:
        weights = [getattr(getattr(block, part), name) for block in model.blocks]
        shape = [max(sizes) for sizes in zip(*(layer.shape for layer in weights), strict=True)]
        return torch.stack([pad_to(layer, shape) for layer in weights])

    return property(stack, doc=f"A copy of each layer's `{part}.{name}`, padded with zeros.")


class Weights(Network):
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
        """The unembedding's own weights."""
        return self.unembed.W_U

    @property
    def b_U(self) -> Float[Tensor, " d_out"]:
        """The unembedding's own bias."""
        return self.unembed.b_U

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        """`hook_embed` for every token id. It is built when asked for: edit `embed` instead."""
        size = self.cfg.d_vocab * (self.cfg.d_model + self.cfg.d_vocab_out)
        limits.check_size("W_E", size, limits.STORED_VALUES, "Use model.unit_embeddings.")
        return self.embed.forward(torch.arange(self.cfg.d_vocab, device=self.cfg.device))

    @property
    def W_pos(self) -> Float[Tensor, "label d_model"]:
        """`hook_pos_embed` for every label. It is built when asked for: edit `pos_embed`."""
        labels = torch.arange(self.suite.n_labels, device=self.cfg.device)
        return self.pos_embed.forward(self.suite.vocab.first_item + labels)

    @property
    def W_E_pos(self) -> Float[Tensor, "row d_model"]:
        """`W_E`, and then `W_pos`."""
        return torch.cat([self.W_E, self.W_pos])

    @property
    def QK(self) -> FactoredMatrix:
        """[layer, head, d_model, d_model]. Scores are this over the layer's `attn_scale`."""
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        """[layer, head, d_model, d_model], before the norm that follows."""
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

        What a head writes is first taken through the centring and the gain of every norm on the
        way. A norm's scale would not change the score.

        Args:
            mode: What the later head reads it with: "Q", "K" or "V".

        Returns:
            [writing layer, head, reading layer, head]. It is 0 unless the reader comes later and
            both heads exist.
        """
        check_choice("mode", mode, ["Q", "K", "V"])
        require_stock(self, "all_composition_scores", ["wiring", "attn", "ln1", "ln2"])
        W_V, W_O = self.W_V, self.W_O
        readers = {"Q": self.QK, "K": self.QK.T, "V": self.OV}[mode]
        scores = W_V.new_zeros(*W_V.shape[:2], *W_V.shape[:2])
        for writer in range(len(self.blocks)):
            written = W_O[writer]
            for reader in range(writer + 1, len(self.blocks)):
                for norm in (self.blocks[reader - 1].ln1, self.blocks[reader - 1].ln2):
                    written = (written - written.mean(-1, keepdim=True)) * norm.w
                writers = FactoredMatrix(W_V[writer], written)
                scores[writer, :, reader] = composition_scores(writers, readers[reader])
        return scores.where(_is_nonzero(self.OV)[:, :, None, None] & _is_nonzero(readers), 0.0)


def _is_nonzero(heads: FactoredMatrix) -> Bool[Tensor, "layer head"]:
    return heads.A.flatten(2).any(-1) & heads.B.flatten(2).any(-1)
