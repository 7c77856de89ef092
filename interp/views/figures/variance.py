"""The plot of one partition of variance, or of several laid over each other."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from interp.analyses.variance.fit import Partition
from interp.errors import InputError
from interp.limits import check_whole
from interp.views.figures import facets, style
from interp.views.figures.panels import PanelNeeds, Size, Target, entry, panels

_GREYS = {"task": "#444444", "residual": "#CCCCCC"}


def plot_partition(
    partition: Partition | Mapping[str, Partition],
    dimensions: int = 20,
    *,
    size: Size = None,
    ax: Target = None,
) -> Figure:
    """Each factor's share of the top SVD dimensions as stacked bars, with a panel for each task.

    A panel's legend gives each factor's sequential share over all dimensions.

    Args:
        partition: One partition, or several by name, as `partition_current_and_next` returns. Those
            share their panels: each dimension gets a bar from each, and the earlier are paler.
        dimensions: How many to show.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For anything but partitions, or for several that have different tasks.
    """
    views = dict(partition) if isinstance(partition, Mapping) else {"": partition}
    if not views or not all(isinstance(view, Partition) for view in views.values()):
        raise InputError("Pass a Partition, or several in a dict, as the analysis returned them.")
    check_whole("dimensions", dimensions)
    shares = {name: _by_task(view.dimensions, name) for name, view in views.items()}
    totals = [_by_task(view.shares, name) for name, view in views.items()]
    tasks = list(totals[0])
    if any(set(other) != set(tasks) for other in totals):
        raise InputError("These partitions have different tasks. Plot them one at a time.")

    factors = pd.concat(table for view in shares.values() for table in view.values())["factor"]
    explaining = [name for name in factors.unique() if name not in _GREYS]
    colors = _GREYS | {name: style.color(index) for index, name in enumerate(explaining)}
    strengths = np.linspace(0.45, 1, len(views)) if len(views) > 1 else np.ones(1)
    needs = PanelNeeds(2.1, 1.55 if len(tasks) > 1 else 2.2, below=0.6 if len(views) > 1 else 0.35)
    with panels(tasks, needs, size, ax) as page:
        page.share("y")
        for axis, task in zip(page.axes, tasks, strict=True):
            for index, (view, strength) in enumerate(zip(shares.values(), strengths, strict=True)):
                shown = view[task][view[task]["dimension"] < dimensions]
                cells = facets.grid(shown, "dimension", "factor", "share")
                pale = {name: _paler(colors[name], strength) for name in cells}
                _draw_stacks(axis, cells, pale, index, len(views))
            _list_totals(axis, [view[task] for view in totals], colors, list(map(str, views)))
            axis.locator_params(axis="x", integer=True)
        _make_room_for_legends(page.axes)
        page.label("SVD dimension", "share of variance")
        if len(views) > 1 and page.is_ours:
            patches = [Patch(color=_paler(_GREYS["task"], strength)) for strength in strengths]
            page.legend(list(zip(map(str, views), patches, strict=True)))
    return page.figure


def _by_task(table: pd.DataFrame, view: str) -> dict[str, pd.DataFrame]:
    """In the view "next", the factor "next_shape" is "shape", so that it gets that colour."""
    factors = table["factor"].map(str)
    if view:
        factors = factors.str.removeprefix(f"{view}_")
    elif (factors == "next_label").any():
        factors = factors.str.replace(r"^next_", "next ", regex=True)
    parts = facets.split(table.assign(factor=factors), ["task"])
    return {part.title(): part.table for part in parts}


def _draw_stacks(axis: Axes, cells: pd.DataFrame, colors: dict, index: int, n_views: int) -> None:
    """A collection for each factor, which draws many times faster than a patch for each bar."""
    width = 0.8 / n_views
    left = cells.index.to_numpy(dtype=float) + width * (index - n_views / 2)
    xs = np.stack([left, left + width, left + width, left], axis=1)
    bottom = np.zeros(len(cells))
    for name, shares in cells.items():
        top = bottom + shares.to_numpy()
        corners = np.stack([xs, np.stack([bottom, bottom, top, top], axis=1)], axis=-1)
        bars = PolyCollection(list(corners), facecolors=[colors[name]], lw=0, label=entry(name))
        bars.sticky_edges.y.append(0)
        axis.add_collection(bars)
        bottom = top
    axis.autoscale()


def _list_totals(axis: Axes, totals: list[pd.DataFrame], colors: dict, views: list[str]) -> None:
    by_view = [table.set_index("factor")["sequential"] for table in totals]
    factors = dict.fromkeys(name for shares in by_view for name in shares.index if name in colors)
    labels = [
        f"{entry(name)} "
        + " / ".join(f"{view[name]:.0%}" if name in view else "-" for view in by_view)
        for name in factors
    ]
    axis.legend(
        [Patch(color=colors[name]) for name in factors],
        labels,
        title=style.plain(" / ".join(views)) if len(views) > 1 else "all dimensions",
        title_fontsize=style.font_size("legend.fontsize"),
        loc="upper right",
        alignment="left",
        labelspacing=0.15,
        handlelength=0.8,
        handletextpad=0.4,
        borderaxespad=0,
    )


def _make_room_for_legends(axes: list[Axes]) -> None:
    """Raise the shared y axis until the bars on the right stay under the legends."""
    top = axes[0].get_ylim()[1]
    for axis in axes:
        outlines = [path.vertices for bars in axis.collections for path in bars.get_paths()]
        xs, ys = np.concatenate(outlines).T
        tallest = ys[xs >= np.mean(axis.get_xlim())].max(initial=0)
        points = 1.25 * style.font_size("legend.fontsize") * (len(axis.legend_.texts) + 1)  # type: ignore[union-attr]
        covered = points / 72 / (axis.bbox.height / axis.figure.dpi)
        top = max(top, tallest / max(1 - covered, 0.3))
    axes[0].set_ylim(0, top)


def _paler(color: str, strength: float) -> tuple[float, float, float]:
    red, green, blue = 1 - strength * (1 - np.array(to_rgb(color)))
    return red, green, blue
