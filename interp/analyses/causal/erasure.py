"""Does the model use what a probe reads? Erase it, by LEACE (Belrose et al., 2023), and see."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from concept_erasure import LeaceEraser
from jaxtyping import Float
from torch import Tensor

from interp.analyses.activations.collecting import collect
from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.probes.api import probe
from interp.analyses.probes.targets import Target, holds_quantities, target_name, target_table
from interp.analyses.variance.partitions import random_subspace
from interp.errors import InputError
from interp.evaluation.provenance import with_provenance
from interp.evaluation.scores import evaluate
from interp.evaluation.summary import summarize
from interp.interventions.edits import edit
from interp.interventions.replacing import name_of
from interp.limits import check_whole
from interp.model.hook_points import Edit
from interp.model.passes import Pass
from interp.model.transformer import Transformer
from interp.runs.fingerprints import model_name
from interp.seeds import stream
from interp.tasks import Batch, Roles
from interp.tasks.suite import task_indices

_CHECKED_SHARE = 1 / 3
# A fresh probe may get this much of the way from chance to a perfect score.
_TOLERANCE = 0.2
# With fewer held-out rows for each dimension, a probe would miss a trace that is there.
_ROWS_A_DIMENSION = 6
_ROUNDING = 1e-5


def erase(
    model: Transformer, acts: Activations, target: Target, *, seed: int = 0
) -> AbstractContextManager[None]:
    """Remove all linear trace of a target, at the site and the roles that `acts` came from.

    The trace goes within each task and role of `acts`, by the least change that does so. First an
    eraser is fitted on two thirds of the sequences, and a fresh probe must fail on the rest.

    Args:
        model: The model that `acts` were collected from.
        acts: From `collect`. A few hundred sequences a task are needed.
        target: What to erase, as for `fit_probe`.
        seed: For the check.

    Returns:
        A context manager, within which the target is erased.

    Raises:
        InputError: If `acts` are another model's, or too few to erase the target in new sequences;
            or if the model is then run on a task that they lack.
    """
    check_collected(acts)
    is_changed = "," in acts.site  # by `map` or `by_row`
    if is_changed or acts.measured_on.get("model") != model_name(model):
        raise InputError(
            "An eraser is fitted on this model's own activations, as interp.collect gives them."
        )
    acts = _with_target(acts, target)
    fitting, held_out = _divided(acts, seed)
    eraser = _Eraser.fit(fitting, target)
    for task in acts.meta["task"].unique():
        _fresh_probe(eraser, held_out.where(task=task), target, seed)
    return _Eraser.fit(acts, target).on(model, acts, f"the erasure of {target_name(target)}")


def erasure_effects(
    model: Transformer,
    batch: Batch,
    site: str,
    target: Target,
    *,
    role: Roles = "input",
    controls: int = 3,
    seed: int = 0,
) -> pd.DataFrame:
    """Whether a target can be read at a site, and whether the model uses it there.

    Each task gets an eraser, fitted on two thirds of the sequences. All else is on the other third.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run, teacher-forced. A few hundred sequences a task are needed.
        site: A hook's name, or a component.
        target: What to erase, as for `fit_probe`.
        role: The tokens to erase it at.
        controls: How many random erasures to average.
        seed: For the split, the probes, the controls and the intervals.

    Returns:
        A line per `task` and `metric`. `read_before` and `read_after` are a fresh probe's accuracy
        or r2, beside `chance`. `baseline` is the model's score, and `drop` what the erasure takes
        from it, between `low` and `high`. `random_drop` is that of random directions, drawn with
        the activations' covariance. They have the erasure's `rank`, and its `size`: the mean
        squared change, as a share of the variance. Labels say which item comes next, so
        "label_accuracy" scores the answer's order, and "item_accuracy" its copying too.

    Raises:
        InputError: If the sequences are too few to erase the target in new ones.
    """
    check_whole("controls", controls)
    acts = _with_target(collect(model, batch, site, role), target)
    tables = [
        _effects(model, batch, acts.where(task=task), target, controls, seed).assign(task=task)
        for task in acts.meta["task"].unique()
    ]
    table = pd.concat(tables, ignore_index=True).assign(target=target_name(target), site=site)
    first = ["task", "target", "metric"]
    return with_provenance(table[[*first, *table.columns.drop(first)]], model, batch, "teacher")


@dataclass(frozen=True)
class _Eraser:
    """Takes `(x - centre) @ change` from x."""

    centre: Float[Tensor, " width"]
    change: Float[Tensor, "width width"]

    @classmethod
    def fit(cls, acts: Activations, target: Target) -> "_Eraser":
        values = torch.tensor(acts.values, dtype=torch.float64)
        fitted = LeaceEraser.fit(values, _concept(acts, target), shrinkage=False, svd_tol=1e-6)
        return cls(values.mean(0), (fitted.proj_left @ fitted.proj_right).T)

    def __call__(self, x: Tensor) -> Tensor:
        taken = (x.flatten(1).cpu().double() - self.centre) @ self.change
        return x - taken.to(x).view_as(x)

    def size(self, acts: Activations) -> float:
        values = torch.tensor(acts.values)
        return float((self(values) - values).square().sum(1).mean() / values.var(0).sum())

    def on(self, model: Transformer, acts: Activations, name: str) -> AbstractContextManager[None]:
        name = f"{name} ({name_of(self.centre, self.change)})"
        erasing: Any = edit(model, acts.site, self, role=_roles(acts.meta), name=name)
        tasks = task_indices(model.suite, acts.meta["task"].unique().tolist())
        edits = {hook: partial(_only_under, tasks, plain) for hook, plain in erasing.edits.items()}
        return replace(erasing, edits=edits)


def _only_under(tasks: list[int], plain: Edit, activation: Tensor, forward_pass: Pass) -> Tensor:
    """Another task has the target in other directions, so the edit would only do damage."""
    for task in np.setdiff1d(forward_pass.layout.tasks, tasks):
        name = forward_pass.suite.task_names[task]
        raise InputError(f"This eraser was not fitted on {name}. Collect under that task too.")
    return plain(activation, forward_pass)


def _effects(
    model: Transformer, batch: Batch, acts: Activations, target: Target, controls: int, seed: int
) -> pd.DataFrame:
    """For the activations of one task."""
    fitting, held_out = _divided(acts, seed)
    eraser = _Eraser.fit(fitting, target)
    after, chance = _fresh_probe(eraser, held_out, target, seed)
    before = probe(held_out, target, baselines=[], seed=seed).iloc[0]
    rank, size = int(torch.linalg.matrix_rank(eraser.change, rtol=1e-6)), eraser.size(fitting)

    tested = batch[held_out.meta["row"].unique()]
    intact = evaluate(model, tested)
    metrics = [name for name in ("item_accuracy", "label_accuracy") if intact[name].notna().any()]

    def drops(under: _Eraser) -> pd.DataFrame:
        with under.on(model, acts, "an erasure"):
            return intact[metrics] - evaluate(model, tested)[metrics]

    draws = range(controls * seed, controls * (seed + 1))
    by_chance = [drops(_random_like(eraser, fitting, rank, size, draw)).mean() for draw in draws]
    changes = drops(eraser).assign(sequence=intact["sequence"])
    summary = summarize(changes, [], metrics, bounds=dict.fromkeys(metrics, (-1, 1)), seed=seed)
    reading = {"read_before": before[before["scoring"]], "read_after": after, "chance": chance}
    return summary[["metric"]].assign(
        **reading,
        baseline=intact[metrics].mean().to_numpy(),
        drop=summary["mean"],
        low=summary["low"],
        high=summary["high"],
        random_drop=np.mean(by_chance, axis=0),
        rank=rank,
        size=size,
        sequences=summary["sequences"],
    )


def _random_like(eraser: _Eraser, acts: Activations, rank: int, size: float, seed: int) -> _Eraser:
    basis = torch.tensor(random_subspace(acts, rank, matched=True, seed=seed))
    projection = _Eraser(eraser.centre, basis @ basis.T)
    return _Eraser(eraser.centre, projection.change * math.sqrt(size / projection.size(acts)))


def _fresh_probe(
    eraser: Callable[[Tensor], Tensor], held_out: Activations, target: Target, seed: int
) -> tuple[float, float]:
    """Its score after the erasure, and chance. An eraser that leaves too much is refused."""
    task, sequences = held_out.meta["task"].iloc[0], held_out.meta["sequence"].nunique()
    shortfall = _ROWS_A_DIMENSION * held_out.values.shape[1] / len(held_out)
    cause = "too few rows are left to check it on"
    if shortfall <= 1:
        erased = eraser(torch.tensor(held_out.values)).numpy()
        # A probe scales its inputs up, and would read the target in how float32 rounded it away.
        rounding = _ROUNDING * np.abs(held_out.values).max()
        erased = erased + stream(seed, "rounding").normal(0, rounding, erased.shape)
        line = probe(held_out.with_values(erased), target, baselines=["chance"], seed=seed).iloc[0]
        after, chance = line[line["scoring"]], line["chance"]
        shortfall = (after - chance) / (_TOLERANCE * max(1 - chance, 1e-9))
        if shortfall <= 1:
            return after, chance
        cause = f"a fresh probe still reads it at {after:.2f}, where chance is {chance:.2f}"
    needed = 100 * math.ceil(sequences / _CHECKED_SHARE * max(2, shortfall) / 100)
    raise InputError(
        f"These sequences are too few to erase {target_name(target)!r} under {task}: {cause}. "
        f"Try about {needed:,} of this length for each task."
    )


def _with_target(acts: Activations, target: Target) -> Activations:
    return acts[target_table(target, acts.meta, False).notna().all(axis=1).to_numpy()]


def _divided(acts: Activations, seed: int) -> tuple[Activations, Activations]:
    """A probe's test side lacks the rows that it has met, which would skew this check."""
    is_train = acts.split(_CHECKED_SHARE, seed).is_train
    return acts[is_train], acts[~is_train]


def _concept(acts: Activations, target: Target) -> Float[Tensor, "token column"]:
    """The target in numbers, with columns of its own for each task and role, centred there."""
    table: Any = target_table(target, acts.meta, False)
    if not holds_quantities(table, target_name(target)):
        table = pd.get_dummies(table.astype(object))
    numbers, blocks = table.to_numpy(float), []
    spread = np.where(numbers.std(axis=0) > 0, numbers.std(axis=0), 1)
    for rows in acts.meta.groupby(["task", "role"]).indices.values():
        blocks.append(np.zeros_like(numbers))
        blocks[-1][rows] = (numbers[rows] - numbers[rows].mean(axis=0)) / spread
    # The pooled trace too: a class may be commoner under one task or role than another.
    return torch.from_numpy(np.hstack([numbers / spread, *blocks]))


def _roles(meta: pd.DataFrame) -> list[str]:
    roles = meta["role"].unique().tolist()
    return ["predicting"] if "task" in roles and meta["step"].notna().all() else roles
