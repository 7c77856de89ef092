"""Figures that come with the table of what they draw, as a report's sections return them."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import interp
from experiments.presenting import Formatter
from interp.views.figures import style

Drawn = tuple[Figure, pd.DataFrame]
SEED_DOTS = "A dot is one seed."
_FAINTEST = 0.001


class Number(NamedTuple):
    """One that a finding quotes, with the formatter that the finding uses."""

    words: str
    value: float
    form: Formatter
    by_seed: pd.Series | None = None


def draw_numbers(numbers: Iterable[Number]) -> Drawn:
    """A bar for each, with its value in writing. Neighbours in one unit share an axis."""
    known = [number for number in numbers if pd.notna(number.value)]
    groups = [list(group) for _, group in itertools.groupby(known, lambda number: number.form)]
    lines = []
    with style.for_a_page():
        height = 0.2 * len(known) + 0.3 * len(groups)
        figure = style.Figure(figsize=(6.2, height), layout="constrained")
        axes = figure.subplots(len(groups), squeeze=False, height_ratios=list(map(len, groups)))
        for (axis,), group in zip(axes, groups, strict=True):
            for row, (words, value, form, by_seed) in enumerate(group):
                seeds = pd.Series() if by_seed is None else by_seed.dropna()
                axis.barh(row, value, height=0.7, color=style.color(4))
                axis.plot(seeds, [row] * len(seeds), "k.", markersize=4, clip_on=False)
                line = {"number": words, "value": value, "text": form(value)}
                lines.append(line | seeds.add_prefix("seed ").to_dict())
                axis.text(
                    1.02,
                    row,
                    form(value),
                    va="center",
                    weight="bold",
                    transform=axis.get_yaxis_transform(),
                )
            axis.set_yticks(range(len(group)), [style.plain(number.words) for number in group])
            axis.set_ylim(len(group) - 0.5, -0.5)
            axis.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5], integer=True))
            axis.xaxis.set_major_formatter(lambda value, _, form=form: form(value))
    return figure, pd.DataFrame(lines)


def draw_summary(summary: pd.DataFrame, *columns: str, **options: Any) -> Drawn:
    return interp.plot_summary(summary, *columns, **options), summary


def draw_attention(*maps: interp.AttentionMaps, **options: Any) -> Drawn:
    """The table has each cell that is strong enough to see, by its `step` (row) and `column`."""
    tables = []
    for one in maps:
        tokens, cells = np.array(one.tokens), one.patterns[:, one.queries]
        head, step, column = np.nonzero(cells >= _FAINTEST)
        table = {"task": one.meta["task"].iloc[0], "head": np.array(one.heads)[head]}
        table |= {"step": step, "column": column, "attention": cells[head, step, column]}
        table |= {"query_token": tokens[one.queries][step], "key_token": tokens[column]}
        tables.append(pd.DataFrame(table))
    return interp.plot_attention(*maps, **options), pd.concat(tables, ignore_index=True)
