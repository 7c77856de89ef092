import numpy as np
import pandas as pd
import torch

import interp
from experiments.paper.seeds import first_seeds, not_run, on_the_papers_model

# Layer 1's values are left alone, so an edit can change where it looks but not what it reads out.
_STEERING = ["blocks.1.hook_q_input", "blocks.1.hook_k_input"]
_DRAWS = 3

Subspaces = list[tuple[str, np.ndarray]]


@interp.experiment
def steering(runs: interp.Runs, seed: int) -> dict:
    """Beyond the paper: do layer 0's features steer layer 1?

    The paper infers from variance that layer 0 reweights features in order to steer layer 1. Here
    the four dimensions that a feature has after layer 0 are edited, in what layer 1's queries and
    keys read and nowhere else. The controls are random subspaces of that rank: drawn evenly, and
    "matched", which favours directions as the activations do. Each control is the mean of three
    draws, and its interval is over sequences alone.

    If the reading is right, removing a feature should spoil the order, and so the labels, in just
    the tasks that sort by it. And when one item's first sort key is swapped for another value in
    that feature's subspace, the model should pick the item that the new order puts next, at the
    first step where the two orders differ. Recomputed from the weights.
    """
    results: dict[str, object] = {}
    for title, model in first_seeds(on_the_papers_model(runs).models("six-task")).items():
        model.set_use_split_qkv_input(True)
        fitting = model.suite.sample(100, 20, seed=seed, purpose="subspaces")
        acts = interp.collect(model, fitting, "blocks.0.hook_resid_post", role=["input", "output"])
        removals, swaps = [], []
        for task in model.suite.tasks:
            own, batch = (
                acts.where(task=task.name),
                model.suite.sample(100, 20, seed=seed, task=task.name),
            )
            subspaces = _subspaces(own, model.suite.feature_names, seed)
            removals += _remove(model, batch[:50], subspaces, own.values.mean(axis=0))
            if task.group_by:
                swaps += _swap(model, model.suite.pairs(batch, task.group_by, seed=seed), subspaces)
        parts = {"removing": (removals, "label_accuracy"), "swapping": (swaps, "follows_the_swap")}
        for name, (tables, metric) in parts.items():
            table = pd.concat(tables)[["sequence", "task", "subspace", metric]]
            summary = interp.summarize(table, ["task", "subspace"], seed=seed)
            figure = interp.plot_summary(summary, "subspace", panel=["task", "metric"])
            results |= {f"{title}: {name} a subspace": figure, f"{title}: {name}, data": summary}
    return results or not_run()


def _subspaces(acts: interp.Activations, features: list[str], seed: int) -> Subspaces:
    own = [(name, interp.feature_subspace(acts, name)) for name in features]
    rank, width = own[0][1].shape[1], acts.values.shape[1]
    controls = [
        (
            name,
            interp.random_subspace(
                acts, rank, matched=name == "matched", seed=_DRAWS * seed + draw
            ),
        )
        for name in ("random", "matched")
        for draw in range(_DRAWS)
    ]
    return [("none", np.empty((width, 0))), *own, *controls, ("everything", np.eye(width))]


def _remove(
    model: interp.Transformer, batch: interp.Batch, subspaces: Subspaces, mean: np.ndarray
) -> list[pd.DataFrame]:
    tables = []
    for name, subspace in subspaces:
        with interp.project_out(model, _STEERING, subspace, mean, role=["input", "output"]):
            tables.append(interp.evaluate(model, batch).assign(subspace=name))
    return tables


def _swap(
    model: interp.Transformer, pairs: interp.Pairs, subspaces: Subspaces
) -> list[pd.DataFrame]:
    """Up to the first step where the orders differ, the two answers are the same."""
    base, source = (each.meta.dropna(subset="next_label") for each in (pairs.base, pairs.source))
    first = source[source["next_label"] != base["next_label"]].drop_duplicates("row")
    tables = []
    for name, subspace in subspaces:
        with interp.patch(model, pairs, _STEERING, subspace=subspace), torch.no_grad():
            labels = model.suite.split_logits(model(pairs.base))["label"].argmax(-1).numpy()
        follows = labels[first["row"], first["pos"]] == first["next_label"].to_numpy(dtype=int)
        tables.append(first.assign(subspace=name, follows_the_swap=follows))
    return tables
