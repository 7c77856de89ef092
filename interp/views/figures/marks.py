"""What several plots draw: named ticks, dots with intervals, and heat maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import Formatter, Locator

from interp.views.figures import style
from interp.views.figures.panels import Panels
from interp.views.figures.style import Look, plain

_MOST_NUMBERS = 400


def name_x(page: Panels, axis: Axes, names: Sequence[str], show: bool = True) -> None:
    """A name at 0, 1, ...: level if there is room, then slanted, then upright."""
    axis.set_xlim(-0.5, len(names) - 0.5)
    if not show:
        axis.set_xticks([])
        return
    points = style.font_size()
    slot = page.width / len(names)
    level = [style.wrapped(name, slot, points) for name in names]
    if all(style.text_width(name, points) <= slot and name.count("\n") < 3 for name in level):
        axis.set_xticks(range(len(names)), map(plain, level))
    else:
        look = _slant(page.width, names, has_neighbours=len(page.row_of(axis)) > 1)
        axis.set_xticks(range(len(names)), map(plain, names), rotation_mode="anchor", **look)


def _slant(inches: float, names: Sequence[str], has_neighbours: bool) -> Look:
    """The gentlest at which names stay apart. What the first sticks out is lost to its panel."""
    points = style.font_size()
    for degrees in (40, 60):
        angle = np.radians(degrees)
        overhang = style.text_width(names[0], points) * np.cos(angle) - inches / len(names) / 2
        lost = max(overhang, 0) if has_neighbours else 0
        between_names = (inches - lost) / len(names) * np.sin(angle)
        if lost < 0.3 * inches and between_names > 1.1 * points / 72:
            return {"rotation": degrees, "ha": "right"}
    return {"rotation": 90, "ha": "right", "va": "center"}


def name_y(axis: Axes, names: Sequence[str], show: bool = True) -> None:
    """A name at 0, 1, ..., from the top down."""
    axis.set_ylim(len(names) - 0.5, -0.5)
    axis.set_yticks(range(len(names)) if show else [], map(plain, names) if show else [])


def room_for(names: Sequence[str]) -> float:
    """The inches that the longest takes, at the default size."""
    return max(style.text_width(name, 7) for name in names) + 0.1


def name_where_there_is_room(along: Axis, names: Mapping[float, str], spacing: float = 1.0) -> None:
    """Ticks at these places, less any within `spacing` font sizes of one that came earlier."""
    points = spacing * style.font_size()
    along.set_major_locator(_SparseLocator(list(names), points))
    along.set_major_formatter(_NameFormatter({at: plain(name) for at, name in names.items()}))


def round_numbers_first(names: Sequence[object]) -> list[int]:
    """The indices of those names that are worth a tick: of many numbers, the round ones."""
    texts = [str(name) for name in names]
    if len(texts) <= 10 or not all(text.isdecimal() for text in texts):
        return list(range(len(texts)))
    step = 5 if len(texts) <= 30 else 10 if len(texts) <= 100 else 50
    indices = [index for index, text in enumerate(texts) if int(text) % step == 0]
    return sorted(indices, key=lambda index: int(texts[index]) % (2 * step)) or [0, len(texts) - 1]


def dots(
    axis: Axes, places: np.ndarray, means: pd.Series, ends: pd.DataFrame, **look: Any
) -> Line2D:
    axis.vlines(places, numbers(ends["low"]), numbers(ends["high"]), color=look["color"], lw=1)
    return axis.plot(places, numbers(means), ls="", **look)[0]


def numbers(table: pd.Series | pd.DataFrame) -> np.ndarray:
    return table.to_numpy(dtype=float, na_value=np.nan)


def largest(values: Any) -> float:
    """The end of a colour scale that is centred on zero."""
    sizes = np.abs(np.asarray(values, dtype=float))
    return float(sizes[np.isfinite(sizes)].max(initial=0)) or 1.0


def image(axis: Axes, values: np.ndarray, low: float, high: float) -> AxesImage:
    """Diverging colours if the range spans 0. A missing value is grey, so it is not taken for 0."""
    colors = style.DIVERGING if low < 0 < high else style.sequential()
    # Without interpolation a PDF gets one sharp pixel a cell, but a PNG could skip narrow cells.
    inches = np.array([axis.bbox.height, axis.bbox.width]) / axis.figure.dpi
    has_pixels = (np.array(values.shape) <= 100 * inches).all()
    interpolation = "none" if has_pixels else "antialiased"
    options: Look = {"aspect": "auto", "interpolation": interpolation, "origin": "upper"}
    drawn = axis.imshow(values, cmap=colors, vmin=low, vmax=high, **options)
    drawn.set_cmap(drawn.get_cmap().with_extremes(bad="#BBBBBB"))
    axis.grid(False)
    return drawn


def heatmap(
    axis: Axes, cells: pd.DataFrame, low: float, high: float, decimals: int = 2
) -> AxesImage:
    """Cells that show their numbers when there is room. The caller names the rows and columns."""
    values = numbers(cells)
    drawn = image(axis, values, low, high)
    axis.spines[:].set_visible(False)
    axis.tick_params(length=0)
    if values.size > _MOST_NUMBERS:
        return drawn
    known = {at: value for at, value in np.ndenumerate(values) if not np.isnan(value)}
    texts = {at: _short(value, decimals) for at, value in known.items()}
    width = max(map(_number_width, texts.values()), default=1)
    is_dark = drawn.to_rgba(values)[..., :3] @ [0.3, 0.59, 0.11] < 0.5
    for (y, x), text in texts.items():
        axis.add_artist(_CellNumber(x, y, text, width, "w" if is_dark[y, x] else "k"))
    return drawn


def _number_width(text: str) -> float:
    """In font sizes. A point or a sign is half as wide as a digit."""
    return sum(0.64 if letter.isdigit() else 0.34 for letter in text)


def _short(value: float, decimals: int) -> str:
    text = f"{value:z.{decimals}f}"
    return text.replace("0.", ".", 1) if abs(float(text)) < 1 and decimals > 1 else text


class _CellNumber(Text):
    """Shrinks to fit its cell, whose size is known only when it is drawn, or is left out."""

    def __init__(self, x: int, y: int, text: str, width: float, color: str) -> None:
        self._width, self._largest = width, style.font_size()
        super().__init__(x, y, text, color=color, size=self._largest, ha="center", va="center")
        self.set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        axis: Any = self.axes
        width, height = 72 * axis.bbox.size / np.abs(axis.viewLim.size) / axis.figure.dpi
        points = min(self._largest, 0.97 * width / self._width, height)
        self.set_visible(points >= min(style.SMALLEST_FONT, self._largest))
        self.set_fontsize(points)
        super().draw(renderer)


class _SparseLocator(Locator):
    def __init__(self, places: list[float], points: float) -> None:
        self._places, self._points = places, points

    def __call__(self) -> list[float]:
        along: Any = self.axis
        length = 72 * along.axes.bbox.size["xy".index(along.axis_name)] / along.figure.dpi
        least = self._points * np.ptp(along.get_view_interval()) / length
        kept: list[float] = []
        for place in self._places:
            if all(abs(place - other) >= least for other in kept):
                kept.append(place)
        return sorted(kept)


class _NameFormatter(Formatter):
    def __init__(self, names: dict[float, str]) -> None:
        self._names = names

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self._names.get(x, "")
