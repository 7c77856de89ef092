"""The shipped models on hard lists. The search here shares no move and no goal with training's."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Int

import interp
from experiments.beyond.lengths import a_sequence_per_row
from experiments.measurements import Arguments, measurement
from experiments.presenting import pick
from interp.evaluation.answers import decode_answers
from interp.runs.folders import find_run
from interp.runs.records import read_record
from interp.seeds import stream

LENGTH = 8
SEARCHED, RANDOM, WIDE_GAP = "8 items, searched", "8 items, random", "one wide gap"
LONGER, ONE_ITEM, TWO_ITEMS = "26 to 50 items, random", "every list of 1 item", "2 items, random"
# How many lists of each kind, over all tasks. Those of one item are all tried, so need no number.
_SMALL_SAMPLES = {RANDOM: 6_000, SEARCHED: 240}
_LARGE_SAMPLES = {RANDOM: 6_000, SEARCHED: 1_200, WIDE_GAP: 12_000, LONGER: 6_000}
_LARGE_SAMPLES |= {ONE_ITEM: 0, TWO_ITEMS: 1_000_000}
# Only these are right often enough to need large samples.
CLOSE_TO_EXACT = ("six-task-exact", "six-task-robust")
OTHERS = (
    "six-task",
    "six-task-paper",
    "sort",
    "six-task-long",
    "six-task-250",
    "six-task-10x",
    "six-task-prenorm",
    "six-select",
)
Lists = Int[np.ndarray, "list item column"]  # the features, then the label


def _subjects() -> dict[str, Arguments]:
    sizes = dict.fromkeys(CLOSE_TO_EXACT, _LARGE_SAMPLES) | dict.fromkeys(OTHERS, _SMALL_SAMPLES)
    return {name: {"model": interp.load(name), "sizes": sizes[name]} for name in sizes}


@measurement("stress", _subjects)
def wrong_answers(
    model: interp.Transformer,
    sizes: Mapping[str, int],
    seed: int = 0,
    tasks: list[str] | None = None,
    length: int = LENGTH,
    rounds: int = 150,
) -> pd.DataFrame:
    """For each kind of list and each task: how many `lists`, and how many answers are `wrong`.

    `sizes` has the number of lists of each kind, over all tasks. `tasks` are those to search in.
    """
    suite, batches = model.suite, {}
    for kind, size in sizes.items():
        n = math.ceil(size / len(suite.tasks))
        if kind == SEARCHED:
            first, *others = (
                second_search(model, task, n, seed, length, rounds)
                for task in tasks or suite.task_names
            )
            batches[kind] = sum(others, first)
        elif kind == WIDE_GAP:
            batches[kind] = with_one_wide_gap(suite, n, seed)
        elif kind == ONE_ITEM:
            pairs = itertools.product(range(suite.vocab.n_items), range(suite.n_labels))
            every = np.array(list(pairs))
            batches[kind] = suite.batch(every[:, :1], every[:, 1:])
        else:
            lengths = {RANDOM: (length, length), LONGER: (26, 50), TWO_ITEMS: (2, 2)}[kind]
            batches[kind] = a_sequence_per_row(suite, n, lengths, seed)
    scores = {kind: interp.evaluate(model, batch, "free") for kind, batch in batches.items()}
    lines = pd.concat(scores, names=["kind"]).assign(wrong=lambda table: ~table["exact"])
    groups = lines.groupby(["kind", "task"], sort=False)["wrong"]
    return groups.agg(lists="size", wrong="sum").reset_index()


def stored_for(runs: interp.Runs) -> pd.DataFrame:
    """The stored lines on those shipped models that are among `runs`, with a column `model`."""
    weights = {record["weights_sha256"] for record in runs.records.values()}
    table = wrong_answers.table().rename_axis("model").reset_index()
    names = table["model"].unique()
    present = [name for name in names if read_record(find_run(name))["weights_sha256"] in weights]
    return pick(table, model=present)


def with_one_wide_gap(suite: interp.Suite, n: int, seed: int) -> interp.Batch:
    """Lists of 2 to 25 items, with consecutive labels but for one gap of over half the pool."""
    rng, items, labels = stream(seed, "wide gaps"), [], []
    for length in rng.integers(2, 26, n):
        gap = rng.integers(suite.n_labels // 2, suite.n_labels - length + 1)
        first = rng.integers(suite.n_labels - length - gap + 1)
        places = np.arange(length)
        labels.append(first + places + gap * (places >= rng.integers(1, length)))
        items.append(rng.choice(suite.vocab.n_items, length, replace=False))
    return suite.batch(items, labels)


def second_search(
    model: interp.Transformer, task: str, n: int, seed: int, length: int, rounds: int
) -> interp.Batch:
    """Climb toward the least `log_prob`. A list stays as it is once it is wrong."""
    suite, rng = model.suite, stream(seed, f"second search {task}")
    inputs = suite.sample(n, length, seed=seed, task=task, purpose=f"second search {task}").meta
    columns = inputs.query("role == 'input'")[[*suite.feature_names, "label"]]
    lists = columns.to_numpy(int).reshape(n, length, -1)

    def as_batch(lists: Lists) -> interp.Batch:
        return suite.batch(lists[..., :-1], lists[..., -1], task)

    def score(lists: Lists) -> np.ndarray:
        batch = as_batch(lists)
        scores = interp.evaluate(model, batch)
        selects = suite.tasks[batch.task[0]].selects
        log_probs = _log_probs_with_eos(model, batch) if selects else scores["log_prob"]
        return np.where(scores["exact"], log_probs, -np.inf)

    scores = score(lists)
    for _ in range(rounds):
        if not (climbing := np.flatnonzero(scores > -np.inf)).size:
            break
        tried = np.stack([_moved(suite, one, rng) for one in lists[climbing]])
        new_scores = score(tried)
        is_kept = new_scores <= scores[climbing]
        lists[climbing[is_kept]], scores[climbing[is_kept]] = tried[is_kept], new_scores[is_kept]
    return as_batch(lists)


def _log_probs_with_eos(model: interp.Transformer, batch: interp.Batch) -> np.ndarray:
    """Of each whole answer. `log_prob` would miss a weak stop, and an empty answer has none."""
    totals = np.zeros(len(batch))
    for answers in decode_answers(model, batch, "teacher"):
        by_token = model.suite.vocab.log_probs(answers.logits, answers.targets).sum(-1)
        np.add.at(totals, answers.rows[answers.owner.numpy()], by_token.numpy())
    return totals


def _moved(
    suite: interp.Suite, old: Int[np.ndarray, "item column"], rng: np.random.Generator
) -> Int[np.ndarray, "item column"]:
    """Draws moves until one gives another list that the suite allows."""
    while True:
        new, feature = old.copy(), rng.integers(len(suite.features))
        first, second = pair = rng.choice(len(old), 2, replace=False)
        between, shift = np.arange(min(pair), max(pair) + 1), rng.integers(-12, 13)
        match rng.integers(6):
            case 0:  # another item
                new[first, :-1] = rng.integers(suite.vocab.feature_sizes)
            case 1:  # two items change places
                new[pair, :-1] = old[pair[::-1], :-1]
            case 2:  # two items share a value
                new[first, feature] = old[second, feature]
            case 3:  # a run of labels moves
                new[between, -1] += shift
            case 4:  # a gap widens or narrows
                new[slice(first + 1) if first < second else slice(first, None), -1] += shift
            case _:  # a run of labels closes up
                new[between, -1] = old[first, -1] + between - first
        labels = [-1, *new[:, -1], suite.n_labels]
        is_allowed = (np.diff(labels) > 0).all() and len({*map(bytes, new[:, :-1])}) == len(new)
        if is_allowed and (new != old).any():
            return new
