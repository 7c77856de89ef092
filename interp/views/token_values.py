"""What `view_tokens` paints with, as named columns with a number for each activation."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from interp.analyses import Activations, Probe
from interp.analyses.activations import columns_of
from interp.analyses.alignment import aligned
from interp.errors import InputError

Columns = list[tuple[str, np.ndarray]]


def named_values(acts: Activations, values: Any) -> Columns:
    if isinstance(values, Probe):
        return _of_a_probe(acts, values)
    if isinstance(values, Mapping) and values:
        return _of_a_dict(acts, values)
    if isinstance(values, str):
        return _of_an_array(acts, columns_of(acts.meta, values))
    if (dimensions := _as_dimensions(acts, values)) is not None:
        noun = "neuron" if acts.site.endswith(("mlp.hook_pre", "mlp.hook_post")) else "dimension"
        return [(f"{noun} {index}", acts.values[:, index].astype(float)) for index in dimensions]
    return _of_an_array(acts, values)


def _of_a_dict(acts: Activations, values: Mapping[Any, Any]) -> Columns:
    """A key names its one column, or goes before the names of its several."""
    named = []
    for key, entry in values.items():
        columns = named_values(acts, entry)
        for name, column in columns:
            named.append((str(key) if len(columns) == 1 else f"{key}: {name}", column))
    return named


def _as_dimensions(acts: Activations, values: Any) -> list[int] | None:
    """A whole number, or a list of different ones. Anything else is a number for each token."""
    if isinstance(values, np.ndarray | Tensor) and values.ndim == 0:  # as argmax returns
        values = values.item()
    chosen = list(values) if isinstance(values, list | tuple | range) else [values]
    are_whole = all(isinstance(index, Integral) and not isinstance(index, bool) for index in chosen)
    if not chosen or not are_whole or len(set(chosen)) < len(chosen):
        return None
    width = acts.values.shape[1]
    outside = [index for index in chosen if not 0 <= index < width]
    if isinstance(values, list | tuple | range) and len(chosen) == len(acts):
        if outside:
            return None
        raise InputError(
            f"These {len(chosen)} whole numbers could be dimensions, or a value for each token. "
            "Pass acts.values[:, dimensions], or np.array(values)."
        )
    if outside:
        raise InputError(f"There is no dimension {outside[0]}. Choose from 0 to {width - 1}.")
    return chosen


def _of_an_array(acts: Activations, values: Any) -> Columns:
    names = None
    if isinstance(values, pd.Series | pd.DataFrame):
        table = pd.DataFrame(values)
        is_named = isinstance(values, pd.DataFrame) or values.name is not None
        names = list(map(str, table.columns)) if is_named else None
        # Without its columns' names, as a function of a column is not that column.
        values = aligned(table.set_axis(range(table.shape[1]), axis=1), acts.meta, "The values")
    matrix = _as_numbers(values)
    if matrix.ndim not in (1, 2) or len(matrix) != len(acts) or matrix.size == 0:
        raise InputError(
            f"Pass {len(acts)} values or rows of values, one for each activation, not shape "
            f"{matrix.shape}. To choose dimensions, pass an int or a list of different ints."
        )
    if np.isinf(matrix).any():
        raise InputError("The values hold infinity, which has no colour. Clip it, or make it NaN.")
    columns = matrix.reshape(len(acts), -1).T
    if names is None:
        names = ["value"] if len(columns) == 1 else [f"column {i}" for i in range(len(columns))]
    return list(zip(names, columns, strict=True))


def _as_numbers(values: Any) -> np.ndarray:
    try:
        if isinstance(values, pd.DataFrame):
            return values.to_numpy(dtype=float, na_value=np.nan)
        if isinstance(values, Tensor):
            return values.detach().cpu().double().numpy()
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(
            "Tokens are painted by numbers. Pass dimensions, a probe, or a number for each token."
        ) from None


def _of_a_probe(acts: Activations, probe: Probe) -> Columns:
    """Each class's probability, or its score if the estimator has none. Or a regression's value."""
    target = str(probe.scores["target"].iloc[0])
    predicted = probe.predict(acts)
    if probe.classes is None:
        columns = predicted.reshape(len(acts), -1).T
        if len(columns) == 1:
            return [(f"predicted {target}", columns[0])]
        return [(f"predicted {target} {index}", column) for index, column in enumerate(columns)]
    if predicted.ndim > 1 and predicted.shape[1] > 1:
        raise InputError("This probe has several targets. Fit one for each, and pass a dict.")
    if hasattr(probe.estimator, "predict_proba"):
        kind, scores = "probability", probe.estimator.predict_proba(acts.values)
    else:
        kind, scores = "score", acts.values @ probe.weights.T + probe.bias
    value_names = acts.suite.vocab.value_names if acts.suite else {}
    of_target = value_names.get(target) or value_names.get(target.removeprefix("next_"), ())
    known = dict(enumerate(of_target))
    names = [f"{kind} of {target} = {known.get(label, label)}" for label in probe.classes]
    return list(zip(names, scores.T, strict=True))
