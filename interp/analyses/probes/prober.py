"""The core of every function that fits a probe: split, fit, and score beside the baselines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from interp.analyses.activations.baselines import FROM_A_MODEL, SCORE_COLUMNS, baselines_of
from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.activations.matrices import check_values
from interp.analyses.activations.splits import Mask, Split, Splitter
from interp.analyses.activations.tables import with_origin
from interp.analyses.probes import estimators, scoring
from interp.analyses.probes.adapter import Adapter, adapters_for
from interp.analyses.probes.control import control_target
from interp.analyses.probes.fitted import Probe
from interp.analyses.probes.scoring import CODE_LENGTH, Dataset, Scoring, find_scorers
from interp.analyses.probes.targets import Target, holds_quantities, target_name, target_table
from interp.errors import InputError, check_choice, check_choices
from interp.seeds import forked_generators

Question = tuple[str, Target]  # a task, or "all", and what to decode under it
BASELINES = ("chance", "control", *FROM_A_MODEL)
_EXAMPLES_KEPT = 256
# What scikit-learn and torch raise for data that an estimator cannot take, such as another width.
_UNFIT = (ValueError, RuntimeError, IndexError)


@dataclass(frozen=True)
class _Plan:
    """What a probe and its baselines share. `code_splits` has one for each test, or none."""

    train: Question
    tests: Sequence[Question]
    adapters: list[Adapter]
    scorers: dict[str, Any]
    split: Split
    code_splits: list[Split]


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
        self._targets: dict[tuple[int, int], tuple] = {}

        stored = list(baselines_of(acts).sources)
        known = list(dict.fromkeys([*BASELINES, *stored]))
        if baselines is BASELINES:  # one that these activations never had then gets no column
            had = ["chance", *stored, *(["control"] if acts.item in acts.meta else [])]
            self.baselines, self.columns = known, [name for name in known if name in had]
        else:
            self.baselines = check_choices("baseline", baselines, known) if baselines else []
            self.columns = self.baselines
        if taken := self.scorers.keys() & {*self.columns, *SCORE_COLUMNS - {"accuracy", "r2"}}:
            raise InputError(f"A score cannot be called {min(taken)!r}: another column is.")

    def run(self, train: Question, tests: Sequence[Question]) -> Probe:
        """Fit on `train`. The scores have a line for each of `tests`."""
        plan = self._plan(train, tests)
        try:
            fitted, results = self._fit_and_score(plan)
        except _UNFIT as error:
            name = target_name(train[1])
            raise InputError(f"Cannot fit and score a probe for {name!r}: {error}") from error
        baselines, left_out = {}, {}
        for name in self.baselines:
            try:
                _, baselines[name] = self._fit_and_score(plan, name)
            except _UNFIT as error:
                left_out[name] = str(error)
        for name, result in ({"probe": results} | baselines).items():
            if np.isnan(result[..., 0]).any():
                left_out[name] = "a score is undefined for its predictions"
        if plan.split.units is None:
            left_out["interval"] = "map makes other lines on each side, and may mix groups"
        elif np.isnan(results[..., 1]).any():
            left_out["interval"] = "the score is undefined without some of the test groups"

        split, acts = plan.split, plan.split.acts
        training = np.flatnonzero(self._select(acts, train)[0] & split.is_train)
        scores = self._table(plan, results, baselines).assign(
            train_task=train[0],
            train_target=target_name(train[1]),
            train_tokens=len(training),
            test_tokens=[(self._select(acts, test)[0] & split.is_test).sum() for test in tests],
            scoring=", ".join(plan.scorers),
            estimator=estimators.describe(self.estimator, is_classifier(fitted[0])),
        )
        reasons = ". ".join(f"{name}: {reason}" for name, reason in left_out.items())
        scores = with_origin(scores, acts).assign(left_out=reasons)
        is_test = split.is_test if acts.meta is self.acts.meta else np.zeros(len(self.acts), bool)
        examples = acts.values[training[:: max(1, len(training) // _EXAMPLES_KEPT)]]
        return Probe(scores, is_test, _adapters=fitted, _examples=examples)

    def _plan(self, train: Question, tests: Sequence[Question]) -> _Plan:
        (rows, table), name = self._select(self.acts, train), target_name(train[1])
        estimator = self.estimator
        if estimator is None:
            estimator = estimators.default_estimator(holds_quantities(table[rows], name))
        classes = table[rows] if is_classifier(estimator) else None
        n_folds = estimators.most_folds(estimator)
        splitter = Splitter(self.acts, self.test_fraction, self.seed, classes, n_folds)
        split = splitter.train_and_test()

        rows, table = self._select(split.acts, train)
        _check_levels(train, table[rows & split.is_train], "training")
        adapters = adapters_for(estimator, table[rows], name)
        for test in tests:
            test_rows, test_table = self._select(split.acts, test)
            held_out = test_table[test_rows & split.is_test]
            _check_levels(test, held_out, "test")
            if test_table.shape[1] != table.shape[1]:
                raise InputError(
                    f"The probe has {table.shape[1]} output(s), and target "
                    f"{target_name(test[1])!r} has {test_table.shape[1]}. Test on a target of "
                    "the same form."
                )
            if classes is not None:
                _check_shares_a_class(test, table[rows & split.is_train], held_out)
        scorers = self.scorers or find_scorers("r2" if classes is None else "accuracy")
        for score_name, scorer in scorers.items():
            scoring.check_scorer(score_name, scorer, adapters[0])
        code_splits = []
        if CODE_LENGTH in scorers.values():
            asked = [self._select(self.acts, question)[0] for question in (train, *tests)]
            code_splits = [splitter.code_blocks(asked[0] | rows) for rows in asked[1:]]
        return _Plan(train, tests, adapters, scorers, split, code_splits)

    @forked_generators("cpu")  # a scorer may call a skorch estimator itself
    def _fit_and_score(
        self, plan: _Plan, baseline: str | None = None
    ) -> tuple[list[Adapter], np.ndarray]:
        """The probe, or one of its baselines. The results are [test, score, 3]."""
        adapters, split = plan.adapters, plan.split
        if baseline == "chance":
            dummy = DummyClassifier() if is_classifier(adapters[0]) else DummyRegressor()
            adapters = [replace(adapter, estimator=dummy) for adapter in adapters]

        def fit(rows: Dataset) -> list[Adapter]:
            outputs = zip(adapters, rows.targets, strict=True)
            return [one.fitted(rows.values, y, rows.folds, self.seed) for one, y in outputs]

        dataset = partial(self._dataset, plan, baseline)
        fitted = fit(dataset(split, plan.train, split.is_train))
        results = np.empty((len(plan.tests), len(plan.scorers), 3))
        for line, question in enumerate(plan.tests):
            test = dataset(split, question, split.is_test)
            for column, scorer in enumerate(plan.scorers.values()):
                if scorer == CODE_LENGTH:
                    blocks = plan.code_splits[line]
                    train = dataset(blocks, plan.train, blocks.is_train)
                    coded = dataset(blocks, question, blocks.is_train)
                    results[line, column] = scoring.code_length(fit, train, coded, self.seed)
                else:
                    results[line, column] = scoring.score(scorer, fitted, test, self.seed)
        return fitted, results

    def _dataset(
        self, plan: _Plan, baseline: str | None, split: Split, question: Question, side: Mask
    ) -> Dataset:
        """A question's rows on one side. Raises the reason if a baseline has to be left out."""
        acts, values = split.acts, split.acts.values
        rows, table = self._select(acts, question)
        if baseline == "control":
            if acts.item not in acts.meta:
                raise InputError("no column names a row's item; pass item=")
            train_rows, train_table = self._select(acts, plan.train)
            table = control_target(acts, train_table[train_rows & split.is_train], self.seed)
            if table[train_rows & split.is_train].nunique().min() < 2:
                raise InputError("these tokens fall in one class")
        elif baseline not in (None, "chance"):
            values = split.baselines.get(baseline, self.seed)
            if isinstance(values, str):
                raise InputError(values)
        rows, name = rows & side, target_name(question[1])
        targets = [adapter.encode(table[rows], name) for adapter in plan.adapters]
        # Only the probe's own scores get intervals.
        units = split.units[rows] if baseline is None and split.units is not None else None
        places = split.folds[rows], split.block[rows], acts._contexts[rows]
        return Dataset(values[rows], targets, units, *places)

    def _table(
        self, plan: _Plan, results: np.ndarray, baselines: dict[str, np.ndarray]
    ) -> pd.DataFrame:
        lines = [(task, target_name(target)) for task, target in plan.tests]
        table = pd.DataFrame(lines, columns=["task", "target"])
        for index, name in enumerate(plan.scorers):
            prefix = f"{name}_" if len(plan.scorers) > 1 else ""
            table[[name, f"{prefix}low", f"{prefix}high"]] = results[:, index]
            for column in self.columns:
                has_score = column in baselines
                table[prefix + column] = baselines[column][:, index, 0] if has_score else np.nan
        return table

    def _select(self, acts: Activations, question: Question) -> tuple[Mask, pd.DataFrame]:
        """The rows that a question is about, and every row's target."""
        if not isinstance(question, tuple | list) or len(question) != 2:
            raise InputError(f"Expected a (task, target) pair, not {question!r}.")
        task, target = question
        check_choice("task", task, ["all", *task_names(self.acts)])
        table = self._target_table(target, acts.meta)
        rows = table.notna().all(axis=1).to_numpy()
        if task != "all":
            rows = rows & acts.meta["task"].isin([task]).to_numpy()
        if (levels := table[rows].nunique().min()) < 2:
            raise InputError(
                f"Target {target_name(target)!r} has {levels} level(s) among the tokens of task "
                f"{task!r}. Compare features with integers, not names. Or choose another role."
            )
        return rows, table

    def _target_table(self, target: Target, meta: pd.DataFrame) -> pd.DataFrame:
        """Made once, as a user's function may be slow or random. The cache keeps its keys alive."""
        if (key := (id(target), id(meta))) not in self._targets:
            table = target_table(target, meta, self.estimator is not None).reset_index(drop=True)
            is_remade = callable(target) and meta is not self.acts.meta
            if is_remade and table.equals(self._target_table(target, self.acts.meta)):
                raise InputError(
                    f"Target {target_name(target)!r} does not follow the lines that map makes on "
                    "each side of the split. Build it from the meta that it is given."
                )
            self._targets[key] = table, target, meta
        return self._targets[key][0]


def task_names(acts: Activations) -> list[Any]:
    names = acts.meta["task"].dropna().unique().tolist() if "task" in acts.meta else []
    if "all" in names:
        raise InputError("Rename the task 'all': probes use that name for every task at once.")
    return names


def _check_shares_a_class(test: Question, trained: pd.DataFrame, held_out: pd.DataFrame) -> None:
    """Or the probe would score 0, however well the activations hold the target."""
    for known, asked in zip(trained.to_numpy(object).T, held_out.to_numpy(object).T, strict=True):
        if set(known).isdisjoint(asked):
            raise InputError(
                f"Training has none of the test's classes of {target_name(test[1])!r}. A split "
                "keeps groups whole, so a class must be in several, and under one name."
            )


def _check_levels(question: Question, table: pd.DataFrame, side: str) -> None:
    if (levels := table.nunique().min()) < 2:
        raise InputError(
            f"The split leaves target {target_name(question[1])!r} {levels} level(s) among the "
            f"{side} tokens of task {question[0]!r}. Sample more, or change seed or test_fraction."
        )
