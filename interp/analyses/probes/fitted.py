"""A fitted probe: its scores, its predictions, and the directions that it reads."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from scipy import linalg

from interp.analyses.activations.core import Activations
from interp.analyses.activations.matrices import as_matrix
from interp.analyses.probes.estimators import linear_parts
from interp.analyses.probes.targets import Classes
from interp.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """What `fit_probe` returns.

    Attributes:
        scores: The table that `interp.probe` gives.
        estimator: The scikit-learn estimator, fitted on the training rows.
        is_test: Which of the activations' rows were held out, and so may be tested on.
    """

    scores: pd.DataFrame
    estimator: Any
    is_test: Bool[np.ndarray, " token"]
    _classes: Classes | None = field(kw_only=True)
    _examples: Float[np.ndarray, "example ..."] = field(kw_only=True)

    def __repr__(self) -> str:
        line = self.scores.iloc[0]
        metric = line["scoring"].split(", ")[0]
        return f"Probe({line['target']} from {line['site']}, {metric} {line[metric]:.3f})"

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
        with torch.random.fork_rng():  # skorch draws from the global generator
            predicted = self.estimator.predict(matrix)
        return predicted if self._classes is None else self._classes.decode(predicted)

    @property
    def classes(self) -> list[Any] | None:
        """The class of each row of `weights`, one output after another. None for a regression."""
        if self._classes is None:
            return None
        return [label for classes in self._classes.by_output for label in classes.tolist()]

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
        if self._classes is not None:  # what all classes' scores share decides nothing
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
        return linear_parts(self.estimator, self._examples)
