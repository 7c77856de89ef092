"""Fit and score probes on one split of some activations, beside their baselines."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from interp.analyses.activations.baselines import FROM_A_MODEL
from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.activations.matrices import check_values
from interp.analyses.probes.estimators import default_estimator, for_several_outputs, seeded
from interp.analyses.probes.fitted import Probe
from interp.analyses.probes.targets import (
    Classes,
    Target,
    as_numbers,
    holds_quantities,
    target_name,
    target_table,
)
from interp.errors import InputError, check_choice, check_choices
from interp.evaluation.intervals import SHARE, Bounds, means_with_intervals
from interp.seeds import stream

Question = tuple[str, Target]  # a task, or "all", and what to decode under it
Rows = Bool[np.ndarray, " token"]
Truths = list[tuple[np.ndarray, np.ndarray]]  # for each test, its rows and their encoded target

BASELINES = ("chance", "control", *FROM_A_MODEL)
_EXAMPLES_KEPT = 256


class Prober:
    """One split of the groups, and the activations that probes and baselines read."""

    def __init__(
        self,
        acts: Activations,
        estimator: Any = None,
        test_fraction: float = 0.25,
        baselines: Iterable[str] | None = BASELINES,
        seed: int = 0,
    ) -> None:
        check_collected(acts)
        check_values(acts.values)
        self.acts, self.seed = acts, seed
        self.estimator = None if estimator is None else seeded(estimator, seed)
        self.split = acts.split(test_fraction, seed)

        # What each baseline reads, or the reason why it is left out.
        self.inputs: dict[str, Any] = {}
        self.columns: list[str] = []
        if baselines:
            self._prepare_baselines(baselines)

    def run(self, train: Question, tests: Sequence[Question]) -> Probe:
        """Fit on `train`. The scores have a line for each of `tests`."""
        rows, table = self._select(train, is_test=False)
        selections = [self._select(question, is_test=True) for question in tests]
        train_task, train_name = train[0], target_name(train[1])
        asked = [(task, target_name(tested)) for task, tested in tests]
        estimator, classes = self._estimator_for(table, train_name)

        n_outputs = table.shape[1]
        target = _encoded(table, train_name, classes, n_outputs)
        truths = [
            (test_rows, _encoded(test_table, test_name, classes, n_outputs))
            for (test_rows, test_table), (_, test_name) in zip(selections, asked, strict=True)
        ]
        fitted = clone(estimator).fit(self.acts.values[rows], target)

        scores = pd.DataFrame(asked, columns=["task", "target"])
        metric = "accuracy" if classes else "r2"
        scores[[metric, "low", "high"]] = self._scores(fitted, self.acts.values, truths)
        baselines, left_out = self._baseline_scores(estimator, rows, target, truths)
        if self.split.units is None:
            left_out["interval"] = "rows that are made from several groups are not independent"
        for baseline in self.columns:
            scores[baseline] = baselines.get(baseline, np.nan)
        scores = scores.assign(
            train_task=train_task,
            train_target=train_name,
            train_tokens=len(target),
            test_tokens=[len(truth) for _, truth in truths],
        )
        reasons = ". ".join(f"{name}: {reason}" for name, reason in left_out.items())
        scores = self.acts.named(scores).assign(left_out=reasons)

        stride = max(1, len(target) // _EXAMPLES_KEPT)
        examples = self.acts.values[np.flatnonzero(rows)[::stride]]
        return Probe(scores, fitted, self.split.is_test, _classes=classes, _examples=examples)

    def _estimator_for(self, table: pd.DataFrame, name: str) -> tuple[Any, Classes | None]:
        """An unfitted estimator for this target, and the target's classes if it classifies."""
        estimator = self.estimator
        if estimator is None:
            estimator = default_estimator(regresses=holds_quantities(table, name))
        classes = None
        if is_classifier(estimator):
            classes = Classes(table)
            _check_can_classify(table, name, classes)
        if table.shape[1] > 1:
            estimator = for_several_outputs(estimator)
        return estimator, classes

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
        self,
        estimator: Any,
        rows: Rows,
        target: np.ndarray,
        truths: Truths,
    ) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """Each baseline's score on each test, and why the others are left out."""
        scores, left_out = {}, {}
        dummy = DummyClassifier() if is_classifier(estimator) else DummyRegressor()
        for name, values in self.inputs.items():
            if isinstance(values, str):
                left_out[name] = values
                continue
            taught, tested = target, truths
            if name == "control":
                control = self._control(target)
                taught = control[rows]
                tested = [(test_rows, control[test_rows]) for test_rows, _ in truths]
                if (taught == taught[0]).all(axis=0).any():
                    left_out[name] = "these tokens fall in one class"
                    continue
            fitted = clone(dummy if name == "chance" else estimator).fit(values[rows], taught)
            scores[name] = self._scores(fitted, values, tested)[:, 0]
        return scores, left_out

    def _select(self, question: Question, is_test: bool) -> tuple[np.ndarray, pd.DataFrame]:
        """A mask of the tokens for one side of the split, and their targets."""
        if not isinstance(question, tuple | list) or len(question) != 2:
            raise InputError(f"Expected a (task, target) pair, not {question!r}.")
        task, target = question
        meta = self.acts.meta
        check_choice("task", task, ["all", *task_names(self.acts)])
        table = target_table(target, meta, is_kind_given=self.estimator is not None)
        side = self.split.is_test if is_test else self.split.is_train
        rows = side & table.notna().all(axis=1).to_numpy()
        if task != "all":
            rows &= meta["task"].isin([task]).to_numpy()
        levels = table[rows].nunique().min()
        if levels < 2:
            raise InputError(
                f"Target {target_name(target)!r} has {levels} level(s) among the "
                f"{'test' if is_test else 'training'} tokens of task {task!r}. "
                "Compare features with integers, not names. Or choose another role, or sample more."
            )
        return rows, table[rows]

    def _control(self, target: np.ndarray) -> np.ndarray:
        """A class per item, drawn as often as the target has it. Special tokens count as items."""
        meta, suite = self.acts.meta, self.acts.suite
        if suite is not None and self.acts.item == "item" and _holds_suite_items(self.acts):
            n_items = suite.vocab.n_items + 2
            special = suite.vocab.n_items + (meta["role"] == "eos").to_numpy()
            item = np.where(meta["item"].isna(), special, meta["item"].fillna(0).to_numpy(int))
        else:
            item, items = pd.factorize(meta[self.acts.item], sort=True, use_na_sentinel=False)
            n_items = len(items)
        return stream(self.seed, "control").choice(target, n_items)[item]

    def _scores(self, fitted: Any, values: np.ndarray, truths: Truths) -> np.ndarray:
        """For each test, the score and its interval over groups. Outputs count alike."""
        lines = []
        for rows, truth in truths:
            predicted = fitted.predict(values[rows]).reshape(len(truth), -1)
            truth = truth.reshape(len(truth), -1)
            if is_classifier(fitted):
                right = (predicted == truth).mean(axis=1)
                lines.append(self._ratio(right, np.ones(len(truth)), rows, SHARE))
            elif (variance := truth.var(axis=0)).all():
                missed = ((predicted - truth) ** 2 / variance).mean(axis=1)
                total = ((truth.mean(axis=0) - truth) ** 2 / variance).mean(axis=1)
                unexplained, least, most = self._ratio(missed, total, rows, (0.0, np.inf))
                lines.append(1 - np.array([unexplained, most, least]))
            else:  # a control task that gave every test token one value
                lines.append(np.full(3, np.nan))
        return np.array(lines)

    def _ratio(
        self, numerators: np.ndarray, denominators: np.ndarray, rows: Rows, bounds: Bounds
    ) -> np.ndarray:
        """The ratio of two totals over `rows`, and its interval when groups are resampled."""
        units = np.zeros(len(rows), int) if self.split.units is None else self.split.units
        group = pd.factorize(units[rows], sort=True)[0]
        sums, counts = (np.bincount(group, part)[:, None] for part in (numerators, denominators))
        return means_with_intervals(sums, counts, [bounds], self.seed)[0]


