"""Plots of means with their intervals: lines, dots and bars."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.errors import InputError
from interp.limits import check_whole
from interp.views import words
from interp.views.figures import facets, marks, style
from interp.views.figures.facets import Facet, Metrics
from interp.views.figures.panels import PanelNeeds, Panels, Size, Target, entry, panels


def plot_summary(
    summary: pd.DataFrame,
    x: str | None = None,
    hue: str | None = None,
    *,
    metric: Metrics = None,
    panel: str | Iterable[str] = ("mode", "metric"),
    shade: tuple[float, float] | None = None,
    bands: bool = True,
    bars: bool = False,
    sharey: bool = False,
    xlabel: str | None = None,
    ylabel: str | None = None,
    columns: int | None = None,
    size: Size = None,
    ax: Target = None,
) -> Figure:
    """Means and their intervals: lines over a numeric `x`, and dots over names.

    Args:
        summary: What `summarize` returned, or any table with `metric`, `mean`, `low` and `high`.
        x: The column along the x axis. By default the task, or else what the table is grouped by.
        hue: The column whose values get a colour each.
        metric: The metrics to draw. By default, all.
        panel: The columns whose values get a panel each. Those that the table lacks are skipped,
            and lines of other models, interventions or samples get panels where they would meet.
        shade: A range of a numeric `x` to mark, such as the lengths seen in training.
        bands: Whether lines get their intervals, which can hide them when there are many.
        bars: Draw bars from zero, in place of lines or dots.
        sharey: Put all panels on one y axis.
        xlabel: The x axis's name. By default, the column's.
        ylabel: The y axis's name. By default, the metric's.
        columns: How many panels stand in a row. By default, as many as fit.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For an unknown column or metric, or if two lines would be drawn in one place.

    Examples:
        >>> table = pd.DataFrame({"task": ["copy"], "metric": "item_accuracy", "mean": 0.9})
        >>> figure = plot_summary(table.assign(low=0.8, high=0.95), bars=True, size=(3, 2))
        >>> figure.axes[0].get_ylabel()
        'item accuracy'
    """
    summary = facets.with_metrics(summary, metric)
    if x is None:
        candidates = ["task", *summary.columns[: summary.columns.get_loc("metric")], "model"]
        x = next((name for name in candidates if name in summary and name != hue), "metric")
    facets.require(summary, x, "low", "high", *[hue] if hue else [])
    by = [panel] if isinstance(panel, str) else panel
    cell = [x, hue] if hue else [x]
    parts = facets.split(summary, [name for name in by if name not in cell], cell)
    if any(part.table.duplicated(cell).any() for part in parts):
        raise InputError(f"Several lines share one {x}. Set hue or panel, or filter the table.")
    is_numeric = pd.api.types.is_any_real_numeric_dtype(summary[x])
    if shade and bars:
        raise InputError("Bars stand evenly spaced, so there is no range to shade. Drop one.")

    places = None  # of dots or bars; lines go by their numbers
    if bars or not is_numeric:
        has_order = is_numeric or getattr(summary[x].dtype, "ordered", False)
        places = pd.Index((summary[x].sort_values() if has_order else summary[x]).unique())
    names = [] if places is None else facets.names(x, places)
    series = pd.Index(summary[hue].unique() if hue else [None])
    # Series stand side by side only if some of them meet at one x.
    dodge = bool(hue and summary.drop_duplicates([x, hue]).duplicated(x).any())
    # A metric is named once: on the y axis, unless the user has named that.
    in_title = ylabel is not None and summary["metric"].nunique() > 1
    titles = [part.title(without=None if in_title else "metric") for part in parts]
    y_labels = [_y_label(part.table) if ylabel is None else ylabel for part in parts]
    if xlabel is None:
        xlabel = words.column(x) if is_numeric else ""

    needs = _panel_needs(parts, names, len(series) if hue else 0, sharey, columns)
    with panels(titles, needs, size, ax) as page:
        page.share("y" if sharey else "")
        handles: dict[int, Any] = {}
        for axis, part in zip(page.axes, parts, strict=True):
            handles |= _draw_series(axis, part.table, x, hue, series, places, bands, bars, dodge)
            if places is not None:
                marks.name_x(page, axis, names, show=page.is_bottom(axis))
            elif pd.api.types.is_integer_dtype(summary[x]):
                axis.locator_params(axis="x", integer=True)
            if shade:
                axis.axvspan(*shade, color=style.GREY, alpha=0.14, lw=0, zorder=0)
            axis.ticklabel_format(axis="y", useOffset=False)
        page.label(x=xlabel)
        _label_y(page, y_labels)
        if hue:
            entries = [(words.value(hue, series[i]), handles[i]) for i in sorted(handles)]
            page.legend(entries, words.column(hue))
    return page.figure


def plot_logit_lens(
    lens: pd.DataFrame, metric: str = "accuracy", *, size: Size = None, ax: Target = None
) -> Figure:
    """The logit lens: each field's score after each site, with a panel for each task.

    Args:
        lens: What `logit_lens` returned.
        metric: "accuracy" or "log_prob".
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For another table or metric.
    """
    options: style.Look = {"metric": metric, "panel": "task", "sharey": True}
    return plot_summary(lens, "site", "field", size=size, ax=ax, **options)


def plot_group_similarity(
    similarity: pd.DataFrame, *, size: Size = None, ax: Target = None
) -> Figure:
    """How alike the items that share a feature are: bars on one y axis, a panel for each task.

    Args:
        similarity: What `group_similarity` returned, or its means over seeds.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For another table.
    """
    facets.require(similarity, "shared")
    # With the baseline last, a feature has the colour that `plot_partition` gives it.
    similarity = similarity.sort_values("shared", key=lambda names: names == "item", kind="stable")
    options: style.Look = {"panel": "task", "bars": True, "sharey": True}
    return plot_summary(similarity, "site", "shared", size=size, ax=ax, **options)


def _panel_needs(
    parts: list[Facet], names: list[str], n_series: int, sharey: bool, columns: int | None
) -> PanelNeeds:
    width = max(1.1, len(names) * max(0.17, 0.055 * n_series)) + (0 if sharey else 0.3)
    n_metrics = len({part.names.get("metric") for part in parts})
    if columns is not None:
        check_whole("columns", columns)
    elif 1 < n_metrics < len(parts) and n_metrics * (width + 0.15) < 5.3:
        columns = n_metrics
    below = 0.3 + (0.6 * marks.room_for(names) if names else 0.1)
    if n_series:  # a legend, with about four in a line
        below += 0.2 + 0.15 * math.ceil(n_series / 4)
    return PanelNeeds(width, 1.9 if len(parts) < 3 else 1.45, below=below, columns=columns)


def _y_label(table: pd.DataFrame) -> str:
    metrics = table["metric"].unique()
    name = words.value("metric", metrics[0]) if len(metrics) == 1 else "mean"
    effects = table["effect"].unique() if "effect" in table else []
    is_change = len(effects) == 1 and effects[0] in ("drop", "rise", "estimated rise")
    return f"{effects[0]} in {name}" if is_change else name


def _label_y(page: Panels, labels: list[str]) -> None:
    """Once in a row of panels that all show the same."""
    by_axis = dict(zip(page.axes, labels, strict=True))
    for axis, label in by_axis.items():
        if page.is_left(axis) or len({by_axis[other] for other in page.row_of(axis)}) > 1:
            page.label_y(axis, label)


def _draw_series(
    axis: Axes,
    table: pd.DataFrame,
    x: str,
    hue: str | None,
    series: pd.Index,
    places: pd.Index | None,
    bands: bool,
    bars: bool,
    dodge: bool,
) -> dict[int, Any]:
    """Lines, or with `places`, dots or bars. Gives what was drawn, by its index in `series`."""
    handles = {}
    series_of_line = series.get_indexer(table[hue]) if hue else np.zeros(len(table), int)
    for index, lines in table.groupby(series_of_line):
        if places is None:
            handles[index] = _draw_line(axis, lines, x, index, bands)
        else:
            at = places.get_indexer(lines[x])
            slot = (index, len(series)) if dodge else (0, 1)
            handles[index] = _draw_beside(axis, lines, at, index, slot, bars)
        if hue:
            handles[index].set_label(entry(words.value(hue, series[index])))
    return handles


def _draw_line(axis: Axes, lines: pd.DataFrame, x: str, index: int, bands: bool) -> Any:
    at, means, low, high = marks.numbers(lines.sort_values(x)[[x, "mean", "low", "high"]]).T
    color = style.color(index)
    if bands:
        axis.fill_between(at, low, high, color=color, alpha=0.15, lw=0)
    alone: style.Look = {"marker": style.marker(index)} if len(at) == 1 else {}
    return axis.plot(at, means, color=color, ls=style.dashes(index), **alone)[0]


def _draw_beside(
    axis: Axes, lines: pd.DataFrame, at: np.ndarray, index: int, slot: tuple[int, int], bars: bool
) -> Any:
    """One series' dots or bars. `slot` is where they stand at a tick, and among how many."""
    rank, n_slots = slot
    step = (0.8 if bars else 0.6) / n_slots
    places = at + step * (rank - (n_slots - 1) / 2)
    color = style.color(index)
    if not bars:
        return marks.dots(
            axis, places, lines["mean"], lines, color=color, marker=style.marker(index)
        )
    means, low, high = marks.numbers(lines[["mean", "low", "high"]]).T
    axis.vlines(places, low, high, color=style.ink(), lw=0.8, zorder=3)
    hatch = ("", "////", "....")[index // len(style.colors()) % 3]
    return axis.bar(places, means, step, color=color, hatch=hatch)
