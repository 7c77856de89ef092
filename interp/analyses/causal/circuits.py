"""Search for a small set of (head, relation) edges and MLPs that keeps a model's behaviour."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from interp.errors import InputError
from interp.evaluation.scores import evaluate, item_fields
from interp.evaluation.summary import summarize
from interp.interventions.ablation import ablate
from interp.interventions.masks import keep_edges
from interp.limits import check_whole
from interp.model.hook_points import is_hooked
from interp.model.network import check_batch
from interp.model.sites import components, heads
from interp.model.transformer import Transformer
from interp.seeds import stream, torch_stream
from interp.tasks import Batch, Relation, Suite
from interp.tasks.relations import Relations, find_relations

# A head and a relation that it may attend along, or an MLP and None.
Edge = tuple[str, Relation | None]
Masks = dict[Relation, np.ndarray]
# Infinite for edges that keep too little of the behaviour.
Loss = Callable[[Sequence[Edge]], float]


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """`table` has a line per candidate: its `component` and `relation`, and whether it is `kept`.

    `scores` has teacher-forced accuracies on held-out sequences, for each `condition`: the whole
    "model", the "circuit", "random" circuits of its size, and the circuit "scrambled", with its
    masks kept and its queries and keys shuffled. `faithfulness` is a share of the model's score.
    After an answer-free search, the model and the circuit also have lines with `mode` "rollout".
    """

    edges: tuple[Edge, ...]
    table: pd.DataFrame
    scores: pd.DataFrame

    def __repr__(self) -> str:
        names = [f"{name} {relation.name}" if relation else name for name, relation in self.edges]
        return f"Circuit({', '.join(names)})"

    @contextmanager
    def alone(self, model: Transformer) -> Iterator[None]:
        """Zero all attention and every MLP outside the circuit, inside a `with` block.

        Args:
            model: The model that the circuit was found in.
        """
        with _only(model, self.edges):
            yield


def find_circuit(
    model: Transformer,
    batch: Batch,
    relations: Relations | None = None,
    *,
    answer_free: bool = False,
    keep: float = 0.97,
    search_fraction: float = 0.25,
    controls: int = 10,
    seed: int = 0,
) -> Circuit:
    """Drop the edge that matters least, for as long as `keep` of the behaviour remains.

    That is item accuracy, label accuracy and the probability of the right values. Accuracy alone
    would let the search drop whatever aims a head, and leave the aiming to an answer's mask.
    The search is greedy: no edge can be dropped from its result, but a smaller circuit may exist.

    Args:
        model: A model without hooks.
        batch: The behaviour to keep. Use one task, since each may have a circuit of its own.
        relations: What a head may be kept to. By default, every registered relation.
        answer_free: Use no mask that is computed from the true answer. The default relations are
            then the other registered ones, and `Relation.from_sort_keys`. Such a circuit can run
            on the model's own outputs, so it is scored under rollout too.
        keep: The share of each of the model's three measures that must remain.
        search_fraction: The share of the sequences that the search sees. The rest give the scores.
        controls: How many random and scrambled circuits to score.
        seed: For the split, the controls and the intervals.

    Returns:
        The circuit, with its scores.

    Raises:
        InputError: If all the relations together lose too much, if `answer_free` is set and one
            that you named uses the answer, or if random circuits do as well: in neither accuracy
            is the circuit's mean above their 95% interval. That happens on an untrained model.

    Examples:
        >>> import interp
        >>> model = interp.constructed_model()
        >>> find_circuit(model, model.suite.sample(16, 6), ["task_token", "next_item"], controls=2)
        Circuit(L0H0 task_token, L0MLP, L1H1 next_item)
    """
    check_batch(model, batch)
    if is_hooked(model):
        raise InputError("find_circuit needs a model without hooks. Pass model.copy().")
    if not 0 < keep <= 1:
        raise InputError(f"keep is a share of the model's accuracy, from 0 to 1, not {keep!r}.")
    check_whole("controls", controls)
    searched, held_out = batch.split(search_fraction, seed)

    allowed = _answer_free(model.suite, relations) if answer_free else find_relations(relations)
    masks = {relation: relation.mask(searched.layout) for relation in allowed}
    masks = {relation: mask for relation, mask in masks.items() if mask.any()}
    candidates: list[Edge] = [
        (name, relation)
        for name in components(model)
        for relation in (masks if name in heads(model) else [None])
    ]
    floor = keep * _measure(model, searched)

    def loss(edges: Sequence[Edge]) -> float:
        with _only(model, edges):
            measured = _measure(model, searched)
        return -np.log(measured[-1]) if (measured >= floor).all() else np.inf

    if loss(candidates) == np.inf:
        raise InputError("Even all of these relations lose too much. Add some, or lower keep.")
    edges = _prune(candidates, masks, loss)

    scores = _scores(model, held_out, edges, candidates, controls, seed)
    _check_beats_random(scores)
    if answer_free:
        scores = pd.concat([scores, _rollouts(model, held_out, edges, seed)], ignore_index=True)
    return Circuit(tuple(edges), _edge_table(model.suite, candidates, edges), scores)


def _answer_free(suite: Suite, relations: Relations | None) -> list[Relation]:
    if relations is None:
        registered = [
            relation for relation in find_relations(None) if not relation.uses_answer(suite)
        ]
        defaults = [*registered, *Relation.from_sort_keys(suite)]
        by_name = {relation.name: relation for relation in defaults}
        return list(by_name.values())
    named = find_relations(relations)
    if reading := [relation.name for relation in named if relation.uses_answer(suite)]:
        raise InputError(
            f"These relations are computed from the true answer: {', '.join(reading)}. "
            "Leave them out, or drop answer_free."
        )
    return named


def _measure(model: Transformer, batch: Batch) -> Float[np.ndarray, " measure"]:
    """The accuracies, and the geometric mean of the probability of each right value."""
    scores = evaluate(model, batch)
    means = scores[[*_accuracies(scores), "log_prob"]].to_numpy().mean(axis=0)
    return np.append(means[:-1], np.exp(means[-1] / len(item_fields(model))))


def _accuracies(scores: pd.DataFrame) -> list[str]:
    """A model without labels has no label accuracy."""
    return [name for name in ("item_accuracy", "label_accuracy") if scores[name].notna().any()]


def _prune(candidates: list[Edge], masks: Masks, loss: Loss) -> list[Edge]:
    """An edge inside a broader one waits: it costs nothing only while the broader one stays."""
    edges = list(candidates)
    while True:
        size = len(edges)
        edges = _drop_cheapest_first(edges, masks, loss)
        if len(edges) == size:
            edges = _drop_covered(edges, masks)
        if len(edges) == size:
            return edges


def _drop_cheapest_first(start: list[Edge], masks: Masks, loss: Loss) -> list[Edge]:
    """One round, in which every edge that is not covered gets its turn to go."""
    edges, current_loss = start, loss(start)
    costs = {
        edge: loss(_without(edges, edge)) - current_loss
        for edge in edges
        if not _is_covered(edge, edges, masks)
    }
    queue = [(cost, start.index(edge)) for edge, cost in costs.items() if cost < np.inf]
    heapq.heapify(queue)
    while queue:
        # Costs go stale as edges leave, so the cheapest is measured again before it goes.
        _, index = heapq.heappop(queue)
        remaining = _without(edges, start[index])
        cost = loss(remaining) - current_loss
        if cost == np.inf:
            continue
        if queue and cost > queue[0][0]:
            heapq.heappush(queue, (cost, index))
            continue
        edges = remaining
        current_loss += cost
        # An edge that has just lost its cover has no cost yet, so it is measured next.
        for edge in edges:
            if edge not in costs and not _is_covered(edge, edges, masks):
                costs[edge] = -np.inf
                heapq.heappush(queue, (-np.inf, start.index(edge)))
    return edges


def _drop_covered(edges: list[Edge], masks: Masks) -> list[Edge]:
    """The narrowest go first."""
    for edge in sorted(edges, key=lambda edge: masks[edge[1]].sum() if edge[1] else 0):
        if _is_covered(edge, edges, masks):
            edges = _without(edges, edge)
    return edges


def _is_covered(edge: Edge, edges: list[Edge], masks: Masks) -> bool:
    """Whether the head's other edges allow every key that this one does."""
    head, relation = edge
    others = [masks[other] for other in _relations_of(head, _without(edges, edge))]
    if relation is None or not others:
        return False
    return not (masks[relation] & ~np.any(others, axis=0)).any()


