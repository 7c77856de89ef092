"""PCA of the mean activation of each item."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.decomposition import PCA

from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.activations.matrices import check_values
from interp.analyses.activations.tables import columns_of, with_origin
from interp.errors import InputError
from interp.limits import check_whole


def project(
    acts: Activations, n: int = 3, *, target: str = "current", by: str | Iterable[str] | None = None
) -> pd.DataFrame:
    """Principal components of the mean activation per item and task.

    Args:
        acts: The activations to average.
        n: How many components.
        target: With "next", a token counts as the item that it predicts, and not as its own.
        by: Columns of `meta` to average by, in place of the item. They then are the features.

    Returns:
        A line per mean: its task, its features by name, and `pc1`, `pc2` and so on. `pc1_share` is
        the first component's share of the means' variance.

    Raises:
        InputError: If `by` is needed and missing, or comes with `target="next"`.
    """
    check_collected(acts)
    if target not in ("current", "next"):
        raise InputError(f"The target is 'current' or 'next', not {target!r}.")
    if by is not None and target == "next":
        raise InputError("Choose the points with by= or with target=, and not with both.")

    suite = acts.suite if by is None else None
    if suite is not None:
        names = columns_of(acts.meta, "item" if target == "current" else "next_item")
        names = names.set_axis(["item"], axis=1)
    else:
        names = columns_of(acts.meta, _item_columns(acts, target) if by is None else by)
    means = _mean_activations(acts, names)
    scores, shares = principal_scores(means.to_numpy(dtype=float), n)

    table = means.index.to_frame(index=False)
    if suite is None:
        table = table.astype({name: "category" for name in names if name != "task"})
    else:
        codes = suite.feature_values(table["item"].to_numpy(dtype=int))
        for feature in suite.features:
            table[feature.name] = pd.Categorical.from_codes(codes[feature.name], feature.values)
    for index, share in enumerate(shares):
        table[f"pc{index + 1}"] = scores[:, index]
        table[f"pc{index + 1}_share"] = share
    return with_origin(table, acts)


def principal_scores(
    values: Float[np.ndarray, "row width"], n: int
) -> tuple[Float[np.ndarray, "row component"], Float[np.ndarray, " component"]]:
    check_values(values)
    pca = PCA(min(check_whole("n", n), *values.shape), svd_solver="full")
    return pca.fit_transform(values), pca.explained_variance_ratio_


def _mean_activations(acts: Activations, by: pd.DataFrame) -> pd.DataFrame:
    """A line for each task, if there are tasks, and each combination of the columns of `by`."""
    keys = [acts.meta["task"]] if "task" in acts.meta and "task" not in by else []
    keys += [by[name] for name in by]
    check_values(acts.values)  # the mean would skip a NaN
    values = pd.DataFrame(acts.values, acts.meta.index)
    return values.groupby(keys, sort=False, observed=True).mean()


def _item_columns(acts: Activations, target: str) -> list[str]:
    """Without a suite, the features are the columns that have one value for each item."""
    if target == "next" or acts.item not in acts.meta:
        raise InputError("Say which columns make a point with by=, as in by=['color', 'shape'].")
    plain = acts.meta.select_dtypes(exclude="float").drop(columns="task", errors="ignore")
    items = acts.meta[acts.item]
    features = [
        name
        for name, column in plain.items()
        if 1 < column.nunique() < items.nunique()
        and column.groupby(items, observed=True).nunique().eq(1).all()
        and column.notna().all()
    ]
    return [*features, str(acts.item)]
