"""Colours, fonts and saving. A setting that the user has changed in `rcParams` always wins."""

import io
import textwrap
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
import matplotlib.figure
from matplotlib.font_manager import FontProperties

# Okabe and Ito's colours, which readers with a colour-vision deficiency can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#777777"
DIVERGING = "RdBu_r"
DPI = 160
FONT_SIZE = 8.0
SMALLEST_FONT = 6.0

Look = dict[str, Any]

_FOR_A_PAGE: Look = {
    "axes.titlesize": "medium",
    "axes.titlepad": 4.0,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4.0,
    **{f"{side}tick.major.size": 2.5 for side in "xy"},
    **{f"{side}tick.major.width": 0.6 for side in "xy"},
    **{f"{side}tick.major.pad": 2.0 for side in "xy"},
}
_SMALL_FONTS: Look = {
    "font.size": FONT_SIZE,
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 7.0),
}


class Figure(matplotlib.figure.Figure):
    """A figure that shows in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        return render(self, "png")


def render(figure: matplotlib.figure.Figure, format: str) -> bytes:
    return render_all(figure, [format])[format]


def render_all(figure: matplotlib.figure.Figure, formats: Iterable[str]) -> dict[str, bytes]:
    """The figure's file in each format. Laying it out is half of the work, and is done once."""
    files = {}
    engine = figure.get_layout_engine()
    dpi = figure.dpi
    try:
        if engine is not None:
            figure.set_dpi(DPI)
            engine.execute(figure)
            no_layout: Any = {"figure.autolayout": False, "figure.constrained_layout.use": False}
            with mpl.rc_context(no_layout):
                figure.set_layout_engine(None)
        for format in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=format, dpi=DPI)
            files[format] = buffer.getvalue()
    finally:
        figure.set_dpi(dpi)
        if engine is not None:
            figure.set_layout_engine(engine)
    return files


def is_set(name: Any) -> bool:
    """Whether the user has changed this entry of `rcParams`."""
    return mpl.rcParams[name] != mpl.rcParamsDefault[name]


def for_a_page() -> AbstractContextManager[None]:
    """Settings that suit a figure 5.5 inches wide, wherever the user has none."""
    settings: Any = _FOR_A_PAGE if is_set("font.size") else _FOR_A_PAGE | _SMALL_FONTS
    return mpl.rc_context({name: value for name, value in settings.items() if not is_set(name)})


def colors() -> list[Any]:
    cycle = mpl.rcParams["axes.prop_cycle"].by_key().get("color")
    return cycle if cycle and is_set("axes.prop_cycle") else list(COLORS)


def color(index: int) -> Any:
    cycle = colors()
    return cycle[index % len(cycle)]


def marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def dashes(index: int) -> str:
    """Neighbours differ, and so do two lines of one colour."""
    rounds, place = divmod(index, len(colors()))
    return ("-", "--", ":", "-.")[(place % 2 + rounds) % 4]


def sequential() -> Any:
    return mpl.rcParams["image.cmap"] if is_set("image.cmap") else "Blues"


def ink() -> Any:
    return mpl.rcParams["text.color"]


def font_size(name: Any = "xtick.labelsize") -> float:
    """An entry of `rcParams` in points, though it may be a word such as "small"."""
    return FontProperties(size=mpl.rcParams[name]).get_size_in_points()


def text_width(text: str, points: float) -> float:
    """In inches, roughly: asking the renderer would cost more than drawing."""
    return max(map(len, text.split("\n"))) * 0.56 * points / 72


def wrapped(text: str, inches: float, points: float) -> str:
    """Broken into lines of this width, after a comma where there is one. Words stay whole."""
    letters = max(1, int(inches / text_width("x", points)))
    if len(text) <= letters or "\n" in text:
        return text
    *leading, last = text.split(", ")
    lines: list[str] = []
    for phrase in [*(f"{phrase}," for phrase in leading), last]:
        if lines and len(lines[-1]) + len(phrase) < letters:
            lines[-1] += f" {phrase}"
        else:
            lines += textwrap.wrap(phrase, letters, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines)


def plain(text: object) -> str:
    """Names stay text: matplotlib would read what is between dollar signs as mathematics."""
    return str(text).replace("$", r"\$")
