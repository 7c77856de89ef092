"""Circuit discovery: greedy pruning of MLPs and of links, each a head under a relation's mask."""

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from interp.errors import InputError, check_choice, is_collection
from interp.evaluation.scores import evaluate, item_fields
from interp.evaluation.summary import summarize
from interp.interventions.ablation import ablate
from interp.interventions.masks import keep_links
from interp.limits import check_whole
from interp.model.hook_points import is_hooked
from interp.model.inputs import check_batch
from interp.model.sites import components, heads
from interp.model.transformer import Transformer
from interp.seeds import stream, torch_stream
from interp.tasks import Batch, Relation, Suite
from interp.tasks.batch import check_has_steps
from interp.tasks.relations import EVERYTHING, Relations, find_relations

# A head and a relation that it may attend along. With None, a whole head or an MLP.
Link = tuple[str, Relation | None]
Tables = dict[str, pd.DataFrame]
Masks = dict[Relation, np.ndarray]
# Infinite for links that keep too little of the behaviour.
Loss = Callable[[Sequence[Link]], float]


class Circuit:
    """Some heads and MLPs, where a head may be kept to relations. `find_circuit` searches for one.

    Args:
        links: Whole parts such as "L1H1" and "L0MLP", and links such as "L0H0 task_token" or
            `("L0H0", relation)`.
        table: From a search: a line per candidate, with its `component` and `relation`, and
            whether it is `kept`.
        scores: From a search: accuracies and whole answers (`exact`) on sequences that it did not
            see, and each as a share of the model's (`faithfulness`). The `condition` is the whole
            "model", the "circuit", "random" circuits of its size, the circuit "scrambled" (its
            queries and keys shuffled), or "even" attention inside its masks. What "even" keeps is
            the masks' work, and not the model's. After an answer-free search, the model, the
            circuit and "even" also have lines with `mode` "rollout".

    Raises:
        InputError: For a name that is no head's or MLP's, an unknown relation, or one for an MLP.

    Examples:
        >>> Circuit(["L0H0 task_token", "L0MLP", "L1H1"])
        Circuit(L0H0 task_token, L0MLP, L1H1)
    """

    def __init__(
        self,
        links: str | Iterable[str | tuple[str, str | Relation | None]],
        table: pd.DataFrame | None = None,
        scores: pd.DataFrame | None = None,
    ) -> None:
        given: Any = links if is_collection(links) else [links]
        self.links = tuple(dict.fromkeys(map(_as_link, given)))
        self.table = pd.DataFrame() if table is None else table
        self.scores = pd.DataFrame() if scores is None else scores

    def __repr__(self) -> str:
        names = [f"{name} {relation.name}" if relation else name for name, relation in self.links]
        return f"Circuit({', '.join(names)})"

    @contextmanager
    def alone(self, model: Transformer) -> Iterator[None]:
        """Zero all attention and every MLP outside the circuit, inside a `with` block.

        Args:
            model: The model that the circuit is part of.

        Raises:
            InputError: If the model lacks one of its parts.
        """
        for name, _ in self.links:
            check_choice("head or MLP", name, components(model))
        with _keep_only(model, self.links):
            yield


def _as_link(link: Any) -> Link:
    match link.split() if isinstance(link, str) else link:
        case [str(name)] | [str(name), None | ""] if re.fullmatch(r"L\d+(H\d+|MLP)", name):
            return name, None
        case [str(name), relation] if re.fullmatch(r"L\d+H\d+", name):
            return name, find_relations(relation)[0]
    raise InputError(f"{link!r} is no part of a circuit. Write 'L1H0', 'L0MLP' or 'L1H0 eos'.")


