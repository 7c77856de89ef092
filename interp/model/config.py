"""`model.cfg`: the model's shape as TransformerLens reads it, and its switches."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from transformer_lens.config import TransformerLensConfig

from interp.errors import InputError
from interp.model.architecture import Architecture
from interp.tasks import Suite

# The switch that each of these hook points needs.
_SWITCH_OF = {
    "hook_result": "use_attn_result",
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
}
SWITCHES = tuple(dict.fromkeys(_SWITCH_OF.values()))
# The forward pass reads these.
_HONOURED = {"use_attn_result", "use_split_qkv_input", "device", "dtype"}
# These only describe the model, so a user who changes its layers may correct them.
_DESCRIPTIVE = {"model_name", "n_ctx", "n_layers", "heads", "n_heads", "d_head", "d_mlp"}
# HookedTransformer's switches that this class has no field for, beside those named "use_...".
_ABSENT = {
    *("attn_scale", "attn_scores_soft_cap", "output_logits_soft_cap", "clip_qkv"),
    *("scale_attn_by_inverse_layer_idx", "parallel_attn_mlp", "post_embedding_ln"),
    *("window_size", "attn_types", "rotary_dim", "rotary_base", "tie_word_embeddings"),
}
# With these hooks, TransformerLens's edge attribution would run under post-norm, and be wrong.
ADDITIVE_TOOLS = (
    "The tools that need this hook take the stream for a plain sum, which under post-norm it is "
    "not. interp.patch_edges and interp.patching_effects(model, pairs, 'edges') are exact."
)
NO_MLPS = "Its architecture has d_mlp=0, so there are no MLPs."
_REMEDIES = {
    "use_attn_in": f"{ADDITIVE_TOOLS} For a head's inputs, call set_use_split_qkv_input(True).",
    "use_hook_mlp_in": f"{ADDITIVE_TOOLS} For what an MLP reads, hook mlp.hook_pre.",
    "eps": "Each norm has its own: set model.blocks[layer].ln1.eps and ln2.eps.",
    "default_prepend_bos": "There is no BOS token.",
    "attn_scale": "Each layer has its own: set model.blocks[layer].attn.attn_scale.",
}
# TransformerLens's names for the encodings that add nothing to the stream.
_POSITION_TYPES = {"none": "none", "rope": "rotary", "alibi": "alibi"}


@dataclass(repr=False)
class Config(TransformerLensConfig):
    """`n_heads` and `d_head` describe the layer with the most heads.

    Setting a switch that the model would ignore raises `InputError`.
    """

    heads: tuple[int, ...] = ()
    d_vocab_out: int = -1
    attention_dir: str = "causal"
    model_name: str = "custom"
    norm: str = "post"
    output_projection: bool = False
    label_gaps: bool = False
    use_attn_in: bool = False
    use_hook_mlp_in: bool = False

    @property
    def is_additive(self) -> bool:
        """Whether the stream is the plain sum of what was written to it."""
        return self.norm != "post"

    def switch_needed(self, hook: str) -> str | None:
        """The switch that is off and keeps this hook from running, if there is one."""
        switch = _SWITCH_OF.get(hook.rpartition(".")[2])
        return None if switch is None or getattr(self, switch) else switch

    def how_to_switch_on(self, hook: str) -> str | None:
        """The call that a hook needs before it can be used, if it needs one."""
        if switch := self.switch_needed(hook):
            return f"model.set_{switch}(True)"
        if self.norm == "pre" and ".ln1." in hook:
            # While each head has an input of its own, this norm has no one value for a token.
            for switch in ("use_split_qkv_input", "use_attn_in"):
                if getattr(self, switch):
                    return f"model.set_{switch}(False)"
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        if self._would_ignore(name, value):
            remedy = _REMEDIES.get(name, "Choose an interp.Architecture, or change the layers.")
            if name == "use_hook_mlp_in" and self.attn_only:
                remedy = NO_MLPS
            raise InputError(f"This model has no cfg.{name} = {value!r}. {remedy}")
        super().__setattr__(name, value)

    def _would_ignore(self, name: str, value: Any) -> bool:
        if name in _HONOURED | _DESCRIPTIVE:
            return False
        if name == "use_attn_in" and self.is_additive:
            return False
        if name == "use_hook_mlp_in" and self.is_additive and not self.attn_only:
            return False
        if name in {field.name for field in fields(self)}:
            return value != vars(self).get(name, value)
        if name == "use_attn_scale":
            return not value
        return (name in _ABSENT or name.startswith("use_")) and value not in (None, False)


def make_config(suite: Suite, architecture: Architecture) -> Config:
    """It takes each field of the architecture for which it has one of the same name."""
    names = {field.name for field in fields(Config)}
    shared = {name: value for name, value in architecture if name in names}
    derived: dict[str, Any] = {
        "d_vocab_out": suite.vocab.n_units,
        "d_head": architecture.d_model // max(architecture.heads),
        "n_heads": max(architecture.heads),
        "n_layers": len(architecture.heads),
        "n_ctx": suite.vocab.row_size(suite.max_length),
        "d_vocab": suite.vocab.size,
        "device": "cpu",
        "dtype": torch.get_default_dtype(),
        "default_prepend_bos": False,
        "attn_only": architecture.d_mlp == 0,
        "normalization_type": None if architecture.norm == "none" else "LN",
        "positional_embedding_type": _POSITION_TYPES.get(architecture.encoding, "standard"),
    }
    return Config(**shared, **derived)
