"""How a probe is scored: what `scoring=` names, each score, and its interval over groups."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, cohen_kappa_score, get_scorer_names, make_scorer

from interp.errors import InputError, check_choice, check_ordered, is_collection
from interp.evaluation.intervals import SHARE, UNBOUNDED, Bounds, means_with_intervals
from interp.seeds import stream

Scoring = str | Callable | list | tuple | Mapping | None
Estimate = Float[np.ndarray, "3"]  # a score, and the low and high end of its interval
CODE_LENGTH = "code_length"

# Names of our own, beside scikit-learn's.
_OWN = {"kappa": make_scorer(cohen_kappa_score)}

_OF_REGRESSION = r"r2|explained_var|d2_abs|neg_(mean|median|root|max)_"
_SHARES = r"roc_auc|f1|precision|recall|jaccard|average_precision|balanced_acc|top_k"
_ABOVE_ONE = ("mutual_info_score", "positive_likelihood_ratio")
_JACKKNIFE_BLOCKS = 30
# Where the blocks of Voita and Titov (2020) end, as shares of the data.
_CODE_BLOCKS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)


@dataclass(frozen=True)
class Part:
    """Some rows: their activations, their encoded target, and the independent unit of each.

    `seen` is equal where the model saw the same tokens.
    """

    values: np.ndarray
    target: np.ndarray
    units: Int[np.ndarray, " row"]
    seen: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Part":
        return Part(self.values[rows], self.target[rows], self.units[rows], self.seen[rows])


def find_scorers(scoring: Scoring) -> dict[str, Any]:
    """By the name of its column: a name that we know, or a scorer."""
    if scoring is None:
        return {}
    check_ordered("scoring", scoring)
    listed: list[Any] = list(scoring) if is_collection(scoring) else [scoring]  # type: ignore[arg-type]
    scorers = dict(scoring) if isinstance(scoring, Mapping) else {_name(one): one for one in listed}
    if not scorers or len(scorers) < len(listed):
        raise InputError("Give scoring one or more different names, or a dict of scorers by name.")
    for name, scorer in scorers.items():
        if not re.fullmatch(r"[^,]+", str(name)):
            raise InputError(f"A score cannot be called {name!r}. Name it without a comma.")
        if not callable(scorer):
            check_choice("score", scorer, [CODE_LENGTH, *_OWN, *get_scorer_names()])
        try:
            check_scoring(scoring=scorer if callable(scorer) else "r2")
        except ValueError as error:
            raise InputError(str(error)) from None
    return scorers


def _name(scorer: Any) -> str:
    if made := re.match(r"make_scorer\((\w+)", repr(scorer)):
        return made[1]
    return str(getattr(scorer, "__name__", scorer)).strip("<>")


def is_of_regression(scorer: Any) -> bool:
    return isinstance(scorer, str) and bool(re.match(_OF_REGRESSION, scorer))


def score(scorer: Any, fitted: Any, test: Part, seed: int, with_interval: bool) -> Estimate:
    """Several outputs count alike. A scorer that cannot score these rows raises `ValueError`."""
    if scorer == "accuracy":
        return _accuracy(fitted, test, seed)
    if scorer == "r2":
        return _r2(fitted, test, seed)
    function = check_scoring(scoring=_OWN.get(scorer, scorer))
    if re.search("predict_proba|decision_function", repr(function)):
        _check_knows_every_class(fitted, test)
    if scorer == "neg_log_loss":  # scikit-learn's would need every class among the test rows
        nats = np.log(_likelihoods(fitted, test).clip(np.finfo(float).eps)).mean(axis=1)
        return _ratio(nats, np.ones(len(nats)), test.units, _bounds(scorer), seed)

    def on(part: Part) -> float:
        outputs = _by_output(fitted, part.target)
        with warnings.catch_warnings(action="ignore"):  # of NaN, which is dealt with below
            return float(np.mean([function(one, part.values, target) for one, target in outputs]))

    whole = on(test)
    if not np.isfinite(whole):
        raise ValueError(f"it is {whole}, as when the test rows lack a class")
    ends = _jackknife(on, whole, test, _bounds(scorer), seed) if with_interval else [np.nan] * 2
    return np.array([whole, *ends])


def code_length(fit: Callable[[Part], Any], taught: Part, coded: Part, seed: int) -> Estimate:
    """Bits a row, when each block of groups is coded by a probe fitted on the blocks before it."""
    units = stream(seed, "code").permutation(np.union1d(taught.units, coded.units))
    ends = np.unique(np.ceil(np.array(_CODE_BLOCKS) * len(units)).astype(int))
    targets = np.concatenate([taught.target, coded.target])
    n_classes = np.array([len(set(column)) for column in targets.reshape(len(targets), -1).T])
    bits = np.full(len(coded.target), np.nan)
    for start, end in zip([0, *ends], ends, strict=False):
        known = taught[np.isin(taught.units, units[:start])]
        rows = np.isin(coded.units, units[start:end]) & ~np.isin(coded.seen, known.seen)
        if not rows.any():
            continue
        try:
            likelihoods = _likelihoods(fit(known), coded[rows])
        except ValueError:  # too few classes or groups to fit on, so the code stays uniform
            if end == len(units):
                raise
            bits[rows] = np.log2(n_classes).mean()
            continue
        # One row's worth of the uniform code, so that a new class costs many bits but not all.
        smoothed = (len(known.target) * likelihoods + 1 / n_classes) / (len(known.target) + 1)
        bits[rows] = -np.log2(smoothed).mean(axis=1)
    is_coded = ~np.isnan(bits)
    return _ratio(bits[is_coded], np.ones(is_coded.sum()), coded.units[is_coded], (0, np.inf), seed)


def _check_knows_every_class(fitted: Any, test: Part) -> None:
    """scikit-learn would match the test's classes to the probabilities by their order."""
    for classifier, target in _by_output(fitted, test.target):
        if not np.isin(target, classifier.classes_).all():
            raise ValueError("the test has a class that training lacks, and so has no probability")


