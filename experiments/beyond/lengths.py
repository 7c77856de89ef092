"""Models that get whole answers right, on sequences up to four times their training length."""

import itertools

import numpy as np
import pandas as pd

import interp
from experiments.beyond.models import first_seeds
from experiments.findings import draw_summary
from experiments.paper.sections import NOT_RUN
from experiments.presenting import accuracy, pick, plain_means, tenths, wrong_steps
from interp.runs.collection import RUN_KEYS
from training import preset

# The middle three are the fast recipe with one change or two. See artifacts/configs.
_INGREDIENTS = ["six-task", "crowded", "scaled", "crowded-scaled", "six-task-exact"]
_METRICS = ["item_accuracy", "label_accuracy", "exact"]


@interp.experiment
def exact_answers(runs: interp.Runs, seed: int) -> dict:
    """Getting whole answers right

    High accuracy per item still leaves many long answers with a mistake in them. Our "exact" recipe
    trains on short lists that are crowded with similar items, as long ones are, and sharpens
    attention as a list grows. Here the model writes freely, and must also stop by itself. An answer
    counts only if every token is right.
    """
    if not (models := first_seeds(runs, "six-task-exact")):
        return {"finding": NOT_RUN}
    model, tables = next(iter(models.values())), []
    for n, (low, high) in ((1_000, (26, 50)), (200, (1, 4))):
        batch = a_sequence_per_row(model.suite, n, (low, high), seed)
        tables.append(interp.evaluate(model, batch, "free").assign(lengths=f"{low} to {high}"))
    scores = pd.concat([table.assign(task="all") for table in tables] + tables)
    summary = interp.summarize(scores, ["lengths", "task"], "exact", seed=seed)

    final = pick(runs.metrics, name=_INGREDIENTS, lengths="longer", mode="free", task="all")
    final = pick(final, recipe=["fast", "exact"]).merge(runs.table[[*RUN_KEYS, "steps"]])
    ingredients = final.sort_values("steps", kind="stable")[[*RUN_KEYS, "steps", *_METRICS]]
    caption = "The share of answers that are wholly right, with 95% intervals."
    return {
        "finding": f"six-task-exact gets {accuracy(tables[0]['exact'].mean())} of "
        f"{len(tables[0]):,} whole answers right, at lengths that it was never trained on.",
        f"Whole answers\n{caption}": draw_summary(summary, "task", "lengths"),
        "What each ingredient adds": {
            "ingredients, under free decoding": ingredients.reset_index(drop=True),
        },
        "source": "The figure was computed from the stored weights for this report. The table of "
        "ingredients is read from the records of the training runs.",
    }


@interp.experiment
def long_sequences(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Four times the training length

    A list can be as long as there are labels. six-task-long has 100 of them, and is trained on
    lists of 10 to 25 items.
    """
    if not (models := first_seeds(runs, "six-task-long")):
        return {"finding": NOT_RUN}
    model = next(iter(models.values()))
    batch = a_sequence_per_row(model.suite, 100, (100, 100), seed)
    scores = interp.evaluate(model, batch, "free")
    with_all = pd.concat([scores.assign(task="all"), scores])
    by_length = _recorded_by_length(runs)
    at_100, more = interp.summarize(with_all, "task", "exact", seed=seed), {}
    is_hard = scores.groupby("task")["item_accuracy"].transform("min") < 1
    if full:
        more["Mistakes\nWhere the teacher-forced mistakes fall."] = _mistakes(model, batch)
    if full and is_hard.any():
        caption = "If attention were spread too thin, multiplying a layer's scores would help."
        more[f"Sharper attention\n{caption}"] = _sharpened(model, batch[is_hard], seed)

    shade = preset("six-task-long").recipe.lengths
    caption = "Teacher-forced accuracy over the lengths up to each point, from the one before."
    return {
        "finding": "At length 100, writing freely, six-task-long gets "
        f"{tenths(scores['exact'].mean())} of {len(scores)} whole answers right.",
        "Whole answers at length 100\nWriting freely, with 95% intervals.": draw_summary(
            at_100, "task"
        ),
        f"By length\n{caption}": draw_summary(by_length, "length", "task", shade=shade),
        "Where the mistakes come from": more,
        "source": "The finding was computed from the stored weights for this report. The figure "
        "by length is read from the record of the training run.",
    }


def _recorded_by_length(runs: interp.Runs) -> pd.DataFrame:
    """In bins of 15, because one length has too few rows to show mistakes this rare."""
    recorded = pick(runs.scores, name="six-task-long", mode="teacher", by="length")
    bins = np.ceil((recorded["at"] - 25) / 15).clip(lower=0)
    return plain_means(recorded.assign(length=25 + 15 * bins), ["task", "length"], _METRICS)


def a_sequence_per_row(
    suite: interp.Suite, n: int, lengths: tuple[int, int], seed: int
) -> interp.Batch:
    """`n` rows a task, none of which shares its sequence with another."""
    n_tasks = len(suite.tasks)
    batch = suite.sample(n * n_tasks, lengths, seed=seed, even_lengths=True)
    return batch[batch.sequence // n == batch.task]


def _mistakes(model: interp.Transformer, batch: interp.Batch) -> pd.DataFrame:
    """By the kind of step: how many are wrong, and how much layer 1 attends to the right item."""
    steps = interp.attention_to(model, batch, "next_item")
    steps["wrong"] = wrong_steps(interp.evaluate_tokens(model, batch))
    steps["on_next_item"] = steps.filter(regex=r"^L1H").sum(axis=1)
    following = batch.meta["group"].shift(-1)[batch.meta["step"].notna()].reset_index(drop=True)
    steps["kind_of_step"] = "within a group"
    steps.loc[steps["group"].isna(), "kind_of_step"] = "no groups"
    steps.loc[(following != steps["group"]).fillna(False), "kind_of_step"] = "to a new group"
    steps.loc[steps["step"] == 0, "kind_of_step"] = "first"
    groups = steps.groupby(["kind_of_step", "wrong"])["on_next_item"]
    return groups.agg(steps="count", attention_on_next_item="mean").reset_index()


def _sharpened(model: interp.Transformer, batch: interp.Batch, seed: int) -> pd.DataFrame:
    tables = [interp.evaluate(model, batch).assign(layer="none", factor=1.0)]
    for layer, factor in itertools.product(range(model.cfg.n_layers), (0.8, 1.25)):
        edited = model.copy()
        edited.blocks[layer].attn.W_Q.data *= factor
        tables.append(interp.evaluate(edited, batch).assign(layer=str(layer), factor=factor))
    return interp.summarize(pd.concat(tables), ["layer", "factor"], "exact", seed=seed)
