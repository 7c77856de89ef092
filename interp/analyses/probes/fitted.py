"""A fitted probe: its scores, its predictions, and the directions that it reads."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import linalg
from sklearn.base import is_classifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor

from interp.analyses.activations.core import Activations
from interp.analyses.activations.matrices import as_matrix
from interp.analyses.probes.adapter import Adapter
from interp.analyses.probes.estimators import linear_weights
from interp.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """A fitted probe, linear by default, as `fit_probe` returns it.

    Attributes:
        scores: The table that `interp.probe` gives.
        is_test: Which of the activations' rows were held out, and so may be tested on. No row
            was, if `map`'s function made other lines on the test side than from all rows.
    """

    scores: pd.DataFrame
    is_test: Bool[np.ndarray, " token"]
    _adapters: list[Adapter] = field(kw_only=True)
    _examples: Float[np.ndarray, "example ..."] = field(kw_only=True)

    def __repr__(self) -> str:
        line = self.scores.iloc[0]
        metric = line["scoring"].split(", ")[0]
        return f"Probe({line['target']} from {line['site']}, {metric} {line[metric]:.3f})"

    @property
    def estimator(self) -> Any:
        """The fitted scikit-learn estimator. A torch module in it knows the classes by number."""
        first, *others = fitted = [adapter.estimator for adapter in self._adapters]
        if not others:
            return first
        joined = (MultiOutputClassifier if is_classifier(first) else MultiOutputRegressor)(first)
        joined.estimators_ = fitted
        return joined

    def predict(self, values: Any) -> np.ndarray:
        """The target's predicted values.

        Args:
            values: `Activations`, or a [tokens, width] array or tensor.

        Returns:
            A class or a number for each token, or [tokens, outputs] of them.

        Raises:
            InputError: For another width than the probe was fitted on, or NaN.
        """
        given = values.values if isinstance(values, Activations) else values
        is_by_row = self._examples.ndim == 3
        matrix = np.asarray(given, self._examples.dtype) if is_by_row else as_matrix(given)
        if matrix.shape[-1] != self._examples.shape[-1]:
            raise InputError(
                f"This probe reads {self._examples.shape[-1]} dimensions, not {matrix.shape[-1]}. "
                "Pass activations of the site that it was fitted on."
            )
        outputs = [adapter.decode(adapter.predict(matrix)) for adapter in self._adapters]
        return (
            outputs[0] if len(outputs) == 1 else pd.DataFrame(dict(enumerate(outputs))).to_numpy()
        )

    @property
    def classes(self) -> list[Any] | None:
        """The class of each row of `weights`, one output after another. None for a regression."""
        if not is_classifier(self._adapters[0]):
            return None
        return [name for each in self._adapters for name in each.decode(each.classes_).tolist()]

    @property
    def weights(self) -> Float[np.ndarray, "class width"]:
        """For the activations as they are, unscaled: `values @ weights.T + bias` scores each class.

        Two classes have two rows. A regression has a row for each output, and that is its value.

        Raises:
            InputError: If the estimator is not linear.
        """
        return np.concatenate([weights for weights, _ in self._linear_parts])

    @property
    def bias(self) -> Float[np.ndarray, " class"]:
        """See `weights`."""
        return np.concatenate([bias for _, bias in self._linear_parts])

    @property
    def subspace(self) -> Float[np.ndarray, "width rank"]:
        """Orthonormal float32 columns, outside which no change alters a prediction.

        The rank is the classes less one. A single column points towards the last class, or the
        larger value.

        Raises:
            InputError: If the estimator is not linear, or reads nothing.
        """
        parts = [weights for weights, _ in self._linear_parts]
        if self.classes is not None:  # what all classes' scores share decides nothing
            parts = [weights - weights.mean(axis=0) for weights in parts]
        directions = np.concatenate(parts)
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        if not lengths.any():
            raise InputError("This probe's weights are all zero. Weaken the estimator's penalty.")
        basis = linalg.orth((directions / np.where(lengths > 0, lengths, 1)).T, rcond=1e-7)
        signs = np.where(directions[-1] @ basis < 0, -1, 1)
        return np.ascontiguousarray(basis * signs, dtype=np.float32)

    @cached_property
    def _linear_parts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [linear_weights(adapter.estimator, self._examples) for adapter in self._adapters]
