"""`Activations.map`, and how it is done again on each side of a probe's split.

A function that is given one side alone cannot make a row that draws on both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from joblib import wrap_non_picklable_objects

from interp.analyses.activations.alignment import differing_columns, is_only_numbered, kept_lines
from interp.analyses.activations.baselines import Baselines, Transform, baselines_of, transformed
from interp.analyses.activations.groups import ByRow, contexts_of_new_rows, row_units
from interp.analyses.activations.matrices import matrix_for
from interp.errors import InputError, check_choice

if TYPE_CHECKING:
    from interp.analyses.activations.core import Activations

_ON_EACH_SIDE = "A probe calls map's function on each side of its split, and on each fold."
# Centring or scaling a side leaves each dimension's correlation at 1. New axes do not.
_LEAST_CORRELATION = 0.7


@dataclass(frozen=True, eq=False)
class Step:
    """How a `map`, or a selection after one, made the lines of `table` from `before`.

    A `transform` works on any rows. Without one, the step needs the very lines of `before`:
    `arrange` picks or stacks their values, and `lines` has one of them for each new row.
    """

    before: Activations
    table: pd.DataFrame
    transform: Transform | None = None
    arrange: Callable[[np.ndarray], np.ndarray] = np.asarray
    lines: ByRow | None = None


def with_step(before: Activations, after: Activations, **how: object) -> Activations:
    """`after`, with a record of how it was made. The user may still edit either's `meta`."""
    step = Step(replace(before, meta=before.meta.copy()), after.meta.copy(), **how)  # type: ignore[arg-type]
    return replace(after, _step=step)


def mapped(
    acts: Activations, function: Callable, group: str | None, item: str | None, seed: int
) -> Activations:
    """The function's result on all rows."""
    # Wrapped, so that the result can be pickled though the function is a lambda.
    transform = partial(_call, wrap_non_picklable_objects(function))
    values, meta = transform(acts.values, acts.meta)
    if len(meta) == 0:
        raise InputError("map's function keeps no line of meta.")
    if not meta.index.is_monotonic_increasing and np.array_equal(values, acts.values):
        raise InputError("map's function reorders meta and not the values. Use values[meta.index].")
    if group is None and acts.group in acts.meta and acts.group not in meta:
        raise InputError(
            f"The new table has no {acts.group!r}, by which probes split. Keep that column, or "
            "name another with group=."
        )
    for column in (group, item):
        if column is not None:
            check_choice("column", column, meta.columns)
    if item is None and acts.item in acts.meta and acts.item in meta:
        is_same = len(meta) == len(acts) and not differing_columns(meta[[acts.item]], acts.meta)
        item = acts.item if is_same else None

    baselines, before = baselines_of(acts), (acts.values, acts.meta)
    sources = {
        name: transformed(baselines, name, transform, before, (values, meta), seed)
        for name in baselines.sources
    }
    group, lines = group or acts.group, kept_lines(meta, acts.meta)
    has_own_labels = lines is not None and not is_only_numbered(acts.meta)
    function_name = getattr(function, "__name__", type(function).__name__).strip("<>")
    after = replace(
        acts,
        values=values,
        meta=meta.set_axis(acts.meta.index[lines] if has_own_labels else range(len(meta))),
        site=f"{acts.site}, mapped by {function_name}",
        group=group,
        item=item,
        _groups=acts._groups if group == acts.group else None,
        _contexts=contexts_of_new_rows(acts, meta, group)
        if lines is None
        else acts._contexts[lines],
        _baselines=Baselines.of(values, sources),
    )
    fixed = replace(acts, _baselines=baselines.with_seed(seed))
    return with_step(fixed, replace(after, _groups=after.groups), transform=transform)


def unmapped(acts: Activations) -> Activations:
    """What a split deals out: the rows before any `map`, by the last group if they have it."""
    source = acts
    while source._step is not None:
        source = source._step.before
    if acts.group != source.group and acts.group in source.meta:
        return replace(source, group=acts.group, _groups=None)
    return source


def mapped_by_block(acts: Activations, block: ByRow) -> tuple[Activations, ByRow]:
    """`acts` made again, from each `block` of its unmapped rows alone, and each new row's block.

    If the blocks make the same lines as all rows did, the result has `acts.meta` itself.
    """
    if (step := acts._step) is None:
        return acts, block
    before, block = mapped_by_block(step.before, block)
    if step.transform is None:
        if before.meta is not step.before.meta:
            raise _other_lines("a mask or by_row")
        return _in_place_of(acts, before, step.arrange), block[step.lines]

    by_block = partial(_call_by_block, step.transform, block)
    values, meta = by_block(before.values, before.meta)
    block, lines = (meta.index.get_level_values(level).to_numpy() for level in (0, 1))
    baselines = baselines_of(before)
    tables = (before.values, before.meta), (values, meta)
    sources = {
        name: partial(transformed, baselines, name, by_block, *tables) for name in baselines.sources
    }
    remade = replace(
        acts,
        values=values,
        meta=meta.reset_index(drop=True),
        _contexts=before._contexts[lines] if (lines >= 0).all() else np.arange(len(meta)),
        _baselines=Baselines.of(values, sources),
        _step=None,
    )
    if (order := _order_of_same_rows(remade, acts.values, step.table)) is not None:
        _check_same_axes(values[order], acts.values, block[order])
        return _in_place_of(acts, remade, lambda values: values[order]), block[order]
    if not _is_same_table(acts.meta, step.table):
        raise _other_lines("a column")
    return remade, block


