"""The plot of the attention that the weights spell out."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from interp.errors import InputError
from interp.views import marks, style
from interp.views.panels import Room, Size, Target, panels
from interp.views.tables import require, split

_CELL = ["query_field", "query_value", "key_field", "key_value"]
# A field of numbers, such as 50 labels, is drawn no wider than this many named values.
_WIDEST_FIELD = 12
_INCHES_A_NAME = 0.108


def plot_attention_tables(tables: pd.DataFrame, *, size: Size = None, ax: Target = None) -> Figure:
    """Query values by key values, with a block for each two fields and a panel for each head.

    A `task` column gives a panel for each task too. Each panel has its own colour scale, which in a
    large table the largest 1% of scores saturate. Filter the table to look at a few fields.

    Args:
        tables: What `attention_tables` returned, or some of its lines.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure. A cell is grey where the table has no line.

    Raises:
        InputError: For another table, or if two lines share a cell.
    """
    require(tables, "head", *_CELL, "score")
    parts = split(tables, ["head", "task"])
    if any(part.table.duplicated(_CELL).any() for part in parts):
        raise InputError("Several lines share a query and a key. Filter the table first.")
    queries, keys = _Side.of(tables, "query"), _Side.of(tables, "key")
    names_beside = marks.room_for(list(queries.ticks.values()))
    room = Room(
        width=max(keys.inches, 0.9) + 0.5,
        height=max(queries.inches, 0.9) + 0.3,
        beside=names_beside + 0.2,
        below=marks.room_for(list(keys.ticks.values())) + 0.2,
        widest=max(1.3 * keys.inches, 1.6) + 0.5,
    )
    # A large table names its keys in every panel, as the last is too far down to read from.
    is_large = queries.inches > 2
    if is_large:
        room = replace(room, height=room.height + room.below, below=0.0)
    with panels([part.title() for part in parts], room, size, ax) as page:
        for axis, part in zip(page.axes, parts, strict=True):
            image, is_saturated = _draw_table(axis, part.table, queries, keys)
            label = "added to the score" if page.row_of(axis)[-1] is axis else ""
            page.colorbar(image, [axis], label, extend="both" if is_saturated else "neither")
            names_keys = is_large or page.is_bottom(axis)
            marks.name_where_there_is_room(axis.xaxis, keys.ticks if names_keys else {})
            marks.name_where_there_is_room(axis.yaxis, queries.ticks if page.is_left(axis) else {})
            axis.tick_params(axis="x", labelrotation=90)
            axis.set_xlabel("key" if names_keys else "")
        page.label(y="query")
    return page.figure


@dataclass(frozen=True)
class _Side:
    """The queries or the keys: their values in order, and how many pixels each is drawn with."""

    values: pd.MultiIndex
    pixels: np.ndarray
    ticks: dict[float, str]
    borders: list[float]
    inches: float

    @classmethod
    def of(cls, table: pd.DataFrame, side: str) -> "_Side":
        pairs = table[[f"{side}_field", f"{side}_value"]].drop_duplicates()
        fields = {
            field: list(lines.iloc[:, 1])
            for field, lines in pairs.groupby(f"{side}_field", sort=False, observed=True)
        }
        numeric = {name for name in fields if all(str(value).isdecimal() for value in fields[name])}
        full = math.ceil(max((len(fields[name]) for name in numeric), default=1) / _WIDEST_FIELD)
        repeated = set(pairs.iloc[:, 1][pairs.iloc[:, 1].duplicated()])

        pixels: list[int] = []
        ticks, borders = {}, []
        for field, values in fields.items():
            start, width = sum(pixels), full
            if field in numeric:
                width = min(full, max(1, full * _WIDEST_FIELD // len(values)))
            for index in marks.round_numbers_first(values):
                is_clear = field not in numeric and values[index] not in repeated
                name = str(values[index]) if is_clear else f"{field} {values[index]}"
                ticks[start + width * (index + 0.5) - 0.5] = "EOS" if name == "eos" else name
            pixels += [width] * len(values)
            borders.append(start - 0.5)
        # Where two ticks collide, a number gives way to a name.
        ticks = dict(sorted(ticks.items(), key=lambda tick: tick[1][-1:].isdecimal()))
        order = pd.MultiIndex.from_tuples(
            (name, value) for name in fields for value in fields[name]
        )
        return cls(order, np.array(pixels), ticks, borders[1:], _INCHES_A_NAME * sum(pixels) / full)

    def places(self, table: pd.DataFrame, side: str) -> np.ndarray:
        pairs = table[[f"{side}_field", f"{side}_value"]]
        return self.values.get_indexer(pd.MultiIndex.from_frame(pairs))


def _draw_table(
    axis: Axes, table: pd.DataFrame, queries: _Side, keys: _Side
) -> tuple[AxesImage, bool]:
    scores = marks.numbers(table["score"])
    cells = np.full((len(queries.values), len(keys.values)), np.nan)
    cells[queries.places(table, "query"), keys.places(table, "key")] = scores
    end = largest = marks.largest(scores)
    if len(scores) > 1000:
        end = float(np.nanquantile(np.abs(scores), 0.99)) or largest
    image = marks.image(axis, cells.repeat(queries.pixels, 0).repeat(keys.pixels, 1), -end, end)
    look: style.Look = {"color": "k", "lw": 0.5}
    axis.hlines(queries.borders, -0.5, keys.pixels.sum() - 0.5, **look)
    axis.vlines(keys.borders, -0.5, queries.pixels.sum() - 0.5, **look)
    axis.spines[:].set_visible(True)
    return image, end < largest
