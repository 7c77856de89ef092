"""Plots of probes' scores. Two kinds of score never share a panel."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from interp.errors import InputError
from interp.views import words
from interp.views.figures import facets, marks, style
from interp.views.figures.heatmaps import grid_needs
from interp.views.figures.panels import PanelNeeds, Size, Target, entry, panels

_BASELINES = {
    "embedding": "embeddings",
    "untrained": "untrained model",
    "control": "control task",
    "chance": "chance",
}


def plot_probes(probes: pd.DataFrame, *, size: Size = None, ax: Target = None) -> Figure:
    """Each probe's score with its interval, beside its baselines.

    Args:
        probes: What `probe`, `cross_decode` or `sweep_probes` returned. With several sites, they
            run along the x axis, and each task and target gets a panel.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For a table without scores.
    """
    by_metric = _by_metric(probes)
    is_swept = probes["site"].nunique() > 1
    by = ["role", "task", "target"] if is_swept else ["role", "site"]
    cell = ["site", "task", "target"]
    parts = [
        (name, part) for name, lines in by_metric.items() for part in facets.split(lines, by, cell)
    ]
    names = [
        facets.names("site", part.table["site"]) if is_swept else list(_questions(part.table))
        for _, part in parts
    ]
    are_alike = all(other == names[0] for other in names)
    below = 0.7 * max(map(marks.room_for, names))
    needs = PanelNeeds(
        width=max(1.4, 0.28 * max(map(len, names))),
        height=(1.8 if len(parts) < 3 else 1.4) + (0 if are_alike else below),
        below=0.45 + (below if are_alike else 0),
        columns=_columns([name for name, _ in parts]),
    )
    with panels([part.title() for _, part in parts], needs, size, ax) as page:
        page.share("y" if len(by_metric) == 1 else "")
        baselines = _baseline_names(by_metric)
        for axis, (metric, part), along in zip(page.axes, parts, names, strict=True):
            entries = _draw_probes(axis, part.table, metric, baselines)
            marks.name_x(page, axis, along, show=page.is_bottom(axis) or not are_alike)
            if page.is_left(axis) or len(by_metric) > 1:
                page.label_y(axis, words.value("metric", metric))
        page.legend(entries)
    return page.figure


def plot_cross_decoding(matrix: pd.DataFrame, *, size: Size = None, ax: Target = None) -> Figure:
    """What each probe was trained on, by what it was tested on.

    Args:
        matrix: What `cross_decoding_matrix` returned.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each kind of score.

    Returns:
        The figure.

    Raises:
        InputError: For another table, or if two lines share a cell.
    """
    grids = {}
    for metric, table in _by_metric(matrix).items():
        facets.require(table, "train_task", "train_target")
        named = table.assign(trained=_questions(table, "train_"), tested=_questions(table))
        for part in facets.split(named, [], ["trained", "tested"]):
            name = words.value("metric", metric)
            grids[part.title(), name] = facets.grid(part.table, "trained", "tested", metric)
    needs = grid_needs(list(grids.values()))
    needs = replace(needs, height=needs.height + needs.below, below=0.1, columns=1)
    with panels([title for title, _ in grids], needs, size, ax) as page:
        for axis, ((_, metric), cells) in zip(page.axes, grids.items(), strict=True):
            # A share has its whole scale, and so has R², whose values below 0 all mean nothing.
            low, high = cells.min(axis=None), cells.max(axis=None)
            is_share = high <= 1 and (low >= 0 or metric == words.value("metric", "r2"))
            image = marks.heatmap(axis, cells, *((0, 1) if is_share else (low, high)))
            page.colorbar(image, [axis], metric, extend="min" if is_share and low < 0 else None)
            marks.name_x(page, axis, list(cells.columns))
            marks.name_y(axis, list(cells.index))
            axis.set(xlabel="tested on", ylabel="trained on")
    return page.figure


def _columns(metrics: list[str]) -> int | None:
    """A row for each score, if they all have the same few panels."""
    counts = set(Counter(metrics).values())
    is_grid = len(set(metrics)) > 1 and len(counts) == 1 and 1 < max(counts) <= 4
    return max(counts) if is_grid else None


def _draw_probes(
    axis: Axes, scores: pd.DataFrame, metric: str, baselines: list[str]
) -> list[tuple[str, Line2D]]:
    places = np.arange(len(scores))
    look: style.Look = {"marker": "o", "color": style.color(0), "label": "probe"}
    entries = [("probe", marks.dots(axis, places - 0.15, scores[metric], scores, **look))]
    for index, column in enumerate(baselines, start=1):
        name = _BASELINES.get(column, column)
        beside = places - 0.1 + 0.4 * index / len(baselines)
        look = {"marker": style.marker(index), "color": style.color(index), "label": entry(name)}
        numbers = marks.numbers(scores.reindex(columns=[column])[column])
        (line,) = axis.plot(beside, numbers, ls="", mfc="none", **look)
        entries.append((name, line))
    if metric == "accuracy":
        axis.set_ylim(0, 1.05)
    return entries


def _by_metric(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each score's lines, as if it had been the only one."""
    facets.require(table, "task", "target", "site")
    if "scoring" not in table:  # a table that was cut down, or made by hand
        has_score = table.reindex(columns=["accuracy", "r2"]).notna()
        table = table.assign(scoring=has_score.idxmax(axis=1).where(has_score.any(axis=1)))
    parts: dict[str, list[pd.DataFrame]] = {}
    for scoring, lines in table.groupby("scoring", sort=False):
        names = scoring.split(", ")
        endings = [column.removeprefix(f"{names[0]}_") for column in lines] if names[1:] else []
        shared = [end for end in endings if any(f"{name}_{end}" in lines for name in names[1:])]
        for name in names:
            own = {end: lines[f"{name}_{end}"] for end in shared if f"{name}_{end}" in lines}
            taken = {*names, *(f"{other}_{end}" for other in names for end in shared)} - {name}
            part = lines.drop(columns=list(taken), errors="ignore").assign(**own)
            part = part.dropna(axis=1, how="all")
            parts.setdefault(name, []).append(
                part.reindex(columns=[*dict.fromkeys([*part, name, "low", "high"])])
            )
    if not parts:
        raise InputError("This table has no accuracy or r2. Pass the scores of a probe.")
    return {name: pd.concat(of_name) for name, of_name in parts.items()}


def _baseline_names(by_metric: dict[str, pd.DataFrame]) -> list[str]:
    """The usual ones, then a user's own, which are any other columns of floats."""
    floats = [name for lines in by_metric.values() for name in lines.select_dtypes("float")]
    names = dict.fromkeys([*_BASELINES, *floats])
    return [name for name in names if name in floats and name not in (*by_metric, "low", "high")]


def _questions(table: pd.DataFrame, prefix: str = "") -> pd.Series:
    return table[f"{prefix}task"].map(str) + ": " + table[f"{prefix}target"].map(str)
