"""Activation patching of a feature's subspace, in the last layer's queries and keys."""

import numpy as np
import pandas as pd
import torch

import interp
from experiments.beyond.models import first_seeds_of_the_papers_model
from experiments.findings import Drawn, draw_summary
from experiments.measurements import measurement, shipped
from experiments.paper.sections import NOT_RUN
from experiments.presenting import pick, span

# Layer 1's values are left alone, so an edit can change where it looks but not what it reads out.
_SITES = ["blocks.1.hook_q_input", "blocks.1.hook_k_input"]

Subspaces = list[tuple[str, np.ndarray]]


@interp.experiment
def steering(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Do the first layer's features steer the second?

    The paper infers from variance that the first layer reweights features in order to steer the
    second. That can be tested. We change one item's first sort key, but only in the four dimensions
    that this feature has after the first layer, and only in what the second layer's queries and
    keys read. If the reading is right, the model should pick the item that the new order puts next.

    The controls are random subspaces of that rank: drawn evenly, and "matched", which favours
    directions as the activations do. Each is the mean of three draws.
    """
    models = first_seeds_of_the_papers_model(runs)
    if not models:
        return {"finding": NOT_RUN}
    lead, *others = models
    results = _steer(models[lead], lead, seed, full)
    for recipe in others if full else ():
        results[f"Under the {recipe} recipe"] = _steer(models[recipe], recipe, seed, full)
    return results


def _steer(model: interp.Transformer, recipe: str, seed: int, full: bool) -> dict:
    table, source = swap_and_remove.read_or_measure(model, seed, afresh=full)
    swapped, removed = (
        pick(table, metric=metric) for metric in ("follows the swap", "label_accuracy")
    )
    caption = "How often the model follows the new order, by the subspace that is swapped."
    return {
        "finding": _finding(model.suite, recipe, swapped),
        f"Swapping, {recipe} recipe\n{caption}": _plot(swapped),
        "More figures": {
            f"Removing, {recipe} recipe\nLabel accuracy with a subspace projected out.": _plot(
                removed
            ),
        },
        "source": f"This is the first seed of the {recipe} recipe. {source}",
    }


@measurement("steering", shipped("six-task-paper"))
def swap_and_remove(
    model: interp.Transformer,
    seed: int = 0,
    tasks: list[str] | None = None,
    sequences: int = 100,
    length: int = 20,
    draws: int = 3,
) -> pd.DataFrame:
    model.set_use_split_qkv_input(True)
    fitting = model.suite.sample(sequences, length, seed=seed, purpose="subspaces")
    acts = interp.collect(model, fitting, "blocks.0.hook_resid_post", role=["input", "output"])
    removals, swaps = [], []
    for task in model.suite.tasks:
        if tasks and task.name not in tasks:
            continue
        in_task = acts.where(task=task.name)
        batch = model.suite.sample(sequences, length, seed=seed, task=task.name)
        subspaces = _subspaces(in_task, model.suite.feature_names, draws, seed)
        removals += _remove(model, batch[: sequences // 2], subspaces, in_task.values.mean(axis=0))
        if task.group_by:
            swaps += _swap(model, model.suite.pairs(batch, task.group_by, seed=seed), subspaces)
    swapped = _summarize(swaps, "follows_the_swap", seed).assign(metric="follows the swap")
    return pd.concat([swapped, _summarize(removals, "label_accuracy", seed)], ignore_index=True)


def _summarize(tables: list[pd.DataFrame], metric: str, seed: int) -> pd.DataFrame:
    table = pd.concat(tables)[["sequence", "task", "subspace", metric]]
    return interp.summarize(table, ["task", "subspace"], seed=seed)


def _plot(summary: pd.DataFrame) -> Drawn:
    return draw_summary(summary, "subspace", panel="task", sharey=True)


def _finding(suite: interp.Suite, recipe: str, swapped: pd.DataFrame) -> str:
    sort_key = swapped["task"].map({task.name: task.group_by for task in suite.tasks})
    by_key = swapped[swapped["subspace"] == sort_key]["mean"]
    by_control = pick(swapped, subspace="matched")["mean"]
    return (
        f"Under the {recipe} recipe, swapping the sort key's subspace makes the model follow the "
        f"new order in {span(by_key)} of cases, depending on the task, against {span(by_control)} "
        "for a matched random subspace."
    )


def _subspaces(acts: interp.Activations, features: list[str], draws: int, seed: int) -> Subspaces:
    subspaces = [(name, interp.feature_subspace(acts, name)) for name in features]
    rank, width = subspaces[0][1].shape[1], acts.values.shape[1]
    for name in ("random", "matched"):
        for draw in range(draws * seed, draws * (seed + 1)):
            control = interp.random_subspace(acts, rank, matched=name == "matched", seed=draw)
            subspaces.append((name, control))
    return [("none", np.empty((width, 0))), *subspaces, ("everything", np.eye(width))]


def _remove(
    model: interp.Transformer, batch: interp.Batch, subspaces: Subspaces, mean: np.ndarray
) -> list[pd.DataFrame]:
    tables = []
    for name, subspace in subspaces:
        with interp.project_out(model, _SITES, subspace, mean, role=["input", "output"]):
            tables.append(interp.evaluate(model, batch).assign(subspace=name))
    return tables


def _swap(
    model: interp.Transformer, pairs: interp.Pairs, subspaces: Subspaces
) -> list[pd.DataFrame]:
    """Up to the first step where the orders differ, the two answers are the same."""
    base, source = (batch.meta.dropna(subset="next_label") for batch in (pairs.base, pairs.source))
    first = source[source["next_label"] != base["next_label"]].drop_duplicates("row")
    tables = []
    for name, subspace in subspaces:
        with interp.patch(model, pairs, _SITES, subspace=subspace), torch.no_grad():
            labels = model.suite.split_logits(model(pairs.base))["label"].argmax(-1).numpy()
        follows = labels[first["row"], first["pos"]] == first["next_label"].to_numpy(dtype=int)
        tables.append(first.assign(subspace=name, follows_the_swap=follows))
    return tables
