"""The shape of a model: as it is stored, and as TransformerLens expects to read it."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from transformer_lens.config import TransformerLensConfig

from interp import limits
from interp.errors import InputError
from interp.settings import Count, Settings
from interp.tasks import Suite


class Architecture(Settings):
    """`heads` has one head count per layer. The defaults are the paper's six-task model.

    With `length_scaling`, which the paper lacks, a query's scores are multiplied by
    log(1 + keys it can see) / log 32, so that attention stays sharp on long sequences.
    """

    heads: tuple[Count, ...] = Field(default=(1, 4), min_length=1, max_length=limits.LAYERS)
    d_model: Count = Field(default=192, le=limits.WIDTH)
    d_mlp: Count = Field(default=64, le=limits.WIDTH)
    encoding: Literal["label", "learnable", "sinusoidal"] = "label"
    length_scaling: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for count in self.heads:
            if self.d_model % count:
                raise InputError(
                    f"{count} heads do not divide d_model={self.d_model}. "
                    "Choose a width that is a multiple of every head count."
                )
        weights = len(self.heads) * self.d_model * (3 * self.d_model + 2 * self.d_mlp)
        limits.check_size("The parameters", weights, limits.PARAMETERS, "Use a smaller model.")
        return self

    def fit(self, suite: Suite) -> Suite:
        """`suite`, with the kind of labels that this encoding reads."""
        return suite.replace(labels="random" if self.encoding == "label" else "index")


@dataclass(repr=False)
class Config(TransformerLensConfig):
    """`model.cfg`. `n_heads` and `d_head` describe the layer with the most heads."""

    heads: tuple[int, ...] = ()
    d_vocab_out: int = -1
    attention_dir: str = "causal"
    model_name: str = "custom"
    use_attn_in: bool = False
    use_hook_mlp_in: bool = False


def make_config(suite: Suite, architecture: Architecture) -> Config:
    fields: dict[str, Any] = {
        "d_model": architecture.d_model,
        "d_mlp": architecture.d_mlp,
        "d_head": architecture.d_model // max(architecture.heads),
        "n_heads": max(architecture.heads),
        "n_layers": len(architecture.heads),
        "n_ctx": 2 * (suite.max_length + 1 + suite.task_tokens),
        "d_vocab": suite.vocab.size,
        "device": "cpu",
        "default_prepend_bos": False,
    }
    return Config(heads=architecture.heads, d_vocab_out=suite.vocab.n_units, **fields)
