"""Section 3.3, second part: how the six-task model shares its heads among tasks."""

from collections.abc import Iterator

import pandas as pd

import interp
from experiments.findings import draw_attention
from experiments.paper.claims import Effect, Numbers, Shown, claim
from experiments.paper.sections import Panel, section
from experiments.paper.study import SeedRuns, Study
from experiments.presenting import percent, pick, plain, points

_RELATED = [("copy", "reverse"), ("group_shape", "group_color"), ("sort_shape", "sort_color")]
_SAME_KEY = [("copy", "reverse"), ("group_shape", "sort_shape"), ("group_color", "sort_color")]
_GROUPING = ["group_shape", "group_color", "sort_shape", "sort_color"]
_METRICS = ["item_accuracy", "label_accuracy"]


def _ablation_sample(model: interp.Transformer, seed: int) -> interp.Batch:
    return model.suite.sample(50, (26, 50), seed=seed, even_lengths=True)


def forced_drops(model: interp.Transformer, seed: int) -> pd.DataFrame:
    batch = _ablation_sample(model, seed)
    drops = interp.ablation_effects(model, batch, model.all_head_labels(), seed=seed)
    return pick(drops, metric=_METRICS)


def next_group_head(model: interp.Transformer, seed: int) -> pd.Series:
    """The `head` that attends most to the next group's first item, and its part in rollout."""
    sample = model.suite.sample(50, 30, seed=seed, task=_GROUPING)
    attention = interp.score_heads(model, sample, "next_group_first").groupby("head")["mean"].mean()
    head, batch = attention.idxmax(), _ablation_sample(model, seed)
    grouping = batch[batch.rows["task"].isin(_GROUPING)]
    drops = interp.ablation_effects(model, grouping, head, mode="rollout", seed=seed)
    drop = pick(drops, metric="item_accuracy")["mean"].mean()
    return pd.Series({"head": head, "attention": attention[head], "rollout_drop": drop})


@claim(
    "9",
    "Removing a head hurts related tasks alike, and items and labels alike.",
    reported="Each head's ablation impairs several tasks, and related ones to a similar degree "
    "(Figs 5A, S3).",
    of="the best model",
    rule=["task_gap <= 0.25", "item_label_correlation >= 0.8"],
    finding="When a head is removed, the losses in two related tasks differ by {task_gap} of their "
    "sum.",
    shown={
        "task_gap": Shown("Gap between related tasks' losses, over their sum", percent, "small"),
        "item_label_correlation": Shown("Correlation of item and label losses", plain, "alike"),
    },
    effects=[
        Effect("the overlap of related tasks' losses", "1 - task_gap", points),
        Effect("the correlation", "item_label_correlation", plain),
    ],
)
def heads_are_shared(runs: SeedRuns) -> Numbers:
    """From the teacher-forced drops without each head, on 50 sequences of lengths 26 to 50.

    task_gap is the summed |a - b| over the summed |a| + |b| of the drops in item accuracy, where a
    and b are copy and reverse, the two groupings or the two sorts. The correlation is over heads
    and tasks.
    """
    drops = runs.measured(forced_drops, "six-task")
    drops = drops.pivot(index=["task", "component"], columns="metric", values="mean")
    items, labels = drops["item_accuracy"], drops["label_accuracy"]
    gaps = [(items[task] - items[related]).abs().sum() for task, related in _RELATED]
    return {"task_gap": sum(gaps) / items.abs().sum(), "item_label_correlation": items.corr(labels)}


@claim(
    "10",
    "One head finds the first item of the next group, and its importance shows under rollout.",
    reported="One head of the second layer (Figs 5A, 5C).",
    of="the best model",
    rule=["attention >= 0.25", "rollout_drop >= 0.1", "rollout_drop >= 2 * teacher_drop"],
    finding="One head puts {attention} of its attention on the next group's first item, and "
    "without it item accuracy falls by {teacher_drop} under teacher forcing and by {rollout_drop} "
    "under rollout.",
    shown={
        "attention": Shown("Its attention to that item", percent, "consistent"),
        "teacher_drop": Shown("Loss without it, teacher-forced", points, "small"),
        "rollout_drop": Shown("under rollout", points, "large"),
    },
    effects=[Effect("the further loss under rollout", "rollout_drop - teacher_drop", points)],
)
def one_head_shifts_group(runs: SeedRuns) -> Numbers:
    """For the head that attends most to the next group's first item, in the four tasks that group.

    The drops are in item accuracy, when that head is zeroed.
    """
    finder = runs.measured(next_group_head, "six-task")
    drops = runs.measured(forced_drops, "six-task")
    drops = pick(drops, component=finder["head"], task=_GROUPING, metric="item_accuracy")
    return {
        "attention": finder["attention"],
        "teacher_drop": drops["mean"].mean(),
        "rollout_drop": finder["rollout_drop"],
    }


@section(heads_are_shared, one_head_shifts_group)
def head_ablation(study: Study) -> Iterator[Panel]:
    """Do tasks share their heads?

    There are fewer heads than tasks. We zero one head at a time, and measure what each task loses.
    L1H2 is head 2 of layer 1, both counted from 0. Teacher forcing corrects each mistake before the
    next step, so a head that matters at only a few steps shows its worth under rollout.
    """
    drops = study.best.measured(forced_drops, "six-task")
    caption = "Our best model's loss of teacher-forced accuracy without each head."
    yield Panel("Fig 5A", caption, interp.plot_effects(drops, _METRICS), drops)
    if study.full:
        yield _both_modes("Fig 5A, with rollout", "[1,4]", study, "six-task")
        yield _both_modes("Fig S3", "[4,4]", study, "six-task-4-4")


