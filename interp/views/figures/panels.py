"""Where a plot's panels go: in a new figure of some size, or in the user's axes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from interp.errors import InputError
from interp.views.figures import style
from interp.views.figures.style import Look, plain

Size = tuple[float, float] | None
Target = Axes | Iterable[Axes] | None

PAGE_WIDTH = 5.5
_GAP = 0.15  # inches between panels


@dataclass(frozen=True)
class PanelNeeds:
    """What a plot needs, in inches at the default font size.

    Attributes:
        width: The least that a panel needs.
        height: A panel's, with its title.
        beside: For what stands left and right of a row: names, a label, a colour bar.
        below: For what stands under the last row: names, a label, a legend.
        columns: Panels in a row, where that has a meaning. Otherwise as many as fit.
        widest: The most that a panel can use.
    """

    width: float
    height: float
    beside: float = 0.5
    below: float = 0.5
    columns: int | None = None
    widest: float = math.inf


class Panels:
    """A plot's axes, and what goes around them. Only a figure of our own is written on."""

    def __init__(self, axes: list[Axes], is_ours: bool, width: float) -> None:
        self.axes, self.is_ours, self.width = axes, is_ours, width
        self.figure: Figure = axes[0].figure.figure  # through any subfigure
        self._corners = {axis: _corner(axis) for axis in axes}

    def row_of(self, axis: Axes) -> list[Axes]:
        row = [other for other in self.axes if self._corners[other][1] == self._corners[axis][1]]
        return sorted(row, key=self._corners.__getitem__)

    def is_left(self, axis: Axes) -> bool:
        return self.row_of(axis)[0] is axis

    def is_bottom(self, axis: Axes) -> bool:
        left, top = self._corners[axis]
        return not any(x == left and y < top for x, y in self._corners.values())

    def title(self, axis: Axes, text: str) -> None:
        if text:
            points = style.font_size("axes.titlesize")
            axis.set_title(plain(style.wrapped(text, self.width + _GAP, points)))

    def heading(self, axes: Sequence[Axes], text: str) -> None:
        """A line above the titles of these panels."""
        row = [axis for axis in self.row_of(axes[0]) if axis in axes]
        points = style.font_size("axes.titlesize")
        lines = plain(style.wrapped(text, (self.width + _GAP) * len(row), points))
        above = (0, mpl.rcParams["axes.titlepad"] + 1.3 * points)
        place: Look = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "bottom"}
        axes[0].add_artist(_Heading(lines, (0, 1), above, size=points, clip_on=False, **place))

    def label(self, x: str = "", y: str = "") -> None:
        """Name the axes of the outer panels."""
        for axis in self.axes:
            if x and self.is_bottom(axis):
                axis.set_xlabel(plain(style.wrapped(x, self.width + _GAP, _label_size())))
            if y and self.is_left(axis):
                self.label_y(axis, y)

    def label_y(self, axis: Axes, text: str) -> None:
        height = 0.95 * axis.bbox.height / self.figure.dpi
        axis.set_ylabel(plain(style.wrapped(text, max(height, 1.1), _label_size())))

    def note(self, text: str) -> None:
        """A line under all the panels. It takes the place of a legend."""
        if self.is_ours:
            lines = style.wrapped(text, 0.95 * self.figure.get_figwidth(), _label_size())
            self.figure.supxlabel(plain(lines), fontsize=_label_size())
        else:
            axis = self.row_of(self.axes[-1])[0]
            lines = plain(style.wrapped(text, self.width, _label_size()))
            axis.set_xlabel(f"{axis.get_xlabel()}\n{lines}".strip())

    def legend(self, entries: Sequence[tuple[str, Any]], title: str = "", columns: int = 0) -> None:
        """Under the panels, or with the last of the user's axes."""
        if not entries:
            return
        handles: list[Artist] = [handle for _, handle in entries]
        labels = [entry(name) for name, _ in entries]
        options: Look = {"title": plain(title) or None, "handletextpad": 0.5, "columnspacing": 1.4}
        if not self.is_ours:
            # Only a layout engine makes room beside the axes, where no data is covered.
            if self.figure.get_layout_engine() is not None and not style.is_set("legend.loc"):
                options |= {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
            self.axes[-1].legend(handles, labels, ncols=math.ceil(len(labels) / 8), **options)
            return
        points = style.font_size("legend.fontsize")
        widest = max(style.text_width(label, points) for label in labels) + 4 * points / 72
        most = max(1, int(self.figure.get_figwidth() / widest))
        columns = min(columns, most) or _even_columns(len(labels), most)
        self.figure.legend(handles, labels, loc="outside lower center", ncols=columns, **options)

    def colorbar(
        self, image: ScalarMappable, axes: Sequence[Axes], label: str = "", **options: Any
    ) -> None:
        """Beside the first row of these panels, which must be on `image`'s scale."""
        last = [axis for axis in self.row_of(axes[0]) if axis in axes][-1]
        bar = last.inset_axes((1 + 0.06 / self.width, 0, 0.08 / self.width, 1))
        _keep_tick_fonts(bar)
        colorbar = last.figure.colorbar(image, cax=bar, **options)
        colorbar.outline.set_visible(False)
        if label:
            self.label_y(bar, label)

    def share(self, sides: str) -> None:
        """Put the panels on one "x" or "y" axis, or both. Call this before drawing."""
        first, *others = self.axes
        for side in sides:
            for axis in others:
                if not getattr(axis, f"get_shared_{side}_axes")().joined(first, axis):
                    getattr(axis, f"share{side}")(first)
        for axis in self.axes:
            if "y" in sides and not self.is_left(axis):
                axis.tick_params(labelleft=False)
            if "x" in sides and not self.is_bottom(axis):
                axis.tick_params(labelbottom=False)


class _Heading(Annotation):
    """The layout makes room for its height only, so it can run on over the next panels."""

    def get_tightbbox(self, renderer: Any = None) -> Bbox:
        box = self.get_window_extent(renderer)
        return Bbox.from_extents(box.x0, box.y0, box.x0 + 1, box.y1)


@contextmanager
def panels(
    titles: Sequence[str], needs: PanelNeeds, size: Size, ax: Target, projection: str | None = None
) -> Iterator[Panels]:
    """A titled panel for each of `titles`. Draw inside the block, where the page's style holds."""
    _check_size(size, ax)
    # The user's axes keep the style of the figure that they are in.
    with style.for_a_page() if ax is None else nullcontext():
        if ax is None:
            page = _in_a_new_figure(len(titles), needs, size, projection)
        else:
            page = _in_users_axes(titles, needs, ax, projection)
        for axis, title in zip(page.axes, titles, strict=True):
            page.title(axis, title)
        yield page


def entry(name: object) -> str:
    """A legend's label. matplotlib would drop one that starts with an underscore."""
    return f" {plain(name)}" if str(name).startswith("_") else plain(name)


def _check_size(size: Any, ax: Target) -> None:
    if size is None:
        return
    if ax is not None:
        raise InputError("Pass size= or ax=, and not both: your axes have their figure's size.")
    is_pair = isinstance(size, Sequence | np.ndarray) and len(size) == 2
    if not is_pair or not all(isinstance(side, Real) and 0 < float(side) <= 100 for side in size):
        raise InputError(f"size is (width, height) in inches, such as (5.5, 3), not {size!r}.")


def _in_a_new_figure(count: int, needs: PanelNeeds, size: Size, projection: str | None) -> Panels:
    if size is None:
        size, columns = _default_layout(count, needs)
    else:
        columns = _best_columns(count, needs, size)

    figure = style.Figure(figsize=size, layout="constrained")
    cells = figure.add_gridspec(math.ceil(count / columns), columns)
    axes = [figure.add_subplot(cells[index], projection=projection) for index in range(count)]
    for axis in axes:
        _keep_tick_fonts(axis)
    width = (size[0] - needs.beside * _zoom()) / columns - _GAP
    return Panels(axes, is_ours=True, width=max(width, _GAP))


def _default_layout(count: int, needs: PanelNeeds) -> tuple[tuple[float, float], int]:
    """A figure's size and its columns: a page's width or the user's, and the height it needs."""
    zoom = _zoom()
    has_users_width = style.is_set("figure.figsize")
    width = mpl.rcParams["figure.figsize"][0] if has_users_width else PAGE_WIDTH * max(zoom, 1)
    fitting = int((width / zoom - needs.beside + _GAP) / (needs.width + _GAP))
    columns = min(needs.columns or _even_columns(count, max(fitting, 1)), count)
    if not has_users_width:
        least, most = (columns * side + needs.beside for side in (needs.width, needs.widest))
        width = float(np.clip(width, least * zoom, max(least, most) * zoom))
    height = (math.ceil(count / columns) * needs.height + needs.below) * zoom
    return (width, height), columns


def _in_users_axes(
    titles: Sequence[str], needs: PanelNeeds, ax: Any, projection: str | None
) -> Panels:
    given = ax.values() if isinstance(ax, Mapping) else ax
    axes = list(np.ravel(list(given))) if isinstance(given, Iterable) else [given]
    if not axes or not all(isinstance(axis, Axes) for axis in axes):
        raise InputError(f"ax takes matplotlib axes, one or several, not a {type(ax).__name__}.")
    if len({axis.figure.figure for axis in axes}) > 1 or len(set(axes)) < len(axes):
        raise InputError("Pass different axes of one figure.")
    if len(axes) == 1 < len(titles) and axes[0].get_subplotspec() is not None:
        axes = _divided(axes[0], len(titles), needs, projection)
    if len(axes) != len(titles):
        raise InputError(
            f"This plot has {len(titles)} panels ({'; '.join(titles)}), and ax has {len(axes)}. "
            "Pass as many axes as panels, or one subplot to divide."
        )
    if any((axis.name == "3d") != (projection == "3d") for axis in axes):
        raise InputError(f"This plot needs axes that were made with projection={projection!r}.")
    width = min(axis.bbox.width for axis in axes) / axes[0].figure.dpi
    return Panels(axes, is_ours=False, width=width)


def _divided(whole: Any, count: int, needs: PanelNeeds, projection: str | None) -> list[Axes]:
    """New axes in the place of `whole`."""
    figure = whole.figure
    columns = _best_columns(count, needs, whole.bbox.size / figure.dpi)
    has_engine = figure.figure.get_layout_engine() is not None
    spaces = {} if has_engine else {"wspace": 0.4, "hspace": 0.6}
    cells = whole.get_subplotspec().subgridspec(math.ceil(count / columns), columns, **spaces)
    whole.remove()
    return [figure.add_subplot(cells[index], projection=projection) for index in range(count)]


def _even_columns(count: int, most: int) -> int:
    """Four go in two rows of two, where three would fit in a row."""
    return math.ceil(count / math.ceil(count / most))


def _best_columns(count: int, needs: PanelNeeds, size: Any) -> int:
    """The number that leaves a panel least cramped, in a figure of this size."""

    def comfort(columns: int) -> float:
        width = (size[0] - needs.beside) / columns / needs.width
        height = max(size[1] - needs.below, _GAP) / math.ceil(count / columns) / needs.height
        return min(width, height)

    if needs.columns:
        return min(needs.columns, count)
    return max(sorted({_even_columns(count, most) for most in range(1, count + 1)}), key=comfort)


def _zoom() -> float:
    return mpl.rcParams["font.size"] / style.FONT_SIZE


def _label_size() -> float:
    return style.font_size("axes.labelsize")


def _corner(axis: Axes) -> tuple[int, int]:
    """The top left one, in pixels, before an image's aspect has moved it."""
    box = axis.get_position(original=True).transformed(axis.figure.transSubfigure)
    return round(box.x0), round(box.y1)


def _keep_tick_fonts(axis: Axes) -> None:
    """Ticks are made when a figure is drawn, and by then `rcParams` may have changed back."""
    for side in "xy":
        options = {name: mpl.rcParams[f"{side}tick.major.{name}"] for name in ("size", "width")}  # type: ignore[index]
        options["labelsize"] = style.font_size(f"{side}tick.labelsize")
        options["labelfontfamily"] = mpl.rcParams["font.family"]
        getattr(axis, f"{side}axis").set_tick_params(**options)
        getattr(axis, f"{side}axis").get_offset_text().set_fontsize(options["labelsize"])
