"""Probes: decode something about a token from its activations, beside the baselines for it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge

from interp.analyses.activations import Activations, check_values, collect, collect_many, columns_of
from interp.errors import InputError, check_choice, check_choices
from interp.evaluation.summary import bootstrap_sums, interval
from interp.model import Transformer
from interp.model.sites import SiteNames
from interp.seeds import stream
from interp.tasks import Batch
from interp.tasks.roles import check_roles

Target = str | Callable[[pd.DataFrame], Any]
Question = tuple[str, Target]  # a task, or "all", and what to decode under it

BASELINES = ("chance", "control", "embedding", "untrained")


def probe(acts: Activations, target: Target, *, task: str = "all", **options: Any) -> pd.DataFrame:
    """Fit a probe for a column of `meta`, or a function of it, and score it on other sequences.

    See `cross_decode` for the options and the columns.
    """
    return cross_decode(acts, (task, target), [(task, target)], **options)


def cross_decode(
    acts: Activations,
    train: Question,
    test: Question | Sequence[Question],
    *,
    estimator: Any = None,
    test_fraction: float = 0.25,
    baselines: Iterable[str] = BASELINES,
    seed: int = 0,
) -> pd.DataFrame:
    """Fit a probe on one (task, target) and score it on each of `test`, a line each.

    Sequences are split once, so no test sequence is seen in training under any task. Tokens whose
    target is NA are left out. `estimator` is any scikit-learn classifier or regressor, by default
    logistic regression (ridge for a float target). The score is `accuracy` or `r2`, with a 95%
    interval over test sequences from `low` to `high`. Its baselines are:

    - `chance`: always the training set's commonest class, or its mean;
    - `control`: the probe on a fixed random class per item (Hewitt & Liang, 2019), or NaN
      if the tokens fall in one class, as special tokens do;
    - `embedding`, `untrained`: the probe on the input embedding, and on an untrained model.
    """
    return _Prober(acts, estimator, test_fraction, baselines, seed).run(train, test)


def cross_decoding_matrix(
    acts: Activations,
    targets: Target | Iterable[Target] | None = None,
    tasks: str | Iterable[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """`cross_decode` from every (task, target) to every other. Targets default to the features."""
    prober = _Prober(acts, **options)
    questions = _questions(acts, tasks, acts.suite.feature_names if targets is None else targets)
    return pd.concat([prober.run(train, questions) for train in questions], ignore_index=True)


def sweep_probes(
    model: Transformer,
    batch: Batch,
    sites: SiteNames,
    targets: Target | Iterable[Target],
    *,
    roles: str | Iterable[str] = "output",
    tasks: str | Iterable[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A `probe` for each site, role, task and target. The task "all" pools the tasks."""
    tables, targets = [], _listed(targets)
    for role in check_roles(roles):
        for acts in collect_many(model, batch, sites, role).values():
            prober = _Prober(acts, **options)
            for question in _questions(acts, tasks, targets):
                tables.append(prober.run(question, [question]).assign(role=role))
    table = pd.concat(tables, ignore_index=True).drop(columns=["train_task", "train_target"])
    return table[["site", "role", *table.columns.drop(["site", "role"])]]


