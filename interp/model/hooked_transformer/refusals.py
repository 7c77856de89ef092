"""HookedTransformer's names that do not apply to this model. Each says why."""

from typing import Any, NoReturn

from transformer_lens.HookedRootModule import HookedRootModule

from interp.errors import InputError
from interp.model.config import NO_MLPS
from interp.model.layers import Block

_NO_FOLDING = (
    "For a pre-norm model, call process_weights_. Under post-norm a norm's output is the stream "
    "itself, so nothing can be folded or centred: the cache's stacks carry each component instead."
)
_NO_LENS = (
    "TransformerLens's lenses take each logit for a token, and here a token has one in each field. "
    "Use interp.logit_lens, or model.unembed(cache.accumulated_resid(apply_ln=True))."
)
_NO_PROCESSING = "Weights are used as they were trained. Call load_state_dict, or interp.load."
_NO_TOKENIZER = "model.suite defines the tokens. See to_tokens and suite.parse."
_NO_DATASET = "Sequences are drawn, not read. Call model.suite.sample."
_NO_HUB = "Call interp.load with a shipped model's name or a run folder."

_ATTRIBUTES = {
    "ln_final": "There is no final norm: the unembedding reads the last block's hook_resid_post.",
    "hook_tokens": "Tokens are not hooked. Change them before the call, or hook hook_embed.",
    "dataset": _NO_DATASET,
}
_METHODS = {
    "from_pretrained": _NO_HUB,
    "from_pretrained_no_processing": _NO_HUB,
    "init_weights": "Build interp.Transformer(suite, architecture, seed) for new weights.",
    "fold_layer_norm": _NO_FOLDING,
    "load_and_process_state_dict": _NO_PROCESSING,
    "fill_missing_keys": "Call load_state_dict with strict=False.",
    "center_writing_weights": _NO_FOLDING,
    "center_unembed": "Each field has its own softmax. Centre suite.split_logits's parts.",
    "fold_value_biases": "Attention has no biases.",
    "refactor_factored_attn_matrices": "Take model.QK.svd() or OV.svd().",
    "set_tokenizer": _NO_TOKENIZER,
    "load_sample_training_dataset": _NO_DATASET,
    "sample_datapoint": _NO_DATASET,
    "generate_stream": "Answers are short. Call generate.",
    "get_pos_offset": "There is no past_kv_cache, so positions have no offset.",
    "get_residual": "The embeddings need the tokens. Call input_to_embed.",
}
_OF_MLPS = ("W_in", "b_in", "W_out", "b_out")
_OF_LABELS = ("pos_embed", "hook_pos_embed", "W_pos", "W_E_pos")


class MissingPartError(InputError, AttributeError):
    """Something asked for a part that this model's architecture lacks."""


def refusing(message: str) -> staticmethod:
    """Stands in for a method, on a class or on its objects."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    return staticmethod(refuse)


class RefusalsMixin(HookedRootModule):
    """Says why an attribute or a method of HookedTransformer is missing."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            reason = self._why_absent(name)
            if reason is None:
                raise
        raise MissingPartError(f"{name} does not apply to this model. {reason}")

    def _why_absent(self, name: str) -> str | None:
        if name in _OF_MLPS and self.cfg.attn_only:
            return NO_MLPS
        if name in _OF_LABELS and not self.architecture.has_labels:
            encoding = self.architecture.encoding
            return f"Under the encoding {encoding!r} it has no label or position embedding."
        return _ATTRIBUTES.get(name)


def _refuse_lens(block: Block) -> NoReturn:
    raise InputError(_NO_LENS)


for _name, _reason in _METHODS.items():
    setattr(RefusalsMixin, _name, refusing(f"{_name} does not apply to this model. {_reason}"))
# TransformerLens's lenses ask each block for this before they run.
Block.hook_out_is_single_residual_stream = property(_refuse_lens)  # type: ignore[attr-defined]
