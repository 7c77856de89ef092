"""Search for the lists that a model gets wrong, and shrink them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from rich.console import Console
from rich.progress import Progress

from interp.errors import InputError
from interp.evaluation.answers import decode_answers
from interp.evaluation.scores import evaluate
from interp.limits import check_whole
from interp.model.inputs import check_model
from interp.model.transformer import Transformer
from interp.seeds import stream
from interp.tasks import NA, Batch
from interp.tasks.held_out import held_out_mask
from interp.tasks.rules import TaskNames
from interp.tasks.sampling import mutate
from interp.tasks.sequences import Length, Sequences, joined, length_range
from interp.tasks.suite import task_indices

_LENGTH = 8
_SHRINK_EVERY = 15
Places = Int[np.ndarray, " item"]


@dataclass(frozen=True, eq=False, repr=False)
class Failures(Batch):
    """The batch that `find_failures` returns. It may be empty.

    Attributes:
        climbs: How many lists the search began with.
        broken: How many of them ended wrong. Several may shrink to one row.
    """

    climbs: int = field(kw_only=True)
    broken: int = field(kw_only=True)


def find_failures(
    model: Transformer,
    length: Length | None = None,
    task: TaskNames = None,
    seed: int = 0,
    *,
    climbs: int = 120,
    rounds: int = 150,
    shortest: int = 1,
    progress: bool = True,
) -> Failures:
    """Search for small lists that a model gets wrong.

    Each climb begins with a random list. In each round it changes one item or label, and keeps the
    change unless the answer's least margin, between a right logit and its best rival, rises. A list
    that is wrong loses items for as long as it stays so, and climbs on. Finding none is no proof.

    Args:
        model: The model, with whatever hooks and interventions are on.
        length: Of the lists that it begins with, or a range. By default 8, or the suite's longest.
        task: Only this task, or these. They take turns.
        seed: The same seed gives the same result.
        climbs: How many lists to begin with, over all tasks.
        rounds: How many changes to try on each. With 0 this shrinks a random sample's failures.
        shortest: Shrink no list below this length, such as the least that the model trained on.
        progress: Show a bar, in a terminal or a notebook.

    Returns:
        A batch of distinct rows, the shortest first, with the counts `climbs` and `broken`. Each is
        wrong under free decoding, and right without any one of its items unless it is `shortest`
        already. None has an item that its task holds out. It is empty if no climb ended wrong.

    Raises:
        InputError: For an unknown task, or a length that the suite cannot hold.

    Examples:
        >>> import interp
        >>> model = interp.constructed_model()
        >>> find_failures(model, task="reverse", climbs=4, rounds=10).broken
        0
        >>> with interp.ablate(model, "L1H1"):
        ...     find_failures(model, task="reverse", climbs=4, rounds=10).broken
        4
    """
    check_model(model)
    suite, rng = model.suite, stream(seed, "failures")
    climbs, rounds = check_whole("climbs", climbs), check_whole("rounds", rounds, 0)
    low, high = length_range(suite, min(_LENGTH, suite.max_length) if length is None else length)
    if check_whole("shortest", shortest) > low:
        raise InputError(f"shortest is {shortest}, but lists begin at {low} items. Raise length.")
    suite.vocab.check_batch_size(climbs, high)
    lengths, tasks = (
        rng.integers(low, high + 1, climbs),
        np.resize(task_indices(suite, task), climbs),
    )
    starts = suite.draw(rng, lengths, left_out=held_out_mask(suite)[tasks])
    lists = Batch(suite, starts, np.arange(climbs), tasks)

    console = Console(stderr=True)
    is_shown = progress and (console.is_terminal or console.is_jupyter)
    with Progress(console=console, transient=True, disable=not is_shown) as bar:
        tracked = bar.track(range(rounds), description="Searching")
        # A shrunk list that climbs on gets more wrong, and can then often lose another item.
        shrink = partial(_shrunk, model, shortest=shortest)
        lists = shrink(hill_climb(model, lists, tracked, rng, shrink, every=_SHRINK_EVERY))

    (broken,) = np.nonzero(_is_wrong(model, lists))
    keys = [lists.lengths[broken], lists.sequences.first_equal(broken), lists.task[broken]]
    _, sequence, tasks = np.unique(keys, axis=1)
    origin = f"failures from {len(broken)} of {climbs} climbs, seed {seed}"
    return Failures(
        suite, lists.sequences, sequence, tasks, origin, climbs=climbs, broken=len(broken)
    )


def hill_climb(
    model: Transformer,
    lists: Batch,
    rounds: Iterable[int],
    rng: np.random.Generator,
    revise: Callable[[Batch], Batch],
    every: int,
) -> Batch:
    """Mutate each row toward a lower margin, and `revise` them all every so many rounds.

    A change that leaves the margin as it was is kept, to cross plateaus.
    """
    rows, margins = np.arange(len(lists)), least_margins(model, lists)
    for done in rounds:
        if done and done % every == 0:
            lists = revise(lists)
            margins = least_margins(model, lists)
        tried = mutate(lists, rng)
        new_margins = least_margins(model, tried)
        both = joined([lists.sequences[lists.sequence], tried.sequences])
        chosen = np.where(new_margins <= margins, rows + len(rows), rows)
        lists = Batch(lists.suite, both[chosen], rows, lists.task)
        margins = np.minimum(margins, new_margins)
    return lists


def least_margins(model: Transformer, batch: Batch) -> Float[np.ndarray, " row"]:
    """Each row's least logit difference, right less best rival, under teacher forcing."""
    vocab, least = model.suite.vocab, np.full(len(batch), np.inf)
    for answers in decode_answers(model, batch, "teacher"):
        wanted, rows = vocab.decode(answers.targets), answers.rows[answers.owner.numpy()]
        for logits, values in zip(vocab.split(answers.logits).values(), wanted.T, strict=True):
            right = values.clamp(min=0)[:, None]
            rivals = logits.scatter(1, right, -torch.inf).amax(1)
            margins = (logits.gather(1, right)[:, 0] - rivals).masked_fill(values == NA, torch.inf)
            np.minimum.at(least, rows, margins.numpy())
    return least


