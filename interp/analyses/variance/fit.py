"""The regression behind a variance partition.

A regression on categories needs only the counts of level pairs and each level's summed
activations. So the rows are read once, and every fit is on small matrices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse

from interp import limits
from interp.errors import InputError
from interp.seeds import stream

Codes = Int[np.ndarray, " token"]
ByLevel = Float[np.ndarray, "level width"]
Values = Float[np.ndarray, "token width"]
_MOST_LEVELS = 10_000


@dataclass(frozen=True, eq=False)
class Partition:
    """Shares of variance, from 0 to 1. Split by task, both tables have a `task` column.

    Attributes:
        shares: A line per `factor`. `sequential` is what it adds to the factors before it, `unique`
            what it adds to all the others, and `chance` its sequential share when it is shuffled.
            The line "shared" holds what the unique shares leave of the explained variance.
        dimensions: Each factor's sequential `share`, split over the SVD's dimensions, largest
            first.
    """

    shares: pd.DataFrame
    dimensions: pd.DataFrame

    @property
    def total(self) -> pd.Series | pd.DataFrame:
        """Sequential shares by factor, and "residual". Split by task, a line per task."""
        shares = self.shares[self.shares["factor"] != "shared"]
        if "task" not in shares:
            return shares.set_index("factor")["sequential"].rename("share")
        return shares.pivot_table("sequential", "task", "factor", sort=False)


class FactorFit:
    """Least squares of centred values on any of some categorical factors."""

    def __init__(self, centred: Values, factors: Any) -> None:
        self.centred, self.codes = centred, _encode_factors(factors, len(centred))
        self.sums = {name: level_sums(factor, centred) for name, factor in self.codes.items()}

    def explained(
        self, names: Sequence[str], basis: np.ndarray, shuffled: Codes | None = None
    ) -> Float[np.ndarray, " dimension"]:
        """Sums of squares along each vector of `basis`. `shuffled` replaces the last factor."""
        if not names:
            return np.zeros(basis.shape[1])
        codes = [self.codes[name] for name in names]
        sums = [self.sums[name] for name in names]
        if shuffled is not None:
            codes[-1], sums[-1] = shuffled, level_sums(shuffled, self.centred)
        projected = np.concatenate(sums) @ basis
        return (projected * coefficients(codes, projected)).sum(axis=0)

    def effects(self, factor: str) -> Float[np.ndarray, "level width"]:
        """What each level of one factor adds, in the fit on all of them."""
        names = [factor, *(name for name in self.codes if name != factor)]
        codes = [self.codes[name] for name in names]
        sums = np.concatenate([self.sums[name] for name in names])
        return coefficients(codes, sums)[: len(self.sums[factor])]

    def partition(
        self,
        basis: Float[np.ndarray, "width dimension"],
        variances: Float[np.ndarray, " dimension"],
        clusters: Any,
        permutations: int,
        seed: int,
        offset: Float[np.ndarray, " dimension"] | None = None,
        weighting: str = "centred",
    ) -> Partition:
        """`variances` are about the values' own mean, and `offset` is what that mean adds."""
        names = list(self.codes)
        whole = variances if offset is None else variances + offset
        weights = _dimension_weights(whole, variances, weighting)
        # By dimension, what the first 0, 1, 2, ... factors explain.
        nested = [self.explained(names[:count], basis) * weights for count in range(len(names) + 1)]
        sequential = dict(zip(names, np.diff(nested, axis=0).clip(min=0), strict=True))
        by_all = nested[-1].sum()

        unique, chance = {}, {}
        for index, name in enumerate(names):
            by_others = self.explained([other for other in names if other != name], basis) @ weights
            unique[name] = max(by_all - by_others, 0.0)
            rng = stream(seed, "chance", index)
            shuffles = _shuffles(self.codes[name], clusters, permutations, rng)
            so_far = names[: index + 1]
            by_chance = [self.explained(so_far, basis, shuffled) @ weights for shuffled in shuffles]
            chance[name] = np.mean(by_chance) - nested[index].sum() if by_chance else np.nan
        unique["shared"] = by_all - sum(unique.values())

        if offset is not None and weighting == "centred":
            sequential = {"task": offset * weights} | sequential
            unique["task"] = sequential["task"].sum()
        sequential["residual"] = (whole / whole.sum() - sum(sequential.values())).clip(min=0)
        unique["residual"] = sequential["residual"].sum()
        return _as_tables(sequential, unique, chance)


def _dimension_weights(
    whole: Float[np.ndarray, " dimension"],
    variances: Float[np.ndarray, " dimension"],
    weighting: str,
) -> Float[np.ndarray, " dimension"]:
    """What turns a sum of squares along each dimension into a share of the whole."""
    weights = np.full(len(whole), 1 / whole.sum())
    if weighting == "paper":
        # A dimension with no variance inside the task has no factor to credit.
        varies = variances > 1e-12 * variances.max()
        weights *= np.divide(whole, variances, out=np.zeros_like(whole), where=varies)
    return weights


def _as_tables(
    sequential: dict[str, np.ndarray], unique: dict[str, Any], chance: dict[str, Any]
) -> Partition:
    by_dimension = pd.DataFrame(sequential).rename_axis(index="dimension", columns="factor")
    columns = {"sequential": by_dimension.sum(), "unique": unique, "chance": chance}
    shares = pd.DataFrame(columns, index=pd.Index([*sequential, "shared"], name="factor"))
    dimensions = by_dimension.melt(value_name="share", ignore_index=False)
    return Partition(shares.reset_index(), dimensions.reset_index())


def _encode_factors(factors: Any, n_rows: int) -> dict[str, Codes]:
    if not isinstance(factors, pd.DataFrame) or len(factors) != n_rows or factors.columns.empty:
        raise InputError(
            f"Pass the factors as a DataFrame with {n_rows} lines, one per activation."
        )
    if factors.columns.has_duplicates or {"residual", "shared"} & set(factors.columns):
        raise InputError("Give each factor its own name, other than 'residual' and 'shared'.")
    codes = {name: pd.factorize(factors[name], sort=True)[0] for name in factors}
    for name, factor in codes.items():
        if factor.min() < 0:
            raise InputError(
                f"Factor {name!r} is NA in {(factor < 0).sum()} rows. "
                "Select by role first, or drop those rows."
            )
        if factor.max() == 0:
            raise InputError(
                f"Factor {name!r} has one level here, so it explains nothing. Drop it."
            )
        if factor.max() + 1 == n_rows:
            raise InputError(
                f"Factor {name!r} has a level per row. Factors are categories: bin it."
            )
    levels = sum(int(factor.max()) + 1 for factor in codes.values())
    limits.check_size("The factors' levels", levels, _MOST_LEVELS, "Use coarser factors.")
    return codes


def _shuffles(codes: Codes, clusters: Any, count: int, rng: np.random.Generator) -> list[Codes]:
    """The factor, with its values dealt again to the (cluster, level) cells that hold them."""
    if clusters is None or limits.check_whole("permutations", count, least=0) == 0:
        return []
    if len(clusters) != len(codes):
        raise InputError(
            f"Pass units= one cluster per activation: {len(codes)}, not {len(clusters)}."
        )
    n_levels = codes.max() + 1
    cluster_codes, _ = pd.factorize(np.asarray(clusters), use_na_sentinel=False)
    cell_of_row, cells = pd.factorize(cluster_codes * n_levels + codes)
    level_of_cell = cells % n_levels
    return [rng.permutation(level_of_cell)[cell_of_row] for _ in range(count)]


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
