"""Plots of the carry's tests: ablations by key, attention edits, AUCs and training snapshots."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from scipy.special import softmax

from experiments.findings import Drawn
from experiments.mechanism.mistakes import ALL_TASKS, TABLES
from experiments.mechanism.picking import AMPLIFY, DISTRACT, REST, WAKE
from experiments.presenting import stacked
from interp.views.figures import style
from interp.views.figures.style import GREY, Figure

TESTS = {
    REST: "finer heads made to rest:\noutputs the coarser key's item",
    WAKE: "resting finer heads aimed at\na wrong item: outputs it",
    DISTRACT: "coarser heads aimed at\na wrong item: outputs it",
}
PARTS = {
    "successor": "table's weight on\nthe next value",
    "finds": "attention on\nits candidates",
    "rests": "rests when it has\nno candidate",
    "loudness": "loudness",
    "right": "steps right",
}


def draw_division(division: pd.DataFrame) -> Drawn:
    """One model's `division_of_labor`, with a panel for each task that has several keys."""
    ablations = division[division["ablated"] != "nothing"]
    tasks = {task: lines for task, lines in ablations.groupby("task", sort=False) if len(lines) > 1}
    with style.for_a_page():
        figure = Figure(figsize=(7, 2.2), layout="constrained")
        axes = np.ravel(figure.subplots(1, len(tasks)))
        for axis, (task, lines) in zip(axes, tasks.items(), strict=True):
            cells = lines.pivot_table("right", "ablated", "decided_by", sort=False)
            axis.imshow(cells, cmap="Blues", vmin=0, vmax=1)
            for (row, column), share in np.ndenumerate(cells):
                ink = "w" if share > 0.6 else "k"
                axis.text(column, row, f"{share:.0%}", ha="center", va="center", color=ink)
            axis.set_xticks(range(cells.shape[1]), cells.columns)
            axis.set_yticks(range(len(cells)), cells.index)
            axis.set(title=task, xlabel="steps decided by")
        axes[0].set_ylabel("without the heads for")
    return figure, pd.concat(tasks.values())


def draw_label_tables(tables: Mapping[str, np.ndarray]) -> Drawn:
    """Each head's table of labels, as the attention that it would pay if all were present."""
    weights = {}
    with style.for_a_page():
        figure = Figure(figsize=(7, 2.4), layout="constrained")
        axes = np.ravel(figure.subplots(1, len(tables), sharey=True))
        for axis, (head, cells) in zip(axes, tables.items(), strict=True):
            weights[head] = pd.DataFrame(softmax(cells, axis=1)).reset_index(names="current_label")
            image = axis.imshow(softmax(cells, axis=1), cmap="Blues", vmin=0, vmax=1)
            axis.set(title=head, xlabel="label of an input item")
        axes[0].set_ylabel("current label")
        figure.colorbar(image, ax=axes, label="softmax of the scores", shrink=0.8)
    return figure, stacked(weights, "head")


def draw_picking(summary: pd.DataFrame) -> Drawn:
    """`summarize` of the picking tests, by task, pair of keys, test and gain."""
    follows = summary[summary["metric"] == "follows"]
    with style.for_a_page():
        figure = Figure(figsize=(7, 3.1), layout="constrained")
        tests, gains = figure.subplots(1, 2, width_ratios=(1.15, 1))
        pairs = follows.groupby(["task", "coarser", "finer"], sort=False)
        for index, ((task, coarser, finer), lines) in enumerate(pairs):
            look: style.Look = {"color": style.color(index), "marker": style.marker(index)}
            once = lines[lines["test"] != AMPLIFY].set_index("test").reindex(list(TESTS))
            heights = np.arange(len(TESTS)) + 0.6 * (index / max(pairs.ngroups - 1, 1) - 0.5)
            _intervals(tests, heights, once["mean"], once, **look)
            amplified = lines[lines["test"] == AMPLIFY]
            name = f"{task}: {coarser}, then {finer}"
            gains.plot(amplified["gain"], amplified["mean"], label=name, **look)
        tests.set_yticks(range(len(TESTS)), list(TESTS.values()))
        tests.set(xlim=(-0.04, 1.04), ylim=(len(TESTS) - 0.5, -0.5), xlabel="share of steps")
        tests.xaxis.set_major_formatter(PercentFormatter(1))
        gains.set(xlabel="coarser heads' output, times", ylabel="outputs the coarser key's item")
        gains.yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside lower center", ncols=3)
    return figure, follows


