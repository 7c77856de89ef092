"""Activations as data: a matrix, a table with a line for each of its rows, and their baselines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyses.activations import rows, saving
from interp.analyses.activations.alignment import (
    aligned,
    differing_columns,
    is_only_numbered,
    kept_lines,
)
from interp.analyses.activations.baselines import (
    Baselines,
    Source,
    changed_sources,
    checked_sources,
    transformed,
)
from interp.analyses.activations.matrices import as_matrix
from interp.analyses.activations.reading import Rows
from interp.analyses.activations.splits import Mapped, Split, Ties
from interp.errors import InputError, check_choice, check_type
from interp.files import PathLike
from interp.model.transformer import Transformer
from interp.tasks import Batch, Suite

# A baseline's name becomes a column of a probe's scores, beside these.
SCORE_COLUMNS = frozenset(
    {"task", "target", "accuracy", "r2", "low", "high", "chance", "control", "probe", "left_out"}
    | {"train_task", "train_target", "train_tokens", "test_tokens", "site", "role", "intervention"}
    | {"model", "sample", "mode", "scoring", "estimator"}
)


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """Made by `collect`, `collect_text`, `from_arrays` or `load`, and changed with `map`.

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
    _ties: Ties = field(default_factory=Ties, kw_only=True)
    # The groups before any selection, so that every selection gets the same split.
    _groups: pd.Index | None = field(default=None, kw_only=True)
    _baselines: Baselines | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if len(self.values) != len(self.meta):
            raise InputError(
                f"There are {len(self.values)} activations and {len(self.meta)} lines of meta."
            )
        if len(self._ties.table) != len(self.meta):
            object.__setattr__(self, "_ties", Ties.of_text(self.meta))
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
        matrix = _matrix_for(values, meta, "The activations").copy()
        sources: dict[str, Source] = {}
        for name, baseline in (baselines or {}).items():
            if not isinstance(name, str) or name in SCORE_COLUMNS:
                raise InputError(f"A probe's scores cannot have a baseline {name!r}. Rename it.")
            sources[name] = _matrix_for(baseline, meta, f"The values of baseline {name!r}").copy()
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
        if isinstance(mask, pd.Series) and len(mask) == len(self):
            # Without its name, as a condition on a column is not that column.
            mask = mask.sort_index() if is_only_numbered(self.meta) else mask
            mask = aligned(mask.rename(None), self.meta, "The condition")
        chosen = np.array(pd.Series(mask).fillna(False).infer_objects())
        if chosen.shape != (len(self),) or chosen.dtype != bool or not chosen.any():
            raise InputError("Select with one boolean per row of meta, at least one of them true.")
        values, meta = self.values[chosen], self.meta[chosen]
        if is_only_numbered(self.meta):
            meta = meta.reset_index(drop=True)
        baselines = Baselines.of(values, self.checked_baselines().changed_by(itemgetter(chosen)))
        ties = self._ties[chosen]
        return replace(self, values=values, meta=meta, _baselines=baselines, _ties=ties)

    def where(self, **columns: Any) -> Activations:
        """Select rows by their values in `meta`, as in `acts.where(task="copy", shape=[0, 1])`.

        Args:
            **columns: For each column, a value or a list of values.

        Returns:
            The rows that match in every column, with their baselines.

        Raises:
            InputError: For a column or a value that `meta` does not have.
        """
        mask = np.ones(len(self), dtype=bool)
        for name, wanted in columns.items():
            check_choice("column", name, self.meta.columns)
            values = list(wanted) if isinstance(wanted, list | tuple | range) else [wanted]
            for value in values:
                check_choice(name, value, self.meta[name].dropna().unique())
            mask &= self.meta[name].isin(values).to_numpy(dtype=bool)
        return self[mask]

    def map(
        self,
        function: Callable[[np.ndarray, pd.DataFrame], tuple[Any, pd.DataFrame]],
        *,
        group: str | None = None,
        item: str | None = None,
        seed: int = 0,
    ) -> Activations:
        """New activations made from these, such as pairs' differences or an autoencoder's latents.

        The baselines go through the function too. One is left out if the function fails on it, or
        gives it other lines. It is also called on changed values, to see which groups each new row
        is made from. A probe leaves out rows that are made from both sides of its split.

        Args:
            function: Takes copies of `values` and of `meta`, numbered from 0, and returns new
                ones.
            group: The new table's grouping column, if it has another name.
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
        transform = partial(_apply, function)
        values, meta = transform(self.values, self.meta)
        lines = kept_lines(meta, self.meta)
        if group is None and self.group in self.meta and self.group not in meta:
            raise InputError(
                f"The new table has no {self.group!r}, by which probes split. Keep that column, or "
                "name another with group=."
            )
        for column in (group, item):
            if column is not None:
                check_choice("column", column, meta.columns)
        if item is None and self.item in self.meta and self.item in meta:
            is_same = len(meta) == len(self) and not differing_columns(meta[[self.item]], self.meta)
            item = self.item if is_same else None

        baselines = self.checked_baselines()
        before = (self.values, self.meta)
        sources = {
            name: transformed(baselines.get(name, seed), transform, before, (values, meta))
            for name in baselines.sources
        }
        function_name = getattr(function, "__name__", type(function).__name__).strip("<>")
        mapping = Mapped(transform, self.values, self.meta, values, meta, lines)
        ties = self._ties.after(mapping, self.group, self.groups, group or self.group)
        has_own_labels = lines is not None and not is_only_numbered(self.meta)
        meta = meta.set_axis(self.meta.index[lines] if has_own_labels else range(len(meta)))
        mapped = replace(
            self,
            values=values,
            meta=meta,
            site=f"{self.site}, mapped by {function_name}",
            item=item,
            _baselines=Baselines.of(values, sources),
            _ties=ties,
        )
        if group not in (None, self.group):
            mapped = replace(mapped, group=group, _groups=None)
        return replace(mapped, _groups=mapped.groups)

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
        if self.values.ndim == 3:
            raise InputError("These are whole rows already. Call by_row once.")
        row, meta = rows.row_numbers(self.meta, self.group), self.meta
        order = np.lexsort([meta["pos"] if "pos" in meta else np.arange(len(meta)), row])
        pad = partial(rows.padded, order, row[order])
        values, baselines = pad(self.values), self.checked_baselines()
        return replace(
            self,
            values=values,
            meta=rows.row_table(meta.iloc[order], row[order], columns),
            site=f"{self.site}, by row",
            model=None,
            item=None,
            _baselines=Baselines.of(values, baselines.changed_by(pad)),
            _ties=self._ties[order].row_specific(row[order]),
        )

    def with_values(self, values: np.ndarray) -> Activations:
        """For the library: the same rows with other values, and so without baselines."""
        return replace(self, values=values, _baselines=Baselines.of(values, {}))

    def save(self, path: PathLike) -> Path:
        """Write the values, the table and the baselines to one safetensors file, without pickle.

        Args:
            path: The file, which is replaced if it exists.

        Returns:
            The path.

        Raises:
            InputError: If a column holds objects other than text, numbers and categories.
        """
        if self.values.ndim == 3:
            raise InputError("Save the tokens' activations, and call by_row after loading them.")
        baselines = self.checked_baselines()
        contents = saving.Contents(
            values=as_matrix(self.values),
            meta=self.meta,
            groups=self.groups,
            baselines={name: baselines.get(name) for name in baselines.sources},
            suite=self.suite,
            measured_on=self.measured_on,
            ties=self._ties.table,
            names={name: getattr(self, name) for name in saving.NAMES},
        )
        return saving.write(path, contents)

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
        saved = saving.read(path)
        baselines = Baselines.of(saved.values, saved.baselines)
        kept: dict[str, Any] = {"suite": saved.suite, "_groups": saved.groups, **saved.names}
        kept |= {"measured_on": saved.measured_on, "_ties": Ties(saved.ties)}
        return cls(saved.values, saved.meta, _baselines=baselines, **kept)

    @property
    def baselines(self) -> dict[str, Float[np.ndarray, "token _"]]:
        """The baselines that these activations have, by name. An untrained model has seed 0."""
        baselines = self.checked_baselines()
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

    def split(self, fraction: float, seed: int, classes: pd.DataFrame | None = None) -> Split:
        """For the library: rows to train a probe on, and a `fraction` to test it on."""
        if self.groups is None:
            raise InputError(
                f"Probes split by {self.group!r}, and this table has no such column. Use "
                "interp.collect, or give Activations.from_arrays the group= that keeps related "
                "rows together. If the rows are independent, that is a column that numbers them."
            )
        return self._ties.split(self.meta[self.group], self.groups, fraction, seed, classes)

    def checked_baselines(self) -> Baselines:
        """For the library: the baselines, less any that a change to `values` has made wrong."""
        if self._baselines is not None and self._baselines.belong_to(self.values):
            return self._baselines
        if self.model is not None and self.batch is not None and self.tokens is not None:
            run = Rows(self.batch, self.tokens)
            sources = checked_sources(self.values, self.meta, self.site, self.model, run)
        else:
            sources = changed_sources(tuple(self._baselines.sources) if self._baselines else ())
        return Baselines.of(self.values, sources)


def check_collected(acts: Activations) -> None:
    check_type(acts, Activations, "the whole result of interp.collect or Activations.from_arrays")


def _matrix_for(values: Any, meta: pd.DataFrame, what: str) -> np.ndarray:
    check_type(meta, pd.DataFrame, "meta as a DataFrame, with a line for each activation")
    if meta.columns.has_duplicates or not all(isinstance(name, str) for name in meta.columns):
        raise InputError("Give each column of meta its own name, as text.")
    is_table = isinstance(values, pd.DataFrame)
    matrix = as_matrix(aligned(values, meta, what) if is_table else values, what)
    if len(matrix) != len(meta):
        raise InputError(f"{what} have {len(matrix)} rows, and meta has {len(meta)} lines.")
    return matrix


def _apply(
    function: Callable, values: np.ndarray, meta: pd.DataFrame
) -> tuple[np.ndarray, pd.DataFrame]:
    result = function(values.copy(), meta.reset_index(drop=True).copy())
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError("map's function must return both: end it with `return values, meta`.")
    new_values, new_meta = result
    matrix = _matrix_for(new_values, new_meta, "The mapped values")
    is_reordered = not new_meta.index.is_monotonic_increasing
    if is_reordered and np.array_equal(matrix, values):
        raise InputError("map's function reorders meta and not the values. Use values[meta.index].")
    return matrix, new_meta