def task_names(acts: Activations) -> list[Any]:
    names = acts.meta["task"].dropna().unique().tolist() if "task" in acts.meta else []
    if "all" in names:
        raise InputError("Rename the task 'all': probes use that name for every task at once.")
    return names


def _holds_suite_items(acts: Activations) -> bool:
    """`map` may have dropped the roles, or numbered its own items."""
    assert acts.suite is not None
    items = acts.meta["item"].dropna()
    is_numbered = pd.api.types.is_numeric_dtype(items) and "role" in acts.meta
    return is_numbered and items.isin(range(acts.suite.vocab.n_items)).all()


def _encoded(table: pd.DataFrame, name: str, classes: Classes | None, n_outputs: int) -> np.ndarray:
    """A target as scikit-learn gets it."""
    if table.shape[1] != n_outputs:
        raise InputError(
            f"The probe has {n_outputs} output(s), and target {name!r} has {table.shape[1]}. "
            "Test on a target of the same form."
        )
    return classes.encode(table) if classes else as_numbers(table, name)


def _check_can_classify(table: pd.DataFrame, name: str, classes: Classes) -> None:
    for (_, column), labels in zip(table.items(), classes.by_output, strict=True):
        if pd.api.types.is_float_dtype(column) and (labels % 1 != 0).any():
            raise InputError(
                f"Target {name!r} holds fractions, and the estimator is a classifier. Use a "
                'regressor, or make classes with pd.cut or astype("category").'
            )
