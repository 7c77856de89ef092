"""The report's four sections on the carry, by which the six-task model sorts."""

from collections.abc import Iterable

import pandas as pd

import interp
from experiments.findings import Number, draw_numbers
from experiments.measurements import RECOMPUTED, Arguments, measurement
from experiments.mechanism import figures, forming, mistakes, picking
from experiments.mechanism.division import (
    LENGTHS,
    choosing_steps,
    division_of_labor,
    serving_heads,
    verdicts,
)
from experiments.mechanism.picture import TASK, draw_carry, measure_carry
from experiments.mechanism.steps import Steps, tasks_with_keys
from experiments.mechanism.successors import read_tables, successor_lines, value_table
from experiments.paper.sections import NOT_RUN
from experiments.paper.study import PAPERS_RECIPES
from experiments.presenting import MISSING, percent, pick, plain, span, stacked, whole
from interp.tasks.rules import POSITION
from training.presets import TABLE_S3

_GAINS = (1.0, 2.0, 3.0, 4.0, 6.0, 10.0)
_TEST_NAMES = {
    picking.REST: "finer heads rest",
    picking.WAKE: "finer heads aimed",
    picking.DISTRACT: "coarser heads aimed",
}


def six_task_runs(runs: interp.Runs) -> dict[str, tuple[str, str, int]]:
    """Every model of the paper's block, items and six tasks that has weights, by title.

    The model that `load("six-task")` gives comes first, or the nearest to it. It is never the best.
    """
    names = [*TABLE_S3, "six-task-exact", "six-task-long"]
    kept = pick(runs.table, name=names, has_weights=True)[["name", "recipe", "seed"]]
    keys = sorted(
        kept.itertuples(index=False, name=None),
        key=lambda key: (key[0] != "six-task", key[1] != "fast", key),
    )
    return {"{}, {} recipe, seed {}".format(*key): key for key in keys}


def six_task_models(runs: interp.Runs, only_seeds: bool = False) -> dict[str, interp.Transformer]:
    """Those of `six_task_runs`, or only the seeds of the first one's name and recipe."""
    keys = six_task_runs(runs)
    first = [key[:2] for key in keys.values()][:1]
    chosen = {title: key for title, key in keys.items() if key[:2] in first or not only_seeds}
    return {title: interp.load(runs.folders[key]) for title, key in chosen.items()}


def _subjects(only_seeds: bool = False) -> dict[str, Arguments]:
    models = six_task_models(interp.Runs(), only_seeds)
    return {title: {"model": model} for title, model in models.items()}


divisions_of_labor = measurement("division", _subjects)(division_of_labor)