def _is_wrong(model: Transformer, batch: Batch) -> Bool[np.ndarray, " row"]:
    return ~evaluate(model, batch, "free")["exact"].to_numpy()


def _shrunk(model: Transformer, lists: Batch, shortest: int) -> Batch:
    """Each wrong row, less all that it can lose. Runs of items go first, to spare long lists."""
    kept: dict[int, Places] = dict(enumerate(map(np.arange, lists.lengths)))
    rows = np.flatnonzero(_is_wrong(model, lists)).tolist()

    def longest_run(row: int) -> int:
        return min(len(kept[row]) // 2, len(kept[row]) - shortest)

    run = {row: longest_run(row) for row in rows}
    while trials := [(row, rest) for row in rows for rest in _without(kept[row], run[row])]:
        owners, places = zip(*trials, strict=True)
        is_wrong = _is_wrong(model, _parts(lists, np.array(owners), list(places)))
        shrunk = dict(trials[trial] for trial in np.flatnonzero(is_wrong))
        kept |= shrunk
        for row in rows:
            run[row] = min(run[row], longest_run(row)) if row in shrunk else run[row] // 2
    return _parts(lists, np.arange(len(lists)), list(kept.values()))


def _without(places: Places, run: int) -> list[Places]:
    starts = range(0, len(places), run) if run else ()
    return [np.delete(places, slice(start, start + run)) for start in starts]


def _parts(lists: Batch, rows: Int[np.ndarray, " row"], places: list[Places]) -> Batch:
    """These rows, each with only the items at its `places`."""
    whole = lists.sequences[lists.sequence[rows]]
    order = np.zeros_like(whole.items)
    for row, kept in enumerate(places):
        order[row, : len(kept)] = kept
    items = np.take_along_axis(whole.items, order, 1)
    is_by_place = lists.suite.labels == "index"
    labels = whole.labels if is_by_place else np.take_along_axis(whole.labels, order, 1)
    sequences = Sequences(items, labels, np.array([len(kept) for kept in places], dtype=int))
    return Batch(lists.suite, sequences, np.arange(len(rows)), lists.task[rows])
