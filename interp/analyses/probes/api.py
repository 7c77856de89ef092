"""Probes: decode something about a token from its activations, beside the baselines for it."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from interp.analyses.activations.collecting import collect_many
from interp.analyses.activations.core import Activations
from interp.analyses.activations.tables import feature_names
from interp.analyses.probes.fitted import Probe
from interp.analyses.probes.prober import BASELINES, Prober, Question, task_names
from interp.analyses.probes.scoring import Scoring
from interp.analyses.probes.targets import Target, target_name
from interp.errors import InputError, check_choice, is_collection
from interp.model.sites import SiteNames
from interp.model.transformer import Transformer
from interp.tasks import Batch
from interp.tasks.vocabulary import check_roles


def fit_probe(
    acts: Activations,
    target: Target,
    *,
    task: str = "all",
    scoring: Scoring = None,
    estimator: Any = None,
    test_fraction: float = 0.25,
    baselines: Iterable[str] = BASELINES,
    seed: int = 0,
) -> Probe:
    """Train a probe, linear by default, on some sequences or prompts, and score it on the rest.

    The split is stratified by class as far as groups allow. A score is averaged over outputs, with
    a 95% interval over the test groups from `low` to `high`. With several scores, those columns and
    the baselines' start with the score's name, as in `f1_low`. A score that is undefined, or
    a baseline that cannot be right, is NaN, and `left_out` says why.

    Args:
        acts: From `collect`, `collect_text` or `Activations.from_arrays`.
        target: A column of `meta`, a list of columns, or a function of `meta` that gives a column
            or several. By default, floats are regressed and all else classified. NA is left out.
        task: Use only the rows with this value of `task`.
        scoring: A name or a scorer of scikit-learn's, "code_length" or "kappa", or a list or dict
            of those. By default "accuracy", or "r2" for a regression. "code_length" is the minimum
            description length (Voita & Titov, 2020): the online code of the training groups, in
            bits a row. A score never changes the estimator.
        estimator: Any scikit-learn classifier or regressor, skorch's too. The default standardises
            each dimension, and then fits logistic or ridge regression. One that cross-validates
            gets folds of whole groups.
        test_fraction: The share of the groups to hold out, under every task at once.
        baselines: By default, all that the activations have. "chance" knows only the training
            set's class frequencies, or its mean. "control" is the probe on a fixed random class per
            item, for selectivity (Hewitt & Liang, 2019).
            "embedding", "untrained" and any of your own are the probe
            on those activations.
        seed: For the split, the interval, the control, the untrained model and the estimator.

    Returns:
        The `Probe`, with its `scores`, `predict`, `weights` and `subspace`.

    Raises:
        InputError: For constant activations, a target with one level, or too few groups.
    """
    prober = Prober(acts, estimator, test_fraction, baselines, seed, scoring)
    return prober.run((task, target), [(task, target)])


def probe(acts: Activations, target: Target, *, task: str = "all", **options: Any) -> pd.DataFrame:
    """Score a probe on held-out groups, beside its baselines.

    Args:
        acts: From `collect`, `collect_text` or `Activations.from_arrays`.
        target: What to decode: a column of `meta`, a list of columns, or a function of `meta`.
        task: Use only the rows with this value of `task`.
        **options: `scoring`, `estimator` and the other options of `fit_probe`.

    Returns:
        One line: the score, its 95% interval from `low` to `high`, and a column for each
        baseline. `left_out` says why a baseline has no score.

    Raises:
        InputError: For constant activations, a target with one level, or too few groups.

    Examples:
        >>> import interp
        >>> model = interp.load("six-task")
        >>> batch = model.suite.sample(20, length=10, task="copy")
        >>> acts = interp.collect(model, batch, "hook_embed", role="input")
        >>> probe(acts, "shape", baselines=["chance"])["accuracy"].item()
        1.0
    """
    return fit_probe(acts, target, task=task, **options).scores


def cross_decode(
    acts: Activations,
    train: Question,
    test: Question | Sequence[Question],
    **options: Any,
) -> pd.DataFrame:
    """Fit a probe on one task and target, and score it on others.

    Groups are split once, so no test sequence is seen in training under any task.

    Args:
        acts: Activations whose `meta` has a `task` column.
        train: A (task, target) to fit on. The task "all" pools the tasks.
        test: A (task, target) to score on, or a list of them.
        **options: `scoring`, `estimator` and the other options of `fit_probe`.

    Returns:
        A line for each test, with the columns of `probe`, and `train_task` and `train_target`.

    Raises:
        InputError: For an unknown task or target, or for what `fit_probe` refuses.
    """
    tests: list[Any] = [test] if len(test) and not is_collection(test[0]) else list(test)
    if not tests:
        raise InputError("Name at least one (task, target) to test on.")
    return Prober(acts, **options).run(train, tests).scores


def cross_decoding_matrix(
    acts: Activations,
    targets: Target | Iterable[Target] | None = None,
    tasks: str | Iterable[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """`cross_decode` from every (task, target) to every other.

    Args:
        acts: Activations whose `meta` has a `task` column.
        targets: What to decode. By default, the suite's features.
        tasks: By default, all that the activations have.
        **options: `scoring`, `estimator` and the other options of `fit_probe`.

    Returns:
        A line for each pair, with the columns of `cross_decode`.

    Raises:
        InputError: For an unknown task or target, or for what `fit_probe` refuses.
    """
    prober = Prober(acts, **options)
    targets = feature_names(acts, "targets") if targets is None else targets
    questions = _questions(acts, tasks, targets)
    tables = [prober.run(train, questions).scores for train in questions]
    return pd.concat(tables, ignore_index=True)


def sweep_probes(
    model: Transformer,
    batch: Batch,
    sites: SiteNames,
    targets: Target | Iterable[Target],
    *,
    roles: str | Iterable[str] = "output",
    tasks: str | Iterable[str] | None = None,
    mode: str = "teacher",
    **options: Any,
) -> pd.DataFrame:
    """Collect activations, and fit a `probe` for each site, role, task and target.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run.
        sites: Names of hooks or components.
        targets: What to decode, as for `fit_probe`. Each needs a name of its own.
        roles: The tokens to read. Each role is probed by itself.
        tasks: By default, each of the batch's by itself. "all" pools them.
        mode: As in `collect`.
        **options: `scoring`, `estimator` and the other options of `fit_probe`.

    Returns:
        A line for each probe: `site`, `role`, and the columns of `probe`.

    Raises:
        InputError: For what `collect` or `fit_probe` refuses.
    """
    tables, targets = [], _listed(targets)
    for role in check_roles(roles):
        for acts in collect_many(model, batch, sites, role, mode=mode).values():
            prober = Prober(acts, **options)
            for question in _questions(acts, tasks, targets):
                tables.append(prober.run(question, [question]).scores.assign(role=role))
    table = pd.concat(tables, ignore_index=True).drop(columns=["train_task", "train_target"])
    return table[["site", "role", *table.columns.drop(["site", "role"])]]


def _questions(acts: Activations, tasks: Any, targets: Any) -> list[Question]:
    present = task_names(acts)
    if tasks is None:
        tasks = present or ["all"]
    names = list(dict.fromkeys(tasks)) if is_collection(tasks) else [tasks]
    if not names:
        raise InputError("No task was selected. Name at least one.")
    for name in names:
        check_choice("task", name, ["all", *present])
    return [(task, target) for target in _listed(targets) for task in names]


def _listed(targets: Any) -> list[Target]:
    listed = [targets] if isinstance(targets, str) or callable(targets) else list(targets)
    if not listed or len({target_name(target) for target in listed}) < len(listed):
        raise InputError("Give one or more targets with different names. Use def, not lambda.")
    return listed
