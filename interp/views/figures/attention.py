"""The plot of one sequence's attention."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from interp.analyses.attention.heads import AttentionMaps
from interp.errors import InputError
from interp.views import words
from interp.views.comparisons import aligned_maps, condition_names
from interp.views.figures import marks, style
from interp.views.figures.panels import PanelNeeds, Size, Target, panels

_LETTERS = {"task": "t", "eos": "e"}
# A narrower cell would fade away, or lie hidden under a group's line.
_MOST_CELLS_AN_INCH = 72
_CELLS_THAT_ALWAYS_FIT = 128


def plot_attention(
    *maps: AttentionMaps,
    against: AttentionMaps | None = None,
    size: Size = None,
    ax: Target = None,
) -> Figure:
    """Attention from the predicting positions, with a line where each group starts.

    A map with more keys than its panel can show is drawn in blocks, each with its largest value.
    The figure then says so. A larger `size` gives smaller blocks.

    Args:
        *maps: What `attention_maps` returned. Several, of the same heads, get a row each. Each is
            named by its task, and by its intervention if any of them has one.
        against: The same tokens under another condition. It gets a row, and so does the difference.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each head of each row, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: If the maps have different heads, or `against` is of other tokens.
    """
    are_maps = maps and all(isinstance(row, AttentionMaps) for row in maps)
    if not are_maps or any(row.heads != maps[0].heads for row in maps):
        raise InputError("Pass one or more results of attention_maps, with the same heads.")
    if against is not None and len(maps) > 1:
        raise InputError("against= compares two conditions. Pass one result of attention_maps.")
    rows = _named(maps) if against is None else _compared(maps[0], against)

    heads = maps[0].heads
    orders = {row.order for row in maps}
    groups = [name for row in maps for name in row.group_starts.values()]
    beside = marks.room_for(groups or ["00"]) + 0.75
    if len(rows) == 1:
        needs = PanelNeeds(1.25, 1.3 if len(heads) > 2 else 2.1, beside, below=0.6)
    else:
        needs = PanelNeeds(
            0.75, 1.35 if len(heads) > 2 else 1.8, beside, below=0.3, columns=len(heads)
        )
    with panels(heads * len(rows), needs, size, ax) as page:
        block = _block_size(page.axes[0], max(len(row.meta) for row in maps))
        for index, (name, row) in enumerate(rows):
            axes = page.axes[index * len(heads) : (index + 1) * len(heads)]
            is_difference = against is not None and index == 2
            end = marks.largest(row.patterns[:, row.queries]) if is_difference else 1.0
            for head, axis in enumerate(axes):
                image = _draw_map(axis, row, head, -end if is_difference else 0.0, end, block)
                _name_queries(axis, row, show=page.is_left(axis) or head == 0)
            page.heading(axes, name)
            if index == 0 or is_difference:
                page.colorbar(image, axes, "difference" if is_difference else "attention")
        page.label(y="answer step")
        order = f" in {maps[0].order} order" if len(orders) == 1 else ""
        note = f"key: the input{order}, then the answer (t: task, e: EOS)"
        if block > 1:
            note += f"\nEach cell shows the largest of {block} steps by {block} keys."
        page.note(note)
    return page.figure


def _named(maps: tuple[AttentionMaps, ...]) -> list[tuple[str, AttentionMaps]]:
    rows = []
    for row in maps:
        name = str(row.meta["task"].iloc[0])
        if any(other.intervention != "none" for other in maps):
            name += ", " + words.value("intervention", row.intervention)
        if any(other.order != row.order for other in maps):
            name += f", in {row.order} order"
        rows.append((name, row))
    return rows


def _compared(maps: AttentionMaps, against: AttentionMaps) -> list[tuple[str, AttentionMaps]]:
    against = aligned_maps(against, maps)
    first, second, both = condition_names(maps, against)
    task = maps.meta["task"].iloc[0]
    difference = maps.patterns - against.patterns
    return [
        (f"{task}, {first}", maps),
        (f"{task}, {second}", against),
        (both, replace(maps, patterns=difference)),
    ]


def _groups(maps: AttentionMaps) -> dict[int, str]:
    """Each group's name, by the answer step at which it starts."""
    first_input = int(np.argmax(maps.meta["role"] == "input"))
    first_query = maps.queries[0]
    return {at - first_input: name for at, name in maps.group_starts.items() if at < first_query}


def _block_size(axis: Axes, n_keys: int) -> int:
    inches = axis.bbox.width / axis.figure.dpi
    return math.ceil(n_keys / max(_CELLS_THAT_ALWAYS_FIT, _MOST_CELLS_AN_INCH * inches))


def _largest_of_blocks(values: np.ndarray, block: int) -> np.ndarray:
    """By size, so that a difference keeps its sign."""

    def reduced(extreme: np.ufunc) -> np.ndarray:
        by_rows = extreme.reduceat(values, range(0, values.shape[0], block), axis=0)
        return extreme.reduceat(by_rows, range(0, values.shape[1], block), axis=1)

    highest, lowest = reduced(np.maximum), reduced(np.minimum)
    return np.where(-lowest > highest, lowest, highest)


def _draw_map(
    axis: Axes, maps: AttentionMaps, head: int, low: float, high: float, block: int
) -> AxesImage:
    queries = maps.queries
    roles = list(maps.meta["role"])
    cells = _largest_of_blocks(np.asarray(maps.patterns[head, queries]), block)
    image = marks.image(axis, cells, low, high)
    bottom, right = block * np.array(cells.shape) - 0.5
    image.set_extent((-0.5, right, bottom, -0.5))
    starts = np.array(list(_groups(maps))[1:]) - 0.5
    look: style.Look = {"color": style.GREY, "lw": 0.3}
    axis.vlines(starts + roles.index("input"), -0.5, len(queries) - 0.5, **look)
    axis.hlines(starts, -0.5, len(roles) - 0.5, **look)

    # Neighbours share a tick, so that their letters do not overlap.
    special = {at: _LETTERS[role] for at, role in enumerate(roles) if role in _LETTERS}
    ticks = {at: name + special.get(at + 1, "") for at, name in special.items()}
    ticks = {at: letters for at, letters in ticks.items() if at - 1 not in special}
    axis.set_xticks(list(ticks), map(" ".join, ticks.values()))
    axis.spines[:].set_visible(True)
    axis.set_xlim(-0.5 - block, right + block)  # or the frame would hide the first key
    return image


def _name_queries(axis: Axes, maps: AttentionMaps, show: bool) -> None:
    groups = _groups(maps)
    if not show:
        axis.set_yticks([])
    elif groups:
        ends = [*list(groups)[1:], len(maps.queries)]
        middles = [(start + end - 1) / 2 for start, end in zip(groups, ends, strict=True)]
        marks.name_where_there_is_room(axis.yaxis, dict(zip(middles, groups.values(), strict=True)))
    else:
        axis.locator_params(axis="y", integer=True)
