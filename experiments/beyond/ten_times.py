"""How well a model does at ten times its training length."""

import itertools
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import interp
import training
from experiments.beyond.lengths import a_sequence_per_row
from experiments.paper.sections import NOT_RUN
from experiments.presenting import accuracy, pick, plain_means, tenths, wrong_steps
from experiments.records import record_file, recorded_for, weights_of
from interp.files import write_csv
from interp.runs.records import read_record

NAME = "six-task-250"
RECORD = record_file("ten_times")
GAPS_RECORD = RECORD.with_name("ten_times_gaps.csv")
SEEDS = (0, 1)
LENGTHS = (1, 2, 5, 10, 25, 50, 100, 150, 200, 250)
ROWS_A_TASK = 100
_GROUP_TASKS = ["group_shape", "group_color"]
_GAP_EDGES = (0, 4, 8, 16, 24, 32, 255)
_COLUMNS = {
    "item_accuracy": "Items, teacher-forced",
    "label_accuracy": "Labels, teacher-forced",
    "exact": "Whole answers, writing freely",
}


def at_length(model: interp.Transformer, length: int) -> pd.DataFrame:
    """A line per task: teacher-forced accuracies, and `exact` under free decoding."""
    batch = a_sequence_per_row(model.suite, ROWS_A_TASK, (length, length), seed=0)
    scores = interp.evaluate(model, batch)
    scores["exact"] = interp.evaluate(model, batch, "free")["exact"]
    return scores.groupby(["length", "task"], sort=False)[list(_COLUMNS)].mean().reset_index()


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


def write_record(folder: Path) -> None:
    scores, mistakes = [], []
    for seed in SEEDS:
        run = folder / f"{NAME}-quick-{seed}"
        model = training.train(NAME, seed=seed, out=run, resume=True, threads=1)
        source = {"seed": seed, "weights": weights_of(read_record(run))}
        scores += [at_length(model, length).assign(**source) for length in LENGTHS]
        grouping = model.suite.sample(ROWS_A_TASK, LENGTHS[-1], task=_GROUP_TASKS, seed=0)
        mistakes.append(mistakes_by_gap(model, grouping).assign(**source))
    for tables, file in ((scores, RECORD), (mistakes, GAPS_RECORD)):
        write_csv(file, pd.concat(tables, ignore_index=True))


@interp.experiment
def ten_times(runs: interp.Runs) -> dict:
    """Ten times the training length

    six-task-250 has 350 items and 256 labels, and is trained on lists of at most 25. It embeds and
    predicts labels through fixed sines and cosines, so that what it learns of some labels holds
    for their neighbours. Its short training lists are drawn to pose the problems of long ones:
    large groups, and labels that are far apart with a rival just behind. Each length is tested on
    100 lists a task. Writing freely, an answer counts only if every token is right.
    """
    record = recorded_for(RECORD, runs)
    if record.empty:
        return {"finding": NOT_RUN}
    overall = record.groupby(["seed", "length"], as_index=False)[list(_COLUMNS)].mean()
    longest = pick(overall, length=LENGTHS[-1])
    findings = [
        f"seed {line.seed} gets {accuracy(line.item_accuracy)} of items and "
        f"{accuracy(line.label_accuracy)} of labels right under teacher forcing, and "
        f"{tenths(line.exact)} of whole answers"
        for line in longest.itertuples()
    ]
    by_task = pick(record, length=LENGTHS[-1])
    return {
        "finding": f"In six-task-250 at length {LENGTHS[-1]}, {'; '.join(findings)}.",
        "By length\nThe training lengths are shaded.": _draw(overall),
        f"At length {LENGTHS[-1]}, by task": _in_words(by_task[["seed", "task", *_COLUMNS]]),
        "Mistakes inside a group, and the data": {
            f"At length {LENGTHS[-1]}, by the gap to the next label": recorded_for(
                GAPS_RECORD, runs
            ),
            "By length": _in_words(overall),
            "By length and task: data": record,
        },
        "source": "This is read from a record, which sortlens measure ten-times writes.",
    }


def _draw(overall: pd.DataFrame) -> Figure:
    means = plain_means(overall, ["seed", "length"], list(_COLUMNS))
    trained_on = training.preset(NAME).recipe.lengths
    return interp.plot_summary(means, "length", "seed", shade=trained_on, bands=False)


def _in_words(table: pd.DataFrame) -> pd.DataFrame:
    shares = {column: table[column].map(accuracy) for column in _COLUMNS}
    return table.assign(**shares).rename(columns=_COLUMNS).reset_index(drop=True)