def _likelihoods(fitted: Any, part: Part) -> Float[np.ndarray, "row output"]:
    """The probability that each row's own class is given."""
    columns = []
    for classifier, target in _by_output(fitted, part.target):
        probabilities = classifier.predict_proba(part.values)
        place = pd.Index(classifier.classes_).get_indexer(target)
        columns.append(np.where(place < 0, 0, probabilities[np.arange(len(place)), place]))
    return np.stack(columns, axis=1)


def _by_output(fitted: Any, target: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    if is_classifier(fitted) and target.ndim == 2:
        return list(zip(fitted.estimators_, target.T, strict=True))
    return [(fitted, target)]


def _accuracy(fitted: Any, test: Part, seed: int) -> Estimate:
    predicted, truth = _side_by_side(fitted, test)
    return _ratio((predicted == truth).mean(axis=1), np.ones(len(truth)), test.units, SHARE, seed)


def _r2(fitted: Any, test: Part, seed: int) -> Estimate:
    predicted, truth = (side.astype(float) for side in _side_by_side(fitted, test))
    if not (variance := truth.var(axis=0)).all():
        raise ValueError("the test rows all have one value")
    missed = ((predicted - truth) ** 2 / variance).mean(axis=1)
    total = ((truth.mean(axis=0) - truth) ** 2 / variance).mean(axis=1)
    unexplained, least, most = _ratio(missed, total, test.units, (0.0, np.inf), seed)
    return 1 - np.array([unexplained, most, least])


def _side_by_side(fitted: Any, test: Part) -> tuple[np.ndarray, np.ndarray]:
    shape = (len(test.target), -1)
    return fitted.predict(test.values).reshape(shape), test.target.reshape(shape)


def _ratio(
    numerators: np.ndarray, denominators: np.ndarray, units: np.ndarray, bounds: Bounds, seed: int
) -> Estimate:
    """Of two totals over rows, with its interval when units are resampled."""
    unit = pd.factorize(units, sort=True)[0]
    sums, counts = (np.bincount(unit, part)[:, None] for part in (numerators, denominators))
    return means_with_intervals(sums, counts, [bounds], seed)[0]


def _jackknife(
    on: Callable[[Part], float], whole: float, test: Part, bounds: Bounds, seed: int
) -> Float[np.ndarray, "2"]:
    """Leaving out each block of units gives its pseudo-value, and those are treated as scores."""
    unit = pd.factorize(test.units, sort=True)[0]
    block = stream(seed, "jackknife").permutation(unit.max() + 1)[unit] % _JACKKNIFE_BLOCKS
    try:
        without = np.array([on(test[block != left_out]) for left_out in range(block.max() + 1)])
    except ValueError:  # one block holds all of a class
        return np.full(2, np.nan)
    pseudo = whole + (len(without) - 1) * (without.mean() - without)
    return means_with_intervals(pseudo[:, None], np.ones((len(pseudo), 1)), [bounds], seed)[0, 1:]


def _bounds(scorer: Any) -> Bounds:
    if not isinstance(scorer, str) or scorer in _ABOVE_ONE:
        return UNBOUNDED
    if re.match(_SHARES, scorer):
        return SHARE
    return -np.inf, 0.0 if scorer.startswith("neg_") else 1.0