def _without(edges: list[Edge], dropped: Edge) -> list[Edge]:
    return [edge for edge in edges if edge != dropped]


def _relations_of(head: str, edges: Sequence[Edge]) -> list[Relation]:
    return [relation for name, relation in edges if relation and name == head]


def _edge_table(suite: Suite, candidates: list[Edge], kept: list[Edge]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "component": name,
            "relation": relation.name if relation else "",
            "uses_answer": bool(relation and relation.uses_answer(suite)),
            "kept": (name, relation) in kept,
        }
        for name, relation in candidates
    )


@contextmanager
def _only(model: Transformer, edges: Sequence[Edge]) -> Iterator[None]:
    kept = {head: _relations_of(head, edges) for head in heads(model)}
    mlps = [name for name in components(model) if name not in kept and (name, None) not in edges]
    with ExitStack() as stack:
        stack.enter_context(keep_edges(model, kept))
        if mlps:
            stack.enter_context(ablate(model, mlps))
        yield


def _scores(
    model: Transformer,
    batch: Batch,
    edges: list[Edge],
    candidates: list[Edge],
    controls: int,
    seed: int,
) -> pd.DataFrame:
    def score(scored_model: Transformer, chosen: Sequence[Edge]) -> pd.DataFrame:
        with _only(scored_model, chosen):
            return evaluate(scored_model, batch)

    rng = stream(seed, "random circuits")
    shuffler = torch_stream(seed, "scrambling")
    draws = [rng.permutation(len(candidates))[: len(edges)] for _ in range(controls)]
    tables = {
        "model": evaluate(model, batch),
        "circuit": score(model, edges),
        "random": pd.concat(score(model, [candidates[i] for i in draw]) for draw in draws),
        "scrambled": pd.concat(score(_scrambled(model, shuffler), edges) for _ in draws),
    }
    return _summary(tables, seed)


