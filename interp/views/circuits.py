"""Plots of circuits, and of the attention that the weights spell out."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from interp.analyses import Circuit
from interp.views import style
from interp.views.style import COLORS, GREY, Figure, plain


def plot_circuit(circuits: Circuit | Mapping[str, Circuit]) -> Figure:
    """One circuit, or several by name. A line joins a head to each relation that it keeps."""
    named = {"circuit": circuits} if isinstance(circuits, Circuit) else circuits
    tables = [circuit.table for circuit in named.values()]
    relations = pd.concat(tables).query("relation != ''").drop_duplicates("relation")
    figure, axes = style.panels(list(named), (3.4, 0.27 * len(relations) + 0.5))
    for axis, table in zip(axes, tables, strict=True):
        _draw_circuit(axis, table, relations)
    figure.supxlabel("grey: ablated    * computed from the true answer", fontsize=8, color=GREY)
    return figure


def _draw_circuit(axis: Axes, table: pd.DataFrame, relations: pd.DataFrame) -> None:
    def heights(names: pd.Series) -> dict[str, float]:
        return dict(zip(names.unique(), np.linspace(1, 0, names.nunique()), strict=True))

    left, right = heights(relations["relation"]), heights(table["component"])
    kept = table[table["kept"]]
    colors = {name: COLORS[index % len(COLORS)] for index, name in enumerate(right)}
    for name, relation in kept.query("relation != ''")[["component", "relation"]].to_numpy():
        axis.plot([0, 1], [left[relation], right[name]], color=colors[name], lw=1.5)
    for name, marked in relations[["relation", "uses_answer"]].to_numpy():
        ink = "k" if name in set(kept["relation"]) else "#AAAAAA"
        label = plain(name) + " *" * marked
        axis.text(-0.03, left[name], label, ha="right", va="center", fontsize=8, color=ink)
    for name, height in right.items():
        used = name in set(kept["component"])
        box = {"boxstyle": "round", "fc": "w", "ec": colors[name] if used else "#DDDDDD", "lw": 1.5}
        ink = "k" if used else "#AAAAAA"
        axis.text(1.03, height, name, va="center", fontsize=8, color=ink, bbox=box)
    axis.set(xlim=(-1.05, 1.55), ylim=(-0.07, 1.07))
    axis.axis("off")


def plot_shared_edges(circuits: Mapping[str, Circuit]) -> Figure:
    """Which of several circuits keep each edge, with the most shared first."""
    table = pd.concat({name: each.table for name, each in circuits.items()}, names=["circuit"])
    table = table.reset_index().assign(edge=lambda t: t["component"] + " " + t["relation"])
    cells = style.grid(table, "circuit", "edge", "kept").eq(True)
    cells = cells[cells.sum()[cells.any()].sort_values(ascending=False, kind="stable").index]
    size = (0.3 * cells.shape[1] + 0.5, 0.28 * len(cells) + 1.5)
    figure, (axis,) = style.panels(["edges kept"], size)
    rows, columns = np.nonzero(cells.to_numpy())
    axis.plot(columns, rows, "o", color=COLORS[0], ms=8)
    axis.set_xticks(range(cells.shape[1]), map(plain, cells), **style.SLANTED)
    axis.set_yticks(range(len(cells)), map(plain, cells.index))
    axis.set(ylim=(len(cells) - 0.5, -0.5), axisbelow=True)
    axis.grid(color="#EEEEEE")
    return figure


def plot_attention_tables(tables: pd.DataFrame) -> Figure:
    """`attention_tables`, with a block for each two fields. The largest 1% saturate the colours."""
    style.require(tables, "head", "query_field", "key_field", "score")
    sides = {s: tables[f"{s}_field"] + ": " + tables[f"{s}_value"] for s in ("query", "key")}
    parts = style.split(tables.assign(**sides), ["head"])
    figure, axes = style.panels(list(parts), (7.0, 7.0), columns=2)
    for axis, part in zip(axes, parts.values(), strict=True):
        cells, largest = (
            style.grid(part, "query", "key", "score"),
            part["score"].abs().quantile(0.99),
        )
        image = axis.imshow(cells, cmap="RdBu_r", vmin=-largest, vmax=largest, aspect="auto")
        for side, along, divide in (
            ("query", axis.yaxis, axis.axhline),
            ("key", axis.xaxis, axis.axvline),
        ):
            units = part.drop_duplicates(side).reset_index(drop=True)
            field, value = units[f"{side}_field"], units[f"{side}_value"]
            named = (field != "label") | value.str.endswith("0")
            names = value.mask(field == "label", "label " + value)[named].map(plain)
            along.set_ticks(names.index, names, fontsize=6, rotation=90 * (side == "key"))
            along.set_label_text(side)
            for start in field.drop_duplicates().index[1:]:
                divide(start - 0.5, color="k", lw=0.6)
        figure.colorbar(image, label="score", shrink=0.6, extend="both")
    return figure
