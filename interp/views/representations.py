"""Plots of variance, modes, similarities and projections."""

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from interp.analyses import Partition
from interp.errors import InputError
from interp.tasks import paper
from interp.views import style
from interp.views.style import COLORS, GREY, MARKERS, Figure, Look, entry, plain

_MOST_IN_A_KEY = 24


def plot_partition(partition: Partition, dimensions: int = 20) -> Figure:
    """Each factor's share of the top SVD dimensions, and its total over all of them."""
    shown = partition.dimensions[partition.dimensions["dimension"] < dimensions]
    parts, totals = style.split(shown, ["task"]), style.split(partition.shares, ["task"])
    figure, axes = style.panels(list(parts), (3.8, 2.7), sharey=True)
    for axis, (title, part) in zip(axes, parts.items(), strict=True):
        cells, bottom = style.grid(part, "dimension", "factor", "share"), 0.0
        total = totals[title].set_index("factor")["sequential"]
        explaining = [name for name in cells if name not in ("task", "residual")]
        colors = {"task": "#444444", "residual": "#CCCCCC"}
        colors |= {name: COLORS[index % len(COLORS)] for index, name in enumerate(explaining)}
        for name in cells:
            label = f"{plain(name)} {total[name]:.0%}"
            axis.bar(cells.index, cells[name], 0.85, bottom, color=colors[name], label=label)
            bottom = bottom + cells[name]
        axis.legend(
            title="all dimensions", fontsize=8, title_fontsize=8, frameon=False, labelspacing=0.25
        )
        axis.locator_params(axis="x", integer=True)
    figure.supxlabel("SVD dimension", fontsize=9)
    figure.supylabel("share of variance", fontsize=9)
    return figure


def plot_label_modes(modes: pd.DataFrame) -> Figure:
    """`label_modes`. A `model` column, if there is one, gives a panel each."""
    parts = style.split(modes, ["model"])
    figure, axes = style.panels([title or "label embeddings" for title in parts], (2.8, 4.0), 4)
    for axis, part in zip(axes, parts.values(), strict=True):
        cells = style.grid(part, "label", "mode", "value")
        largest = np.abs(cells.to_numpy()).max()
        image = axis.imshow(cells, cmap="RdBu_r", vmin=-largest, vmax=largest, aspect="auto")
        axis.set(xlabel="mode", ylabel="label")
        axis.locator_params(integer=True)
        figure.colorbar(image, label="singular vector, scaled")
    return figure


def plot_label_order(order: pd.DataFrame) -> Figure:
    """`label_order`, against its shuffled range. Several lines are named by the index."""
    style.require(order, "order", "chance_low", "chance_high")
    figure, (axis,) = style.panels(["order of the labels"], (4.0, 0.35 * len(order) + 0.8))
    places = np.arange(len(order))
    low, high = order["chance_low"], order["chance_high"]
    axis.hlines(places, low, high, color="#CCCCCC", lw=8, label=entry("shuffled"))
    axis.plot(order["order"], places, "o", color=COLORS[0], label=entry("measured"))
    axis.set_yticks(places, map(plain, order.index) if len(order) > 1 else [""])
    axis.set(xlabel="rank correlation", xlim=(min(-0.2, order["order"].min() - 0.05), 1))
    style.legend(figure, [axis])
    return figure


def plot_task_similarity(similarity: pd.DataFrame) -> Figure:
    cells = style.grid(similarity, "task", "other", "cosine")
    figure, (axis,) = style.panels(
        ["cosine of task embeddings"], (0.5 * len(cells), 0.5 * len(cells) + 0.6)
    )
    style.heatmap(axis, cells, -1, 1)
    return figure


def plot_projection(projection: pd.DataFrame, x: str = "pc1", y: str = "pc2") -> Figure:
    """`project`, per task. An item's first three features set its marker, its fill and its edge.

    A value that names a shape or a colour is drawn as that.
    """
    style.require(projection, x, y)
    features = [name for name in projection.select_dtypes("category") if name != "task"]
    keyed = [name for name in features if len(projection[name].cat.categories) <= _MOST_IN_A_KEY]
    features = (keyed or features)[:3]
    if not features:
        raise InputError("This table has no features. Pass the result of interp.project.")
    edges = ("#FFFFFF", "#000000", "#777777", "#F0E442", "#56B4E9")
    styles = [("marker", paper.MARKERS, MARKERS), ("mfc", paper.INKS, COLORS), ("mec", {}, edges)]
    looks: dict[str, dict[str, Look]] = {}
    for feature, (option, named, spare) in zip(features, styles, strict=False):
        values = projection[feature].cat.categories
        chosen = [named[v] for v in values] if set(values) <= set(named) else spare
        looks[feature] = {
            value: {option: chosen[i % len(chosen)]} for i, value in enumerate(values)
        }

    if len(features) == 1:  # seven markers alone would soon repeat
        for index, look in enumerate(looks[features[0]].values()):
            look["mfc"] = COLORS[index % len(COLORS)]

    parts = style.split(projection, ["task"])
    base: Look = {"ls": "", "ms": 7, "marker": "o", "mfc": "#BBBBBB", "mec": GREY}
    figure, axes = style.panels(list(parts), (3.3, 3.2), sharex=True, sharey=True)
    for axis, part in zip(axes, parts.values(), strict=True):
        for values, items in part.groupby(features, observed=True):
            own = [looks[feature][value] for feature, value in zip(features, values, strict=True)]
            axis.plot(items[x], items[y], **base | {k: v for look in own for k, v in look.items()})
    key = [
        Line2D([], [], label=entry(_value_name(feature, value)), **base | look)
        for feature in keyed[:3]
        for value, look in looks[feature].items()
    ]
    if key:
        figure.legend(handles=key, loc="outside right center", fontsize=8, frameon=False)
    for label, name in ((figure.supxlabel, x), (figure.supylabel, y)):
        label(f"{name} ({projection[f'{name}_share'].iloc[0]:.0%})", fontsize=9)
    return figure


def _value_name(feature: str, value: object) -> str:
    """A number alone would not say which feature it belongs to."""
    return value if isinstance(value, str) else f"{feature} {value}"