def draw_aucs(aucs: pd.DataFrame) -> Drawn:
    with style.for_a_page():
        figure = Figure(figsize=(7, 2.5), layout="constrained")
        pooled, by_task = figure.subplots(1, 2)
        overall = aucs[aucs["task"] == ALL_TASKS].set_index("predictor")
        tasks = aucs[(aucs["task"] != ALL_TASKS) & (aucs["predictor"] == TABLES)].set_index("task")
        for axis, lines, title in [
            (pooled, overall, "each predictor, over all tasks"),
            (by_task, tasks, "the tables, in each task"),
        ]:
            for height, name in enumerate(lines.index):
                ink = style.color(0) if name == TABLES or axis is by_task else GREY
                line = lines.loc[[name]]
                _intervals(axis, np.array([height]), line["auc"], line, color=ink, marker="o")
            axis.axvline(0.5, color=GREY, lw=0.6, ls=":")
            axis.set_yticks(range(len(lines)), lines.index)
            axis.set(xlim=(0.4, 1), ylim=(len(lines) - 0.5, -0.5), xlabel="AUC", title=title)
    return figure, pd.concat([overall.reset_index(), tasks.reset_index()])


def draw_forming(snapshots: pd.DataFrame, tasks: list[str], formed: pd.Series) -> Drawn:
    """A row for each task and a column for each part, with a line for each key and seed.

    A dashed line marks the step at which each part has `formed`.
    """
    keys = list(snapshots["key"].unique())
    with style.for_a_page():
        figure = Figure(figsize=(7, 0.9 + 1.1 * len(tasks)), layout="constrained")
        axes = figure.subplots(len(tasks), len(PARTS), sharex=True, sharey="col", squeeze=False)
        lines, drawn = {}, []
        for row, task in zip(axes, tasks, strict=True):
            shown = snapshots[(snapshots["task"] == task) & (snapshots["step"] >= 10)]
            for (key, _), run in shown.groupby(["key", "seed"], sort=False):
                for axis, part in zip(row, PARTS, strict=True):
                    ink = style.color(keys.index(key))
                    (lines[key],) = axis.plot(run["step"], run[part], color=ink, lw=0.9)
            for axis, part in zip(row, PARTS, strict=True):
                axis.axvline(formed[part], color=GREY, lw=0.8, ls="--")
            row[0].set_ylabel(task)
            drawn.append(shown.assign(**formed.add_suffix("_formed")))
        for axis, (part, title) in zip(axes[0], PARTS.items(), strict=True):
            axis.set_title(f"{title}\n(step {formed[part]:,.0f})")
            axis.set(xscale="log", xticks=[10, 100, 1000])
            axis.xaxis.set_major_formatter("{x:,.0f}")
            if part != "loudness":
                axis.set_ylim(-0.03, 1.03)
        figure.supxlabel("training step", size="medium")
        names = [f"heads for {key}" for key in lines]
        figure.legend(lines.values(), names, loc="outside upper center", ncols=len(lines))
    return figure, pd.concat(drawn)


def _intervals(
    axis: Axes, heights: np.ndarray, means: pd.Series, ends: pd.DataFrame, **look: Any
) -> None:
    axis.hlines(heights, ends["low"], ends["high"], color=look["color"], lw=1)
    axis.plot(means, heights, ls="", **look)
