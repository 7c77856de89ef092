"""The core of every function that fits a probe: split, fit, and score beside the baselines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from interp.analyses.activations.baselines import FROM_A_MODEL
from interp.analyses.activations.core import SCORE_COLUMNS, Activations, check_collected
from interp.analyses.activations.matrices import check_values
from interp.analyses.activations.splits import Rows, Split
from interp.analyses.activations.tables import with_origin
from interp.analyses.probes import estimators
from interp.analyses.probes.control import control_target
from interp.analyses.probes.fitted import Probe
from interp.analyses.probes.scoring import (
    CODE_LENGTH,
    Part,
    Scoring,
    code_length,
    find_scorers,
    is_of_regression,
    score,
)
from interp.analyses.probes.targets import (
    Classes,
    Target,
    as_numbers,
    holds_quantities,
    target_name,
    target_table,
)
from interp.errors import InputError, check_choice, check_choices

Question = tuple[str, Target]  # a task, or "all", and what to decode under it
BASELINES = ("chance", "control", *FROM_A_MODEL)
_EXAMPLES_KEPT = 256


@dataclass(frozen=True)
class _Posed:
    """A question's `rows`, on both sides of the split, and the encoded target of each."""

    rows: Rows
    target: np.ndarray


class Prober:
    """The activations that probes and baselines read, and the options of `fit_probe`."""

    def __init__(
        self,
        acts: Activations,
        estimator: Any = None,
        test_fraction: float = 0.25,
        baselines: Iterable[str] | None = BASELINES,
        seed: int = 0,
        scoring: Scoring = None,
    ) -> None:
        check_collected(acts)
        check_values(acts.values.reshape(len(acts), -1))
        if acts.values.ndim == 3 and estimator is None:
            raise InputError("Whole rows need an estimator= that takes [row, token, width].")
        self.acts, self.test_fraction, self.seed = acts, test_fraction, seed
        self.estimator = None if estimator is None else estimators.seeded(estimator, seed)
        self.scorers = find_scorers(scoring)
        # What each baseline reads, or the reason why it is left out.
        self.inputs: dict[str, Any] = {}
        self.columns: list[str] = []
        if baselines:
            self._prepare_baselines(baselines)
        for name in self.scorers.keys() & {*self.columns, *SCORE_COLUMNS - {"accuracy", "r2"}}:
            raise InputError(f"A score cannot be called {name!r}: another column is. Rename it.")

    def run(self, train: Question, tests: Sequence[Question]) -> Probe:
        """Fit on `train`. The scores have a line for each of `tests`."""
        (rows, table), name = self._select(train), target_name(train[1])
        estimator = self.estimator
        if estimator is None:
            regresses = holds_quantities(table[rows], name) or self._scores_a_regression
            estimator = estimators.default_estimator(regresses)
        classifies = is_classifier(estimator)
        split = self.acts.split(self.test_fraction, self.seed, table[rows] if classifies else None)
        _check_levels(train, table[rows & split.is_train], "training")
        classes = _classes(estimator, table[rows & split.is_train], name) if classifies else None
        scorers = self._scorers_for(estimator, split)
        estimator = estimators.for_outputs(estimator, table.shape[1])

        taught, tested = _Posed(rows, _encoded(table[rows], name, classes, table.shape[1])), []
        for question in tests:
            test_rows, test_table = self._select(question)
            _check_levels(question, test_table[test_rows & split.is_test], "test")
            encoded = _encoded(
                test_table[test_rows], target_name(question[1]), classes, table.shape[1]
            )
            tested.append(_Posed(test_rows, encoded))

        trial = partial(self._trial, split, scorers)
        try:
            fitted, results = trial(estimator, self.acts.values, taught, tested, is_probe=True)
        except ValueError as error:
            raise InputError(f"Cannot fit and score a probe for {name!r}: {error}") from error
        baselines, left_out = self._baseline_scores(trial, estimator, split, taught, tested)
        if split.units is None:
            left_out["interval"] = "rows that are made from several groups are not independent"
        elif np.isnan(results).any():
            left_out["interval"] = "too few test groups hold each class"

        scores = pd.DataFrame(
            [(task, target_name(of)) for task, of in tests], columns=["task", "target"]
        )
        for index, score_name in enumerate(scorers):
            prefix = f"{score_name}_" if len(scorers) > 1 else ""
            scores[[score_name, f"{prefix}low", f"{prefix}high"]] = results[:, index]
            for column in self.columns:
                scores[prefix + column] = (
                    baselines[column][:, index, 0] if column in baselines else np.nan
                )
        training = np.flatnonzero(rows & split.is_train)
        scores = scores.assign(
            train_task=train[0],
            train_target=name,
            train_tokens=len(training),
            test_tokens=[(posed.rows & split.is_test).sum() for posed in tested],
            scoring=", ".join(scorers),
            estimator=estimators.describe(self.estimator, classifies),
        )
        reasons = ". ".join(f"{name}: {reason}" for name, reason in left_out.items())
        scores = with_origin(scores, self.acts).assign(left_out=reasons)
        examples = self.acts.values[training[:: max(1, len(training) // _EXAMPLES_KEPT)]]
        return Probe(scores, fitted, split.is_test, _classes=classes, _examples=examples)

    @property
    def _scores_a_regression(self) -> bool:
        return any(map(is_of_regression, self.scorers.values()))

    def _scorers_for(self, estimator: Any, split: Split) -> dict[str, Any]:
        classifies = is_classifier(estimator)
        scorers = self.scorers or ({"accuracy": "accuracy"} if classifies else {"r2": "r2"})
        for name, scorer in scorers.items():
            if isinstance(scorer, str) and is_of_regression(scorer) == classifies:
                kind = "classifies" if classifies else "regresses"
                raise InputError(
                    f"This probe {kind} its target, so it has no {name}. Choose another score, or "
                    "another estimator."
                )
        if CODE_LENGTH in scorers.values() and not hasattr(estimator, "predict_proba"):
            raise InputError("A code length needs an estimator that has predict_proba.")
        if CODE_LENGTH in scorers.values() and split.units is None:
            raise InputError("A code length needs whole groups, and map has mixed these.")
        return scorers

    @torch.random.fork_rng()  # skorch draws from the global generator, even to predict
    def _trial(
        self,
        split: Split,
        scorers: dict[str, Any],
        estimator: Any,
        values: np.ndarray,
        taught: _Posed,
        tested: list[_Posed],
        is_probe: bool = False,
    ) -> tuple[Any, np.ndarray]:
        """Fit once. The results are [test, score, 3], and only the probe's need intervals."""
        units = np.zeros(len(values), int) if split.units is None else split.units

        def part(posed: _Posed, side: Rows) -> Part:
            rows = posed.rows & side
            return Part(values[rows], posed.target[side[posed.rows]], units[rows], split.seen[rows])

        def fit(on: Part) -> Any:
            groups = None if split.units is None else on.units
            return estimators.fit(estimator, on.values, on.target, groups, self.seed)

        training = part(taught, split.is_train)
        fitted, results = fit(training), np.empty((len(tested), len(scorers), 3))
        for line, posed in enumerate(tested):
            test = part(posed, split.is_test)
            for column, scorer in enumerate(scorers.values()):
                if scorer == CODE_LENGTH:
                    result = code_length(fit, training, part(posed, split.is_train), self.seed)
                else:
                    result = score(scorer, fitted, test, self.seed, with_interval=is_probe)
                results[line, column] = result
        return fitted, results

    def _prepare_baselines(self, asked: Iterable[str]) -> None:
        acts, stored = self.acts, self.acts.checked_baselines()
        has_items = acts.item in acts.meta
        on_the_values = {
            "chance": acts.values,
            "control": acts.values if has_items else "no column names a row's item; pass item=",
        }
        known = list(dict.fromkeys([*BASELINES, *stored.sources]))
        names = known if asked is BASELINES else check_choices("baseline", asked, known)
        self.inputs = {
            name: on_the_values[name] if name in on_the_values else stored.get(name, self.seed)
            for name in names
        }
        # By default, a baseline that these activations never had gets no column.
        had = {"chance", *stored.sources} | ({"control"} if has_items else set())
        self.columns = [name for name in names if name in had or asked is not BASELINES]

    def _baseline_scores(
        self, trial: Any, estimator: Any, split: Split, taught: _Posed, tested: list[_Posed]
    ) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """Each baseline's results, and why the others are left out."""
        results, left_out = {}, {}
        dummy = DummyClassifier() if is_classifier(estimator) else DummyRegressor()
        dummy = estimators.for_outputs(dummy, taught.target[0].size)
        for name, values in self.inputs.items():
            if isinstance(values, str):
                left_out[name] = values
                continue
            posed = [taught, *tested]
            if name == "control":
                pool = taught.target[split.is_train[taught.rows]]
                drawn = control_target(self.acts, pd.DataFrame(pool), self.seed)
                control = drawn.to_numpy().reshape(-1, *pool.shape[1:])
                posed = [replace(each, target=control[each.rows]) for each in posed]
                in_training = control[taught.rows & split.is_train]
                if (in_training == in_training[0]).all(axis=0).any():
                    left_out[name] = "these tokens fall in one class"
                    continue
            try:
                chosen = dummy if name == "chance" else estimator
                _, results[name] = trial(chosen, values, posed[0], posed[1:])
            except (ValueError, RuntimeError) as error:  # such as a module of another width
                left_out[name] = str(error)
        return results, left_out

    def _select(self, question: Question) -> tuple[Rows, pd.DataFrame]:
        """The rows that a question is about, and every row's target."""
        if not isinstance(question, tuple | list) or len(question) != 2:
            raise InputError(f"Expected a (task, target) pair, not {question!r}.")
        task, target = question
        meta = self.acts.meta
        check_choice("task", task, ["all", *task_names(self.acts)])
        is_kind_given = self.estimator is not None or self._scores_a_regression
        table = target_table(target, meta, is_kind_given).reset_index(drop=True)
        rows = table.notna().all(axis=1).to_numpy()
        if task != "all":
            rows = rows & meta["task"].isin([task]).to_numpy()
        if (levels := table[rows].nunique().min()) < 2:
            raise InputError(
                f"Target {target_name(target)!r} has {levels} level(s) among the tokens of task "
                f"{task!r}. Compare features with integers, not names. Or choose another role."
            )
        return rows, table


def task_names(acts: Activations) -> list[Any]:
    names = acts.meta["task"].dropna().unique().tolist() if "task" in acts.meta else []
    if "all" in names:
        raise InputError("Rename the task 'all': probes use that name for every task at once.")
    return names


def _encoded(table: pd.DataFrame, name: str, classes: Classes | None, n_outputs: int) -> np.ndarray:
    """A target as scikit-learn gets it."""
    if table.shape[1] != n_outputs:
        raise InputError(
            f"The probe has {n_outputs} output(s), and target {name!r} has {table.shape[1]}. "
            "Test on a target of the same form."
        )
    return classes.encode(table) if classes else as_numbers(table, name)


def _check_levels(question: Question, table: pd.DataFrame, side: str) -> None:
    if (levels := table.nunique().min()) < 2:
        raise InputError(
            f"The split leaves target {target_name(question[1])!r} {levels} level(s) among the "
            f"{side} tokens of task {question[0]!r}. Sample more, or change seed or test_fraction."
        )


def _classes(estimator: Any, table: pd.DataFrame, name: str) -> Classes:
    classes = Classes(table, numbered=estimators.holds_a_module(estimator))
    for (_, column), labels in zip(table.items(), classes.by_output, strict=True):
        if pd.api.types.is_float_dtype(column) and (labels % 1 != 0).any():
            raise InputError(
                f"Target {name!r} holds fractions, and the estimator is a classifier. Use a "
                'regressor, or make classes with pd.cut or astype("category").'
            )
    return classes
