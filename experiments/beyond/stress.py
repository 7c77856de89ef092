"""The shipped models on hard lists. The search here shares no move and no goal with training's."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Int

import interp
from experiments.beyond.lengths import a_sequence_per_row
from experiments.records import record_file, weights_of
from interp.files import write_csv
from interp.runs.folders import find_run
from interp.runs.records import read_record
from interp.seeds import stream

RECORD = record_file("stress")
LENGTH, ROUNDS = 8, 150
SEARCHED, RANDOM, WIDE_GAP = "8 items, searched", "8 items, random", "one wide gap"
# Only these are right often enough to need large samples.
CLOSE_TO_EXACT = ("six-task-exact", "six-task-robust")
OTHERS = ("six-task", "six-task-paper", "sort", "six-task-long", "six-task-250", "six-task-prenorm")
Lists = Int[np.ndarray, "list item column"]  # the features, then the label


def write_record(_: Path, seed: int = 0) -> None:
    tables = []
    for name in (*CLOSE_TO_EXACT, *OTHERS):
        weights = weights_of(read_record(find_run(name)))
        table = stress(interp.load(name), seed, is_thorough=name in CLOSE_TO_EXACT)
        tables.append(table.assign(model=name, weights=weights))
    write_csv(RECORD, pd.concat(tables, ignore_index=True))


def stress(model: interp.Transformer, seed: int, is_thorough: bool) -> pd.DataFrame:
    """For each kind of list and each task: how many `lists`, and how many answers are `wrong`."""
    suite, n_tasks = model.suite, len(model.suite.tasks)
    climbs = (1_200 if is_thorough else 240) // n_tasks
    searched = [second_search(model, task, climbs, seed) for task in suite.task_names]
    batches = {
        RANDOM: a_sequence_per_row(suite, 6_000 // n_tasks, (LENGTH, LENGTH), seed),
        SEARCHED: sum(searched[1:], searched[0]),
    }
    if is_thorough:
        every = np.array([*itertools.product(range(suite.vocab.n_items), range(suite.n_labels))])
        batches |= {
            WIDE_GAP: with_one_wide_gap(suite, 2_000, seed),
            "26 to 50 items, random": a_sequence_per_row(suite, 1_000, (26, 50), seed),
            "every list of 1 item": suite.batch(every[:, :1], every[:, 1:]),
            "2 items, random": a_sequence_per_row(suite, math.ceil(10**6 / n_tasks), (2, 2), seed),
        }
    scores = {kind: interp.evaluate(model, batch, "free") for kind, batch in batches.items()}
    lines = pd.concat(scores, names=["kind"]).assign(wrong=lambda table: ~table["exact"])
    groups = lines.groupby(["kind", "task"], sort=False)["wrong"]
    return groups.agg(lists="size", wrong="sum").reset_index()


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


def second_search(model: interp.Transformer, task: str, n: int, seed: int) -> interp.Batch:
    """Climb toward the least `log_prob`. A list stays as it is once it is wrong."""
    suite, rng = model.suite, stream(seed, f"second search {task}")
    inputs = suite.sample(n, LENGTH, seed=seed, task=task, purpose=f"second search {task}").meta
    columns = inputs.query("role == 'input'")[[*suite.feature_names, "label"]]
    lists = columns.to_numpy(int).reshape(n, LENGTH, -1)

    def as_batch(lists: Lists) -> interp.Batch:
        return suite.batch(lists[..., :-1], lists[..., -1], task)

    def score(lists: Lists) -> np.ndarray:
        scores = interp.evaluate(model, as_batch(lists))
        return np.where(scores["exact"], scores["log_prob"], -np.inf)

    scores = score(lists)
    for _ in range(ROUNDS):
        if not (climbing := np.flatnonzero(scores > -np.inf)).size:
            break
        tried = np.stack([_moved(suite, one, rng) for one in lists[climbing]])
        new_scores = score(tried)
        is_kept = new_scores <= scores[climbing]
        lists[climbing[is_kept]], scores[climbing[is_kept]] = tried[is_kept], new_scores[is_kept]
    return as_batch(lists)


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