def find_circuit(
    model: Transformer,
    batch: Batch,
    relations: Relations | None = None,
    *,
    answer_free: bool | None = None,
    keep: float = 0.97,
    search_fraction: float = 0.25,
    controls: int = 10,
    seed: int = 0,
) -> Circuit:
    """Circuit discovery: prune the link that matters least, while `keep` of the behaviour remains.

    A link is a head's attention along one relation, or an MLP. The behaviour, under teacher
    forcing, is item accuracy, label accuracy and the probability of the right values. Accuracy
    alone would let the search drop whatever aims a head, and leave the aiming to an answer's mask.
    Under a task that selects, whole answers count too, so that the circuit must stop in time.
    The search is greedy: no link can be dropped from its result, but a smaller circuit may exist.

    Args:
        model: A model without hooks.
        batch: The behaviour to keep. Use one task, since each may have a circuit of its own.
        relations: What a head may be kept to. By default, the registered relations that are not
            computed from the true answer, and `Relation.from_sort_keys`.
        answer_free: Whether masks that are computed from the true answer are barred. They are,
            unless you name one in `relations`. With False, the default is every registered
            relation. An answer-free circuit is scored under rollout too.
        keep: The share of each of the model's measures that must remain.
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
        >>> find_circuit(model, model.suite.sample(16, 6), controls=2)
        Circuit(L0H0 task_token, L0MLP, L1H1 first_step, L1H1 later_position)
    """
    check_batch(model, batch)
    if is_hooked(model):
        raise InputError("find_circuit needs a model without hooks. Pass model.copy().")
    if not 0 < keep <= 1:
        raise InputError(f"keep is a share of the model's accuracy, from 0 to 1, not {keep!r}.")
    check_whole("controls", controls)
    searched, held_out = batch.split(search_fraction, seed)
    for part in (searched, held_out):
        check_has_steps(part)

    if answer_free is None:
        named = [] if relations is None else find_relations(relations)
        relations = named or None
        answer_free = not any(relation.uses_answer(model.suite) for relation in named)
    allowed = _answer_free(model.suite, relations) if answer_free else find_relations(relations)
    masks = {relation: relation.mask(searched.layout) for relation in allowed}
    masks = {relation: mask for relation, mask in masks.items() if mask.any()}
    candidates: list[Link] = [
        (name, relation)
        for name in components(model)
        for relation in (masks if name in heads(model) else [None])
    ]
    floor = keep * _behaviour(model, searched)

    def loss(links: Sequence[Link]) -> float:
        with _keep_only(model, links):
            measured = _behaviour(model, searched)
        return -np.log(measured[-1]) if (measured >= floor).all() else np.inf

    if loss(candidates) == np.inf:
        raise InputError("Even all of these relations lose too much. Add some, or lower keep.")
    links = _prune(candidates, masks, loss)

    by_chance = _controls(model, held_out, links, candidates, controls, seed)
    scores = _summary(_circuit_scores(model, held_out, links, "teacher") | by_chance, seed)
    _check_beats_random(scores)
    if answer_free:
        rollouts = _summary(_circuit_scores(model, held_out, links, "rollout"), seed)
        scores = pd.concat([scores, rollouts], ignore_index=True)
    return Circuit(tuple(links), _link_table(model.suite, candidates, links), scores)


def _answer_free(suite: Suite, relations: Relations | None) -> list[Relation]:
    if relations is None:
        known = [*find_relations(None), *Relation.from_sort_keys(suite)]
        by_name = {relation.name: relation for relation in known if not relation.uses_answer(suite)}
        return list(by_name.values())
    named = find_relations(relations)
    if reading := [relation.name for relation in named if relation.uses_answer(suite)]:
        raise InputError(
            f"These relations are computed from the true answer: {', '.join(reading)}. "
            "Leave them out, or drop answer_free."
        )
    return named


def _behaviour(model: Transformer, batch: Batch) -> Float[np.ndarray, " measure"]:
    """The accuracies, and the geometric mean of the probability of each right value."""
    scores = evaluate(model, batch)
    # Of these, only whole answers show whether a task that selects stops in time.
    selects = any(batch.suite.tasks[task].selects for task in np.unique(batch.task))
    names = [*_accuracies(scores), *(["exact"] if selects else []), "log_prob"]
    means = np.nanmean(scores[names].to_numpy(float), axis=0)
    return np.append(means[:-1], np.exp(means[-1] / len(item_fields(model))))


def _accuracies(scores: pd.DataFrame) -> list[str]:
    """A model without labels has no label accuracy."""
    return [name for name in ("item_accuracy", "label_accuracy") if scores[name].notna().any()]


def _prune(candidates: list[Link], masks: Masks, loss: Loss) -> list[Link]:
    """A link inside a broader one waits: it costs nothing only while the broader one stays."""
    links = list(candidates)
    while True:
        size = len(links)
        links = _drop_cheapest_first(links, masks, loss)
        if len(links) == size:
            links = _drop_covered(links, masks)
        if len(links) == size:
            return links


