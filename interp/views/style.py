"""What every figure shares. Nothing here touches pyplot or matplotlib's global settings."""

import io
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from interp.errors import InputError, check_choice

# Okabe and Ito's colours, which readers with a colour-vision deficiency can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#666666"
DPI = 130

Look = dict[str, Any]
SLANTED: Look = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}


class Figure(matplotlib.figure.Figure):
    """A figure that shows in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        return render(self, "png")


def render(figure: matplotlib.figure.Figure, format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format, dpi=DPI)
    return buffer.getvalue()


def panels(
    titles: Sequence[Any], size: tuple[float, float] = (3.6, 2.8), columns: int = 3, **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure with a titled panel of this size, in inches, for each of `titles`."""
    columns = 2 if (columns, len(titles)) == (3, 4) else min(columns, len(titles))
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(size[0] * columns + 1.4, size[1] * rows + 0.4), layout="constrained")
    axes = list(np.ravel(figure.subplots(rows, columns, squeeze=False, **options)))
    for axis, title in itertools.zip_longest(axes, titles):
        axis.set_visible(title is not None)
        axis.set_title(plain(title), fontsize=10)
        axis.tick_params(labelsize=8)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes[: len(titles)]


def split(table: pd.DataFrame, by: Iterable[str]) -> dict[str, pd.DataFrame]:
    """`table` by those of these columns that it has, under readable titles."""
    keys = [name for name in by if name in table]
    groups = table.groupby(keys, sort=False, observed=True) if keys else [((), table)]
    return {", ".join(map(readable, keys, values)): group for values, group in groups}


def readable(column: str, value: object) -> str:
    if column == "recipe":
        return f"{value} recipe"
    return str(value).replace("_", " ") if column == "metric" else str(value)


def plain(text: object) -> str:
    """Names stay text: matplotlib would read what is between dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def legend(figure: Figure, axes: Iterable[Axes], title: str | None = None) -> None:
    # Not get_legend_handles_labels, which drops a name that starts with an underscore.
    artists: list[Any] = [
        each for axis in axes for each in (*axis.lines, *axis.containers, *axis.collections)
    ]
    named = {str(each.get_label()): each for each in artists}
    named = {label: each for label, each in named.items() if label.startswith(" ")}
    if named:
        options: Look = {"fontsize": 8, "title_fontsize": 9, "frameon": False}
        figure.legend(named.values(), named, loc="outside right center", title=title, **options)


def entry(name: object) -> str:
    """The label that puts an artist in `legend`."""
    return f" {plain(name)}"


def grid(table: pd.DataFrame, rows: str, columns: str, values: str) -> pd.DataFrame:
    """A pivot that keeps the table's order, and never averages."""
    require(table, rows, columns, values)
    if table.duplicated([rows, columns]).any():
        raise InputError(f"Several lines share a {rows} and a {columns}. Filter the table first.")
    cells = table.pivot(index=rows, columns=columns, values=values)
    return cells.loc[table[rows].unique(), table[columns].unique()]


def heatmap(
    axis: Axes, cells: pd.DataFrame, low: float, high: float, form: str = ".2f"
) -> AxesImage:
    """Diverging colours if `low` is negative. Cells show their numbers when there is room."""
    values = cells.to_numpy(dtype=float)
    colors = "RdBu_r" if low < 0 else "Blues"
    image = axis.imshow(values, cmap=colors, vmin=low, vmax=high, aspect="auto")
    axis.set_xticks(range(cells.shape[1]), map(plain, cells.columns), **SLANTED)
    axis.set_yticks(range(cells.shape[0]), map(plain, cells.index))
    axis.spines[:].set_visible(False)
    axis.tick_params(length=0)
    for (y, x), value in np.ndenumerate(values if max(values.shape) <= 20 else values[:0]):
        depth = abs(value) / high if low < 0 else (value - low) / (high - low)
        text = "" if np.isnan(value) else format(value, f"z{form}")
        axis.text(
            x, y, text, ha="center", va="center", fontsize=7, color="w" if depth > 0.6 else "k"
        )
    return image


def require(table: pd.DataFrame, *columns: str) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise InputError("There is nothing to plot. Pass the table that the analysis returned.")
    for name in columns:
        check_choice("column", name, table.columns)


def with_metrics(table: pd.DataFrame, metric: str | Iterable[str] | None) -> pd.DataFrame:
    require(table, "metric", "mean")
    names = [metric] if isinstance(metric, str) else metric
    for name in names or ():
        check_choice("metric", name, table["metric"].unique())
    return table if names is None else table[table["metric"].isin(names)]


def name_axis(axis: Axes, names: Iterable[object]) -> pd.Index:
    index = pd.Index(list(names))
    labels = [plain(name).replace("blocks.", "L").replace(".hook_", " ") for name in index]
    axis.set_xticks(range(len(index)), labels, **SLANTED)
    axis.set_xlim(-0.5, len(index) - 0.5)
    return index


def dots(axis: Axes, places: np.ndarray, means: pd.Series, ends: pd.DataFrame, **look: Any) -> None:
    axis.vlines(places, ends["low"], ends["high"], color=look["color"], lw=1)
    axis.plot(places, means, ls="", ms=4.5, **look)
