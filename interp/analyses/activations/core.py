"""Activations as data: a matrix, a table with a line for each of its rows, and their baselines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyses.activations import mapping, rows, saving
from interp.analyses.activations.baselines import SCORE_COLUMNS, Baselines, Source, baselines_of
from interp.analyses.activations.groups import ByRow, text_contexts
from interp.analyses.activations.matrices import matrix_for
from interp.errors import InputError, check_choice, check_type
from interp.files import PathLike
from interp.model.transformer import Transformer
from interp.tasks import Batch, Suite


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """Cached activations of one site, with a table that says which token each row is from.

    They are made by `collect`, `collect_text`, `from_arrays` or `load`, and changed with `map`.

    Attributes:
        values: A row for each line of `meta`.
        meta: What is known about each row.
        site: Where the values were read.
        model: A copy, without hooks, of the sortlens model that they came from, if there is one.
        batch: What that model was run on.
        tokens: That batch's tokens, with the answers that the model was read on.
        intervention: What was being done to the model.
        group: The column whose rows a split keeps together.
        item: The column that says what a row is, for a control task, or None.
        suite: The suite whose features `meta` holds, or None.
        measured_on: The names of the "model", the "sample" and the "mode", where they are known.
    """

    values: Float[np.ndarray, "token ..."]
    meta: pd.DataFrame
    site: str
    model: Transformer | None = field(default=None, kw_only=True)
    batch: Batch | None = field(default=None, kw_only=True)
    tokens: Int[Tensor, "batch pos"] | None = field(default=None, kw_only=True)
    intervention: str = field(default="none", kw_only=True)
    group: str = field(default="sequence", kw_only=True)
    item: str | None = field(default="item", kw_only=True)
    suite: Suite | None = field(default=None, kw_only=True)
    measured_on: dict[str, str] = field(default_factory=dict, kw_only=True)
    # Equal for rows that the model computed from the same tokens.
    _contexts: ByRow = field(default_factory=lambda: np.arange(0), kw_only=True)
    # The groups before any selection, so that every selection gets the same split.
    _groups: pd.Index | None = field(default=None, kw_only=True)
    _baselines: Baselines | None = field(default=None, kw_only=True)
    # After `map`: how to make these rows again. A file cannot hold that, and says if it matters.
    _step: mapping.Step | None = field(default=None, kw_only=True)
    _mixes_groups: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if len(self.values) != len(self.meta):
            raise InputError(
                f"There are {len(self.values)} activations and {len(self.meta)} lines of meta."
            )
        if len(self._contexts) != len(self.meta):
            object.__setattr__(self, "_contexts", text_contexts(self.meta))
        if self.model is not None:
            object.__setattr__(self, "suite", self.model.suite)
        if self.batch is not None and self.tokens is None:
            object.__setattr__(self, "tokens", self.batch.tokens)
        if self._groups is None and self.batch is not None and self.group == "sequence":
            object.__setattr__(self, "_groups", pd.Index(np.unique(self.batch.sequence)))

    @classmethod
    def from_arrays(
        cls,
        values: Any,
        meta: pd.DataFrame,
        group: str | None = None,
        *,
        site: str = "activations",
        item: str | None = None,
        baselines: Mapping[str, Any] | None = None,
    ) -> Activations:
        """Activations from any model. The arrays and the table are copied.

        Args:
            values: [tokens, width], as an array or a tensor in the order of `meta`, or as a
                DataFrame with its index.
            meta: A line for each row. A `task` column, if any, is what `task=` chooses from.
            group: The column whose rows must not be on both sides of a split, such as the prompt.
                By default "sequence". Probes need one. Equal values of a column "text" stay on
                one side too.
            site: What results call these activations.
            item: The column that says what a row is, such as its word. By default "item". The
                control task needs one.
            baselines: Other activations of the same tokens, by name, of any width.

        Returns:
            The activations. `meta` keeps its index, unless that has repeats.

        Raises:
            InputError: For NaN, a shape that does not fit `meta`, or an unknown column.
        """
        matrix = matrix_for(values, meta, "The activations").copy()
        sources: dict[str, Source] = {}
        for name, baseline in (baselines or {}).items():
            if not isinstance(name, str) or name in SCORE_COLUMNS:
                raise InputError(f"A probe's scores cannot have a baseline {name!r}. Rename it.")
            sources[name] = matrix_for(baseline, meta, f"The values of baseline {name!r}").copy()
        for column in (group, item):
            if column is not None:
                check_choice("column", column, meta.columns)

        meta = meta.copy() if meta.index.is_unique else meta.reset_index(drop=True)
        group = "sequence" if group is None else group
        item = "item" if item is None else item
        acts = cls(matrix, meta, site, group=group, item=item)
        return replace(acts, _groups=acts.groups, _baselines=Baselines.of(matrix, sources))

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Activations({self.site}, {self.values.shape}, intervention: {self.intervention})"

    def __getitem__(self, mask: Any) -> Activations:
        """The rows where a condition on `meta` holds. NA is false, and a Series goes by index."""
        return rows.masked(self, mask)

    def where(self, **columns: Any) -> Activations:
        """Select rows by their values in `meta`, as in `acts.where(task="copy", shape=[0, 1])`.

        Args:
            **columns: For each column, a value or a list of values.

        Returns:
            The rows that match in every column, with their baselines.

        Raises:
            InputError: For a column or a value that `meta` does not have.
        """
        return rows.matching(self, columns)

    def map(
        self,
        function: Callable[[np.ndarray, pd.DataFrame], tuple[Any, pd.DataFrame]],
        *,
        group: str | None = None,
        item: str | None = None,
        seed: int = 0,
    ) -> Activations:
        """New activations made from these, such as pairs' differences or an autoencoder's latents.

        The result holds what the function gives on all rows. A probe splits the groups first, and
        calls the function again on each side and each fold, so that no row draws on two. So it must
        work on any set of groups, from its arguments alone, and fit nothing to them: a PCA belongs
        in the estimator's pipeline. The baselines go through the function too. One is left out if
        the function fails on it, or gives it other lines.

        Args:
            function: Takes copies of `values` and of `meta`, numbered from 0, and returns new
                ones.
            group: The new table's grouping column, if it is another. For a probe to split by
                a new grouping, `meta` must have that column before `map`.
            item: The column that says what a new row is. By default the control task is kept only
                if the rows are the same items as before.
            seed: The seed of the untrained model, whose baseline is made now.

        Returns:
            The new activations, with "mapped" in their site's name. Lines that are kept as they
            were keep any index of your own. New lines are numbered from 0.

        Raises:
            InputError: If the result is not a finite matrix with a table of its length, or has
                lost the grouping column.
        """
        if not callable(function):
            raise InputError(f"Pass map a function of (values, meta), not {function!r}.")
        return mapping.mapped(self, function, group, item, seed)

    def by_row(self, **columns: tuple[str, Any]) -> Activations:
        """Whole lists or prompts as [row, token, width], for a probe that reads all their tokens.

        Shorter rows are padded with zeros on the right, so `x.any(-1)` marks the real tokens.

        Args:
            **columns: More columns for `meta`, as for pandas' `agg`: `most=("shape", "max")`.

        Returns:
            Activations with a line of `meta` for each row. It has the columns that are the same
            throughout every row, each other as `first_` and `last_`, and the count of `tokens`.

        Raises:
            InputError: If nothing says which row a token is in.
        """
        return rows.stacked(self, columns)

    def save(self, path: PathLike) -> Path:
        """Write the values, the table and the baselines to one safetensors file, without pickle.

        The file cannot hold the function of a `map`. So mapped activations can be probed after
        loading only if each group alone gives the same rows, as with an autoencoder's latents.
        Otherwise save them before `map`.

        Args:
            path: The file, which is replaced if it exists.

        Returns:
            The path.

        Raises:
            InputError: If a column holds objects other than text, numbers and categories.
        """
        return saving.write(path, self)

    @classmethod
    def load(cls, path: PathLike) -> Activations:
        """Read what `save` wrote.

        Args:
            path: The file.

        Returns:
            The activations, without a `model` or a `batch`. Their untrained baseline is seed 0's.

        Raises:
            InputError: If the file is missing, damaged, edited, or from a later release.
        """
        return cls(**saving.read(path))

    @property
    def baselines(self) -> dict[str, Float[np.ndarray, "token _"]]:
        """The baselines that these activations have, by name. An untrained model has seed 0."""
        baselines = baselines_of(self)
        made = {name: baselines.get(name) for name in baselines.sources}
        return {name: values for name, values in made.items() if not isinstance(values, str)}

    @property
    def groups(self) -> pd.Index | None:
        """The groups that a split deals out, in order, with those that a selection has dropped."""
        if self.group not in self.meta:
            return None
        column = self.meta[self.group]
        if column.isna().any():
            raise InputError(f"{self.group!r} is NA in some lines. Give every row a group.")
        if self._groups is not None and column.isin(self._groups).all():
            return self._groups
        return pd.Index(pd.factorize(column.to_numpy(), sort=True)[1])

    @property
    def units(self) -> Int[np.ndarray, " token"]:
        """Each row's cluster, for `partition_variance` to shuffle by.

        A cluster is one (group, item), so an item's rows in all roles and tasks go together.
        """
        if self.group not in self.meta:
            return np.arange(len(self))
        keys = [self.group, self.item] if self.item in self.meta else [self.group]
        if self.suite and self.suite.repeats and self.item == "item" and "label" in self.meta:
            keys.append("label")  # equal items are drawn independently, and their labels differ
        return self.meta.groupby(keys, dropna=False, observed=True).ngroup().to_numpy()


def check_collected(acts: Activations) -> None:
    check_type(acts, Activations, "one site's Activations, from interp.collect or from_arrays")