class _Prober:
    """One split of the sequences, and the activations that probes and baselines read."""

    def __init__(
        self,
        acts: Activations,
        estimator: Any = None,
        test_fraction: float = 0.25,
        baselines: Iterable[str] = BASELINES,
        seed: int = 0,
    ) -> None:
        if not isinstance(acts, Activations) or acts.batch is None:
            raise InputError("Probes split by sequence, so they need the result of interp.collect.")
        check_values(acts.values)
        self.acts, self.estimator, self.seed = acts, estimator, seed
        self.baselines = check_choices("baseline", baselines, BASELINES) if baselines else []

        # The batch's own sequences, so that every selection from it gets the same split.
        tested, _ = acts.batch.split(test_fraction, seed)
        self.is_test = acts.meta["sequence"].isin(tested.sequence).to_numpy()
        self.inputs = {name: self._inputs(name) for name in ("probe", *self.baselines)}

    def run(self, train: Question, test: Question | Sequence[Question]) -> pd.DataFrame:
        tests: list[Any] = [test] if len(test) and isinstance(test[0], str) else list(test)
        if not tests:
            raise InputError("Name at least one (task, target) to test on.")
        rows, target = self._select(train, is_test=False)
        selections = [self._select(question, is_test=True) for question in tests]
        estimator = self._estimator(target)
        classifies = is_classifier(estimator)
        metric, control = "accuracy" if classifies else "r2", self._control(target)

        lines: list[dict[str, Any]] = [
            {"task": task, "target": _name(each)} for task, each in tests
        ]
        for name, values in self.inputs.items():
            if name == "control" and len(np.unique(control[rows])) < 2:
                lines = [line | {name: np.nan} for line in lines]
                continue
            dummy = DummyClassifier() if classifies else DummyRegressor()
            fitted = clone(dummy if name == "chance" else estimator)
            fitted.fit(values[rows], control[rows] if name == "control" else target)
            for line, (test_rows, truth) in zip(lines, selections, strict=True):
                truth = control[test_rows] if name == "control" else truth
                scores = self._score(
                    fitted.predict(values[test_rows]), truth, test_rows, classifies
                )
                named = (metric, "low", "high") if name == "probe" else (name,)
                line.update(zip(named, scores, strict=False))

        return pd.DataFrame(lines).assign(
            train_task=train[0],
            train_target=_name(train[1]),
            train_tokens=len(target),
            test_tokens=[len(truth) for _, truth in selections],
            site=self.acts.site,
            intervention=self.acts.intervention,
        )

    def _inputs(self, name: str) -> np.ndarray:
        acts, model = self.acts, self.acts.model
        if name not in ("embedding", "untrained"):
            return acts.values
        site = "blocks.0.hook_resid_pre" if name == "embedding" else acts.site
        if name == "untrained":
            model = Transformer(acts.suite, model.architecture, self.seed)
            model = model.with_uniform_heads() if acts.model.padding_heads else model
            model.set_use_attn_result(acts.model.cfg.use_attn_result)
            model.set_use_split_qkv_input(acts.model.cfg.use_split_qkv_input)
        assert acts.batch is not None
        other = collect(model, acts.batch, site, list(acts.meta["role"].unique()))
        own, theirs = (
            pd.MultiIndex.from_frame(each.meta[["row", "pos"]]) for each in (acts, other)
        )
        return other.values[theirs.get_indexer(own)]

    def _select(self, question: Question, is_test: bool) -> tuple[np.ndarray, np.ndarray]:
        """A mask of the tokens for one side of the split, and their targets."""
        if isinstance(question, str) or len(question) != 2:
            raise InputError(f"Expected a (task, target) pair, not {question!r}.")
        (task, target), meta = question, self.acts.meta
        check_choice("task", task, ["all", *meta["task"].unique()])
        if not (callable(target) or isinstance(target, str)):
            raise InputError("A target is the name of a column of meta, or a function of meta.")
        values = target(meta.copy()) if callable(target) else columns_of(meta, target).iloc[:, 0]
        if np.shape(values) != (len(meta),):
            raise InputError(
                f"Target {_name(target)!r} must give one value per line of meta. "
                'Read columns as meta["shape"], not as meta.shape.'
            )
        # A Series is matched by its index, so that a sorted or regrouped one still lines up.
        values = values.reindex(meta.index) if isinstance(values, pd.Series) else pd.Series(values)
        rows = (self.is_test == is_test) & values.notna().to_numpy()
        rows &= task == "all" or (meta["task"] == task).to_numpy()
        if values[rows].nunique() < 2:
            raise InputError(
                f"Target {_name(target)!r} has {values[rows].nunique()} level(s) among the "
                f"{'test' if is_test else 'training'} tokens of task {task!r}. "
                "Compare features with integers, not names. Or choose another role, or sample more."
            )
        return rows, np.array(values[rows].tolist())

    def _estimator(self, target: np.ndarray) -> Any:
        if self.estimator is None:
            return Ridge() if target.dtype.kind == "f" else LogisticRegression(max_iter=2_000)
        is_instance = hasattr(self.estimator, "get_params") and not isinstance(self.estimator, type)
        if not is_instance or not (is_classifier(self.estimator) or is_regressor(self.estimator)):
            raise InputError(
                f"Pass a scikit-learn classifier or regressor object, not {self.estimator!r}."
            )
        parameters = self.estimator.get_params()
        unseeded = [
            key for key in parameters if key.endswith("random_state") and parameters[key] is None
        ]
        return clone(self.estimator).set_params(**dict.fromkeys(unseeded, self.seed))

    def _control(self, target: np.ndarray) -> np.ndarray:
        """A class per item, drawn as often as the target has it. Special tokens count as items."""
        meta, n_items = self.acts.meta, self.acts.suite.vocab.n_items
        special = n_items + (meta["role"] == "eos").to_numpy()
        item = np.where(meta["item"].isna(), special, meta["item"].fillna(0).to_numpy(dtype=int))
        return stream(self.seed, "control").choice(target, n_items + 2)[item]

    def _score(
        self, predicted: np.ndarray, truth: np.ndarray, rows: np.ndarray, classifies: bool
    ) -> tuple[float, float, float]:
        sequence = pd.factorize(self.acts.meta["sequence"][rows], sort=True)[0]
        if classifies:
            terms = [predicted == truth]
        else:
            truth = truth.astype(float)
            terms = [(predicted - truth) ** 2, truth - truth.mean(), (truth - truth.mean()) ** 2]
        n, *sums = bootstrap_sums(
            np.stack([np.ones(len(truth)), *terms], axis=1), sequence, self.seed
        ).T
        with np.errstate(invalid="ignore", divide="ignore"):
            scores = sums[0] / n if classifies else 1 - sums[0] / (sums[2] - sums[1] ** 2 / n)
        return interval(scores, sequence.max() + 1)


def _questions(
    acts: Activations, tasks: str | Iterable[str] | None, targets: Any
) -> list[Question]:
    present = list(columns_of(acts.meta, "task")["task"].unique())
    names = check_choices("task", present if tasks is None else tasks, ["all", *present])
    return [(task, target) for target in _listed(targets) for task in names]


def _listed(targets: Any) -> list[Target]:
    listed = [targets] if isinstance(targets, str) or callable(targets) else list(targets)
    if not listed or len({_name(target) for target in listed}) < len(listed):
        raise InputError("Give one or more targets with different names. Use def, not lambda.")
    return listed


def _name(target: Target) -> str:
    return getattr(target, "__name__", str(target))
