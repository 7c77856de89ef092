"""How a probe is scored: what `scoring=` names, each score, and its interval over groups."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import check_scoring, cohen_kappa_score, get_scorer_names, make_scorer

from interp.analyses.probes.adapter import Adapter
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


@dataclass(frozen=True)
class Dataset:
    """Rows of a `Split`, with a target for each adapter. Intervals need `units`."""

    values: np.ndarray
    targets: list[np.ndarray]
    units: Integer[np.ndarray, " row"] | None
    folds: Integer[np.ndarray, " row"]
    block: Integer[np.ndarray, " row"]
    contexts: Integer[np.ndarray, " row"]

    def __getitem__(self, rows: np.ndarray) -> "Dataset":
        arrays = {name: each[rows] for name, each in vars(self).items() if hasattr(each, "shape")}
        return replace(self, targets=[target[rows] for target in self.targets], **arrays)


def find_scorers(scoring: Scoring) -> dict[str, Any]:
    """By the name of its column: a name that we know, or a scorer."""
    if scoring is None:
        return {}
    check_ordered("scoring", scoring)
    listed: list[Any] = list(scoring) if is_collection(scoring) else [scoring]  # type: ignore[arg-type]
    scorers = dict(scoring) if isinstance(scoring, Mapping) else {_name(one): one for one in listed}
    if not scorers or len(scorers) < len(listed):
        raise InputError(
            f"Scores need different names, and these have {list(map(_name, listed))}. Name them "
            "in a dict, as in scoring={'first': ..., 'second': ...}."
        )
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
    """A scorer that negates a loss is called "neg_", as scikit-learn's own are."""
    function = getattr(scorer, "_score_func", scorer)  # of make_scorer
    function = getattr(function, "func", function)  # of partial
    name = getattr(function, "__name__", type(function).__name__) if callable(function) else scorer
    return ("neg_" if getattr(scorer, "_sign", 1) < 0 else "") + str(name).strip("<>")


def check_scorer(name: str, scorer: Any, adapter: Adapter) -> None:
    """The target and the estimator say what kind of probe it is. A score has to fit that."""
    is_of_numbers = isinstance(scorer, str) and re.match(_OF_REGRESSION, scorer)
    if adapter.classes is None and isinstance(scorer, str) and not is_of_numbers:
        raise InputError(
            f"This probe regresses its target, so it has no {name}. Choose another score, or "
            "make the target classes."
        )
    if is_of_numbers and adapter.is_numbered:
        raise InputError(f"This probe classifies its target, so it has no {name}. Make it floats.")
    if scorer in (CODE_LENGTH, "neg_log_loss") and not hasattr(adapter, "predict_proba"):
        raise InputError(f"The score {name} needs an estimator that has predict_proba.")


def score(scorer: Any, fitted: list[Adapter], test: Dataset, seed: int) -> Estimate:
    """Several outputs count alike. A score that is undefined on these rows is NaN."""
    if scorer == "accuracy":
        predicted = zip(fitted, test.targets, strict=True)
        right = [adapter.predict(test.values) == target for adapter, target in predicted]
        return _ratio(np.mean(right, axis=0), np.ones(len(test.values)), test.units, SHARE, seed)
    if scorer == "r2":
        return _r2(fitted, test, seed)
    function = check_scoring(scoring=scorer if callable(scorer) else _OWN.get(scorer, scorer))
    if re.search("predict_proba|decision_function", str(getattr(function, "_response_method", ""))):
        _check_knows_every_class(fitted, test)
    if scorer == "neg_log_loss":  # scikit-learn's would need every class among the test rows
        nats = np.log(_likelihoods(fitted, test).clip(np.finfo(float).eps)).mean(axis=1)
        return _ratio(nats, np.ones(len(nats)), test.units, _bounds(scorer), seed)

    def on(rows: Dataset) -> float:
        outputs = zip(fitted, rows.targets, strict=True)
        with warnings.catch_warnings(action="ignore"):
            # scikit-learn warns where a score is undefined, and gives 0 or 1 in its place.
            warnings.simplefilter("error", UndefinedMetricWarning)
            try:
                mean = np.mean([function(one, rows.values, target) for one, target in outputs])
            except UndefinedMetricWarning:
                return np.nan
        return float(mean) if np.isfinite(mean) else np.nan

    whole = on(test)
    return np.array([whole, *_jackknife(on, whole, test, _bounds(scorer), seed)])


