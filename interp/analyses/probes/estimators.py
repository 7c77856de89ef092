"""Choose a probe's scikit-learn estimator and its folds, and read a linear one's weights."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.metadata_routing import get_routing_for_object

from interp.digests import digest
from interp.errors import InputError

_DIMENSIONS_AT_ONCE = 512
_LONGEST_NAME = 40


class DimensionScaler(StandardScaler):
    """Standardises each dimension, and zeroes one that only rounding keeps from being constant."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        super().fit(X, y, sample_weight)
        self.scale_[np.sqrt(self.var_) <= 1e-6 * np.abs(self.mean_)] = np.inf
        return self


def default_estimator(regresses: bool) -> Any:
    """Standardised, or the penalty would be harsher on a site of small activations."""
    linear_model = Ridge() if regresses else LogisticRegression(max_iter=2_000)
    return make_pipeline(DimensionScaler(), linear_model)


def seeded(estimator: Any, seed: int) -> Any:
    """An unfitted copy of a user's estimator, with `seed` wherever it has none."""
    is_instance = hasattr(estimator, "get_params") and not isinstance(estimator, type)
    if not is_instance or not (is_classifier(estimator) or is_regressor(estimator)):
        raise InputError(
            f"Pass a scikit-learn classifier or regressor object, not {estimator!r}. A class of "
            "your own must derive from ClassifierMixin or RegressorMixin, and then BaseEstimator."
        )
    parameters = estimator.get_params()
    unseeded = [
        key for key in parameters if key.endswith("random_state") and parameters[key] is None
    ]
    return clone(estimator).set_params(**dict.fromkeys(unseeded, seed))


def describe(estimator: Any, classifies: bool) -> str:
    """What results call a user's estimator, or the default one."""
    if estimator is None:
        return "logistic regression" if classifies else "ridge regression"
    # Without the seed, which is the probe's, and without addresses, which differ between runs.
    text = re.sub(r"(, )?random_state=\d+| at 0x\w+", "", " ".join(repr(estimator).split()))
    if skorch_prefixes(estimator):
        text += re.sub(r" at 0x\w+", "", repr(sorted(estimator.get_params().items())))
    last = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    return text if len(text) <= _LONGEST_NAME else f"{type(last).__name__} ({digest(text, size=6)})"


def skorch_prefixes(estimator: Any) -> list[str]:
    """What the parameters' names start with, for each torch module in an estimator."""
    keys = [key for key in estimator.get_params() if key.split("__")[-1] == "module"]
    return [key.removesuffix("module") for key in keys if "module__" not in key]


def most_folds(estimator: Any) -> int:
    return max((_n_folds(part.cv) for _, part in _cross_validating(estimator)), default=1)


def grouped_folds(
    estimator: Any, values: np.ndarray, target: np.ndarray, groups: np.ndarray
) -> dict[str, list]:
    """Parameters that make an estimator's own cross-validation keep `groups` whole."""
    folds = {}
    for prefix, part in _cross_validating(estimator):
        cv = part.cv
        if not get_routing_for_object(cv).consumes("split", ["groups"]):
            is_stratified = is_classifier(part) and target.ndim == 1
            cv = (StratifiedGroupKFold if is_stratified else GroupKFold)(_n_folds(cv))
        folds[f"{prefix}cv"] = list(cv.split(values, target, groups))
    return folds


def _cross_validating(estimator: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each part with a `cv` that will see the very rows given: one that only pipelines enclose."""
    if isinstance(estimator, MultiOutputClassifier | MultiOutputRegressor | Pipeline):
        steps = getattr(estimator, "named_steps", None) or {"estimator": estimator.estimator}
        for name, step in steps.items():
            yield from _cross_validating(step, f"{prefix}{name}__")
    elif not isinstance(getattr(estimator, "cv", ()), Iterable):  # not "prefit", or given folds
        yield prefix, estimator


def _n_folds(cv: Any) -> int:
    return max(2, cv if isinstance(cv, int) else getattr(cv, "n_splits", 5))


def linear_weights(
    estimator: Any, examples: Float[np.ndarray, "example width"]
) -> tuple[Float[np.ndarray, "output width"], Float[np.ndarray, " output"]]:
    """The weights and bias of each class, or of each of a regressor's outputs.

    They are measured by stepping along each dimension, so any linear pipeline gives them on the
    scale of its input. The result must then reproduce the estimator's scores on `examples`.
    """
    if examples.ndim != 2 or skorch_prefixes(estimator):
        raise _not_linear(estimator)
    examples = examples.astype(float)
    centre, spread = examples.mean(axis=0), examples.std(axis=0)
    steps = np.where(spread > 0, spread, 1.0)
    at_centre, changes = _scores(estimator, centre[None]), []
    for start in range(0, len(centre), _DIMENSIONS_AT_ONCE):
        count = min(_DIMENSIONS_AT_ONCE, len(centre) - start)
        moved = centre + np.eye(count, len(centre), start) * steps
        changes.append(_scores(estimator, moved) - at_centre)
    weights = np.concatenate(changes).T / steps
    bias = at_centre[0] - weights @ centre

    expected = _scores(estimator, examples)
    error = np.abs(examples @ weights.T + bias - expected).max(axis=0)
    if (error > 1e-4 * np.ptp(expected, axis=0) + 1e-9 * np.abs(expected).max()).any():
        raise _not_linear(estimator)
    if is_classifier(estimator) and not _predicts_the_best(estimator, expected, examples):
        raise InputError(
            f"This {type(estimator).__name__} does not predict the class that it scores highest, "
            "as when it scores pairs of classes. For weights, fit the default estimator."
        )
    return weights, bias


def _scores(estimator: Any, values: np.ndarray) -> Float[np.ndarray, "example output"]:
    if is_regressor(estimator):
        return estimator.predict(values).reshape(len(values), -1)
    if not hasattr(estimator, "decision_function"):
        raise _not_linear(estimator)
    scores = estimator.decision_function(values)
    if scores.ndim == 1:  # two classes, of which scikit-learn scores only the second
        return np.stack([-scores / 2, scores / 2], axis=1)
    return scores


def _predicts_the_best(classifier: Any, scores: np.ndarray, examples: np.ndarray) -> bool:
    if scores.shape[1] != len(classifier.classes_):
        return False
    is_predicted = classifier.predict(examples)[:, None] == classifier.classes_
    return np.allclose(scores[is_predicted], scores.max(axis=1))


def _not_linear(estimator: Any) -> InputError:
    return InputError(
        f"This {type(estimator).__name__} is not linear in the activations, so it has no weights "
        "or subspace. Use predict, or fit the default estimator."
    )
