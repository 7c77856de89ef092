"""Section 3.4, first part: what a task sorts by is learned best and first."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import interp
from experiments.paper.claims import Effect, Numbers, Shown, claim
from experiments.paper.sections import RECORDED, Panel, section
from experiments.paper.study import SeedRuns, Study
from experiments.presenting import fine_points, over_seeds, pick, steps

_WORDS = {"item_accuracy": "items", "label_accuracy": "labels"}
_METRICS = list(_WORDS)
_BY_ORDER = ["copy", "reverse", "group_shape", "group_color"]
_SORTS = ["sort_shape", "sort_color"]
_LEVEL = 0.95


@claim(
    "13",
    "What a task sorts by is predicted better, and learned sooner.",
    reported="Labels lead in copy, reverse and the groupings, and items in the sorts (Fig 6A).",
    of="the mean",
    rule=["label_lead > 0", "item_lead > 0", "label_sooner > 0", "item_sooner > 0"],
    finding="In the four tasks that go by the labels, label accuracy leads item accuracy by "
    "{label_lead}, and in the two sorts item accuracy leads by {item_lead}.",
    shown={
        "label_lead": Shown("Tasks that go by labels: labels lead by", fine_points, "above 0"),
        "item_lead": Shown("Sorts: items lead by", fine_points, "above 0"),
    },
    effects=[
        Effect("labels' lead", "label_lead", fine_points, 0.0035),
        Effect("items' lead", "item_lead", fine_points, 0.0128),
        Effect("labels reach 95% sooner by", "label_sooner", steps),
        Effect("in the sorts, items do by", "item_sooner", steps),
    ],
    remark="The paper's sizes are those of [1,4] in its Table S3.",
)
def sort_keys_come_first(runs: SeedRuns) -> Numbers:
    """The six-task model's teacher-forced accuracy on lengths 26 to 50.

    A curve that never reaches 95% counts as reaching it at the last step.
    """
    reached = _steps_to_level(runs.curves("six-task", "longer"), ["task"])
    labels_later = reached["label_accuracy"] - reached["item_accuracy"]

    def label_lead(tasks: list[str]) -> float:
        item, label = (runs.accuracy("six-task", metric, task=tasks) for metric in _METRICS)
        return label - item

    return {
        "label_lead": label_lead(_BY_ORDER),
        "item_lead": -label_lead(_SORTS),
        "label_sooner": -labels_later[_BY_ORDER].mean(),
        "item_sooner": labels_later[_SORTS].mean(),
    }


@section(sort_keys_come_first, source=RECORDED)
def sort_keys(study: Study) -> Iterator[Panel]:
    """What is learned best and first

    The model must give each item's features and its label. A task needs some of that to find the
    order, and only carries the rest along.
    """
    tasks = _BY_ORDER + _SORTS
    final = pick(study.metrics, name="six-task", lengths="longer", mode="teacher", task=tasks)
    curves = pick(study.curves, name="six-task", lengths="longer")
    reached = _steps_to_level(curves, ["seed", "task"]).reset_index()
    summary = pd.concat(
        over_seeds(table, ["task"], _METRICS)
        .rename(columns={"metric": "prediction"})
        .assign(metric=name)
        for name, table in {"accuracy": final, "training steps to reach 95%": reached}.items()
    )
    summary["prediction"] = summary["prediction"].map(_WORDS)
    yield Panel(
        "Fig 6A",
        "Teacher-forced, on lengths 26 to 50. Lines are standard errors over seeds.",
        interp.plot_summary(summary, "task", "prediction"),
        summary.reset_index(drop=True),
    )


def _steps_to_level(curves: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    return curves.set_index("step").groupby(by, sort=False)[_METRICS].agg(_first_reaching)


def _first_reaching(curve: pd.Series) -> float:
    """Interpolated between the two evaluations around it."""
    (reached,) = np.nonzero(curve.to_numpy() >= _LEVEL)
    if len(reached) == 0:
        return curve.index[-1]
    around = curve.iloc[max(reached[0] - 1, 0) : reached[0] + 1]
    return float(np.interp(_LEVEL, around, around.index))
