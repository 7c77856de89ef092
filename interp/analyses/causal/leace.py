"""Fit a LEACE eraser (Belrose et al., 2023) on lists of one task and length, and check it."""

from dataclasses import dataclass
from math import ceil
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from interp.analyses.activations.core import Activations
from interp.analyses.probes.targets import Target, holds_quantities, target_name, target_table
from interp.errors import InputError
from interp.seeds import stream

# It compiles two functions that we never call with torch.jit.script, which torch 2.16 has dropped.
with mock.patch("torch.jit.script", lambda function: function, create=True):
    from concept_erasure import LeaceEraser

_HELD_OUT_SHARE = 1 / 3
# The most that a fresh probe may still get, on any class or quantity.
_MOST_AUC, _MOST_R2 = 0.65, 0.1
# With fewer held-out rows, a probe would miss a trace that is there.
_ROWS_A_DIMENSION, _ROWS_A_CLASS = 6, 10
_FOLDS = 5
_ROUNDING = 1e-5
# What a target may be a function of. Its controls are random functions of the same column.
_CONTROL_COLUMNS = ("item", "next_item", "label", "next_label", "rank", "pos")

TaskAndLength = tuple[str, int]


@dataclass(frozen=True, eq=False)
class Concept:
    """A target at the tokens of one task and length, with their activations."""

    name: str
    target: pd.DataFrame
    values: Float[np.ndarray, "token width"]
    meta: pd.DataFrame
    is_held_out: Bool[np.ndarray, " token"]
    seed: int

    def fit(self, target: pd.DataFrame) -> LeaceEraser:
        """It removes the trace within each role, and that of the roles together."""
        numbers = self._as_numbers(target)[~self.is_held_out]
        numbers = numbers / np.where(numbers.std(axis=0) > 0, numbers.std(axis=0), 1)
        roles, columns = self.meta["role"][~self.is_held_out].to_numpy(), [numbers]
        for role in np.unique(roles):
            in_role = roles == role
            columns.append(np.where(in_role[:, None], numbers - numbers[in_role].mean(axis=0), 0))
        values = torch.tensor(self.values[~self.is_held_out], dtype=torch.float64)
        return LeaceEraser.fit(values, torch.from_numpy(np.hstack(columns)), svd_tol=1e-6)

    def checked_eraser(self) -> LeaceEraser:
        eraser = self.fit(self.target)
        if cause := self.failure(eraser, self.values[self.is_held_out]):
            task, length = self.meta[["task", "length"]].iloc[0]
            raise InputError(
                f"{self.meta['sequence'].nunique():,} sequences of length {length} are too few to "
                f"erase {self.name!r} under {task}: {cause}. Each task and length is erased by "
                "itself, so sample more, or fewer lengths."
            )
        return eraser

    def failure(
        self, eraser: LeaceEraser, held_out: Float[np.ndarray, "held_out width"]
    ) -> str | None:
        """Why the check fails, if it does: on all the tokens, or on a role that has enough."""
        wanted, meta = self._as_numbers(self.target)[self.is_held_out], self.meta[self.is_held_out]
        least = _ROWS_A_DIMENSION * held_out.shape[1]
        if len(wanted) < least or meta["sequence"].nunique() < _FOLDS:
            rows_each = len(self.meta) / self.meta["sequence"].nunique()
            needed = ceil(max(ceil(least / rows_each), _FOLDS) / _HELD_OUT_SHARE)
            return f"checking it takes at least {needed:,}"
        erased, sequences = self.erased(eraser, held_out), meta["sequence"].to_numpy()
        by_role = meta.groupby("role").indices.values()
        for rows in [slice(None), *(rows for rows in by_role if least <= len(rows) < len(meta))]:
            if cause := _trace(erased[rows], wanted[rows], sequences[rows]):
                return cause
        return None

    def erased(self, eraser: LeaceEraser, values: np.ndarray) -> np.ndarray:
        """With noise, as a probe scales its inputs up, and would read float32's rounding."""
        erased = eraser(torch.tensor(values, dtype=torch.float64)).numpy()
        rounding = _ROUNDING * np.abs(values).max()
        return erased + stream(self.seed, "rounding").normal(0, rounding, values.shape)

    def control_column(self) -> str:
        """The column whose values the target groups or measures. Failing that, the item."""
        outcomes = pd.util.hash_pandas_object(self.target, index=False)
        is_quantity = holds_quantities(self.target, self.name)
        has_dropped_items = (self.meta["rank"].isna() & (self.meta["role"] == "input")).any()
        for column in _CONTROL_COLUMNS:
            if column == "rank" and has_dropped_items:
                continue  # they share one rank, NA, so any function of it gives `kept` away
            by_value = outcomes.groupby(self.meta[column], dropna=False).nunique()
            # A class for each value would only be renamed by a shuffle.
            if by_value.eq(1).all() and (is_quantity or outcomes.nunique() < len(by_value)):
                return column
        return "item"

    def control_target(self, column: str, rng: np.random.Generator) -> pd.DataFrame:
        """A control task: each value of `column` gets the target of another, at random."""
        groups = pd.factorize(self.meta[column], use_na_sentinel=False)[0]
        shuffled = rng.permutation(len(groups))
        one_of_each = shuffled[np.unique(groups[shuffled], return_index=True)[1]]
        return self.target.iloc[rng.permutation(one_of_each)[groups]]

    def _as_numbers(self, target: Any) -> Float[np.ndarray, "token column"]:
        if not holds_quantities(self.target, self.name):
            target = pd.get_dummies(target.astype(object))
        return target.to_numpy(float)


