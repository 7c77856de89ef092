"""Plots of means: scores, effects, attention scores and attributions."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from interp.errors import InputError
from interp.views import style
from interp.views.style import COLORS, GREY, MARKERS, Figure, Look, entry, plain

Metrics = str | Iterable[str] | None


def plot_summary(
    summary: pd.DataFrame,
    x: str = "task",
    hue: str | None = None,
    *,
    metric: Metrics = None,
    panel: str | Iterable[str] = ("mode", "metric"),
    shade: tuple[float, float] | None = None,
    bands: bool = True,
) -> Figure:
    """Means and intervals from `summarize`: lines over a numeric `x`, and dots over names.

    `shade` marks a range of `x`, such as the lengths seen in training. Without `bands`, lines
    are drawn without their intervals, which can hide them when there are many.
    """
    summary = style.with_metrics(summary, metric)
    style.require(summary, x, "low", "high", *[hue] if hue else [])
    columns = [panel] if isinstance(panel, str) else panel
    parts = style.split(summary, [name for name in columns if name not in (x, hue)])
    per_row = summary["metric"].nunique() if len(parts) > 3 else 3
    figure, axes = style.panels(list(parts), columns=per_row if 1 < per_row < 5 else 3)
    series = list(summary[hue].unique()) if hue else [None]
    for axis, part in zip(axes, parts.values(), strict=True):
        for index, name in enumerate(series):
            own = part[part[hue] == name] if hue else part
            if own[x].duplicated().any():
                raise InputError(
                    f"Several lines share one {x}. Set hue or panel, or filter the table."
                )
            look: Look = {
                "color": COLORS[index % len(COLORS)],
                "label": entry(name) if hue else None,
            }
            if pd.api.types.is_numeric_dtype(summary[x]):
                own = own.sort_values(x).astype({x: float})
                axis.plot(own[x], own["mean"], lw=1.3, ls=("-", "--")[index % 2], **look)
                if bands:
                    ends = own["low"], own["high"]
                    axis.fill_between(own[x], *ends, color=look["color"], alpha=0.15, lw=0)
                axis.set_xlabel(plain(x), fontsize=9)
            else:
                shift = 0.6 * (index - (len(series) - 1) / 2) / len(series)
                places = style.name_axis(axis, summary[x].unique()).get_indexer(own[x]) + shift
                style.dots(
                    axis, places, own["mean"], own, marker=MARKERS[index % len(MARKERS)], **look
                )
        axis.ticklabel_format(axis="y", useOffset=False)
        if shade:
            axis.axvspan(*shade, color=GREY, alpha=0.12, lw=0)
    style.legend(figure, axes, hue and plain(hue))
    return figure


def plot_effects(effects: pd.DataFrame, metric: Metrics = None) -> Figure:
    """`ablation_effects` or `patching_effects`: components by tasks, for each mode and metric."""
    default = (
        ["log_prob_diff"]
        if "source_accuracy" in set(effects.get("metric", ()))
        else ["item_accuracy"]
    )
    effects = style.with_metrics(effects, metric or default)
    if "effect" in effects:
        effects = effects.assign(metric=effects["effect"] + " in " + effects["metric"])
    return _heatmaps(effects, "component", "task", ["mode", "metric"], shared_scale=False)


def plot_attribution(attribution: pd.DataFrame) -> Figure:
    """`logit_attribution`: components by tasks, for each field."""
    return _heatmaps(attribution, "component", "task", ["field"], form=".1f", columns=2)


def plot_logit_lens(lens: pd.DataFrame, metric: str = "accuracy") -> Figure:
    return plot_summary(lens, "site", "field", metric=metric, panel="task")


def plot_group_similarity(similarity: pd.DataFrame) -> Figure:
    return plot_summary(similarity, "site", "shared", panel="task")


def plot_head_scores(scores: pd.DataFrame) -> Figure:
    """`score_heads`: heads by relations, for each task, above uniform attention."""
    style.require(scores, "head", "relation", "uniform", "uses_answer")
    scores = scores.assign(relation=scores["relation"] + np.where(scores["uses_answer"], " *", ""))
    uniform = scores.drop_duplicates(["task", "relation"])
    both = pd.concat([scores, uniform.assign(head="uniform", mean=uniform["uniform"])])
    figure = _heatmaps(both, "head", "relation", ["task"], scale=(0, 1), columns=2)
    if scores["uses_answer"].any():
        figure.supxlabel("* computed from the true answer", fontsize=8, color=GREY)
    return figure


def _heatmaps(
    table: pd.DataFrame,
    y: str,
    x: str,
    by: list[str],
    scale: tuple[float, float] | None = None,
    shared_scale: bool = True,
    form: str = ".2f",
    columns: int = 3,
) -> Figure:
    style.require(table, y, x, "mean")
    parts = style.split(table, by)
    size = (0.42 * table[x].nunique() + 1.0, 0.28 * table[y].nunique() + 1.3)
    figure, axes = style.panels(list(parts), size, columns)
    for axis, part in zip(axes, parts.values(), strict=True):
        same_metric = table if shared_scale else table[table["metric"] == part["metric"].iloc[0]]
        largest = same_metric["mean"].abs().max() or 1.0
        cells = style.grid(part, y, x, "mean").reindex(columns=table[x].unique())
        style.heatmap(axis, cells, *(scale or (-largest, largest)), form)
    return figure
