"""Plots of the label embeddings, and of items in their principal components."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from interp.errors import InputError
from interp.tasks import paper
from interp.views.figures import facets, marks, style
from interp.views.figures.panels import PanelNeeds, Panels, Size, Target, panels
from interp.views.figures.style import Look, plain

_MOST_IN_A_KEY = 24
_EDGES = ("#FFFFFF", "#000000", "#777777", "#F0E442", "#56B4E9")
_POINT: Look = {"ls": "", "ms": 5.5, "mew": 0.6, "marker": "o", "mfc": "#BBBBBB", "mec": style.GREY}


def plot_label_modes(modes: pd.DataFrame, *, size: Size = None, ax: Target = None) -> Figure:
    """Labels by modes. A `model` column gives a panel each, all on one colour scale.

    Args:
        modes: What `label_modes` returned, or several such tables with a `model` column.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For another table, or if two lines share a cell.
    """
    facets.require(modes, "label", "mode", "value")
    parts = facets.split(modes, [], ["label", "mode"])
    end = marks.largest(modes["value"])
    grids = [facets.grid(part.table, "label", "mode", "value") for part in parts]
    titles = [part.title() or "label embeddings" for part in parts]
    with panels(titles, PanelNeeds(1.3, 2.5, beside=1.0, below=0.35, widest=2.6), size, ax) as page:
        for axis, cells in zip(page.axes, grids, strict=True):
            image = marks.image(axis, marks.numbers(cells), -end, end)
            for along, names in ((axis.xaxis, cells.columns), (axis.yaxis, cells.index)):
                ticks = {float(i): str(names[i]) for i in marks.round_numbers_first(names)}
                marks.name_where_there_is_room(along, ticks, spacing=1.6)
        page.label("mode", "label")
        page.colorbar(image, page.axes, "singular vector times its value")
    return page.figure


def plot_label_order(order: pd.DataFrame, *, size: Size = None, ax: Target = None) -> Figure:
    """How ordered the label embeddings are, against the range of shuffled labels.

    Args:
        order: What `label_order` returned. Several lines are named by their index.
        size: The figure's (width, height) in inches.
        ax: The axes to draw in.

    Returns:
        The figure.

    Raises:
        InputError: For another table.
    """
    facets.require(order, "order", "chance_low", "chance_high")
    if "model" in order and order.index.dtype.kind in "iu":  # the lines have no other names
        order = order.set_index("model")
    names = [
        ", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in order.index
    ]
    needs = PanelNeeds(2.5, 0.22 * len(order) + 0.45, below=0.65)
    with panels(["order of the labels"], needs, size, ax) as page:
        (axis,) = page.axes
        places = np.arange(len(order))
        chance = axis.hlines(places, order["chance_low"], order["chance_high"], "#CCCCCC", lw=7)
        (measured,) = axis.plot(order["order"], places, "o", color=style.color(0))
        marks.name_y(axis, names, show=len(order) > 1)
        axis.set_xlim(min(-0.2, order[["order", "chance_low"]].min(axis=None) - 0.05), 1.02)
        page.label(x="rank correlation")
        page.legend([("measured", measured), ("shuffled labels, 95% range", chance)])
    return page.figure


def plot_projection(
    projection: pd.DataFrame,
    x: str = "pc1",
    y: str = "pc2",
    z: str | None = None,
    *,
    size: Size = None,
    ax: Target = None,
) -> Figure:
    """Items in two or three principal components, with a panel for each task, on the same axes.

    An item's first three features set its marker, its fill and its edge. A value that names a
    shape or a colour is drawn as that. Past seven values, markers are the values' indices.

    Args:
        projection: What `project` returned.
        x: The component along the x axis.
        y: The component along the y axis.
        z: A third component, such as "pc3", for a plot in three dimensions.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide. With `z`, 3D axes.

    Returns:
        The figure. An axis gives its component's share of the variance.

    Raises:
        InputError: For a table without features, or an unknown component.
    """
    components = [x, y] if z is None else [x, y, z]
    facets.require(projection, *components)
    features = [name for name in projection.select_dtypes("category") if name != "task"]
    keyed = [name for name in features if len(projection[name].cat.categories) <= _MOST_IN_A_KEY]
    if not features:
        raise InputError("This table has no features. Pass the result of interp.project.")
    looks = _looks(projection, (keyed or features)[:3])
    key = _key(looks) if keyed else []
    labels = [_component_name(projection, name) for name in components]

    if projection.filter(like="_share").nunique().gt(1).any():
        raise InputError("These projections have different axes. Plot them one at a time.")
    parts = facets.split(projection, ["task"])
    height = 2.9 if len(parts) == 1 else 1.6 if z is None else 1.85
    below = 0.35 + 0.15 * min(len(key) // len(looks), 8)
    needs = PanelNeeds(1.45, height, below=below, widest=3.4)
    titles = [part.title() for part in parts]
    with panels(titles, needs, size, ax, projection=None if z is None else "3d") as page:
        if z is None:
            page.share("xy")
            page.label(*labels)
        else:
            _frame_in_3d(page, projection[components], labels)
        for axis, part in zip(page.axes, parts, strict=True):
            _draw_items(axis, part.table, components, looks)
        page.legend(key, columns=len(looks) if len(looks) > 1 else 0)
    return page.figure


def _looks(projection: pd.DataFrame, features: list[str]) -> dict[str, dict[Any, Look]]:
    """What each value of each feature sets of a point's look."""
    channels: list[tuple[str, Any, Any]] = [
        ("marker", paper.MARKERS, style.MARKERS),
        ("mfc", paper.INKS, style.colors()),
        ("mec", {}, _EDGES),
    ]
    looks = {}
    for feature, (option, named, spare) in zip(features, channels, strict=False):
        values = projection[feature].cat.categories
        if set(values) <= set(named):
            chosen = [named[value] for value in values]
        else:
            chosen = _distinct(option, spare, len(values))
        pairs = zip(values, chosen, strict=True)
        looks[feature] = {value: {option: setting} for value, setting in pairs}
    if len(features) == 1:  # colours are easier to tell apart than markers alone
        for index, look in enumerate(looks[features[0]].values()):
            look["mfc"] = style.color(index)
    return looks