def code_length(
    fit: Callable[[Dataset], list[Adapter]], train: Dataset, coded: Dataset, seed: int
) -> Estimate:
    """Bits a row, when each block is coded by a probe fitted on the blocks before it."""
    outputs = zip(train.targets, coded.targets, strict=True)
    n_classes = np.array([len({*first, *second}) for first, second in outputs])
    bits = np.full(len(coded.values), np.nan)
    for block in np.unique(coded.block):
        known = train[train.block < block]
        rows = (coded.block == block) & ~np.isin(coded.contexts, known.contexts)
        if not rows.any():
            continue
        try:
            likelihoods = _likelihoods(fit(known), coded[rows])
        except ValueError:  # too few classes or groups to fit on, so the code stays uniform
            if block == coded.block.max():
                raise
            bits[rows] = np.log2(n_classes).mean()
            continue
        # One row's worth of the uniform code, so that a new class costs many bits but not all.
        smoothed = (len(known.values) * likelihoods + 1 / n_classes) / (len(known.values) + 1)
        bits[rows] = -np.log2(smoothed).mean(axis=1)
    is_coded = ~np.isnan(bits)
    return _ratio(bits[is_coded], np.ones(is_coded.sum()), coded[is_coded].units, (0, np.inf), seed)


def _check_knows_every_class(fitted: list[Adapter], test: Dataset) -> None:
    """scikit-learn would match the test's classes to the probabilities by their order."""
    for adapter, target in zip(fitted, test.targets, strict=True):
        if adapter.classes is None:
            raise ValueError("a regressor gives no class a probability")
        if not np.isin(target, adapter.classes_).all():
            raise ValueError("the test has a class that training lacks, and so has no probability")


def _likelihoods(fitted: list[Adapter], rows: Dataset) -> Float[np.ndarray, "row output"]:
    """The probability that each row's own class is given."""
    columns = []
    for adapter, target in zip(fitted, rows.targets, strict=True):
        is_own = target[:, None] == adapter.classes_
        columns.append((adapter.predict_proba(rows.values) * is_own).sum(axis=1))
    return np.stack(columns, axis=1)


def _r2(fitted: list[Adapter], test: Dataset, seed: int) -> Estimate:
    predicted = np.column_stack([adapter.predict(test.values) for adapter in fitted]).astype(float)
    truth = np.column_stack(test.targets).astype(float)
    if not (variance := truth.var(axis=0)).all():
        raise ValueError("the test rows all have one value")
    missed = ((predicted - truth) ** 2 / variance).mean(axis=1)
    total = ((truth.mean(axis=0) - truth) ** 2 / variance).mean(axis=1)
    unexplained, least, most = _ratio(missed, total, test.units, (0.0, np.inf), seed)
    return 1 - np.array([unexplained, most, least])


def _ratio(
    numerators: np.ndarray, denominators: np.ndarray, units: Any, bounds: Bounds, seed: int
) -> Estimate:
    """Of two totals over rows, with its interval when units are resampled."""
    if units is None:
        return np.array([numerators.sum() / denominators.sum(), np.nan, np.nan])
    unit = pd.factorize(units, sort=True)[0]
    sums, counts = (np.bincount(unit, part)[:, None] for part in (numerators, denominators))
    return means_with_intervals(sums, counts, [bounds], seed)[0]


def _jackknife(
    on: Callable[[Dataset], float], whole: float, test: Dataset, bounds: Bounds, seed: int
) -> Float[np.ndarray, "2"]:
    """Leaving out each block of units gives its pseudo-value, and those are treated as scores."""
    if test.units is None or np.isnan(whole):
        return np.full(2, np.nan)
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
