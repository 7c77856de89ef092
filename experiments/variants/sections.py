"""The variants, as three sections of the report."""

from collections.abc import Mapping

import pandas as pd

import interp
from experiments.findings import SEED_DOTS, Drawn, Number, draw_numbers, draw_summary
from experiments.paper.sections import NOT_RUN, RECORDED
from experiments.presenting import (
    Formatter,
    accuracy,
    mean_and_deviation,
    over_seeds,
    percent,
    pick,
    tenths,
    whole,
)
from experiments.variants import carry, tuning

POSITIONS = {
    "positions-labels": "labels",
    "positions-none": "no positions",
    "positions-rope": "RoPE",
    "positions-alibi": "ALiBi",
}
LABELS = {"sorts-ascending": "ascending labels", "sorts-shuffled": "shuffled labels"}

# A column's heading, and the lengths, mode and metric that it shows.
Columns = Mapping[str, tuple[str, str, str]]
_ITEMS: Columns = {
    "Items, lengths 5 to 25": ("training", "teacher", "item_accuracy"),
    "Items, 26 to 50": ("longer", "teacher", "item_accuracy"),
    "Items under rollout, 26 to 50": ("longer", "rollout", "item_accuracy"),
}
_LABELS: Columns = {"Labels, 26 to 50": ("longer", "teacher", "label_accuracy")}
_SCORES = "In percent: the mean and standard deviation over seeds."
_MEANS = f"On lengths 26 to 50\nTeacher-forced. A bar is the mean over seeds. {SEED_DOTS}"
_BY_LENGTH = (
    "Teacher-forced. Bands are standard errors over seeds, and training lengths are shaded."
)


@interp.experiment
def positions(runs: interp.Runs) -> dict:
    """Labels against no positions, RoPE and ALiBi

    The paper compares labels with absolute positions. Language models now mostly use relative
    ones, or none. We train each on the six tasks with the quick recipe, three seeds each, and with
    four heads in both layers, because ALiBi needs several. Each scheme's learning rate comes from
    the same search on a validation sample. Only models with labels predict them, so all are
    compared on items alone. Labels also tell the model which input item each answer item is, and
    predicting them is a further training signal. The recipe is short, and was designed for labels,
    so this shows what each scheme learns in 1,250 steps and not the most that it could learn.
    """
    if not _has_all(runs, POSITIONS):
        return {"finding": NOT_RUN}
    means = _means(runs, POSITIONS, "item", tenths)
    labels, none, rope, alibi = (tenths(mean.value) for mean in means)
    by_length = _by_length(runs, POSITIONS, ["item_accuracy"])
    return {
        "finding": f"On lists longer than any in training, teacher-forced item accuracy is "
        f"{labels} with labels, against {none} with no positions, {rope} with RoPE and {alibi} "
        "with ALiBi.",
        _MEANS: draw_numbers(means),
        f"Ways to show position\n{_BY_LENGTH}": _draw_by_length(by_length),
        f"Scores\n{_SCORES}": _scores(runs, POSITIONS, _ITEMS),
        "By task, and the learning rates": {
            f"Items at lengths 26 to 50, by task\n{_SCORES}": _by_task(runs, POSITIONS),
            "Validation accuracy by learning rate": _rates(POSITIONS),
        },
        "source": RECORDED,
    }


@interp.experiment
def shuffled_labels(runs: interp.Runs) -> dict:
    """Does sorting need the labels' order?

    Labels normally rise along the list. Shuffled, they still name the items, but say nothing of
    their order. That makes four of the tasks impossible, so these models learn the two sorts, with
    the quick recipe and three seeds each.
    """
    if not _has_all(runs, LABELS):
        return {"finding": NOT_RUN}
    means = _means(runs, LABELS, "item", accuracy) + _means(runs, LABELS, "label", accuracy)
    items, shuffled_items, labels, shuffled = (accuracy(mean.value) for mean in means)
    by_length = _by_length(runs, LABELS, ["item_accuracy", "label_accuracy"])
    return {
        "finding": f"On lists longer than any in training, shuffled labels give "
        f"{shuffled_items} of items and {shuffled} of labels right, where ascending ones give "
        f"{items} and {labels}.",
        _MEANS: draw_numbers(means),
        f"Shuffled labels\n{_BY_LENGTH}": _draw_by_length(by_length),
        f"Scores\n{_SCORES}": _scores(runs, LABELS, {**_ITEMS, **_LABELS}),
        "The learning rates": {"Validation accuracy by learning rate": _rates(LABELS)},
        "source": RECORDED,
    }