def _rollouts(model: Transformer, batch: Batch, edges: list[Edge], seed: int) -> pd.DataFrame:
    whole = evaluate(model, batch, "rollout")
    with _only(model, edges):
        return _summary({"model": whole, "circuit": evaluate(model, batch, "rollout")}, seed)


def _summary(tables: dict[str, pd.DataFrame], seed: int) -> pd.DataFrame:
    table = pd.concat(tables, names=["condition"]).reset_index("condition")
    metrics = _accuracies(table)
    # The controls are pooled, and all are made from the one model.
    table = table.drop(columns="intervention").assign(model=tables["model"]["model"].iloc[0])
    summary = summarize(table, "condition", metrics, seed=seed)
    whole = tables["model"][metrics].mean()
    return summary.assign(faithfulness=summary["mean"] / summary["metric"].map(whole))


def _check_beats_random(scores: pd.DataFrame) -> None:
    by_condition = scores.set_index(["condition", "metric"])
    circuit, random = (by_condition.xs(name) for name in ("circuit", "random"))
    if not (circuit["mean"] > random["high"]).any():
        raise InputError(
            "Random circuits of this size do as well as the one that was found (item accuracy "
            f"{random['mean'].iloc[0]:.2f} against {circuit['mean'].iloc[0]:.2f}), so it explains "
            "nothing. Check that the model can do the task, or use more sequences and relations."
        )


@torch.no_grad()
def _scrambled(model: Transformer, rng: torch.Generator) -> Transformer:
    """A copy whose queries and keys read the stream's dimensions in random orders."""
    twin = model.copy()
    for block in twin.blocks:
        for weight in (block.attn.W_Q, block.attn.W_K):
            weight.copy_(weight[:, torch.randperm(model.cfg.d_model, generator=rng)])
    return twin
