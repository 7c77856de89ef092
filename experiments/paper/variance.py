"""Section 3.4: what takes up the variance in the embeddings, after layer 0 and after layer 1."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

import interp
from experiments.paper.claims import Effect, Numbers, Shown, claim
from experiments.paper.sections import Panel, section
from experiments.paper.study import SeedRuns, Study
from experiments.presenting import count, percent, pick, points, stacked, tenths

BEFORE, AFTER = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"
FIRST_KEY = {
    "copy": "label",
    "reverse": "label",
    "group_shape": "shape",
    "group_color": "color",
    "sort_shape": "shape",
    "sort_color": "color",
}
_FEATURES = ["shape", "color", "texture"]
_BY_DIMENSION = "Each bar is a principal component, split by what explains it."
_AS_ITEMS = "Each item's mean, in the three top principal components."


def _plot_items(items: pd.DataFrame) -> object:
    return interp.plot_projection(items, z="pc3")


def embedding_variance(model: interp.Transformer, seed: int) -> interp.Partition:
    return interp.partition_variance(interp.input_embeddings(model), permutations=0)


def embedding_shares(model: interp.Transformer, seed: int) -> Numbers:
    partition = embedding_variance(model, seed)
    top = partition.dimensions.query("dimension < 12")
    top_features = pick(top, factor=_FEATURES)["share"].sum() / top["share"].sum()
    return {**partition.total, "top_features": top_features}


@claim(
    "14",
    "The input embeddings give more variance to what matters for sorting.",
    reported="Shape, color and label outweigh texture. With sort_shape alone, the features fill "
    "the top 12 dimensions (Fig 6B).",
    of="the best model",
    rule=["shape > texture", "color > texture", "label > texture", "sort_top_features > 0.5"],
    finding="In the six-task model's embeddings, shape has {shape} of the variance, color {color} "
    "and the label {label}, while texture, which the order depends on least, has {texture}.",
    shown={
        "shape": Shown("Share of variance: shape", percent, "more"),
        "color": Shown("color", percent, "more"),
        "label": Shown("label", percent, "more"),
        "texture": Shown("texture", percent, "less"),
        "sort_top_features": Shown(
            "sort_shape alone: the features' part of the top 12 dimensions", percent, "dominant"
        ),
    },
    effects=[
        Effect(f"{factor}'s lead over texture", f"{factor} - texture", points)
        for factor in ("shape", "color", "label")
    ],
)
def embeddings_favour_sort_keys(runs: SeedRuns) -> Numbers:
    """Shares of the variance of all 6,250 embeddings of an item with a label."""
    shares = runs.measured(embedding_shares, "six-task")
    numbers = {factor: shares[factor] for factor in [*_FEATURES, "label"]}
    return numbers | {"sort_top_features": runs.number(embedding_shares, "sort", "top_features")}


@section(embeddings_favour_sort_keys)
def input_embeddings(study: Study) -> Iterator[Panel]:
    """What the embeddings make room for

    The paper asks how much of a representation's variance goes to each thing that a token carries.
    It splits the representation into principal components, and regresses each on the shape, the
    color, the texture and the label. The first stop is the embeddings, before any task is known.
    """
    for name, subject in {"six-task": "six tasks", "sort": "sort_shape alone"}.items():
        partition = study.best.measured(embedding_variance, name)
        figure = interp.plot_partition(partition)
        caption = f"Our best model's embeddings. {_BY_DIMENSION}"
        yield Panel(f"Fig 6B, {subject}", caption, figure, partition.dimensions)
        items = interp.project(interp.input_embeddings(study.best.model(name)))
        yield Panel(f"Fig 6B, {subject}, items", _AS_ITEMS, _plot_items(items), items)


def _layer_0(model: interp.Transformer, seed: int) -> dict[str, interp.Activations]:
    batch = model.suite.sample(200, 30, seed=seed)
    return interp.collect_many(model, batch, [BEFORE, AFTER], role=["input", "output"])


def layer_0_partitions(model: interp.Transformer, seed: int) -> dict[str, interp.Partition]:
    return {
        site: interp.partition_by_task(acts, weighting="paper", permutations=0)
        for site, acts in _layer_0(model, seed).items()
    }


@claim(
    "15",
    "The first layer moves variance toward what each task sorts by.",
    reported="The sort key takes the top dimensions in each task (Fig 6C).",
    of="the best model",
    rule=["over_other_tasks > 0", "over_embedding > 0"],
    finding="In every task, the first layer changes the share of variance of the task's first sort "
    "key by {over_embedding} or more.",
    shown={
        "over_embedding": Shown("The key's gain across layer 0, at least", points, "above 0"),
    },
    effects=[
        Effect("that gain", "over_embedding", points),
        Effect("the key's lead over the other tasks", "over_other_tasks", points),
    ],
)
def layer_0_reweights(runs: SeedRuns) -> Numbers:
    """The share of a task's first sort key after layer 0, in 200 sequences of length 30.

    It is compared with that key's share before layer 0, and with its mean share in the tasks that
    sort by something else first. Each difference is the lowest of the six tasks.
    """
    partitions = runs.measured(layer_0_partitions, "six-task")
    before, after = partitions[BEFORE].total, partitions[AFTER].total
    gains, leads = [], []
    for task, key in FIRST_KEY.items():
        other_tasks = [other for other in FIRST_KEY if FIRST_KEY[other] != key]
        gains.append(after.loc[task, key] - before.loc[task, key])
        leads.append(after.loc[task, key] - after.loc[other_tasks, key].mean())
    return {"over_other_tasks": min(leads), "over_embedding": min(gains)}


@section(layer_0_reweights)
def layer_0_variance(study: Study) -> Iterator[Panel]:
    """What the first layer makes room for

    The same analysis, after the first layer has read the task. As in the paper, the variance
    between tasks is credited to the features and the label.
    """
    partition = study.best.measured(layer_0_partitions, "six-task")[AFTER]
    caption = f"Input and answer items after our best model's first layer. {_BY_DIMENSION}"
    yield Panel("Fig 6C", caption, interp.plot_partition(partition), partition.dimensions)

    acts = _layer_0(study.best.model("six-task"), study.seed)[AFTER]
    items = interp.project(acts)
    yield Panel("Fig 6C, items", _AS_ITEMS, _plot_items(items), items)
    if study.full:
        centred = interp.partition_by_task(acts, permutations=3, seed=study.seed)
        caption = "The same partition, with a share of its own for the variance between tasks."
        yield Panel("Fig 6C, centred", caption, interp.plot_partition(centred), centred.dimensions)


class TwoItems(NamedTuple):
    """Layer 1 at the first answer item: by "current" and "next" item, and in its top components."""

    partitions: dict[str, interp.Partition]
    items: pd.DataFrame


def _two_item_sample(model: interp.Transformer, seed: int) -> interp.Batch:
    return model.suite.sample(2_000, 2, seed=seed)


def two_item_variance(model: interp.Transformer, seed: int) -> TwoItems:
    batch = _two_item_sample(model, seed)
    acts = interp.collect(model, batch, "blocks.1.hook_resid_post", role="output").where(step=1)
    partitions = interp.partition_current_and_next(acts, weighting="paper", permutations=0)
    return TwoItems(partitions, interp.project(acts, target="next"))


def two_item_accuracy(model: interp.Transformer, seed: int) -> pd.Series:
    scores = interp.evaluate(model, _two_item_sample(model, seed))
    return scores.groupby("task")["item_accuracy"].mean()


@claim(
    "18",
    "The next item dominates the last layer.",
    reported="The next item explains more of the variance than the current one (Fig S5).",
    of="the best model",
    rule=["next > current"],
    finding="After the last layer, the next item explains {next} of the variance, and "
    "the current item {current}; the next item leads in {tasks_ahead} of the six tasks.",
    shown={
        "next": Shown("Variance explained by the next item", percent, "more"),
        "current": Shown("by the current item", percent, "less"),
        "tasks_ahead": Shown("Tasks in which the next item leads, of six", count),
    },
    effects=[Effect("the next item's lead", "next - current", points)],
)
def next_item_dominates(runs: SeedRuns) -> Numbers:
    """Layer 1's variance at the first answer item of 2,000 two-item sequences, over all tasks."""
    partitions = runs.measured(two_item_variance, "six-task").partitions
    following = 1 - partitions["next"].total["residual"]
    current = 1 - partitions["current"].total["residual"]
    return {
        "next": following.mean(),
        "current": current.mean(),
        "tasks_ahead": (following > current).sum(),
    }


