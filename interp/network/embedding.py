"""From tokens to the residual stream and back. Each embedding is linear in a token's units."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.network.stock import stock
from interp.tasks.vocabulary import Vocabulary


def linear_init(rng: torch.Generator, fan_in: int, *shape: int) -> nn.Parameter:
    """What `nn.Linear` draws for its weight and bias, from a generator of our own."""
    bound = fan_in**-0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound, generator=rng))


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


@stock()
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


@stock()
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
            self.register_buffer("W_pos", _sinusoids(vocab.n_labels, d_model))
            self.register_buffer("b_pos", torch.zeros(d_model))
        else:
            self.W_pos = linear_init(rng, vocab.n_labels, vocab.n_labels, d_model)
            self.b_pos = linear_init(rng, vocab.n_labels, d_model)

    def by_unit(self) -> Float[Tensor, "unit d_model"]:
        return F.pad(self.W_pos + self.b_pos, (0, 0, *self._other_units))


@stock()
class Unembed(nn.Module):
    def __init__(self, vocab: Vocabulary, d_model: int, rng: torch.Generator) -> None:
        super().__init__()
        self.W_U = linear_init(rng, d_model, d_model, vocab.n_units)
        self.b_U = linear_init(rng, d_model, vocab.n_units)

    def forward(self, resid: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_out"]:
        return F.linear(resid, self.W_U.T, self.b_U)


def _sinusoids(n_positions: int, d_model: int) -> Float[Tensor, "position d_model"]:
    """The fixed table of Vaswani et al. (2017)."""
    dimension = torch.arange(d_model)
    angles = torch.arange(n_positions)[:, None] / 10_000 ** (2 * (dimension // 2) / d_model)
    return torch.where(dimension % 2 == 0, angles.sin(), angles.cos())