def _distinct(option: str, usual: Sequence[Any], count: int) -> list[Any]:
    """`count` settings of one option, no two alike: the usual ones, if there are enough."""
    if count <= len(usual):
        return list(usual[:count])
    if option == "marker":
        return [f"${index}$" for index in range(count)]
    return [tuple(color) for color in mpl.colormaps["turbo"](np.linspace(0, 1, count))]


def _key(looks: dict[str, dict[Any, Look]]) -> list[tuple[str, Line2D]]:
    """The legend's entries, with blanks that give each feature a column."""
    longest = max(map(len, looks.values()))
    entries = []
    for feature, by_value in looks.items():
        for value, look in by_value.items():
            # A number alone would not say which feature it belongs to.
            name = value if isinstance(value, str) else f"{feature} {value}"
            entries.append((name, Line2D([], [], **_POINT | look)))
        entries += [("", Line2D([], [], ls=""))] * (longest - len(by_value))
    return entries


def _component_name(projection: pd.DataFrame, column: str) -> str:
    if f"{column}_share" not in projection:
        return column
    return f"{column.upper()} ({projection[f'{column}_share'].iloc[0]:.0%})"


def _draw_items(
    axis: Any, items: pd.DataFrame, components: list[str], looks: dict[str, dict[Any, Look]]
) -> None:
    points = marks.numbers(items[components])
    groups = items.groupby(list(looks), observed=True).indices
    for values, lines in groups.items():
        look = _POINT | {"in_layout": False}
        by_feature = values if len(looks) > 1 else [values]
        for by_value, value in zip(looks.values(), by_feature, strict=True):
            look |= by_value[value]
        if len(components) == 3:  # nearer items are drawn over those behind them
            look["zorder"] = 3 + _nearness(axis, points[lines].mean(axis=0))
        axis.plot(*points[lines].T, **look)


def _nearness(axis: Any, point: np.ndarray) -> float:
    """From 0 to 2, as seen from where the camera starts."""
    low, high = np.transpose([axis.get_xlim(), axis.get_ylim(), axis.get_zlim()])
    up, around = np.radians([axis.elev, axis.azim])
    eye = [np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)]
    return 1 + float(((point - low) / (high - low) - 0.5) @ eye)


def _frame_in_3d(page: Panels, points: pd.DataFrame, labels: list[str]) -> None:
    """The same box in every panel. Its numbers would not be legible, and are left out."""
    margins = 0.03 * (points.max() - points.min()).replace(0, 1)
    limits = list(zip(points.min() - margins, points.max() + margins, strict=True))
    axis: Any
    for axis in page.axes:
        for side, label, ends in zip("xyz", labels, limits, strict=True):
            axis.set(**{f"{side}lim": ends, f"{side}ticks": []})
            getattr(axis, f"set_{side}label")(plain(label), labelpad=-14, size=style.font_size())
        axis.set_box_aspect((1, 1, 0.9), zoom=0.95)