def _both_modes(panel: str, heads: str, study: Study, name: str) -> Panel:
    model = study.best.model(name)
    batch, modes = _ablation_sample(model, study.seed), ["teacher", "rollout"]
    drops = interp.ablation_effects(
        model, batch, model.all_head_labels(), mode=modes, seed=study.seed
    )
    caption = f"Our best {heads} model's loss of accuracy without each head."
    return Panel(panel, caption, interp.plot_effects(drops, _METRICS), drops)


def task_cosines(model: interp.Transformer, seed: int) -> pd.DataFrame:
    return interp.task_similarity(model)


@claim(
    "11",
    "Related tasks have similar embeddings.",
    reported="Similarity follows what the tasks sort by (Fig 5B).",
    of="the mean",
    rule=["related >= others + 0.1"],
    finding="The embeddings of two tasks that sort by the same thing first have a mean cosine of "
    "{related}, against {others} for other pairs.",
    shown={
        "related": Shown("Cosine of tasks with the same first key", plain, "higher"),
        "others": Shown("of other pairs", plain, "lower"),
    },
    effects=[Effect("related tasks' lead", "related - others", plain)],
)
def related_tasks_are_similar(runs: SeedRuns) -> Numbers:
    """The mean cosine of the three pairs of tasks that share their first key, and of the rest."""
    cosines = runs.measured(task_cosines, "six-task")
    pairs = cosines[cosines["task"] < cosines["other"]].set_index(["task", "other"])["cosine"]
    return {"related": pairs[_SAME_KEY].mean(), "others": pairs.drop(_SAME_KEY).mean()}


@section(related_tasks_are_similar)
def task_embeddings(study: Study) -> Iterator[Panel]:
    """How the model represents a task

    Each task's token has a learned embedding. copy and reverse both go by the labels, group_shape
    and sort_shape begin with the shape, and the other two with the color.
    """
    cosines = study.measured_by_seed(task_cosines, "six-task")
    means = cosines.groupby(["task", "other"], sort=False, as_index=False)["cosine"].mean()
    caption = "The cosine between each two tasks' embeddings, as a mean over seeds."
    yield Panel("Fig 5B", caption, interp.plot_task_similarity(means), means)


def task_and_item_attention(model: interp.Transformer, seed: int) -> pd.DataFrame:
    batch = model.suite.sample(100, 30, seed=seed)
    return interp.score_heads(model, batch, ["task_token", "next_item"], seed=seed)


@claim(
    "12",
    "The first layer attends to the task token, and the second layer's heads to the next item.",
    reported="The second layer's heads do so together (Fig 5C).",
    of="the best model",
    rule=["task_token >= 0.25", "next_item >= 0.5"],
    finding="The first layer puts {task_token} of its attention on the task token, and the second "
    "layer's heads together give the next item a weight of at least {next_item} in every task, "
    "where each head has 1 to give.",
    shown={
        "task_token": Shown("Layer 0 on the task token", percent, "heavy"),
        "next_item": Shown("Layer 1 on the next item, summed over heads", plain, "a diagonal"),
    },
    effects=[
        Effect("attention on the task token", "task_token", points),
        Effect("attention on the next item", "next_item", plain),
    ],
)
def task_then_item(runs: SeedRuns) -> Numbers:
    """On 100 sequences of length 30.

    Layer 0's attention to task tokens is a mean over tasks. Attention to the next item is summed
    over layer 1's heads, in the task where that is lowest.
    """
    scores = runs.measured(task_and_item_attention, "six-task")
    in_layer_0 = scores["head"].str.startswith("L0H")
    to_task = pick(scores[in_layer_0], relation="task_token")
    to_item = pick(scores[~in_layer_0], relation="next_item")
    return {
        "task_token": to_task["mean"].mean(),
        "next_item": to_item.groupby("task")["mean"].sum().min(),
    }


@section(task_then_item)
def six_task_attention(study: Study) -> Iterator[Panel]:
    """What the six-task model attends to

    The same sequence is given under each task. The maps again show the input in the answer's order,
    so that attention to the next item is a diagonal.
    """
    model = study.best.model("six-task")
    batch = model.suite.sample(1, 30, seed=study.seed)
    maps = {
        task: interp.attention_maps(model, batch, row)
        for row, task in enumerate(model.suite.task_names)
    }
    caption = "Each head of our best model, as it puts 30 items in order under two tasks."
    two_tasks = draw_attention(maps["reverse"], maps["sort_shape"], size=(7.5, 4.2))
    yield Panel("Fig 5C", caption, *two_tasks)
    yield Panel("Fig S4", "The same, under every task.", *draw_attention(*maps.values()))

    scores = interp.score_heads(model, model.suite.sample(30, 30, seed=study.seed), seed=study.seed)
    caption = "Each head's mean attention to some kinds of token, on 30 sequences of length 30."
    yield Panel("Kinds of token", caption, interp.plot_head_scores(scores), scores)
    short = model.suite.sample(1, 10, seed=study.seed, task="sort_shape")
    yield Panel(
        "Heads", "The same model on ten items.", interp.view_attention(model, short, order="output")
    )
