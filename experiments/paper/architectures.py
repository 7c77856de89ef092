import pandas as pd

import interp
from experiments.paper import claims
from experiments.paper.seeds import (
    TRAINING_LENGTHS,
    by_seed,
    figure,
    judge,
    over_seeds,
    pick,
    section,
)
from training.presets import TABLE_S3, six_task_name

_SORTS = ["sort", "sort-2", "sort-1"]
_HEAD_COUNTS = (2, 3, 4, 6)


@section
def depth(runs: interp.Runs) -> dict:
    """One layer or two (Fig 3A)

    sort has two layers of one head, and sort-1 and sort-2 have one layer of one or two heads.
    Scores are teacher-forced, and the shading marks the training lengths. Read from the recorded
    runs; bands are standard errors over seeds.
    """
    final = pick(runs.metrics, lengths="longer", mode="teacher", task="all")
    items = by_seed(final, "item_accuracy", ["copy", "reverse", *_SORTS])
    steps = pick(runs.scores, lengths="longer", mode="teacher", by="step")

    def at_steps(places: range) -> pd.Series:
        return by_seed(pick(steps, at=list(places)), "item_accuracy", ["sort-1"])["sort-1"]

    columns = {
        "copy_and_reverse": items[["copy", "reverse"]].min(axis=1, skipna=False),
        "sort_1_1": items["sort"],
        "sort_1": items["sort-1"],
        "sort_2": items["sort-2"],
        "first": at_steps(range(1)),
        "middle": at_steps(range(10, 20)),
    }
    return {
        **_by_length_and_step("Fig 3A", pick(runs.scores, name=_SORTS, mode="teacher"), "name"),
        **judge(claims.SORTING_NEEDS_TWO_LAYERS, columns, needs="sort_1"),
    }


@section
def head_placement(runs: interp.Runs) -> dict:
    """Where the heads go (Fig 3B)

    Six-task models by their heads per layer, under rollout on 200 longer sequences a task. Read
    from the recorded runs; bars are standard errors over seeds.
    """
    final = pick(runs.metrics, name=list(TABLE_S3), lengths="longer", mode="rollout", task="all")
    items = by_seed(final, "item_accuracy", TABLE_S3)

    def leads(pairs: list[tuple[tuple[int, int], tuple[int, int]]]) -> pd.DataFrame:
        differences = [items[six_task_name(a)] - items[six_task_name(b)] for a, b in pairs]
        return pd.concat(differences, axis=1)

    mirrored = leads([((1, n), (n, 1)) for n in _HEAD_COUNTS])
    both = leads([((n, n), (1, n)) for n in _HEAD_COUNTS]).mean(axis=1, skipna=False)
    columns = {
        "one_one": items[six_task_name((1, 1))],
        "second_lead": mirrored.mean(axis=1),
        "values_of_n": mirrored.count(axis=1),
        # Left out unless every architecture has been run, which marks the seed "in part".
        "both_lead": both.where(mirrored.notna().all(axis=1)),
    }
    heads = final["name"].map(lambda name: str(list(TABLE_S3[name]["architecture"]["heads"])))
    summary = over_seeds(final.assign(heads=heads), ["heads"], ["item_accuracy"])
    return {
        **figure("Fig 3B", summary.sort_values("mean"), "heads", "recipe"),
        **judge(claims.HEADS_BELONG_IN_LAYER_1, columns, needs="second_lead"),
    }


@section
def accuracy_by_length(runs: interp.Runs) -> dict:
    """The six-task model by length and position (Figs 3C, S1)

    All seeds of [1,4], teacher-forced in Fig 3C and under rollout in Fig S1. items_exact is the
    share of answers with every item right, and items_95 allows 5% of errors. Read from the recorded
    runs; bands are standard errors over seeds.
    """
    scores = pick(runs.scores, name="six-task")
    longest = pick(runs.scores, mode="teacher", by="length", at=list(range(41, 51)))
    mild = by_seed(longest, "items_95", ["six-task", "sort"]).set_axis(["six_task", "sort"], axis=1)

    final = pick(runs.metrics, name="six-task", lengths="training")
    eos = {
        mode + suffix: by_seed(pick(final, mode=mode, task="all"), metric, ["six-task"])["six-task"]
        for suffix, metric in (("", "eos_accuracy_paper"), ("_strict", "eos_accuracy"))
        for mode in ("teacher", "rollout")
    }
    by_task = final[(final["task"] != "all") & (final["mode"] != "free")]
    eos_summary = over_seeds(by_task, ["mode", "task"], ["eos_accuracy_paper", "eos_accuracy"])
    return {
        **_by_length_and_step("Fig 3C", pick(scores, mode="teacher"), "task"),
        **judge(claims.ERRORS_ARE_MILD, mild, needs="six_task"),
        **_by_length_and_step("Fig S1", pick(scores, mode="rollout"), "task"),
        **figure("Figs S1C and S1D", eos_summary, "task", "mode", panel=["recipe", "metric"]),
        **judge(claims.EOS_IS_PREDICTED, eos, needs="teacher"),
    }


def _by_length_and_step(name: str, scores: pd.DataFrame, hue: str) -> dict:
    lengths = pick(scores, by="length").rename(columns={"at": "length"})
    steps = pick(scores, by="step", lengths="longer").rename(columns={"at": "step"})
    by_length = over_seeds(lengths, [hue, "length"], ["item_accuracy", "items_exact", "items_95"])
    by_step = over_seeds(steps, [hue, "step"], ["item_accuracy", "label_accuracy"])
    panel = ["recipe", "metric"]
    return {
        **figure(
            f"{name}, by length", by_length, "length", hue, panel=panel, shade=TRAINING_LENGTHS
        ),
        **figure(f"{name}, by answer step", by_step, "step", hue, panel=panel),
    }