@interp.experiment
def carry_in_variants(runs: interp.Runs) -> dict:
    """Does the carry appear under pre-norm, or without MLPs?

    We repeat the test for the carry on three architectures, each with three seeds of the quick
    recipe. Each seed has four tasks with several sort keys, which makes twelve cases. A case is
    "divided" if each key keeps at most half of its steps without its own heads, and at least half
    without any other key's. It is "clean" at 10% and 90%. Those thresholds are absolute, so a model
    that gets few steps right to begin with can fail them for that reason alone.
    """
    if not _has_all(runs, carry.ARCHITECTURES):
        return {"finding": NOT_RUN}
    ablations = carry.train_and_ablate.table().reset_index(drop=True)
    judged = carry.judged(ablations)
    cases = judged.groupby("name", sort=False)
    out_of = " of " + cases.size().astype(str)
    divided, clean = (cases[rule].sum().astype(str) + out_of for rule in ("divided", "clean"))
    intact = cases["intact"].mean().map(percent)
    table = _scores(runs, carry.ARCHITECTURES, {**_ITEMS, **_LABELS}, seeds=list(carry.SEEDS))
    table = table.assign(Divided=divided.to_numpy(), Clean=clean.to_numpy())

    counts = [
        Number(f"{carry.ARCHITECTURES[name]}, of {len(lines)}", lines["divided"].sum(), whole)
        for name, lines in cases
    ]
    measures = {"served": "without a key's own heads", "others": "without another key's"}
    named = judged.rename(columns=measures).assign(model=judged["name"].map(carry.ARCHITECTURES))
    summary = over_seeds(named, ["model", "task"], list(measures.values()))
    figure = draw_summary(
        summary, "task", "model", bars=True, sharey=True, ylabel="steps that stay right"
    )
    caption = (
        "The most that any key keeps without its own heads, and the least without another key's. "
        "A carry is low on the left and high on the right. Lines are standard errors over seeds."
    )
    return {
        "finding": f"The heads divide the sort keys among them in {divided['six-task-prenorm']} "
        f"cases under pre-norm, and in {divided['six-task-attention-only']} without MLPs, against "
        f"{divided['six-task']} with the paper's architecture.",
        "Cases that are divided": draw_numbers(counts),
        "intact": "With nothing ablated, a case's weakest key gets on average "
        f"{intact['six-task']} of its steps right with the paper's architecture, "
        f"{intact['six-task-prenorm']} under pre-norm and {intact['six-task-attention-only']} "
        "without MLPs.",
        f"The carry in three architectures\n{caption}": figure,
        f"Scores\n{_SCORES}": table,
        "Each case, the learning rates, and the data": {
            "Each case": judged,
            "Validation accuracy by learning rate": _rates(carry.ARCHITECTURES),
            "Ablations: data": ablations,
        },
        "source": "The ablations are read from a file, which sortlens measure carry "
        "writes. The accuracies are read from the records of the training runs. For the paper's "
        "architecture the ablated models were trained afresh, so they are not those very runs.",
    }


def _has_all(runs: interp.Runs, names: Mapping[str, str]) -> bool:
    return set(names) <= set(pick(runs.table, recipe="quick")["name"])


def _means(
    runs: interp.Runs, names: Mapping[str, str], score: str, form: Formatter
) -> list[Number]:
    """Teacher-forced "item" or "label" accuracy on the longer lengths, as a mean over seeds."""
    final = pick(runs.metrics, recipe="quick", lengths="longer", mode="teacher", task="all")
    by_seed = final.pivot(index="seed", columns="name", values=f"{score}_accuracy")
    return [
        Number(f"{score}s right, with {words}", by_seed[name].mean(), form, by_seed[name])
        for name, words in names.items()
    ]


def _scores(
    runs: interp.Runs, names: Mapping[str, str], columns: Columns, seeds: list[int] | None = None
) -> pd.DataFrame:
    final = pick(runs.metrics, recipe="quick", task="all")
    final = final if seeds is None else pick(final, seed=seeds)
    lines = []
    for name, words in names.items():
        line = {"Model": words}
        for heading, (lengths, mode, metric) in columns.items():
            by_seed = pick(final, name=name, lengths=lengths, mode=mode)[metric]
            line[heading] = mean_and_deviation(by_seed)
        lines.append(line)
    return pd.DataFrame(lines)


def _by_task(runs: interp.Runs, names: Mapping[str, str]) -> pd.DataFrame:
    final = pick(runs.metrics, name=list(names), recipe="quick", lengths="longer", mode="teacher")
    cells = final[final["task"] != "all"].pivot_table(
        "item_accuracy", "task", "name", aggfunc=mean_and_deviation, sort=False
    )
    return cells.rename(columns=names).rename_axis(index="Task", columns=None).reset_index()


def _by_length(runs: interp.Runs, names: Mapping[str, str], metrics: list[str]) -> pd.DataFrame:
    scores = pick(runs.scores, name=list(names), recipe="quick", mode="teacher", by="length")
    scores = scores.assign(model=scores["name"].map(names), length=scores["at"])
    return over_seeds(scores, ["model", "length"], metrics)


def _draw_by_length(by_length: pd.DataFrame) -> Drawn:
    return draw_summary(by_length, "length", "model", shade=(5, 25), sharey=True)


def _rates(names: Mapping[str, str]) -> pd.DataFrame:
    tried = pick(tuning.full_runs(), name=list(names))
    cells = tried.pivot_table("item_accuracy", "learning_rate", "name")[tried["name"].unique()]
    cells = cells.map(tenths).rename(index="{:g}".format, columns=names)
    return cells.rename_axis(index="Learning rate", columns=None).reset_index()
