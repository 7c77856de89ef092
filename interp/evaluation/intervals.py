"""95% intervals for a mean over sequences, which hold up when errors are rare and skewed."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from interp.limits import check_whole
from interp.seeds import stream

RESAMPLES = 1_000
Bounds = tuple[float, float]
SHARE: Bounds = (0.0, 1.0)
UNBOUNDED: Bounds = (-np.inf, np.inf)

_TAIL = 0.025
_DRAWS_AT_ONCE = 2_000_000
# Set by simulation on log-probabilities. examples/interval_coverage.py checks it on other samples.
_FEW_SEQUENCES = 16

BySequence = Float[np.ndarray, "sequence metric"]


def means_with_intervals(
    sums: BySequence,
    counts: BySequence,
    bounds: Sequence[Bounds],
    seed: int,
    resamples: int = RESAMPLES,
) -> Float[np.ndarray, "metric 3"]:
    """Each metric's total sum over its total count, and the low and high end of its interval.

    `bounds` are the least and the most that each metric can be. One sequence gives no interval.
    """
    check_whole("resamples", resamples)
    with np.errstate(invalid="ignore", divide="ignore"):
        means = sums.sum(axis=0) / counts.sum(axis=0)
        residuals = sums - means * counts
        errors = np.sqrt((residuals**2).sum(axis=0)) / counts.sum(axis=0)
        pivots = _resampled_pivots(residuals, counts, errors, seed, resamples)

    results = np.full((len(means), 3), np.nan)
    results[:, 0] = means
    for index, (mean, (least, most)) in enumerate(zip(means, bounds, strict=True)):
        is_counted = counts[:, index] > 0
        weights = counts[is_counted, index]
        scores = sums[is_counted, index] / weights
        if len(scores) < 2 or not np.isfinite(mean):
            continue
        span = most - least
        if np.isfinite(span) and ((scores == least) | (scores == most)).all():
            results[index, 1:] = least + span * _all_or_nothing((mean - least) / span, weights)
            continue
        ends = mean - errors[index] * _pivot_range(pivots[:, index], len(scores))
        # Resampling shows only what the sample holds, so the ends also allow for what it missed.
        if np.isfinite(span):
            reach = mean + _unseen_share(scores) * (np.array([least, most]) - mean)
        else:
            reach = mean + _unseen_tail(residuals[is_counted, index] / weights.mean())
        candidates = np.append(ends, reach)
        results[index, 1:] = max(candidates.min(), least), min(candidates.max(), most)
    return results


def _all_or_nothing(
    share: float, weights: Float[np.ndarray, " sequence"]
) -> Float[np.ndarray, "2"]:
    """Clopper and Pearson's interval. Sequences of unequal weight count as fewer (Kish)."""
    from scipy.special import betaincinv  # slow to import, and training needs none of it

    trials = weights.sum() ** 2 / (weights**2).sum()
    hits, misses = share * trials, (1 - share) * trials
    low = betaincinv(hits, misses + 1, _TAIL) if hits > 0 else 0.0
    high = betaincinv(hits + 1, misses, 1 - _TAIL) if misses > 0 else 1.0
    return np.array([low, high])


def _unseen_share(scores: Float[np.ndarray, " sequence"]) -> float:
    """The share of sequences that could lie at a bound, though none was sampled.

    If all scores are equal, it is the exact binomial bound. Each score that differs tells more of
    how large an error can be, so it shrinks fast.
    """
    differing = np.count_nonzero(scores != np.median(scores))
    return (1 - _TAIL ** (1 / len(scores))) / (1 + differing) ** 2


def _unseen_tail(deviations: Float[np.ndarray, " sequence"]) -> float:
    """How far a long tail may move the mean. A small sample mostly misses the tail's end.

    This is about 0 for a symmetric sample, and fades faster than the standard error does.
    """
    lopsidedness = deviations.max() + deviations.min()
    return lopsidedness * min(1.0, _FEW_SEQUENCES / len(deviations)) ** 1.5


def _pivot_range(pivots: Float[np.ndarray, " resample"], sequences: int) -> Float[np.ndarray, "2"]:
    """The pivot's upper and lower quantile, and never nearer to 0 than Student's."""
    from scipy.special import stdtrit

    student = stdtrit(sequences - 1, 1 - _TAIL) * np.sqrt(sequences / (sequences - 1))
    finite = pivots[np.isfinite(pivots)]
    lower, upper = np.quantile(finite, [_TAIL, 1 - _TAIL]) if len(finite) else (0.0, 0.0)
    return np.array([max(upper, student), min(lower, -student)])


def _resampled_pivots(
    residuals: BySequence,
    counts: BySequence,
    errors: Float[np.ndarray, " metric"],
    seed: int,
    resamples: int,
) -> Float[np.ndarray, "resample metric"]:
    """The studentised bootstrap: each resample's error of the mean, over its standard error."""
    terms = np.hstack([residuals, counts, residuals**2, residuals * counts, counts**2])
    totals = np.concatenate([times @ terms for times in _times_drawn(len(terms), seed, resamples)])
    residual, count, squares, products, count_squares = np.hsplit(totals, 5)
    shift = residual / count
    variance = (squares - 2 * shift * products + shift**2 * count_squares) / count**2
    # A resample that misses every error has no spread, and would make the interval endless.
    least_variance = errors**2 / (counts > 0).sum(axis=0)
    return shift / np.sqrt(np.maximum(variance, least_variance))


def _times_drawn(sequences: int, seed: int, resamples: int) -> Iterator[np.ndarray]:
    """Blocks of [resample, sequence]: how often each resample holds each sequence."""
    rng = stream(seed, "bootstrap")
    block = max(1, _DRAWS_AT_ONCE // sequences)
    for start in range(0, resamples, block):
        drawn = rng.integers(sequences, size=(min(block, resamples - start), sequences))
        offsets = sequences * np.arange(len(drawn))[:, None]
        yield np.bincount((drawn + offsets).ravel(), minlength=drawn.size).reshape(-1, sequences)
