"""How much of a representation's variance each factor explains, in total and per SVD dimension."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp import limits
from interp.analyses.activations import matrices
from interp.analyses.activations.alignment import aligned
from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.activations.tables import columns_of, feature_names, with_origin
from interp.analyses.variance.fit import Codes, FactorFit, Partition, Values
from interp.errors import InputError, check_choice
from interp.seeds import stream


def partition_variance(
    values: Any,
    factors: pd.DataFrame | Iterable[str] | None = None,
    *,
    units: Any = None,
    permutations: int = 10,
    seed: int = 0,
) -> Partition:
    """Variance partitioning (ANOVA) of activations by factors, in total and per SVD dimension.

    Args:
        values: `Activations`, or a [tokens, width] matrix.
        factors: A table with a column for each factor, in the order in which they get credit. It is
            matched to `meta` by its index, and to a bare matrix by its order. For `Activations` it
            may be names of `meta` columns, and defaults to those of the task, the features
            and the label that vary.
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
    clusters, acts = units, None
    if isinstance(values, Activations):
        acts, values = values, values.values
        factors = _factor_table(acts, _varying(acts) if factors is None else factors)
        clusters = _clusters(acts) if clusters is None else clusters
    elif isinstance(values, pd.DataFrame) and isinstance(factors, pd.DataFrame):
        factors = aligned(factors, values, "The table of factors")
    elif isinstance(factors, pd.DataFrame) and _is_reordered(factors):
        raise InputError(
            "The factors' index is out of order, and a bare matrix has no index to match it by. "
            "Pass the Activations, or if the rows are in that order too, reset the index."
        )
    if isinstance(clusters, pd.Series) and isinstance(factors, pd.DataFrame):
        clusters = aligned(clusters.rename(None), factors, "The column of clusters")
    centred = matrices.centred(values)
    variances, basis = _svd(centred)
    partition = FactorFit(centred, factors).partition(
        basis, variances, clusters, permutations, seed
    )
    if acts is None:
        return partition
    return Partition(with_origin(partition.shares, acts), with_origin(partition.dimensions, acts))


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
    table = _factor_table(acts, _features_and_label(acts) if factors is None else factors)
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
        fit = FactorFit(deviations, table[rows])
        task_clusters = None if clusters is None else clusters[rows]
        by_task[task] = fit.partition(
            basis, variances, task_clusters, permutations, seed, offset, weighting
        )
    shares = _with_task_column({task: part.shares for task, part in by_task.items()})
    dimensions = _with_task_column({task: part.dimensions for task, part in by_task.items()})
    return Partition(with_origin(shares, acts), with_origin(dimensions, acts))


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
    current = _features_and_label(acts)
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
        factors: All the factors of the regression. By default this one, with those of
            `partition_variance`, or for activations without a suite, with the task.

    Returns:
        Orthonormal columns, [width, rank]. The rank is at most the factor's levels less one.

    Raises:
        InputError: If the factor is unknown, or has no effect on the activations.
    """
    check_collected(acts)
    if factors is None:
        others = _varying(acts) if acts.suite else _varying(acts, ["task"])
        factors = list(dict.fromkeys([*others, factor]))
    centred = matrices.centred(acts.values)
    fit = FactorFit(centred, _factor_table(acts, factors))
    check_choice("factor", factor, fit.codes)
    effects = fit.effects(factor)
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


def _with_task_column(by_task: dict[Any, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(by_task, names=["task"]).reset_index("task").reset_index(drop=True)


def _features_and_label(acts: Activations) -> list[str]:
    has_labels = acts.suite is not None and acts.suite.labels != "none"
    return [*feature_names(acts, "factors"), *(["label"] if has_labels else [])]


def _varying(acts: Activations, names: list[str] | None = None) -> list[str]:
    """Of these factors, or the default ones. A task token has no features."""
    names = names or ["task", *_features_and_label(acts)]
    return [name for name in names if name in acts.meta and acts.meta[name].nunique() > 1]


def _factor_table(acts: Activations, factors: Any) -> pd.DataFrame:
    if isinstance(factors, pd.DataFrame):
        return aligned(factors, acts.meta, "The table of factors")
    return columns_of(acts.meta, factors)


def _clusters(acts: Activations) -> Codes | None:
    """Of a user's arrays without a group, nothing says which rows are independent."""
    return None if acts.suite is None and acts.group not in acts.meta else acts.units


def _is_reordered(table: pd.DataFrame) -> bool:
    index = table.index
    return index.dtype.kind in "iu" and index.is_unique and not index.is_monotonic_increasing


def _svd(
    centred: Values,
) -> tuple[Float[np.ndarray, " dimension"], Float[np.ndarray, "width dimension"]]:
    """Squared singular values, largest first, and the right singular vectors."""
    variances, basis = np.linalg.eigh(centred.T @ centred)
    return variances[::-1].clip(min=0), basis[:, ::-1]
