"""The plot of what each value of a query and of a key adds, as `attention_tables` gives it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from interp.errors import InputError
from interp.views.figures import marks, style
from interp.views.figures.facets import Facet, require, split
from interp.views.figures.panels import PanelNeeds, Size, Target, panels

# For each kind of table, by the column of its numbers: what runs down it, and what runs across.
_SIDES = {"score": ("query", "key"), "logit": ("key", "output")}
# A field of numbers, such as 50 labels, is drawn no wider than this many named values.
_WIDEST_FIELD = 12
_INCHES_A_NAME = 0.108


def plot_attention_tables(tables: pd.DataFrame, *, size: Size = None, ax: Target = None) -> Figure:
    """Query values by key values, or keys by logits, with a block for each two fields.

    Each head, task and segment of keys gets a panel with its own colour scale. A whole table
    fills a page's width. Filter it to see many side by side, or a weak block on its own scale.

    Args:
        tables: What `attention_tables` returned, or some of its lines.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure. A cell is grey where the table has no line.

    Raises:
        InputError: For another table, or if two lines share a cell.
    """
    require(tables, "head")
    if "logit" in tables and "score" in tables:
        raise InputError("These are tables of scores and of logits. Plot them one at a time.")
    quantity = "logit" if "logit" in tables else "score"
    cell = [f"{side}_{part}" for side in _SIDES[quantity] for part in ("field", "value")]
    require(tables, *cell, quantity)
    parts = split(tables, ["head", "task", "key_segment"], cell)
    if any(part.table.duplicated(cell).any() for part in parts):
        raise InputError("Several lines share a cell of one head's table. Filter the table first.")

    rows, columns = (_Side.of(tables, side) for side in _SIDES[quantity])
    # A large table names its columns in every panel, as the last is too far down to read from.
    is_large = rows.inches > 2
    needs = _panel_needs(rows, columns, is_large)
    if columns.inches < 1.7 and len({part.names.get("key_segment") for part in parts}) == 2:
        needs = replace(needs, columns=2)
    with panels(list(map(_title, parts)), needs, size, ax) as page:
        for axis, part in zip(page.axes, parts, strict=True):
            image = _draw_table(axis, part.table, quantity, rows, columns)
            label = f"added to the {quantity}" if page.row_of(axis)[-1] is axis else ""
            page.colorbar(image, [axis], label)
            is_named = is_large or page.is_bottom(axis)
            marks.name_where_there_is_room(axis.xaxis, columns.ticks if is_named else {})
            marks.name_where_there_is_room(axis.yaxis, rows.ticks if page.is_left(axis) else {})
            axis.tick_params(axis="x", labelrotation=90)
            axis.set_xlabel(columns.name if is_named else "")
        page.label(y=rows.name)
    return page.figure


@dataclass(frozen=True)
class _Side:
    """The rows or the columns: their values in order, and how many pixels each is drawn with."""

    name: str
    values: pd.MultiIndex
    pixels: np.ndarray
    ticks: dict[float, str]
    borders: list[float]
    inches: float

    @classmethod
    def of(cls, table: pd.DataFrame, side: str) -> "_Side":
        fields = _values_by_field(table, side)
        order = pd.MultiIndex.from_tuples((name, v) for name in fields for v in fields[name])
        squeezed = [name for name in fields if _is_squeezed(name, fields[name])]
        full = math.ceil(max((len(fields[name]) for name in squeezed), default=1) / _WIDEST_FIELD)
        names = order.get_level_values(1)
        repeated = set(names[names.duplicated()])

        pixels: list[int] = []
        borders: list[float] = []
        ticks: dict[float, str] = {}
        # Where two ticks collide, one of a squeezed field gives way.
        spare_ticks: dict[float, str] = {}
        for field, values in fields.items():
            start = sum(pixels)
            width = min(full, full * _WIDEST_FIELD // len(values)) if field in squeezed else full
            for index in marks.round_numbers_first(values):
                place = start + width * (index + 0.5) - 0.5
                name = _tick(field, values[index], is_ambiguous=values[index] in repeated)
                (spare_ticks if field in squeezed else ticks)[place] = name
            pixels += [width] * len(values)
            borders.append(start - 0.5)
        inches = max(_INCHES_A_NAME * sum(pixels) / full, min(0.03 * len(order), 2.5))
        return cls(side, order, np.array(pixels), ticks | spare_ticks, borders[1:], inches)

    def places(self, table: pd.DataFrame) -> np.ndarray:
        pairs = table[[f"{self.name}_field", f"{self.name}_value"]]
        return self.values.get_indexer(pd.MultiIndex.from_frame(pairs))


def _values_by_field(table: pd.DataFrame, side: str) -> dict[str, list[Any]]:
    """Numbers are sorted, since the first panel may lack some."""
    by_field = table.groupby(f"{side}_field", sort=False, observed=True)[f"{side}_value"]
    fields = {field: list(values.unique()) for field, values in by_field}
    return {
        field: sorted(values, key=int) if _are_numbers(values) else values
        for field, values in fields.items()
    }


def _is_squeezed(field: str, values: list[Any]) -> bool:
    """Whether a few ticks will do: for numbers, and for a large interaction of fields."""
    return _are_numbers(values) or (" & " in field and len(values) > 30)


def _are_numbers(values: list[Any]) -> bool:
    return all(str(value).isdecimal() for value in values)


def _tick(field: str, value: object, is_ambiguous: bool) -> str:
    if (field, value) == ("kind", "eos"):
        return "EOS"
    return f"{field} {value}" if is_ambiguous or _are_numbers([value]) else str(value)


def _title(part: Facet) -> str:
    shares = part.table["explained"].dropna().unique() if "explained" in part.table else []
    return f"{part.title()}, head's R² {shares[0]:.2f}" if len(shares) == 1 else part.title()


def _panel_needs(rows: _Side, columns: _Side, is_large: bool) -> PanelNeeds:
    needs = PanelNeeds(
        width=max(columns.inches, 0.9) + 0.5,
        height=max(rows.inches, 0.9) + 0.45,
        beside=marks.room_for(list(rows.ticks.values())) + 0.2,
        below=marks.room_for(list(columns.ticks.values())) + 0.2,
        widest=max(1.3 * columns.inches, 1.6) + 0.5,
    )
    return replace(needs, height=needs.height + needs.below, below=0.0) if is_large else needs


def _draw_table(
    axis: Axes, table: pd.DataFrame, quantity: str, rows: _Side, columns: _Side
) -> AxesImage:
    values = marks.numbers(table[quantity])
    cells = np.full((len(rows.values), len(columns.values)), np.nan)
    cells[rows.places(table), columns.places(table)] = values
    end = marks.largest(values)
    image = marks.image(axis, cells.repeat(rows.pixels, 0).repeat(columns.pixels, 1), -end, end)
    look: style.Look = {"color": "k", "lw": 0.5}
    axis.hlines(rows.borders, -0.5, columns.pixels.sum() - 0.5, **look)
    axis.vlines(columns.borders, -0.5, rows.pixels.sum() - 0.5, **look)
    axis.spines[:].set_visible(True)
    return image