def check_repeatable(acts: Activations) -> None:
    """Refuse values that `map`'s function would not give now, on all rows."""

    def on_all_rows(acts: Activations) -> np.ndarray:
        assert acts._step is not None
        before, transform = acts._step.before, acts._step.transform
        if transform is None:
            return acts._step.arrange(before.values)
        return transform(before.values, before.meta)[0]

    while acts._step is not None:
        now = on_all_rows(acts)
        # A function that draws without a seed differs from call to call, and has not changed.
        if not _is_close(now, acts.values) and _is_close(now, on_all_rows(acts)):
            raise InputError(
                f"{_ON_EACH_SIDE} It no longer gives these values. Change values only with map, "
                "and bind a variable that changes later, as in `lambda values, meta, k=k: ...`."
            )
        acts = acts._step.before


def may_mix_groups(acts: Activations) -> bool:
    """False only if each group alone gives the rows that it has, so that any split holds."""
    if acts._step is None or acts._mixes_groups:
        return acts._mixes_groups
    try:
        alone, _ = mapped_by_block(acts, row_units(unmapped(acts)))
    except InputError:
        return True
    return alone.meta is not acts.meta or not _is_close(alone.values, acts.values)


def _call(
    function: Callable, values: np.ndarray, meta: pd.DataFrame
) -> tuple[np.ndarray, pd.DataFrame]:
    """A user's function, on copies. It may keep no line of a block."""
    result = function(values.copy(), meta.reset_index(drop=True).copy())
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError("map's function must return both: end it with `return values, meta`.")
    new_values, new_meta = result
    if isinstance(new_meta, pd.DataFrame) and len(new_meta) == 0:
        return values[:0], new_meta
    return matrix_for(new_values, new_meta, "The mapped values"), new_meta


def _call_by_block(
    transform: Transform, block: ByRow, values: np.ndarray, meta: pd.DataFrame
) -> tuple[np.ndarray, pd.DataFrame]:
    """The new table's index is (block, the line of `meta` that was kept, or -1)."""
    matrices, tables = [], {}
    for number, inside in pd.Series(block).groupby(block).indices.items():
        try:
            matrix, table = transform(values[inside], meta.iloc[inside])
        except Exception as error:  # a user's function, which has so far only met all the rows
            raise InputError(
                f"{_ON_EACH_SIDE} It fails on {len(inside)} of the rows ({error!r}). Make it work "
                "on any number of groups, from its two arguments alone."
            ) from error
        if len(table):
            lines = kept_lines(table, meta.iloc[inside])
            matrices.append(matrix)
            tables[number] = table.set_axis([-1] * len(table) if lines is None else inside[lines])
    if len({matrix.shape[1:] for matrix in matrices}) != 1:
        raise _fitted_to_each_side()
    return np.concatenate(matrices), pd.concat(tables)


def _in_place_of(acts: Activations, remade: Activations, arrange: Callable) -> Activations:
    """The lines of `acts`, with the values and baselines of `remade`."""
    values = arrange(remade.values)
    baselines = Baselines.of(values, baselines_of(remade).changed_by(arrange))
    return replace(acts, values=values, _baselines=baselines, _step=None)


def _order_of_same_rows(
    remade: Activations, values: np.ndarray, table: pd.DataFrame
) -> ByRow | None:
    """Where each line of `table` is in `remade`, if every group has the same lines or values."""
    if len(remade) != len(table) or remade.group not in table:
        return None
    groups = pd.factorize(pd.concat([remade.meta[remade.group], table[remade.group]]))[0]
    here, there = np.argsort(groups.reshape(2, -1), kind="stable")
    order = here[np.argsort(there)]
    is_same = np.array_equal(remade.values[order], values)
    return order if is_same or _is_same_table(remade.meta.iloc[order], table) else None


def _is_same_table(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    return set(first.columns) == set(second.columns) and not differing_columns(first, second)


def _is_close(values: np.ndarray, expected: np.ndarray) -> bool:
    return values.shape == expected.shape and not _differing_dimensions(values, expected).any()


def _differing_dimensions(values: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """By more than rounding, which depends on how many rows are computed at once."""
    sizes = np.abs(expected).max(axis=0)
    return np.abs(values - expected).max(axis=0) > 1e-3 * sizes + 1e-6 * sizes.max()


def _check_same_axes(by_block: np.ndarray, at_once: np.ndarray, block: ByRow) -> None:
    """A PCA that is fitted on each side cannot leak, but nothing learned on one fits the other."""
    if by_block.shape != at_once.shape:
        raise _fitted_to_each_side()
    differs = _differing_dimensions(by_block, at_once)
    for number in np.unique(block):
        sides = [side[block == number][:, differs].astype(float) for side in (by_block, at_once)]
        first, second = (side - side.mean(axis=0) for side in sides)
        most = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
        varies = np.ptp(sides[1], axis=0) > 1e-4 * np.abs(sides[1]).max(axis=0)
        if (varies & ((first * second).sum(axis=0) < _LEAST_CORRELATION * most)).any():
            raise _fitted_to_each_side()


def _fitted_to_each_side() -> InputError:
    return InputError(
        f"{_ON_EACH_SIDE} What it gives for a row depends on which other rows it gets, or on "
        "chance, so the sides do not fit together. Put a PCA or the like in the estimator's "
        "pipeline, and draw a random projection once, outside the function."
    )


def _other_lines(what: str) -> InputError:
    return InputError(
        f"{_ON_EACH_SIDE} It makes other lines there than from all rows, so {what} that came after "
        "it does not fit them. Select with where(), and do the rest inside the function."
    )