@interp.experiment
def carry(runs: interp.Runs, seed: int, full: bool) -> dict:
    """The model sorts with a carry

    A task orders items by a list of keys, such as shape, then color, then texture. A key's
    candidates are the input items that tie with the item just output on the earlier keys, and come
    after it on this one. The next item is the nearest candidate of the last key that has any, as on
    an odometer. We give each second-layer head to the key whose candidates it attends to most. On
    60 fresh sequences a task, of 15 to 25 items, we then replace one key's heads by their mean, and
    count the steps that stay wholly right, by the key that decides them. A task is "divided" if
    each key keeps at most half of its steps without its own heads, and at least half without any
    other key's. It is "clean" at 10% and 90%. Copy and reverse have one key, so nothing to divide.
    """
    if not (models := six_task_models(runs)):
        return {"finding": NOT_RUN}
    title, model = next(iter(models.items()))
    found = {
        name: divisions_of_labor.read_or_measure(tested, seed=seed, afresh=full)
        for name, tested in models.items()
    }
    divisions = {name: table for name, (table, _) in found.items()}
    judged = stacked({name: verdicts(table) for name, table in divisions.items()}, "model")
    divided = judged.groupby("model", sort=False)["divided"].all()
    by_the_paper = [name for name, key in six_task_runs(runs).items() if key[1] in PAPERS_RECIPES]
    lead = judged[judged["model"] == title]
    finding = (
        "In the six-task model each sort key has heads of its own: without them at most "
        f"{percent(lead['served'].max())} of the steps that this key decides stay right, against "
        f"at least {percent(lead['others'].min())} of any other key's, but only "
        f"{divided.sum()} of our {len(models)} models pass a looser test of that in every task, "
        f"and {divided[by_the_paper].sum()} of the {len(by_the_paper)} that train as the paper did."
    )

    groups = {"all models": divided, "trained as in the paper": divided[by_the_paper]}
    counts = [
        Number(f"{group}: {words}", number, whole)
        for group, passes in groups.items()
        for words, number in {"tested": len(passes), "divided in every task": passes.sum()}.items()
    ]
    picture = {}
    if measured := measure_carry(model, seed):
        caption = f"The carry\nThe loudest head of each key under {TASK}."
        picture[caption] = draw_carry(measured), measured.table
    ablations = "Ablations by key\nThe share of steps that stay right."
    return {
        "finding": finding,
        ablations: figures.draw_division(divisions[title]),
        "How many models divide the keys": draw_numbers(counts),
        **picture,
        "Steps kept without their own heads (at most) / without another key's (at least)": (
            _verdict_table(judged)
        ),
        "The data": {"Ablations: data": stacked(divisions, "model")},
        "source": f"The finding and the figures are of {title}. {found[title][1]}",
    }


def _verdict_table(judged: pd.DataFrame) -> pd.DataFrame:
    marks = judged["divided"].map({True: " (divided)", False: ""}).mask(judged["clean"], " (clean)")
    cells = judged["served"].map(percent) + " / " + judged["others"].map(percent) + marks
    table = judged.assign(cell=cells).pivot_table(
        "cell", "model", "task", aggfunc="first", sort=False
    )
    return table.fillna(MISSING).rename_axis(columns=None).reset_index()


