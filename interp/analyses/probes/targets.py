"""What a probe decodes: classes or numbers, in one column or several."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from interp.analyses.activations.alignment import aligned
from interp.analyses.activations.tables import columns_of
from interp.errors import InputError

Target = str | Sequence[str] | Callable[[pd.DataFrame], Any]


def target_name(target: Target) -> str:
    if isinstance(target, list | tuple):
        return " + ".join(map(str, target))
    return getattr(target, "__name__", str(target))


def target_table(target: Target, meta: pd.DataFrame, is_kind_given: bool) -> pd.DataFrame:
    """A column for each of the target's outputs, with the lines of `meta`.

    pandas turns whole numbers into floats beside a NaN. Unless an estimator has given their kind,
    that must not make quantities of classes.
    """
    names = target if isinstance(target, list | tuple) else [target]
    if all(isinstance(name, str) for name in names):
        table = columns_of(meta, list(map(str, names)))
        if _may_have_been_whole(table) and not is_kind_given:
            raise InputError(
                f"Target {target_name(target)!r} holds whole numbers as floats, beside NaN. Make "
                'it classes with astype("Int64"), or pass a regressor as estimator=.'
            )
        return table
    if not callable(target):
        raise InputError(
            "A target is the name of a column of meta, a list of names, or a function of meta."
        )
    table = _computed(target, meta)
    if _may_have_been_whole(table):
        with suppress(Exception):  # a user's function, which may need every line
            without_nan = _computed(target, meta[table.notna().all(axis=1).to_numpy()])
            if all(map(pd.api.types.is_integer_dtype, without_nan.dtypes)):
                return table.astype("Int64")
    return table


def _may_have_been_whole(table: pd.DataFrame) -> bool:
    floats = table.select_dtypes("floating").to_numpy(float, na_value=np.nan)
    is_nan = np.isnan(floats)
    return bool(is_nan.any() and not is_nan.all() and (floats[~is_nan] % 1 == 0).all())


def _computed(target: Callable[[pd.DataFrame], Any], meta: pd.DataFrame) -> pd.DataFrame:
    values = target(meta.copy())
    name = target_name(target)
    shape = np.shape(values)
    if len(shape) not in (1, 2) or shape[0] != len(meta) or 0 in shape:
        if isinstance(values, tuple | bool):
            remedy = 'Read columns as meta["shape"], not as meta.shape.'
        else:
            remedy = "Build it from the meta that it is given."
        raise InputError(
            f"Target {name!r} must give one value per line of meta, or one row of values: "
            f"{len(meta)} in all, not shape {shape}. {remedy}"
        )
    if isinstance(values, pd.Series | pd.DataFrame):
        # Without its columns' names, as a function of a column is not that column.
        table = pd.DataFrame(values)
        return aligned(table.set_axis(range(table.shape[1]), axis=1), meta, f"Target {name!r}")
    has_type = isinstance(values, list | pd.api.extensions.ExtensionArray | pd.Index)
    return pd.DataFrame(values if has_type else np.asarray(values)).set_axis(meta.index)


def holds_quantities(table: pd.DataFrame, name: str) -> bool:
    """Floats are quantities. Everything else, categories of floats too, is a set of classes."""
    is_float = [
        pd.api.types.infer_dtype(column) in ("floating", "mixed-integer-float")
        for _, column in table.items()
    ]
    if any(is_float) and not all(is_float):
        raise InputError(
            f"Target {name!r} mixes floats with classes. Probe them apart, or use astype(float)."
        )
    return all(is_float)


def as_numbers(table: pd.DataFrame, name: str) -> np.ndarray:
    """[token], or [token, output] for several outputs."""
    try:
        numbers = table.to_numpy(dtype=float)
    except (TypeError, ValueError):
        raise InputError(
            f"Target {name!r} is not numeric, so it cannot be regressed. Use a classifier."
        ) from None
    if not np.isfinite(numbers).all():
        raise InputError(f"Target {name!r} holds infinity. Set it to NaN to leave those rows out.")
    return numbers[:, 0] if table.shape[1] == 1 else numbers


def sorted_classes(column: pd.Series) -> np.ndarray:
    """In scikit-learn's order."""
    labels = pd.factorize(column.to_numpy(dtype=object), sort=True)[1]
    is_uniform = pd.api.types.infer_dtype(labels) in ("string", "integer", "boolean", "floating")
    return np.array(labels.tolist()) if is_uniform else labels
