"""A picture of the paper's items, each in its own shape, color and texture."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.markers import MarkerStyle
from matplotlib.patches import PathPatch
from matplotlib.transforms import Affine2D

import interp
from interp.tasks import paper
from interp.views.figures.style import GREY, Figure

_HATCHES = {"empty": "", "solid": "", "dotted": "....", "dashed": "-----", "striped": "//////"}
_RULES = {
    "copy": "as they came",
    "reverse": "last to first",
    "group_shape": "by shape, then as they came",
    "group_color": "by color, then as they came",
    "sort_shape": "by shape, color, texture",
    "sort_color": "by color, shape, texture",
}


def draw_tasks(batch: interp.Batch) -> Figure:
    """A line for the input, and one for each task's answer. The batch is one sequence."""
    meta, length = batch.meta, int(batch.lengths[0])
    lines = [("input", "", meta.query("row == 0 and role == 'input'"))]
    for task, items in meta.query("role == 'output'").groupby("task", sort=False):
        lines.append((task, _RULES[task], items))

    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axis = figure.add_subplot(aspect="equal", xlim=(-4.6, length - 0.4))
    heights = -1.25 * np.arange(len(lines)) - 0.4 * (np.arange(len(lines)) > 0)
    for height, (name, rule, items) in zip(heights, lines, strict=True):
        axis.text(-0.9, height, name, ha="right", va="bottom", weight="bold")
        axis.text(-0.9, height - 0.05, rule, ha="right", va="top", color=GREY, size="small")
        for place, item in enumerate(items.itertuples()):
            values = [feature.values[getattr(item, feature.name)] for feature in paper.FEATURES]
            draw_item(axis, place, height, *values)
            axis.text(place, height - 0.44, item.label, ha="center", va="top", size="x-small")
    axis.axhline(heights[:2].mean() - 0.15, color=GREY, lw=0.6)
    axis.set_ylim(heights[-1] - 0.8, 0.5)
    axis.set_axis_off()
    return figure


def draw_item(axis: Axes, x: float, y: float, shape: str, color: str, texture: str) -> None:
    marker, ink = MarkerStyle(paper.MARKERS[shape]), paper.INKS[color]
    outline = marker.get_path().transformed(marker.get_transform())
    size = 0.72 / outline.get_extents().width
    path = outline.transformed(Affine2D().scale(size).translate(x, y))
    fill = ink if texture == "solid" else "white"
    axis.add_patch(PathPatch(path, fc=fill, ec=ink, lw=1.4, hatch=_HATCHES[texture]))
