"""How much of a representation's variance each factor explains, in total and per SVD dimension.

A regression on categories needs only the counts of level pairs and each level's summed
activations. So the rows are read once, and every fit is on small matrices.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp import limits
from interp.analyses import matrices
from interp.analyses.activations import Activations, check_collected, columns_of, feature_names
from interp.analyses.alignment import aligned
from interp.analyses.regression import Codes, coefficients, level_sums
from interp.errors import InputError, check_choice
from interp.seeds import stream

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


def partition_variance(
    values: Any,
    factors: pd.DataFrame | Iterable[str] | None = None,
    *,
    units: Any = None,
    permutations: int = 10,
    seed: int = 0,
) -> Partition:
    """Split the variance of activations among categorical factors, in total and per SVD dimension.

    Args:
        values: `Activations`, or a [tokens, width] matrix.
        factors: A table with a column for each factor, in the order in which they get credit. It is
            matched to `meta` by its index, and to a bare matrix by its order. For `Activations` it
            may be names of `meta` columns, and defaults to the task (if it varies), the features
            and the label.
        units: Each row's cluster. A cluster's rows are shuffled together to find `chance`.
            `Activations` supply their own. Without any, `chance` is NaN: rows that repeat an item
            would make it far too low.
        permutations: How many shuffles `chance` is the mean of.
        seed: For the shuffles.

    Returns:
        The `Partition`.

    Raises:
        InputError: For constant values or NaN, or for factors that do not match the rows.

    Examples:
        >>> factors = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]})
        >>> values = factors.to_numpy() * [3.0, 1.0]
        >>> partition_variance(values, factors).total.round(2).to_dict()
        {'a': 0.9, 'b': 0.1, 'residual': 0.0}
    """
    clusters = units
    if isinstance(values, Activations):
        acts, values = values, values.values
        factors = _factor_table(acts, factors, _task_if_it_varies(acts))
        clusters = _clusters(acts) if clusters is None else clusters
    elif isinstance(values, pd.DataFrame) and isinstance(factors, pd.DataFrame):
        factors = aligned(factors, values, "The table of factors")
    elif isinstance(factors, pd.DataFrame) and _is_reordered(factors):
        warnings.warn(
            "The factors' index is out of order, and a bare matrix has no index to match it by, so "
            "lines are paired as they stand. Pass the Activations, or reset the index.",
            stacklevel=2,
        )
    if isinstance(clusters, pd.Series) and isinstance(factors, pd.DataFrame):
        clusters = aligned(clusters.rename(None), factors, "The column of clusters")
    centred = matrices.centred(values)
    variances, basis = _svd(centred)
    fit = _Fit(centred, _encode(factors, len(centred)))
    return fit.partition(basis, variances, clusters, permutations, seed)


def partition_by_task(
    acts: Activations,
    factors: Iterable[str] | None = None,
    *,
    weighting: str = "centred",
    permutations: int = 10,
    seed: int = 0,
) -> Partition:
    """Partition variance with one SVD over all tasks, and one regression within each.

    Args:
        acts: Activations whose `meta` has a `task` column.
        factors: Columns of `meta`, in order. By default, the features and the label.
        weighting: A task's shares are of its squared distance from the mean of all tasks. With
            "centred", the offset of its own mean is the share "task". With "paper", that offset is
            spread over the factors, in each dimension in proportion to what they explain there.
        permutations: How many shuffles `chance` is the mean of.
        seed: For the shuffles.

    Returns:
        A `Partition` whose tables have a `task` column.

    Raises:
        InputError: For constant activations, an unknown factor, or rows with no task.
    """
    check_collected(acts)
    check_choice("weighting", weighting, ["centred", "paper"])
    table = _factor_table(acts, factors, [])
    tasks = columns_of(acts.meta, "task")["task"]
    if tasks.isna().any():
        raise InputError("Some rows have no task. Select the others first, or fill it in.")
    centred = matrices.centred(acts.values)
    clusters = _clusters(acts)
    _, basis = _svd(centred)

    by_task = {}
    for task in tasks.unique():
        rows = (tasks == task).to_numpy()
        task_values = centred[rows]
        offset = len(task_values) * (task_values.mean(axis=0) @ basis) ** 2
        deviations = matrices.centred(task_values)
        variances = ((deviations @ basis) ** 2).sum(axis=0)
        fit = _Fit(deviations, _encode(table[rows], len(deviations)))
        task_clusters = None if clusters is None else clusters[rows]
        by_task[task] = fit.partition(
            basis, variances, task_clusters, permutations, seed, offset, weighting
        )
    return Partition(
        shares=_with_task_column({task: part.shares for task, part in by_task.items()}),
        dimensions=_with_task_column({task: part.dimensions for task, part in by_task.items()}),
    )


def partition_current_and_next(acts: Activations, **options: Any) -> dict[str, Partition]:
    """Partition the same tokens by the item that they hold, and by the item that they predict.

    In a long sorted answer the two go together. Two-item sequences pull them apart.

    Args:
        acts: From `collect`. Tokens that hold no item, or predict none, are left out.
        **options: `weighting`, `permutations` and `seed`, as for `partition_by_task`.

    Returns:
        A `Partition` under "current", and one under "next".

    Raises:
        InputError: If the activations have no suite.
    """
    check_collected(acts)
    if acts.suite is None:
        raise InputError("These activations have no suite. Call partition_by_task for each view.")
    current = [*acts.suite.feature_names, *_label(acts)]
    following = [f"next_{name}" for name in current]
    both = acts[columns_of(acts.meta, current + following).notna().all(axis=1)]
    views = {"current": current, "next": following}
    return {view: partition_by_task(both, names, **options) for view, names in views.items()}


def feature_subspace(
    acts: Activations, factor: str, factors: Iterable[str] | None = None
) -> Float[np.ndarray, "width rank"]:
    """The directions in which one factor moves the activations, for `patch` and `project_out`.

    Args:
        acts: The activations to fit.
        factor: A column of `meta`.
        factors: All the factors of the regression. By default those of `partition_variance`, or for
            activations without a suite, the task and this factor.

    Returns:
        Orthonormal columns, [width, rank]. The rank is at most the factor's levels less one.

    Raises:
        InputError: If the factor is unknown, or has no effect on the activations.
    """
    check_collected(acts)
    if factors is None and acts.suite is None:
        factors = [*_task_if_it_varies(acts), factor]
    codes = _encode(_factor_table(acts, factors, _task_if_it_varies(acts)), len(acts))
    check_choice("factor", factor, codes)
    centred = matrices.centred(acts.values)
    effects = _Fit(centred, codes).effects(factor)
    _, sizes, directions = np.linalg.svd(effects - effects.mean(axis=0), full_matrices=False)
    # Against the activations' own size, so that rounding noise never counts as an effect.
    is_effect = sizes > 1e-5 * np.linalg.norm(centred) / np.sqrt(len(centred))
    if not is_effect.any():
        raise InputError(f"{factor!r} has no effect on {acts.site}. Choose another factor or site.")
    return directions[is_effect].T


def random_subspace(
    acts: Activations, rank: int, *, matched: bool = False, seed: int = 0
) -> Float[np.ndarray, "width rank"]:
    """A control for `feature_subspace`.

    Args:
        acts: The activations whose space it lies in.
        rank: How many directions.
        matched: Draw with the activations' covariance. An even draw holds little of their variance,
            which makes it an easy control to beat.
        seed: For the draw.

    Returns:
        Orthonormal columns, [width, rank].

    Raises:
        InputError: If the rank exceeds the width or the number of rows.
    """
    check_collected(acts)
    centred = matrices.centred(acts.values)
    if limits.check_whole("rank", rank) > min(centred.shape):
        raise InputError(f"Rank {rank} is too high for activations of shape {centred.shape}.")
    n_rows, width = centred.shape
    rng = stream(seed, "subspace")
    if matched:  # a random mix of the rows has their covariance
        directions = centred.T @ rng.standard_normal((n_rows, rank))
    else:
        directions = rng.standard_normal((width, rank))
    return np.linalg.qr(directions).Q


class _Fit:
    """Least squares of centred values on any of some categorical factors."""

    def __init__(self, centred: Values, codes: dict[str, Codes]) -> None:
        self.centred, self.codes = centred, codes
        self.sums = {name: level_sums(factor, centred) for name, factor in codes.items()}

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


def _with_task_column(by_task: dict[Any, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(by_task, names=["task"]).reset_index("task").reset_index(drop=True)


def _label(acts: Activations) -> list[str]:
    return [] if acts.suite and acts.suite.labels == "none" else ["label"]


def _factor_table(acts: Activations, factors: Any, first: list[str]) -> pd.DataFrame:
    if isinstance(factors, pd.DataFrame):
        return aligned(factors, acts.meta, "The table of factors")
    if factors is None:
        factors = [*first, *feature_names(acts, "factors"), *_label(acts)]
    return columns_of(acts.meta, factors)


def _clusters(acts: Activations) -> Codes | None:
    """Of a user's arrays without a group, nothing says which rows are independent."""
    return None if acts.suite is None and acts.group not in acts.meta else acts.units


def _is_reordered(table: pd.DataFrame) -> bool:
    index = table.index
    return index.dtype.kind in "iu" and index.is_unique and not index.is_monotonic_increasing


def _task_if_it_varies(acts: Activations) -> list[str]:
    return ["task"] if "task" in acts.meta and acts.meta["task"].nunique() > 1 else []


def _svd(
    centred: Values,
) -> tuple[Float[np.ndarray, " dimension"], Float[np.ndarray, "width dimension"]]:
    """Squared singular values, largest first, and the right singular vectors."""
    variances, basis = np.linalg.eigh(centred.T @ centred)
    return variances[::-1].clip(min=0), basis[:, ::-1]


def _encode(factors: Any, n_rows: int) -> dict[str, Codes]:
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
