"""How well a model does at ten times its training length."""

import itertools

import pandas as pd
from matplotlib.figure import Figure

import interp
import training
from experiments.beyond.lengths import a_sequence_per_row
from experiments.measurements import Measurement, measurement, shipped
from experiments.paper.sections import NOT_RUN
from experiments.presenting import accuracy, pick, plain_means, tenths, wrong_steps

NAME = "six-task-250"
LENGTHS = (1, 2, 5, 10, 25, 50, 100, 150, 200, 250)
ROWS_A_TASK = 100
_MODELS = shipped(f"{NAME}-quick-0", f"{NAME}-quick-1")
_GROUP_TASKS = ("group_shape", "group_color")
_GAP_EDGES = (0, 4, 8, 16, 24, 32, 255)
_COLUMNS = {
    "item_accuracy": "Items, teacher-forced",
    "label_accuracy": "Labels, teacher-forced",
    "exact": "Whole answers, writing freely",
}


@measurement("ten-times", _MODELS)
def by_length(
    model: interp.Transformer,
    seed: int = 0,
    lengths: tuple[int, ...] = LENGTHS,
    rows: int = ROWS_A_TASK,
) -> pd.DataFrame:
    """A line per length and task: teacher-forced accuracies, and `exact` under free decoding."""
    tables = []
    for length in lengths:
        batch = a_sequence_per_row(model.suite, rows, (length, length), seed)
        exact = interp.evaluate(model, batch, "free")["exact"]
        tables.append(interp.evaluate(model, batch).assign(exact=exact))
    groups = pd.concat(tables).groupby(["length", "task"], sort=False)
    return groups[list(_COLUMNS)].mean().reset_index()


def mistakes_by_gap(model: interp.Transformer, batch: interp.Batch) -> pd.DataFrame:
    """Teacher-forced steps inside a group, by how many labels lie ahead to its next item."""
    meta = batch.meta
    stays_in_group = (meta["role"] == "output") & (meta["group"].shift(-1) == meta["group"])
    steps = meta[stays_in_group.fillna(False)]
    steps = steps.merge(interp.evaluate_tokens(model, batch), on=["row", "step"])
    is_wrong = wrong_steps(steps)
    names = [f"{low + 1} to {high}" for low, high in itertools.pairwise(_GAP_EDGES)]
    gaps = pd.cut(steps["next_label"] - steps["label"], _GAP_EDGES, labels=names).rename("gap")
    return is_wrong.groupby(gaps, observed=True).agg(steps="size", wrong="sum").reset_index()


@measurement("ten-times-gaps", _MODELS)
def by_gap(
    model: interp.Transformer,
    seed: int = 0,
    length: int = LENGTHS[-1],
    rows: int = ROWS_A_TASK,
    tasks: tuple[str, ...] = _GROUP_TASKS,
) -> pd.DataFrame:
    return mistakes_by_gap(model, model.suite.sample(rows, length, task=list(tasks), seed=seed))


def _stored_for(measurement: Measurement, runs: interp.Runs) -> pd.DataFrame:
    """The stored lines on the models of this name among `runs`, with their training `seed`."""
    tables = []
    for run in pick(runs.table, name=NAME, has_weights=True).itertuples():
        lines = measurement.read(interp.load(runs.folders[NAME, run.recipe, run.seed]))
        if lines is not None:
            tables.append(lines.assign(seed=run.seed))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


@interp.experiment
def ten_times(runs: interp.Runs) -> dict:
    """Ten times the training length

    six-task-250 has 350 items and 256 labels, and is trained on lists of at most 25. It embeds and
    predicts labels through fixed sines and cosines, so that what it learns of some labels holds
    for their neighbours. Its short training lists are drawn to pose the problems of long ones:
    large groups, and labels that are far apart with a rival just behind. Each length is tested on
    100 lists a task. Writing freely, an answer counts only if every token is right.
    """
    scores = _stored_for(by_length, runs)
    if scores.empty:
        return {"finding": NOT_RUN}
    overall = scores.groupby(["seed", "length"], as_index=False)[list(_COLUMNS)].mean()
    longest = pick(overall, length=LENGTHS[-1])
    findings = [
        f"seed {line.seed} gets {accuracy(line.item_accuracy)} of items and "
        f"{accuracy(line.label_accuracy)} of labels right under teacher forcing, and "
        f"{tenths(line.exact)} of whole answers"
        for line in longest.itertuples()
    ]
    by_task = pick(scores, length=LENGTHS[-1])
    return {
        "finding": f"In six-task-250 at length {LENGTHS[-1]}, {'; '.join(findings)}.",
        "By length\nThe training lengths are shaded.": _draw(overall),
        f"At length {LENGTHS[-1]}, by task": _in_words(by_task[["seed", "task", *_COLUMNS]]),
        "Mistakes inside a group, and the data": {
            f"At length {LENGTHS[-1]}, by the gap to the next label": _stored_for(by_gap, runs),
            "By length": _in_words(overall),
            "By length and task: data": scores,
        },
        "source": by_length.source,
    }


def _draw(overall: pd.DataFrame) -> Figure:
    means = plain_means(overall, ["seed", "length"], list(_COLUMNS))
    trained_on = training.preset(NAME).recipe.lengths
    return interp.plot_summary(means, "length", "seed", shade=trained_on, bands=False)


def _in_words(table: pd.DataFrame) -> pd.DataFrame:
    shares = {column: table[column].map(accuracy) for column in _COLUMNS}
    return table.assign(**shares).rename(columns=_COLUMNS).reset_index(drop=True)