def concepts_of(acts: Activations, target: Target, seed: int) -> dict[TaskAndLength, Concept]:
    """Divide the tokens that have a target among the erasers, and hold some sequences out."""
    table, name = target_table(target, acts.meta, False).reset_index(drop=True), target_name(target)
    meta, concepts = acts.meta.reset_index(drop=True), {}
    groups: Any = meta[table.notna().all(axis=1)].groupby(["task", "length"], sort=False)
    for (task, length), lines in groups:
        wanted, values = table.loc[lines.index], acts.values[lines.index]
        if wanted.nunique().min() < 2:
            raise InputError(
                f"Erasure works within each task and length, and {name!r} does not vary among "
                f"these tokens of {task} at length {length}. Choose another target, or role."
            )
        sequences = stream(seed, "erasure split").permutation(np.unique(lines["sequence"]))
        held_out = sequences[: round(_HELD_OUT_SHARE * len(sequences))]
        is_held_out = lines["sequence"].isin(held_out).to_numpy()
        concepts[task, int(length)] = Concept(name, wanted, values, lines, is_held_out, seed)
    if not concepts:
        raise InputError(f"{name!r} is NA at all of these tokens. Choose another role.")
    return concepts


def _trace(values: np.ndarray, wanted: np.ndarray, sequences: np.ndarray) -> str | None:
    """What a fresh probe still reads. Each class is scored by itself, so a rare one counts."""
    probe, folds = make_pipeline(StandardScaler(), Ridge()), GroupKFold(_FOLDS)
    read = cross_val_predict(probe, values, wanted, groups=sequences, cv=folds)
    for truth, guess in zip(wanted.T, read.reshape(wanted.shape).T, strict=True):
        counts = np.unique(truth, return_counts=True)[1]
        if len(counts) > 2:
            if (r2 := r2_score(truth, guess)) > _MOST_R2:
                return f"a fresh probe still reads it with an R squared of {r2:.2f}"
        elif len(truth) - counts.max() < _ROWS_A_CLASS:
            return "too few rows of its rarest class are left to check it on"
        elif (auc := roc_auc_score(truth == truth.max(), guess)) > _MOST_AUC:
            return f"a fresh probe still reads it with an AUC of {auc:.2f}"
    return None
