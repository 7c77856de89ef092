"""The shape of a model, as it is stored."""

from typing import Literal, Self

from pydantic import Field, model_validator

from interp import limits
from interp.errors import InputError
from interp.model.positions import FOURIER_FREQUENCIES, N_GAP_FEATURES
from interp.settings import Count, Settings, Whole
from interp.tasks import Suite

_SMALLER = "Use a smaller model."


class Architecture(Settings):
    """What a model is made of. The defaults are the paper's six-task model.

    docs/variants.md has the formulas, and what each variant changes for an analysis.

    Attributes:
        heads: One head count per layer.
        d_model: The width of the residual stream. Each head count must divide it.
        d_mlp: The width of each MLP. With 0 there are none.
        encoding: How the model knows the order of its input. Under "label" each item carries a
            random label. Under "learnable" and "sinusoidal" it carries its index in the input.
            Under "none", "rope" and "alibi" it carries nothing, and the last two tell attention
            how far apart two tokens are.
        length_scaling: Multiply a query's dot products by log(1 + keys it can see) / log 32, so
            that attention stays sharp on long sequences.
        norm: A layer norm after each sublayer ("post"), before each sublayer and before the
            unembedding ("pre"), or nowhere ("none").
        output_projection: Learn `W_O`. Without it the heads are concatenated.
        label_basis: Give each label weights of its own ("one_hot"), or embed and predict labels
            through fixed sines and cosines of their value ("fourier").
        label_gaps: Add to each attention score a term for the gap between the key's label and the
            query's: relative position encoding over labels. They must ascend.

    Raises:
        InputError: For a value or a combination that cannot be built, or a model too large.

    Examples:
        >>> Architecture(norm="pre", d_mlp=0, encoding="rope").has_labels
        False
    """

    heads: tuple[Count, ...] = Field(default=(1, 4), min_length=1, max_length=limits.LAYERS)
    d_model: Count = Field(default=192, le=limits.WIDTH)
    d_mlp: Whole = Field(default=64, le=limits.WIDTH)
    encoding: Literal["label", "learnable", "sinusoidal", "none", "rope", "alibi"] = "label"
    length_scaling: bool = False
    norm: Literal["post", "pre", "none"] = "post"
    output_projection: bool = False
    label_basis: Literal["one_hot", "fourier"] = "one_hot"
    label_gaps: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for count in self.heads:
            if self.d_model % count:
                raise InputError(
                    f"{count} heads do not divide d_model={self.d_model}. "
                    "Choose a width that is a multiple of every head count."
                )
            if self.encoding == "rope" and self.d_model // count % 2:
                raise InputError(
                    f"RoPE rotates pairs of dimensions, and each of {count} heads would have "
                    f"{self.d_model // count}. Make d_model a multiple of twice every head count."
                )
        if self.label_basis == "fourier" and self.encoding not in ("label", "learnable"):
            raise InputError(
                f"The encoding {self.encoding!r} learns no label embedding, so it cannot have a "
                "Fourier basis. Drop label_basis, or use the encoding 'label'."
            )
        if self.label_gaps and not self.has_labels:
            raise InputError(
                f"Under the encoding {self.encoding!r} items have no labels, so there are no gaps "
                "between them. Drop label_gaps, or use the encoding 'label'."
            )
        limits.check_size("The parameters", self._in_layers, limits.PARAMETERS, _SMALLER)
        return self

    @property
    def has_labels(self) -> bool:
        """Whether items carry a label or an index, which the model reads and predicts."""
        return self.encoding in ("label", "learnable", "sinusoidal")

    @property
    def _in_layers(self) -> int:
        """The parameters between the embeddings and the unembedding."""
        norm = 0 if self.norm == "none" else 2 * self.d_model
        block = (3 + self.output_projection) * self.d_model**2 + norm
        if self.d_mlp:
            block += 2 * self.d_model * self.d_mlp + self.d_mlp + self.d_model + norm
        final_norm = norm if self.norm == "pre" else 0
        gaps = sum(self.heads) * self.d_model * N_GAP_FEATURES if self.label_gaps else 0
        return len(self.heads) * block + final_norm + gaps

    def check_size(self, suite: Suite) -> None:
        """Refuse a model that is too large, before any of it is built.

        Args:
            suite: What the model is for, which decides the size of its embeddings.

        Raises:
            InputError: If the model would have more parameters than the limit.
        """
        vocab = self.fit(suite).vocab
        other_units = vocab.n_units - vocab.n_labels
        label_width = 2 * FOURIER_FREQUENCIES if self.label_basis == "fourier" else vocab.n_labels
        # Each embedding has a bias, and "item" is the one unit without a row.
        embedding_rows = other_units + 1
        if self.encoding in ("label", "learnable"):
            embedding_rows += label_width + 1
        in_unembedding = (self.d_model + 1) * (other_units + label_width)
        size = embedding_rows * self.d_model + self._in_layers + in_unembedding
        limits.check_size("The parameters", size, limits.PARAMETERS, _SMALLER)

    def fit(self, suite: Suite) -> Suite:
        """Give a suite the kind of labels that this encoding reads.

        Args:
            suite: Any suite.

        Returns:
            The suite that a model of this architecture has.

        Raises:
            InputError: If the labels are shuffled, and this encoding has none to shuffle, or
                needs them to ascend.
        """
        if self.label_gaps and suite.labels == "shuffled":
            raise InputError(
                "label_gaps needs ascending labels: a gap between shuffled ones says nothing of "
                "their order. Drop label_gaps, or labels='shuffled'."
            )
        if self.encoding != "label" and suite.labels == "shuffled":
            raise InputError(
                f"The encoding {self.encoding!r} goes by position, so it has no labels to shuffle. "
                "Use encoding='label', or drop labels='shuffled'."
            )
        if self.encoding != "label":
            return suite.replace(labels="index" if self.has_labels else "none")
        return suite.replace(labels="random") if suite.labels in ("index", "none") else suite