def _drop_cheapest_first(start: list[Link], masks: Masks, loss: Loss) -> list[Link]:
    """One round, in which every link that is not covered may be dropped."""
    links, current_loss = start, loss(start)
    costs = {
        link: loss(_without(links, link)) - current_loss
        for link in links
        if not _is_covered(link, links, masks)
    }
    queue = [(cost, start.index(link)) for link, cost in costs.items() if cost < np.inf]
    heapq.heapify(queue)
    while queue:
        # Costs go stale as links leave, so the cheapest is measured again before it goes.
        _, index = heapq.heappop(queue)
        remaining = _without(links, start[index])
        cost = loss(remaining) - current_loss
        if cost == np.inf:
            continue
        if queue and cost > queue[0][0]:
            heapq.heappush(queue, (cost, index))
            continue
        links = remaining
        current_loss += cost
        # A link that has just lost its cover has no cost yet, so it is measured next.
        for link in links:
            if link not in costs and not _is_covered(link, links, masks):
                costs[link] = -np.inf
                heapq.heappush(queue, (-np.inf, start.index(link)))
    return links


def _drop_covered(links: list[Link], masks: Masks) -> list[Link]:
    """The narrowest go first."""
    for link in sorted(links, key=lambda link: masks[link[1]].sum() if link[1] else 0):
        if _is_covered(link, links, masks):
            links = _without(links, link)
    return links


def _is_covered(link: Link, links: list[Link], masks: Masks) -> bool:
    """Whether the head's other links allow every key that this one does."""
    head, relation = link
    others = [masks[other] for other in _relations_of(head, _without(links, link))]
    if relation is None or not others:
        return False
    return not (masks[relation] & ~np.any(others, axis=0)).any()


def _without(links: list[Link], dropped: Link) -> list[Link]:
    return [link for link in links if link != dropped]


def _relations_of(head: str, links: Sequence[Link]) -> list[Relation]:
    return [relation or EVERYTHING for name, relation in links if name == head]


def _link_table(suite: Suite, candidates: list[Link], kept: list[Link]) -> pd.DataFrame:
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
def _keep_only(model: Transformer, links: Sequence[Link], even: bool = False) -> Iterator[None]:
    kept = {head: _relations_of(head, links) for head in heads(model)}
    mlps = [name for name in components(model) if name not in kept and (name, None) not in links]
    with ExitStack() as stack:
        stack.enter_context(keep_links(model, kept, even))
        if mlps:
            stack.enter_context(ablate(model, mlps))
        yield


def _controls(
    model: Transformer,
    batch: Batch,
    links: list[Link],
    candidates: list[Link],
    controls: int,
    seed: int,
) -> Tables:
    rng = stream(seed, "random circuits")
    shuffler = torch_stream(seed, "scrambling")
    draws = [rng.permutation(len(candidates))[: len(links)] for _ in range(controls)]
    return {
        "random": pd.concat(_score(model, batch, [candidates[i] for i in draw]) for draw in draws),
        "scrambled": pd.concat(_score(_scrambled(model, shuffler), batch, links) for _ in draws),
    }


def _circuit_scores(model: Transformer, batch: Batch, links: list[Link], mode: str) -> Tables:
    return {
        "model": evaluate(model, batch, mode),
        "circuit": _score(model, batch, links, mode),
        "even": _score(model, batch, links, mode, even=True),
    }


def _score(
    model: Transformer, batch: Batch, links: list[Link], mode: str = "teacher", even: bool = False
) -> pd.DataFrame:
    with _keep_only(model, links, even):
        return evaluate(model, batch, mode)


def _summary(tables: Tables, seed: int) -> pd.DataFrame:
    table = pd.concat(tables, names=["condition"]).reset_index("condition")
    metrics = [*_accuracies(table), "exact"]
    # The controls are pooled, and all are made from the one model.
    table = table.drop(columns="intervention").assign(model=tables["model"]["model"].iloc[0])
    summary = summarize(table, "condition", metrics, seed=seed)
    whole = tables["model"][metrics].mean().replace(0, np.nan)
    return summary.assign(faithfulness=summary["mean"] / summary["metric"].map(whole))


def _check_beats_random(scores: pd.DataFrame) -> None:
    by_condition = scores.query("metric != 'exact'").set_index(["condition", "metric"])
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
    copied = model.copy()
    for block in copied.blocks:
        readers = [block.attn.W_Q, block.attn.W_K]
        if model.cfg.label_gaps:
            readers.append(block.attn.W_gap)
        for weight in readers:
            weight.copy_(weight[:, torch.randperm(model.cfg.d_model, generator=rng)])
    return copied
