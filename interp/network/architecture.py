"""The shape of a model, as it is stored."""

from typing import Literal, Self

from pydantic import Field, model_validator

from interp import limits
from interp.errors import InputError
from interp.settings import Count, Settings
from interp.tasks import Suite

_SMALLER = "Use a smaller model."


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
        limits.check_size("The parameters", self._in_blocks, limits.PARAMETERS, _SMALLER)
        return self

    @property
    def _in_blocks(self) -> int:
        attention, norms = 3 * self.d_model**2, 4 * self.d_model
        mlp = 2 * self.d_model * self.d_mlp + self.d_mlp + self.d_model
        return len(self.heads) * (attention + mlp + norms)

    def check_size(self, suite: Suite) -> None:
        """Refuse a model that is too large, before any of it is built.

        Args:
            suite: What the model is for, which decides the size of its embeddings.

        Raises:
            InputError: If the model would have more parameters than the limit.
        """
        vocab = suite.vocab
        # Each of the three embeddings has a bias, and "item" is the one unit without a row.
        rows = vocab.n_units + 2
        if self.encoding == "sinusoidal":
            rows -= vocab.n_labels + 1
        size = rows * self.d_model + self._in_blocks + (self.d_model + 1) * vocab.n_units
        limits.check_size("The parameters", size, limits.PARAMETERS, _SMALLER)

    def fit(self, suite: Suite) -> Suite:
        """`suite`, with the kind of labels that this encoding reads."""
        if self.encoding != "label":
            return suite.replace(labels="index")
        return suite.replace(labels="random") if suite.labels == "index" else suite