@interp.experiment
def loudest_head(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Each head finds a successor, and the loudest wins

    We fit each head's attention scores with tables, which have a cell for each value of the current
    item and of an input item. They show how the head finds the nearest later value. But a coarser
    (earlier) key usually has candidates too, so which head does the model follow?

    Our hypothesis is that finer keys' heads write more loudly (they add more to the logits of what
    they attend to), and rest on EOS or a task token when they have no candidate. Its rival is that
    the model knows which key decides, and listens to those heads alone. If we make the finer heads
    rest, only the first says that the model will skip to the coarser key's item. If we aim resting
    heads at a wrong item, only the first says that it will output that item. Last, we amplify the
    coarser heads, which should then win. We test 60 fresh sequences a task, of 15 to 25 items.
    """
    if not (models := six_task_models(runs, only_seeds=not full)):
        return {"finding": NOT_RUN}
    (title, model), *others = models.items()
    successors, tests, no_mlp, label_tables = _successors_and_tests(model, _GAINS, seed)
    if tests.empty:
        return {"finding": f"In {title}, no two sort keys have heads of their own."}
    by = ["task", "coarser", "finer", "test", "gain"]
    summary = interp.summarize(tests, by, ["follows", "stays"], seed=seed)
    without_mlp = interp.summarize(no_mlp, ["task", "decided_by"], "right", seed=seed)
    follows = summary[summary["metric"] == "follows"].groupby("test")["mean"].apply(span)
    finding = (
        "When the heads of a finer key (such as texture) are made to look away, the model skips to "
        f"the coarser key's next item in {follows[picking.REST]} of steps, depending on the task "
        "and the keys."
    )
    aimed = (
        "Aimed at a wrong item, the finer heads make the model output it in "
        f"{follows[picking.WAKE]}, and the coarser heads in {follows[picking.DISTRACT]}. "
        f"With the last MLP at its mean as few as {percent(without_mlp['mean'].min())} of a key's "
        "steps stay right."
    )

    more: dict[str, object] = {}
    if label_tables:
        caption = "Tables of labels\nUnder copy, the heads share out the range of labels."
        more[caption] = figures.draw_label_tables(label_tables)
    more["Interventions: data"] = summary
    more["Steps right with the last MLP at its mean"] = without_mlp
    if full and others:
        more["Other models: share of steps that follow the item"] = _other_models(others, seed)
    caption = (
        "Picking among heads\nA marker is a task and two adjacent keys. Bars are 95% intervals."
    )
    return {
        "finding": finding,
        caption: figures.draw_picking(summary),
        "aimed": aimed,
        "What the tables say of each key's heads": _successor_table(successors),
        "More figures, and the data": more,
        "source": f"This is {title}. {RECOMPUTED} --full adds the other models.",
    }


def _successors_and_tests(
    model: interp.Transformer, gains: Iterable[float], seed: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, dict]:
    successors, tests, no_mlp, label_tables = [], [], [], {}
    for task in tasks_with_keys(model.suite):
        choosing = choosing_steps(model, task, seed)
        serving = serving_heads(model, choosing)
        steps = Steps.sample(model.suite, task, 60, LENGTHS, seed, "picking")
        tables = read_tables(model, Steps.sample(model.suite, task, 100, LENGTHS, seed, "tables"))
        successors.append(successor_lines(tables, steps.task, serving))
        tests.append(picking.interventions(model, steps, serving, list(gains), seed))
        no_mlp.append(picking.without_last_mlp(model, steps, choosing))
        if task == "copy":
            heads = sorted(serving[POSITION])
            label_tables = {head: value_table(tables, head, POSITION) for head in heads}
    return pd.concat(successors), pd.concat(tests), pd.concat(no_mlp), label_tables


def _other_models(models: Iterable[tuple[str, interp.Transformer]], seed: int) -> pd.DataFrame:
    lines = []
    for title, model in models:
        successors, tests, *_ = _successors_and_tests(model, (), seed)
        by_pair = tests.groupby(["test", "task", "finer"])["follows"].mean()
        rises = successors.groupby("task")["loudness"].diff().dropna() > 0
        lines.append(
            {"model": title, "finer is louder": f"{rises.sum()} of {len(rises)}"}
            | {_TEST_NAMES[test]: span(shares) for test, shares in by_pair.groupby("test")}
        )
    return pd.DataFrame(lines).fillna(MISSING)


def _successor_table(successors: pd.DataFrame) -> pd.DataFrame:
    out_of = " of " + successors["values"].astype(str)
    return (
        successors[["task", "key", "heads"]]
        .assign(
            **{
                "next value is highest, in one head": successors["best_head"].astype(str) + out_of,
                "in some head": successors["any_head"].astype(str) + out_of,
                "nearer beats farther": successors["nearer"].map(percent),
                "loudness": successors["loudness"].map("{:.1f}".format),
            }
        )
        .reset_index(drop=True)
    )


@interp.experiment
def predicting_mistakes(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Do the tables predict the model's mistakes?

    We fit the second layer's tables on 300 sequences a task, and put the model away. For each step
    of fresh sequences of 26 to 50 items, each head votes for input items with the attention that
    its table gives them, times its loudness. A step is doubtful if the best candidate of the
    deciding key barely leads the second. The predictor is not told which is right, and has seen
    none of the model's mistakes. Only then is the model run. The AUC is the chance that a wrong
    step is ranked above a right one, and 0.5 is chance.

    The rivals are boosted trees that are trained on the model's mistakes in the first sample. They
    know the task, the deciding key, the length, the step, the number of candidates, the gap to the
    nearest, the gap from that to the second, and the current item's values. The model's own
    confidence needs the model to be run, so it is a ceiling, and no explanation.
    """
    if not (models := six_task_models(runs, only_seeds=True)):
        return {"finding": NOT_RUN}
    title = next(iter(models))
    found = {
        name: mistake_aucs.read_or_measure(model, seed, afresh=full)
        for name, model in models.items()
    }
    aucs = stacked({name: table for name, (table, _) in found.items()}, "model")
    overall = pick(aucs, task=mistakes.ALL_TASKS)
    by_model = overall.pivot(index="model", columns="predictor", values="auc").loc[list(models)]
    if by_model.loc[title].isna().any():
        return {"finding": f"In {title}, the steps were all right or all wrong: nothing to rank."}
    lead, counts = by_model.loc[title].map(plain), overall.iloc[0]
    wins = (by_model[mistakes.TABLES] > by_model[mistakes.TREES]).sum()
    return {
        "finding": "Tables of what each head attends to rank the model's mistakes with an AUC of "
        f"{lead[mistakes.TABLES]}, against {lead[mistakes.TREES]} for trees that know nothing of "
        f"its heads and {lead[mistakes.CONFIDENCE]} for its own confidence, and they beat the "
        f"trees in {wins} of {len(models)} seeds.",
        "Predicting mistakes\nBars are 95% intervals, from resampling sequences.": (
            figures.draw_aucs(found[title][0])
        ),
        "added": f"Given the tables' score as well, the trees go from {lead[mistakes.TREES]} to "
        f"{lead[mistakes.BOTH]}. That is what the tables add. These are {counts['mistakes']:,} "
        f"mistakes among {counts['steps']:,} steps.",
        "The AUC in each seed": by_model.map(plain).rename_axis(columns=None),
        "The data": {"AUCs: data": aucs},
        "source": f"The figure is of {title}. {found[title][1]}",
    }


