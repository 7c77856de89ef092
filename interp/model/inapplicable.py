"""HookedTransformer's names that do not apply to this model. Each says why."""

from typing import Any, NoReturn

from interp.errors import InputError
from interp.network.config import NO_MLPS
from interp.network.network import Network

_NO_FOLDING = (
    "For a pre-norm model, call process_weights_. Under post-norm a norm's output is the stream "
    "itself, so nothing can be folded or centred: the cache's stacks carry each component instead."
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
_OF_MLPS = ("W_in", "b_in", "W_out", "b_out")
_OF_LABELS = ("pos_embed", "hook_pos_embed", "W_pos", "W_E_pos")


class MissingPartError(InputError, AttributeError):
    """Something asked for a part that this model's architecture lacks."""


class _Refusal:
    """Stands in for a method, on the class or on a model."""

    def __init__(self, reason: str) -> None:
        self.__doc__ = reason

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{self._name} does not apply to this model. {self.__doc__}")


class Inapplicable(Network):
    from_pretrained = _Refusal(_NO_HUB)
    from_pretrained_no_processing = _Refusal(_NO_HUB)
    init_weights = _Refusal("Build interp.Transformer(suite, architecture, seed) for new weights.")

    fold_layer_norm = _Refusal(_NO_FOLDING)
    load_and_process_state_dict = _Refusal(_NO_PROCESSING)
    fill_missing_keys = _Refusal("Call load_state_dict with strict=False.")
    center_writing_weights = _Refusal(_NO_FOLDING)
    center_unembed = _Refusal("Each field has its own softmax. Centre suite.split_logits's parts.")
    fold_value_biases = _Refusal("Attention has no biases.")
    refactor_factored_attn_matrices = _Refusal("Take model.QK.svd() or OV.svd().")

    set_tokenizer = _Refusal(_NO_TOKENIZER)
    load_sample_training_dataset = _Refusal(_NO_DATASET)
    sample_datapoint = _Refusal(_NO_DATASET)
    generate_stream = _Refusal("Answers are short. Call generate.")
    get_pos_offset = _Refusal("There is no past_kv_cache, so positions have no offset.")
    get_residual = _Refusal("The embeddings need the tokens. Call input_to_embed.")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if (reason := self._why_absent(name)) is None:
                raise
        raise MissingPartError(f"{name} does not apply to this model. {reason}")

    def _why_absent(self, name: str) -> str | None:
        if name in _OF_MLPS and self.cfg.attn_only:
            return NO_MLPS
        if name in _OF_LABELS and not self.architecture.has_labels:
            encoding = self.architecture.encoding
            return f"Under the encoding {encoding!r} it has no label or position embedding."
        return _ATTRIBUTES.get(name)
