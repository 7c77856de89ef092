"""Turn what a user passes as activations into a matrix, and refuse what cannot be analysed."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.analyses.activations.alignment import aligned
from interp.errors import InputError, check_type
from interp.model.running.capture import widened

Matrix = Float[np.ndarray, "token width"]


def as_matrix(values: Any, what: str = "The activations") -> Matrix:
    """An array, a tensor or a table as finite floats, of 32 bits or more."""
    if isinstance(values, Tensor):
        values = widened(values.detach().cpu())
    try:
        matrix = np.asarray(values)
        if matrix.dtype.kind not in "biufO":
            raise TypeError(f"they are {matrix.dtype}")
        if matrix.dtype not in (np.float32, np.float64):
            matrix = matrix.astype(np.float32 if matrix.itemsize < 4 else np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be a dense array of real numbers: {error}.") from None
    if matrix.ndim != 2 or matrix.size == 0:
        raise InputError(
            f"{what} must have shape [tokens, width], not {matrix.shape}. Select or flatten the "
            "other axes, with a row for each line of the table."
        )
    if not (np.isfinite(matrix.max()) and np.isfinite(matrix.min())):
        raise InputError(f"{what} hold NaN or infinity. Check the model and its hooks.")
    return matrix


def matrix_for(values: Any, meta: pd.DataFrame, what: str) -> Matrix:
    """`as_matrix`, with a row for each line of `meta`. A table of values goes by its index."""
    check_type(meta, pd.DataFrame, "meta as a DataFrame, with a line for each activation")
    if meta.columns.has_duplicates or not all(isinstance(name, str) for name in meta.columns):
        raise InputError("Give each column of meta its own name, as text.")
    is_table = isinstance(values, pd.DataFrame)
    matrix = as_matrix(aligned(values, meta, what) if is_table else values, what)
    if len(matrix) != len(meta):
        raise InputError(f"{what} have {len(matrix)} rows, and meta has {len(meta)} lines.")
    return matrix


def check_values(values: np.ndarray) -> None:
    """Refuse activations that no analysis can say anything about."""
    if values.ndim != 2 or len(values) < 2 or values.shape[1] < 1:
        raise InputError(f"Expected activations of shape [tokens, width], not {values.shape}.")
    highest, lowest = values.max(axis=0), values.min(axis=0)
    if not (np.isfinite(highest).all() and np.isfinite(lowest).all()):
        raise InputError("The activations hold NaN or infinity. Check the model and its hooks.")
    # Rounding makes a constant differ in its last bits from one chunk to the next.
    if (highest - lowest <= 1e-6 * np.maximum(abs(highest), abs(lowest)).max()).all():
        raise InputError("The activations are constant. Choose a site or role where they vary.")


def centred(values: Any) -> Matrix:
    """In float64, less each dimension's mean."""
    matrix = as_matrix(values)
    check_values(matrix)
    return matrix - matrix.mean(axis=0, dtype=np.float64)
