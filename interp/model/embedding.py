"""From tokens to the residual stream and back. Each embedding is linear in a token's units."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.model.blueprint import built_in
from interp.model.parameters import linear_init, read_only
from interp.model.positions import fourier_basis, sinusoids
from interp.tasks.vocabulary import Vocabulary


@built_in()
class _ByUnit(nn.Module):
    """An embedding that is the sum of a row for each of the token's units."""

    def __init__(self, vocab: Vocabulary) -> None:
        super().__init__()
        self.vocab = vocab

    def forward(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        rows = self.by_unit()
        return self.vocab.multi_hot(tokens).to(rows) @ rows

    def by_unit(self) -> Float[Tensor, "unit d_model"]:
        raise NotImplementedError


@built_in()
class Embed(_ByUnit):
    """One linear map for an item's features, and one for task tokens and EOS."""

    def __init__(self, vocab: Vocabulary, d_model: int, rng: torch.Generator) -> None:
        super().__init__(vocab)
        n_values, n_special = vocab.fields["label"].start, vocab.item_kind
        self.W_item = linear_init(rng, n_values, n_values, d_model)
        self.b_item = linear_init(rng, n_values, d_model)
        self.W_task = linear_init(rng, n_special, n_special, d_model)
        self.b_task = linear_init(rng, n_special, d_model)

    def by_unit(self) -> Float[Tensor, "unit d_model"]:
        labels = self.W_item.new_zeros(self.vocab.n_labels, len(self.b_item))
        return torch.cat([self.W_item, labels, self.W_task + self.b_task, self.b_item[None]])


@built_in()
class PosEmbed(_ByUnit):
    """The label or position part of an item's embedding."""

    W_pos: Tensor
    b_pos: Tensor

    def __init__(
        self, vocab: Vocabulary, d_model: int, rng: torch.Generator, sinusoidal: bool
    ) -> None:
        super().__init__(vocab)
        self._other_units = (vocab.fields["label"].start, vocab.field_sizes["kind"])
        if sinusoidal:
            self.register_buffer("W_pos", sinusoids(vocab.n_labels, d_model))
            self.register_buffer("b_pos", torch.zeros(d_model))
        else:
            self.W_pos = linear_init(rng, vocab.n_labels, vocab.n_labels, d_model)
            self.b_pos = linear_init(rng, vocab.n_labels, d_model)

    def by_unit(self) -> Float[Tensor, "unit d_model"]:
        return F.pad(self.W_pos + self.b_pos, (0, 0, *self._other_units))


@built_in()
class FourierPosEmbed(_ByUnit):
    """A label's embedding is a learned map of its row of a fixed `basis`."""

    basis: Tensor

    def __init__(self, vocab: Vocabulary, d_model: int, rng: torch.Generator) -> None:
        super().__init__(vocab)
        self._other_units = (vocab.fields["label"].start, vocab.field_sizes["kind"])
        self.register_buffer("basis", fourier_basis(vocab.n_labels))
        n_waves = self.basis.shape[1]
        self.W_waves = linear_init(rng, n_waves, n_waves, d_model)
        self.b_pos = linear_init(rng, n_waves, d_model)

    @property
    def W_pos(self) -> Float[Tensor, "label d_model"]:
        return read_only(self.basis @ self.W_waves)

    def by_unit(self) -> Float[Tensor, "unit d_model"]:
        return F.pad(self.W_pos + self.b_pos, (0, 0, *self._other_units))


@built_in()
class Unembed(nn.Module):
    def __init__(self, vocab: Vocabulary, d_model: int, rng: torch.Generator) -> None:
        super().__init__()
        self.W_U = linear_init(rng, d_model, d_model, vocab.n_units)
        self.b_U = linear_init(rng, d_model, vocab.n_units)

    def forward(self, resid: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_out"]:
        return F.linear(resid, self.W_U.T, self.b_U)


@built_in()
class FourierUnembed(nn.Module):
    """Where `Unembed` has a column for each label, this has one for each wave of a fixed basis."""

    basis: Tensor

    def __init__(self, vocab: Vocabulary, d_model: int, rng: torch.Generator) -> None:
        super().__init__()
        self.register_buffer("basis", fourier_basis(vocab.n_labels))
        self._sizes = [vocab.fields["label"].start, self.basis.shape[1], vocab.field_sizes["kind"]]
        self.W_read = linear_init(rng, d_model, d_model, sum(self._sizes))
        self.b_read = linear_init(rng, d_model, sum(self._sizes))

    def forward(self, resid: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_out"]:
        return self._by_unit(F.linear(resid, self.W_read.T, self.b_read))

    @property
    def W_U(self) -> Float[Tensor, "d_model d_out"]:
        return read_only(self._by_unit(self.W_read))

    @property
    def b_U(self) -> Float[Tensor, " d_out"]:
        return read_only(self._by_unit(self.b_read))

    def _by_unit(self, read: Float[Tensor, "*shape column"]) -> Float[Tensor, "*shape d_out"]:
        features, waves, kinds = read.split(self._sizes, dim=-1)
        return torch.cat([features, waves @ self.basis.T, kinds], dim=-1)
