"""The computational graph, with each edge's effect as its width and colour."""

import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from interp.errors import InputError
from interp.views.figures import facets, marks, style
from interp.views.figures.facets import Metrics
from interp.views.figures.panels import PanelNeeds, Size, Target, panels

_EDGE = r"(embed|L\d+H\d+|L\d+MLP)->(L\d+H\d+\.[qkv]|L\d+MLP|logits)"
# From (0, 0) to (1, 1). It leaves and arrives upright, so that it points at one of q, k and v.
_CURVE = np.column_stack([np.sin(np.linspace(0, np.pi / 2, 40)) ** 2, np.linspace(0, 1, 40)])


def plot_edges(
    effects: pd.DataFrame, metric: Metrics = None, *, size: Size = None, ax: Target = None
) -> Figure:
    """Edge patching or edge attribution as a graph, with a panel for each task and metric.

    Args:
        effects: What `patching_effects(model, pairs, "edges")` returned, or some of its lines.
        metric: The metrics to draw, each on a scale of its own. By default, "log_prob_diff".
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure. Edges run upwards. One with no effect is a hairline, and an unknown one dotted.

    Raises:
        InputError: For another table or an unknown metric, or if two lines share an edge.
    """
    facets.require(effects, "edge", "metric", "mean", "task")
    parts = facets.split_effects(effects, metric, by=["task"], cell=["edge"])
    if any(part.table["edge"].duplicated().any() for part in parts):
        raise InputError("Several lines share an edge and a task. Filter the table first.")
    places, metrics = _places(effects["edge"].unique()), [part.names["metric"] for part in parts]
    in_row = pd.Series([y for _, y in places.values()]).value_counts()
    width, height = max(0.15 * in_row.max() + 0.4, 1.6), 0.45 * (in_row.index.max() + 1)
    n_scales, zoom = len(set(metrics)), 1.4 if len(parts) == 1 else 1
    needs = PanelNeeds(zoom * width, zoom * height, 0.55 * min(n_scales, 2), 0.1, widest=2 * width)
    titles = [part.title(without="metric" if n_scales == 1 else None) for part in parts]
    with panels(titles, needs, size, ax) as page:
        for name in dict.fromkeys(metrics):
            shown = {page.axes[i]: part.table for i, part in enumerate(parts) if metrics[i] == name}
            end = marks.largest(marks.numbers(pd.concat(shown.values())["mean"]))
            lines = [_draw_graph(axis, table, places, end) for axis, table in shown.items()]
            page.colorbar(lines[0], list(shown), name if n_scales == 1 else "")
    return page.figure


def _places(edges: np.ndarray) -> dict[str, tuple[float, float]]:
    """A row for each stage. The stream's ends stand left and the MLPs right, clear of the heads."""
    if others := [edge for edge in edges if not re.fullmatch(_EDGE, str(edge))]:
        raise InputError(f"{others[0]!r} is no edge. Keep only the lines of model.edges.")
    stages: dict[str, list[str]] = {}
    nodes = set(re.findall(r"L(\d+)(H|MLP)(\d*)", " ".join(edges)))
    for layer, kind, head in sorted(nodes, key=lambda n: (int(n[0]), n[1], int(n[2] or 0))):
        stages.setdefault(layer + kind, []).append(f"L{layer}{kind}{head}")
    places = {"embed": (0.0, 0.0), "logits": (0.0, len(stages) + 1.0)}
    for y, row in enumerate(stages.values(), start=1):
        for index, name in enumerate(row):
            x, gap = (index + 0.5) / len(row), min(0.27 / len(row), 0.1)
            places[name] = (1.0 if "MLP" in name else x, y)
            if "H" in name:
                places |= {f"{name}.{p}": (x + gap * i, y - 0.27) for i, p in enumerate("qkv", -1)}
    return places


def _draw_graph(axis: Axes, table: pd.DataFrame, places: dict, end: float) -> LineCollection:
    table, curves = table.sort_values("mean", key=abs), []  # the strongest on top
    for sender, receiver in table["edge"].str.split("->"):
        start, stop = np.add(places[sender], (0, 0.1)), np.subtract(places[receiver], (0, 0.1))
        curves.append(start + (stop - start) * _CURVE)
    means = marks.numbers(table["mean"])
    widths, dashes = 4 * np.nan_to_num(abs(means)) / end, np.where(np.isnan(means), ":", "-")
    axis.add_collection(LineCollection(curves, colors="#CCCCCC", lw=widths + 0.3, ls=list(dashes)))
    lines = LineCollection(curves, array=means, cmap=style.DIVERGING, clim=(-end, end), lw=widths)
    axis.add_collection(lines)

    # An edge shows through a box that it only passes.
    box = {"boxstyle": "round,pad=0.2", "fc": axis.get_facecolor(), "alpha": 0.6, "lw": 0.6}
    text: style.Look = {"ha": "center", "va": "center", "size": style.font_size()}
    for name, (x, y) in places.items():
        axis.text(x, y, name.split(".")[-1], bbox=None if "." in name else box, **text)
    axis.set(xlim=(-0.12, 1.12), ylim=(-0.25, places["logits"][1] + 0.25), xticks=[], yticks=[])
    axis.set_frame_on(False)
    return lines