@measurement("mistakes", lambda: _subjects(only_seeds=True))
def mistake_aucs(
    model: interp.Transformer,
    seed: int = 0,
    tasks: list[str] | None = None,
    n: int = 1_000,
    n_fitted: int = 300,
    lengths: tuple[int, int] = mistakes.LENGTHS,
) -> pd.DataFrame:
    ranked = mistakes.ranked_steps(model, n, seed, n_fitted, lengths, tasks)
    return mistakes.auc_table(ranked, mistakes.PREDICTORS, seed)


@interp.experiment
def carry_forming() -> dict:
    """When each part forms

    We trained three seeds afresh with the fast recipe, and kept ten snapshots a decade. In each
    snapshot we follow the heads that serve a key at the end of training, on 40 sequences a task. A
    part has formed once it has made half of its rise, from the first snapshot to the last, and
    stays above that.
    """
    snapshots = forming.train_and_follow.table().reset_index(drop=True)
    formed = forming.half_way_steps(snapshots)
    parts = list(figures.PARTS)
    medians, can_rest = formed[parts].median(), formed.dropna(subset="rests")
    finding = (
        "As medians over tasks, keys and seeds, a key's heads find the items that could come next "
        f"by training step {medians['finds']:,.0f}, single out the nearest value by "
        f"{medians['successor']:,.0f}, and learn to rest when there is none by "
        f"{medians['rests']:,.0f}, which comes after finding in "
        f"{(can_rest['rests'] > can_rest['finds']).sum()} of {len(can_rest)} cases."
    )
    by_seed = formed.groupby("seed")[parts].median().map("{:,.0f}".format)
    names = {part: title.replace("\n", " ") for part, title in figures.PARTS.items()}
    caption = "Each line is one seed. The dashed one is the median step of forming, over all tasks."
    shown = ["copy", "group_shape", "sort_shape"]
    rest = [task for task in snapshots["task"].unique() if task not in shown]
    return {
        "finding": finding,
        f"The carry during training\n{caption}": figures.draw_forming(snapshots, shown, medians),
        "The median step at which each part forms": by_seed.rename(columns=names).reset_index(),
        "The other tasks, and the data": {
            "The other tasks": figures.draw_forming(snapshots, rest, medians),
            "The step at which each part forms": formed,
            "Forming: data": snapshots,
        },
        "source": forming.train_and_follow.source,
    }
