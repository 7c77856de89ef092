"""Fixed functions of positions or labels: sinusoids, Fourier waves, RoPE, ALiBi and gaps."""

import math
from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.tasks import NA

_HARMONICS, _SLOW_WAVES = 16, 3
FOURIER_FREQUENCIES = _SLOW_WAVES + _HARMONICS
_BASE = 10_000
N_GAP_FEATURES = 7
_GAP_UNIT = 64


def sinusoids(n_positions: int, d_model: int) -> Float[Tensor, "position d_model"]:
    """The fixed table of Vaswani et al. (2017)."""
    dimension = torch.arange(d_model)
    angles = torch.arange(n_positions)[:, None] / _BASE ** (2 * (dimension // 2) / d_model)
    return torch.where(dimension % 2 == 0, angles.sin(), angles.cos())


def fourier_basis(n_labels: int) -> Float[Tensor, "label wave"]:
    """Sines, then cosines, of a few slow waves and of evenly spaced odd harmonics.

    To find the nearest later label, a head needs a score with a sharp step at a difference of zero.
    Odd harmonics sum to an exact square wave, where geometrically spaced ones leave ripples. The
    slow waves tell its periods apart, and the slowest makes half a turn over all labels.
    """
    fundamental = math.pi / (2 * _HARMONICS)
    harmonics = fundamental * torch.arange(1, 2 * _HARMONICS, 2, dtype=torch.float64)
    ends = math.log10(math.pi / n_labels), math.log10(2 * fundamental)
    slow = torch.logspace(*ends, _SLOW_WAVES + 1, dtype=torch.float64)[:-1]
    frequencies = torch.cat([slow, harmonics])
    angles = torch.arange(n_labels)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1).to(torch.get_default_dtype())


def rotated(
    x: Float[Tensor, "*shape head d_head"], positions: Int[Tensor, "*#shape"], rotary_dim: int
) -> Float[Tensor, "*shape head d_head"]:
    """RoPE (Su et al., 2021), pairing dimension i with i + rotary_dim / 2 as GPT-NeoX does."""
    half = rotary_dim // 2
    # A narrow type cannot tell large angles apart.
    pairs = torch.arange(half, device=x.device, dtype=torch.promote_types(x.dtype, torch.float32))
    angles = positions[..., None, None] / _BASE ** (pairs / half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second, rest = x.split([half, half, x.shape[-1] - rotary_dim], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def alibi_slopes(n_heads: int) -> tuple[float, ...]:
    """What each head's score loses for a step of distance (Press et al., 2022)."""
    return tuple(2 ** (-8 * (head + 1) / n_heads) for head in range(n_heads))


def gap_scores(
    weights: Float[Tensor, "batch query head feature"],
    query_labels: Int[Tensor, "batch query"],
    key_labels: Int[Tensor, "batch key"],
) -> Float[Tensor, "batch head query key"]:
    """Relative position encoding (Shaw et al., 2018), over labels in place of positions.

    A query that is no item comes before every label, at NA = -1. Such a key gets no term.
    """
    # A narrow type cannot tell large gaps apart.
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    gaps = (key_labels[:, None, :] - query_labels[:, :, None]).to(weights.dtype)
    is_item = (key_labels != NA)[:, None, :]
    by_feature = weights.permute(3, 0, 2, 1)[..., None]
    scores = weights.new_zeros(*by_feature.shape[1:-1], key_labels.shape[1])
    for weight, feature in zip(by_feature, _gap_features(gaps), strict=True):
        scores.addcmul_(weight, (feature * is_item).to(scores.dtype)[:, None])
    return scores


def _gap_features(gaps: Float[Tensor, "*shape"]) -> Iterator[Tensor]:
    """One at a time, so that no table of every feature for every pair of tokens is made."""
    is_later, is_earlier = gaps > 0, gaps < 0
    yield from (is_later, is_earlier, gaps == 0)
    for distance in (gaps.abs().clamp(min=1).log(), gaps.abs() / _GAP_UNIT):
        yield distance * is_later
        yield distance * is_earlier
