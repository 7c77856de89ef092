"""Plots of probes' scores. Accuracy and r2 never share a panel."""

import numpy as np
import pandas as pd

from interp.errors import InputError
from interp.views import style
from interp.views.style import COLORS, MARKERS, Figure, Look, entry

_METRICS = ("accuracy", "r2")
_BASELINES = ("embedding", "untrained", "control", "chance")
_NOT_BASELINES = (*_METRICS, "low", "high", "task", "target", "train_task", "train_target")


def plot_probes(probes: pd.DataFrame) -> Figure:
    """`probe`, `cross_decode` or `sweep_probes`: each score with its interval and its baselines."""
    by_metric = _by_metric(probes)
    swept = probes["site"].nunique() > 1
    panels = [
        (metric, title, part)
        for metric, table in by_metric.items()
        for title, part in style.split(
            table, ["role", "task", "target"] if swept else ["role", "site"]
        ).items()
    ]
    widest = max(len(part) for _, _, part in panels)
    figure, axes = style.panels(
        [title for _, title, _ in panels], (max(3.2, 0.5 * widest), 3.4), sharey=len(by_metric) == 1
    )
    baselines = _baseline_names(probes)
    for axis, (metric, _, part) in zip(axes, panels, strict=True):
        names = part["site"] if swept else _questions(part)
        places = np.arange(len(style.name_axis(axis, names)))
        look: Look = {"marker": "o", "color": COLORS[0], "label": entry("probe")}
        style.dots(axis, places, part[metric], part, **look)
        for index, name in enumerate(baselines, start=1):
            marker, color = MARKERS[index % len(MARKERS)], COLORS[index % len(COLORS)]
            look = {"marker": marker, "color": color, "label": entry(name)}
            axis.plot(places + 0.07 * (index + 0.5), part[name], ls="", ms=4, mfc="none", **look)
        axis.set_ylabel(metric, fontsize=9)
        if metric == "accuracy":
            axis.set_ylim(0, 1.04)
    style.legend(figure, axes)
    return figure


def plot_cross_decoding(matrix: pd.DataFrame) -> Figure:
    """`cross_decoding_matrix`: what each probe was trained on, by what it was tested on."""
    grids = {}
    for metric, table in _by_metric(matrix).items():
        style.require(table, "train_task", "train_target")
        named = table.assign(trained=_questions(table, "train_"), tested=_questions(table))
        grids[metric] = style.grid(named, "trained", "tested", metric)
    height, width = np.max([cells.shape for cells in grids.values()], axis=0)
    figure, axes = style.panels(list(grids), (0.42 * width + 1.2, 0.3 * height + 1.5))
    for axis, cells in zip(axes, grids.values(), strict=True):
        style.heatmap(axis, cells, 0, 1)
        axis.set(xlabel="tested on", ylabel="trained on")
    return figure


def _by_metric(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    style.require(table, "task", "target", "site")
    parts = {metric: table[table[metric].notna()] for metric in _METRICS if metric in table}
    parts = {metric: part for metric, part in parts.items() if len(part)}
    if not parts:
        raise InputError("This table has no accuracy or r2. Pass the scores of a probe.")
    return parts


def _baseline_names(probes: pd.DataFrame) -> list[str]:
    """The usual ones, then a user's own: those stand between `high` and `train_tokens`."""
    columns = list(probes.columns)
    has_both = "high" in columns and "train_tokens" in columns
    between = columns[columns.index("high") : columns.index("train_tokens")] if has_both else []
    names = dict.fromkeys([*_BASELINES, *between])
    names_with_scores = [name for name in names if name in probes and probes[name].notna().any()]
    return [name for name in names_with_scores if name not in _NOT_BASELINES]


def _questions(table: pd.DataFrame, prefix: str = "") -> pd.Series:
    return table[f"{prefix}task"].astype(str) + ": " + table[f"{prefix}target"].astype(str)
