"""Choose and fit a probe's scikit-learn estimator, and read a linear one's weights."""

import re
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object

from interp.digests import digest
from interp.errors import InputError
from interp.seeds import torch_stream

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
        raise InputError(f"Pass a scikit-learn classifier or regressor object, not {estimator!r}.")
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
    if holds_a_module(estimator):
        text += re.sub(r" at 0x\w+", "", repr(sorted(estimator.get_params().items())))
    last = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    return text if len(text) <= _LONGEST_NAME else f"{type(last).__name__} ({digest(text, size=6)})"


def holds_a_module(estimator: Any) -> bool:
    """skorch's estimators need numbered classes, and float32."""
    return any(key.split("__")[-1] == "module" for key in estimator.get_params())


def fit(
    estimator: Any, values: np.ndarray, target: np.ndarray, groups: np.ndarray | None, seed: int
) -> Any:
    """A fitted copy, whose own cross-validation keeps `groups` whole."""
    if len(np.unique(target)) < 2:
        raise ValueError("its rows hold fewer than two values of the target")
    copy = clone(estimator)
    if groups is not None:
        copy.set_params(**_grouped_folds(copy, values, target, groups))
    if holds_a_module(copy) and is_regressor(copy):
        target = target.astype(np.float32).reshape(len(target), -1)
    with torch.random.fork_rng(), torch.enable_grad():
        torch.default_generator.manual_seed(torch_stream(seed, "probe").initial_seed())
        return copy.fit(values, target)


def _grouped_folds(
    estimator: Any, values: np.ndarray, target: np.ndarray, groups: np.ndarray
) -> dict[str, list]:
    """Folds for each `cv` that will see these very rows: one that only pipelines enclose."""
    if isinstance(estimator, MultiOutputClassifier | MultiOutputRegressor | Pipeline):
        steps = getattr(estimator, "named_steps", None) or {"estimator": estimator.estimator}
        return {
            f"{name}__{key}": folds
            for name, step in steps.items()
            for key, folds in _grouped_folds(step, values, target, groups).items()
        }
    cv: Any = getattr(estimator, "cv", ())
    if isinstance(cv, Iterable):  # no cross-validation, "prefit", or folds that are given
        return {}
    if not get_routing_for_object(cv).consumes("split", ["groups"]):
        n_folds = cv if isinstance(cv, int) else getattr(cv, "n_splits", 5)
        is_stratified = is_classifier(estimator) and target.ndim == 1
        cv = (StratifiedGroupKFold if is_stratified else GroupKFold)(max(2, n_folds))
    return {"cv": list(cv.split(values, target, groups))}


def for_outputs(estimator: Any, n_outputs: int) -> Any:
    if n_outputs == 1 or isinstance(estimator, MultiOutputClassifier):
        return estimator
    if is_classifier(estimator):
        return MultiOutputClassifier(estimator)
    is_able = get_tags(estimator).target_tags.multi_output
    return estimator if is_able else MultiOutputRegressor(estimator)


def linear_parts(
    estimator: Any, examples: Float[np.ndarray, "example width"]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The [class, width] weights and [class] biases of each classifier, or those of the regressor.

    They are measured by stepping along each dimension, so any linear pipeline gives them on the
    scale of its input. The result must then reproduce the estimator's scores on `examples`.
    """
    if examples.ndim != 2 or holds_a_module(estimator):
        raise _not_linear(estimator)
    is_several = isinstance(estimator, MultiOutputClassifier)
    examples = examples.astype(float)
    centre, spread = examples.mean(axis=0), examples.std(axis=0)
    steps = np.where(spread > 0, spread, 1.0)

    parts = []
    for part in estimator.estimators_ if is_several else [estimator]:
        at_centre = _scores(part, centre[None])
        changes = []
        for start in range(0, len(centre), _DIMENSIONS_AT_ONCE):
            count = min(_DIMENSIONS_AT_ONCE, len(centre) - start)
            moved = centre + np.eye(count, len(centre), start) * steps
            changes.append(_scores(part, moved) - at_centre)
        weights = np.concatenate(changes).T / steps
        bias = at_centre[0] - weights @ centre

        expected = _scores(part, examples)
        error = np.abs(examples @ weights.T + bias - expected).max(axis=0)
        if (error > 1e-4 * np.ptp(expected, axis=0) + 1e-9 * np.abs(expected).max()).any():
            raise _not_linear(part)
        if is_classifier(part) and not _predicts_the_best(part, expected, examples):
            raise InputError(
                f"This {type(part).__name__} does not predict the class that it scores highest, as "
                "when it scores pairs of classes. For weights, fit the default estimator."
            )
        parts.append((weights, bias))
    return parts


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