@claim(
    "19",
    "Two-item sequences are harder to group and sort than to copy and reverse.",
    reported="Copy gets 99% and reverse 98%, and the other four tasks about 90% (Section 3.4).",
    of="the best model",
    rule=["group_and_sort <= copy_and_reverse - 0.03"],
    finding="On sequences of two items, item accuracy is {copy_and_reverse} in copy and reverse, "
    "and {group_and_sort} in the other four tasks.",
    shown={
        "copy_and_reverse": Shown("Item accuracy, copy and reverse", tenths, "99% and 98%"),
        "group_and_sort": Shown("groupings and sorts", tenths, "about 90%"),
    },
    effects=[Effect("the gap", "copy_and_reverse - group_and_sort", points, 0.085)],
)
def two_items_are_harder(runs: SeedRuns) -> Numbers:
    """Teacher-forced item accuracy on 2,000 two-item sequences."""
    by_task, by_order = runs.measured(two_item_accuracy, "six-task"), ["copy", "reverse"]
    return {
        "copy_and_reverse": by_task[by_order].mean(),
        "group_and_sort": by_task.drop(by_order).mean(),
    }


@section(next_item_dominates, two_items_are_harder)
def last_layer(study: Study) -> Iterator[Panel]:
    """What the last layer holds

    In a long sorted answer, each item is much like the one before it, so the two cannot be told
    apart in the variance. Sequences of two items pull them apart.
    """
    partitions, items = study.best.measured(two_item_variance, "six-task")
    dimensions = {item: partition.dimensions for item, partition in partitions.items()}
    yield Panel(
        "Fig S5",
        "Our best model's last layer, as explained by the current item and by the next.",
        interp.plot_partition(partitions),
        stacked(dimensions, "item"),
    )
    caption = f"By the item that is predicted. {_AS_ITEMS}"
    yield Panel("Fig S5, items", caption, _plot_items(items), items)
