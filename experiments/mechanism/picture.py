"""The carry in one picture: what three heads' tables say, and what they do at three steps."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patches import PathPatch
from matplotlib.transforms import Affine2D

import interp
from experiments.mechanism.division import LENGTHS, choosing_steps, serving_heads
from experiments.mechanism.steps import Steps
from experiments.mechanism.successors import loudest, loudness, read_tables, value_table
from interp.tasks import paper
from interp.views.figures import style
from interp.views.figures.style import GREY, Figure
from interp.views.pages.lists import outline

TASK = "sort_shape"
# Written so that each key decides a step. The attention on it is the model's own.
_EXAMPLE = (
    "star orange solid, square red dotted, cross green solid, square blue empty, "
    "square red solid, star purple empty, square purple solid"
)
_SHOWN_STEPS = (1, 2, 4)
_INK = "#222222"
_HATCHES = {"dotted": "....", "dashed": "-----", "striped": "//////"}


@dataclass(frozen=True)
class Carry:
    """For each key of `TASK`, coarsest first, its loudest head. Items are in answer order."""

    keys: list[str]
    heads: list[str]
    tables: Float[np.ndarray, "head key current input"]
    loudness: Float[np.ndarray, " head"]
    items: list[list[str]]
    outputs: list[list[str]]
    decided_by: list[str]
    attention: Float[np.ndarray, "step head item_or_rest"]

    @property
    def table(self) -> pd.DataFrame:
        """Each cell, bar and dot of the picture, by its panel, head, row and column."""
        lines = []
        for index, head in enumerate(self.heads):
            panels = dict(zip(self.keys, self.tables[index], strict=True))
            panels["loudness"] = self.loudness[index].reshape(1, 1)
            for step in _SHOWN_STEPS:
                panels[f"{self.decided_by[step]} decides"] = self.attention[step, [index]]
            for panel, cells in panels.items():
                lines += [(head, panel, *cell, value) for cell, value in np.ndenumerate(cells)]
        return pd.DataFrame(lines, columns=["head", "panel", "row", "column", "value"])


def measure_carry(model: interp.Transformer, seed: int) -> Carry | None:
    """None if some key has no head."""
    serving = serving_heads(model, choosing_steps(model, TASK, seed))
    if not all(serving.values()):
        return None
    tables = read_tables(model, Steps.sample(model.suite, TASK, 100, LENGTHS, seed, "tables"))
    heads = [loudest(tables, names) for names in serving.values()]

    example = Steps(model.suite.parse(_EXAMPLE, task=TASK))
    in_order = example.batch.meta.query("role == 'input'").sort_values("rank")
    attention = example.attention(model)[:, [tables.heads.index(head) for head in heads]]
    resting = (attention * example.resting_places[:, None]).sum(-1, keepdim=True)
    predicted = interp.evaluate_tokens(model, example.batch)
    features = model.suite.features
    return Carry(
        keys=list(serving),
        heads=heads,
        tables=np.array([[value_table(tables, head, key) for key in serving] for head in heads]),
        loudness=loudness(tables)[heads].to_numpy(),
        items=[[x.values[item[x.name]] for x in features] for _, item in in_order.iterrows()],
        outputs=[
            [x.values[line[f"predicted_{x.name}"]] for x in features]
            for _, line in predicted.iterrows()
        ],
        decided_by=example.table["decided_by"].tolist(),
        attention=torch.cat([attention[:, :, in_order["pos"].tolist()], resting], -1).numpy(),
    )


def draw_carry(carry: Carry) -> Figure:
    with style.for_a_page():
        figure = Figure(figsize=(7, 5.7), layout="constrained")
        above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(3.5, 2.2))[:, 0]
        _draw_tables(above, carry)
        _heading(
            below, "The loudest head that finds an item decides. A head that finds none rests."
        )
        for axis, step in zip(below.subplots(1, 3, sharey=True), _SHOWN_STEPS, strict=True):
            _draw_step(axis, carry, step)
        note = "Inputs are in sorted order. A dot's area is attention. Rest is EOS or a task token."
        below.supxlabel(note, color=GREY, size="medium")
    return figure


def _heading(part: SubFigure, text: str) -> None:
    part.suptitle(text, x=0.01, ha="left", weight="bold", size=9.5)


def _draw_tables(part: SubFigure, carry: Carry) -> None:
    _heading(part, "Each sort key has a head: match the earlier keys, and step up on this one.")
    axes = part.subplots(3, 5, width_ratios=(1.45, 1, 1, 1, 1.9))
    for row, (words, *cells, bar) in enumerate(axes):
        wanted = [*(f"same {key}" for key in carry.keys[:row]), f"next {carry.keys[row]}"]
        words.text(0, 0.8, f"{carry.keys[row]} head ({carry.heads[row]})", weight="bold")
        words.text(0, 0.7, "\n".join(wanted), va="top", linespacing=1.4)
        words.set_axis_off()

        largest = np.abs(carry.tables[row]).max()
        for column, axis in enumerate(cells):
            axis.imshow(
                carry.tables[row, column], cmap=style.DIVERGING, vmin=-largest, vmax=largest
            )
            axis.set(xticks=[], yticks=[], title=carry.keys[column] if row == 0 else "")
            axis.spines[:].set(visible=True, color=GREY)
        cells[0].set_ylabel("current item", size="small")

        bar.barh(0, carry.loudness[row], height=0.4, color=_INK)
        bar.text(carry.loudness[row], 0, f" {carry.loudness[row]:.1f}", va="center")
        bar.set(xlim=np.array([-0.15, 1.25]) * carry.loudness.max(), ylim=(-1, 1))
        bar.set_axis_off()
    axes[0, -1].set_title("loudness: logits added to\nthe item that it attends to", y=0.8)
    for axis in axes[-1, 1:-1]:
        axis.set_xlabel("input item", size="small")
    note = "Red is a high attention score and blue a low one. Each head has its own scale."
    part.supxlabel(note, color=GREY, size="medium")


def _draw_step(axis: Axes, carry: Carry, step: int) -> None:
    n_items, key = len(carry.items), carry.decided_by[step]
    columns = np.append(np.arange(n_items), n_items + 0.2)
    axis.axvspan(step - 1.5, step - 0.5, ymin=0.24, ymax=0.87, color="#E8E8E8", lw=0, zorder=0)
    axis.text(step - 1, 1.85, "current", ha="center", size="small")
    axis.text(columns[-1], 1.05, "rest", ha="center", va="center", size="small")
    for place, values in enumerate(carry.items):
        _draw_item(axis, place, 1.05, *values)

    for row, attention in enumerate(carry.attention[step]):
        axis.axhline(-row, color="#DDDDDD", lw=0.6, zorder=1)
        ink = _INK if carry.keys[row] == key else "#AAAAAA"
        axis.scatter(columns, np.full(len(columns), -row), 130 * attention, ink, lw=0, zorder=2)
    axis.text(step - 0.6, -3.3, "output", ha="right", va="center", size="small")
    _draw_item(axis, step, -3.3, *carry.outputs[step])

    axis.set(xlim=(-0.7, n_items + 0.8), ylim=(-4, 2.5), aspect="equal", xticks=[])
    axis.set_title(f"{key} decides")
    axis.set_yticks(-np.arange(len(carry.keys)), [f"{name} head" for name in carry.keys])
    axis.tick_params(length=0)
    axis.spines[:].set_visible(False)


def _draw_item(axis: Axes, x: float, y: float, shape: str, color: str, texture: str) -> None:
    path = outline(shape).transformed(Affine2D().scale(0.72).translate(x, y))
    ink = paper.INKS[color]
    fill = ink if texture == "solid" else "white"
    axis.add_patch(PathPatch(path, fc=fill, ec=ink, lw=1.4, hatch=_HATCHES.get(texture)))
