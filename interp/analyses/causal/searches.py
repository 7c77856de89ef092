"""Ways to rank the parts or the edges of a circuit, and the faithfulness of a ranking.

Each resamples: what is taken out of the circuit gets its values from another list of the batch.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.evaluation.scores import evaluate_tokens
from interp.interventions.ablation import Ablation
from interp.interventions.edges import EdgePatcher, patch_edges
from interp.model.sites import Site, components, find_components
from interp.model.transformer import Transformer
from interp.seeds import stream
from interp.tasks import Batch, Pairs, Selection

# A smaller KL divergence, in nats a step, is no loss.
_THRESHOLD = 0.01


def other_lists(batch: Batch) -> Pairs:
    """For each row of a sample of one length, the list before it under the same task."""
    rows = np.roll(np.arange(len(batch)), len(np.unique(batch.task)))
    return Pairs(batch, batch[rows], "list")


def right_steps(model: Transformer, batch: Batch) -> pd.Series:
    """By task, the share of steps whose item and label are both right."""
    steps = evaluate_tokens(model, batch)
    return (steps["item_accuracy"] * steps["label_accuracy"] == 1).groupby(steps["task"]).mean()


@torch.no_grad()
def pair_pruning(model: Transformer, batch: Batch) -> dict[str, float]:
    """Prune each part, and then each pair of those that could go. Each scores its worst loss."""
    parts, intact = find_components(model, components(model)), model(batch)
    resampling = Ablation(model, parts, "resample", reference=batch)

    def loss(*pruned: Site) -> float:
        with resampling.of(pruned):
            return _divergence(model, batch, intact)

    losses = {part.name: loss(part) for part in parts}
    for pair in combinations([part for part in parts if losses[part.name] < _THRESHOLD], 2):
        together = loss(*pair)
        losses |= {part.name: max(losses[part.name], together) for part in pair}
    return losses


@torch.no_grad()
def acdc(model: Transformer, batch: Batch) -> dict[str, float]:
    """From the logits back, prune each edge that adds little divergence, which is its score."""
    patcher, intact = _patcher(model, batch), model(batch)
    added = dict.fromkeys(model.edges, 0.0)
    pruned: list[str] = []
    in_circuit, loss = {"logits"}, 0.0
    for edge in reversed(model.edges):
        sender, receiver = edge.split("->")
        if receiver.split(".")[0] not in in_circuit:
            continue
        with patcher.patching(patcher.ones_at([*pruned, edge])):
            added[edge] = _divergence(model, batch, intact) - loss
        if added[edge] < _THRESHOLD:
            pruned.append(edge)
            loss += added[edge]
        else:
            in_circuit.add(sender)
    return {edge: max(rise, 0.0) for edge, rise in added.items()}


@torch.enable_grad()
def edge_attribution(model: Transformer, batch: Batch, *, steps: int = 0) -> pd.Series:
    """The logit difference's slope in each edge, or its mean over `steps` as all are patched."""
    amounts = [(step + 0.5) / steps for step in range(steps)] if steps else [0.0]
    pairs, weights = other_lists(batch), torch.zeros(len(model.edges), requires_grad=True)
    slopes = torch.zeros(len(weights))
    with patch_edges(model, pairs, weights):
        for amount in amounts:
            weights.data.fill_(amount)
            logits = model(batch)
            difference = (pairs.source.log_probs(logits) - batch.log_probs(logits)).sum(1).mean()
            slopes += torch.autograd.grad(difference, weights)[0]
    return pd.Series(slopes.numpy() / len(amounts), model.edges)


def resampling_costs(
    model: Transformer, batch: Batch, edge_sets: Mapping[Any, Sequence[str]]
) -> pd.DataFrame:
    """The share of steps that is lost with each set of edges: a column for each, a line a task."""
    patcher, intact, costs = _patcher(model, batch), right_steps(model, batch), {}
    for name, edges in edge_sets.items():
        with patcher.patching(patcher.ones_at(edges)):
            costs[name] = intact - right_steps(model, batch)
    return pd.DataFrame(costs)


def faithfulness(
    model: Transformer, batch: Batch, scores: pd.Series, sizes: Sequence[int], seed: int
) -> dict[str, float]:
    """The right steps of each number of top edges: 0 for none, and 1 for all. Ties draw lots."""
    by_lot = scores.sample(frac=1, random_state=stream(seed, "ties"))
    ranking = list(by_lot.sort_values(ascending=False, kind="stable").index)
    costs = resampling_costs(model, batch, {size: ranking[size:] for size in (0, *sizes)}).mean()
    return {f"faithfulness_{size}": 1 - costs[size] / costs[0] for size in sizes}


def _patcher(model: Transformer, batch: Batch) -> EdgePatcher:
    patcher = EdgePatcher(model, other_lists(batch), Selection.of(model.suite, None, None))
    patcher.runner.hold()  # no weight changes, so no pass need check
    return patcher


def _divergence(model: Transformer, batch: Batch, intact: Tensor) -> float:
    return model.suite.kl_divergence(model(batch), intact)[batch.mask("predicting")].mean().item()
