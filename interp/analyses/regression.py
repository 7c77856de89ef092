"""Least squares on categorical factors, from counts of level pairs and each level's sums."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

Codes = Int[np.ndarray, " token"]
ByLevel = Float[np.ndarray, "level width"]


def level_sums(codes: Codes, values: Float[np.ndarray, "token width"]) -> ByLevel:
    indicator = sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))
    return indicator @ values


def coefficients(codes: list[Codes], sums: ByLevel) -> ByLevel:
    """The smallest least-squares solution. `sums` are the factors' `level_sums`, stacked.

    A factor's levels never share a row, so the largest factor is solved by a division. Only the
    others' levels enter a matrix, which keeps one factor with thousands of levels cheap.
    """
    sizes = [int(factor.max()) + 1 for factor in codes]
    largest = int(np.argmax(sizes))
    counts = np.bincount(codes[largest])[:, None]
    others = codes[:largest] + codes[largest + 1 :]
    if not others:
        return sums / counts

    is_largest = np.repeat(np.arange(len(codes)) == largest, sizes)
    crossed = np.hstack([_pair_counts(codes[largest], other) for other in others])
    among_others = np.block(
        [[_pair_counts(first, second) for second in others] for first in others]
    )
    mixes, means = crossed / counts, sums[is_largest] / counts
    eigenvalues, vectors = np.linalg.eigh(among_others - crossed.T @ mixes)
    is_determined = eigenvalues > 1e-11 * len(codes[0])
    determined, free = vectors[:, is_determined], vectors[:, ~is_determined]

    solution = np.empty_like(sums)
    remaining = determined.T @ (sums[~is_largest] - crossed.T @ means)
    solution[~is_largest] = determined @ (remaining / eigenvalues[is_determined, None])
    solution[is_largest] = means - mixes @ solution[~is_largest]

    # Factors that overlap leave some coefficients free. The smallest solution favours no factor.
    slack = np.empty((len(sums), free.shape[1]))
    slack[~is_largest], slack[is_largest] = free, -mixes @ free
    slack = np.linalg.qr(slack).Q
    return solution - slack @ (slack.T @ solution)


def _pair_counts(first: Codes, second: Codes) -> Float[np.ndarray, "first second"]:
    shape = (first.max() + 1, second.max() + 1)
    counts = np.bincount(first * shape[1] + second, minlength=np.prod(shape))
    return counts.reshape(shape).astype(float)
