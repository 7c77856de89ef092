"""Plots of circuits."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.analyses.causal.circuits import Circuit
from interp.errors import InputError
from interp.views.figures import facets, marks, style
from interp.views.figures.panels import PanelNeeds, Size, Target, panels
from interp.views.figures.style import Look, plain

_FAINT = "#999999"


def plot_circuit(
    circuits: Circuit | Mapping[str, Circuit], *, size: Size = None, ax: Target = None
) -> Figure:
    """A line from each head to each relation that it keeps. What is ablated is grey.

    Args:
        circuits: What `find_circuit` returned, or several by name, which get a panel each.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For anything but circuits.
    """
    links = _tables(circuits)
    relations = pd.concat(links.values()).query("relation != ''").drop_duplicates("relation")
    names = [
        f"{name} *" if uses_answer else name
        for name, uses_answer in relations[["relation", "uses_answer"]].to_numpy()
    ]
    n_lines = max(len(names), *(table["component"].nunique() for table in links.values()))
    width = marks.room_for(names or [""]) + 1.35
    needs = PanelNeeds(width, 0.185 * n_lines + 0.3, beside=0.0, below=0.25, widest=width + 1.2)
    with panels(list(links), needs, size, ax) as page:
        for axis, table in zip(page.axes, links.values(), strict=True):
            _draw_circuit(axis, table, dict(zip(relations["relation"], names, strict=True)))
        starred = "    * computed from the true answer" if relations["uses_answer"].any() else ""
        page.note(f"grey: ablated{starred}")
    return page.figure


def plot_shared_links(
    circuits: Mapping[str, Circuit], *, size: Size = None, ax: Target = None
) -> Figure:
    """Which of several circuits keep each link, with the most shared first.

    Args:
        circuits: What `find_circuit` returned for each, by name.
        size: The figure's (width, height) in inches.
        ax: The axes to draw in.

    Returns:
        The figure.

    Raises:
        InputError: For anything but circuits.
    """
    table = pd.concat(_tables(circuits), names=["circuit"]).reset_index()
    table["link"] = (table["component"] + " " + table["relation"]).str.strip()
    cells = facets.grid(table, "circuit", "link", "kept").eq(True)
    times_kept = cells.sum()[cells.any()]
    cells = cells[times_kept.sort_values(ascending=False, kind="stable").index]
    names = list(cells.index)
    links = list(cells.columns) or ["none"]
    needs = PanelNeeds(
        width=max(0.11 * len(links), 1.0),
        height=0.19 * len(names) + 0.35,
        beside=marks.room_for(names),
        below=marks.room_for(links),
        widest=0.3 * len(links) + 1,
    )
    with panels(["links kept"], needs, size, ax) as page:
        (axis,) = page.axes
        rows, columns = np.nonzero(cells.to_numpy())
        axis.plot(columns, rows, "o", color=style.color(0), ms=5.5)
        marks.name_x(page, axis, links)
        marks.name_y(axis, names)
        axis.set_axisbelow(True)
        axis.grid(color="#EEEEEE")
    return page.figure


def _tables(circuits: Circuit | Mapping[str, Circuit]) -> dict[str, pd.DataFrame]:
    """Each circuit's table, with its relations in words."""
    named = circuits if isinstance(circuits, Mapping) else {"circuit": circuits}
    if not named or not all(isinstance(circuit, Circuit) for circuit in named.values()):
        raise InputError("Pass what find_circuit returned, or several circuits in a dict.")
    if any(circuit.table.empty for circuit in named.values()):
        raise InputError("A circuit that was made by hand has no search to draw. Print it instead.")
    return {
        str(name): circuit.table.assign(
            relation=facets.names("relation", circuit.table["relation"])
        )
        for name, circuit in named.items()
    }


def _draw_circuit(axis: Axes, table: pd.DataFrame, relations: dict[str, str]) -> None:
    """The names stand outside the axes, so that the layout makes room for them."""
    left, right = _heights(list(relations)), _heights(list(table["component"].unique()))
    kept = table[table["kept"]]
    colors = {name: style.color(index) for index, name in enumerate(right)}
    for name, relation in kept.query("relation != ''")[["component", "relation"]].to_numpy():
        axis.plot([0, 1], [left[relation], right[name]], color=colors[name])

    text: Look = {"va": "center", "size": style.font_size(), "textcoords": "offset points"}
    for relation, name in relations.items():
        ink = style.ink() if relation in set(kept["relation"]) else _FAINT
        spaced = f"   {plain(name)}"  # from the panel before
        axis.annotate(spaced, (0, left[relation]), (-3, 0), ha="right", color=ink, **text)
    for name, height in right.items():
        is_kept = name in set(kept["component"])
        box = {"boxstyle": "round,pad=0.2", "fc": "none", "ec": colors[name] if is_kept else "none"}
        ink = style.ink() if is_kept else _FAINT
        axis.annotate(plain(name), (1, height), (2, 0), color=ink, bbox=box, **text)
    axis.set(xlim=(0, 1), ylim=(-0.06, 1.06), xticks=[], yticks=[])
    axis.set_frame_on(False)


def _heights(names: list[str]) -> dict[str, float]:
    return dict(zip(names, np.linspace(1, 0, len(names)), strict=True))
