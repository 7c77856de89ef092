"""Training batches. Each depends on the seed and the step alone, so a run can resume anywhere."""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from interp import Batch, Suite, Transformer
from interp.analyses.failures import least_margins
from interp.errors import InputError
from interp.seeds import stream
from interp.tasks.held_out import held_out_mask
from interp.tasks.rules import answer_order
from interp.tasks.sampling import draw_batch
from interp.tasks.sequences import Sequences, joined
from interp.tasks.vocabulary import NA
from training.config import Config
from training.recipes import Recipe

Batches = Callable[[int], Batch]
ItemWeights = Float[np.ndarray, "sequence item_pool"]
LabelWeights = Float[np.ndarray, "sequence label_pool"]

# The largest standard deviation of the log-frequencies of a feature's values.
_MOST_SKEW = 3.0
# The smallest Dirichlet concentration of the gaps between labels. At 1 they are as in any sample.
_LEAST_EVENNESS = 0.1
_CANDIDATES_A_ROW = 3


def training_batches(config: Config, suite: Suite) -> Batches:
    return (_fixed_dataset if config.recipe.dataset_size else _fresh_sequences)(config, suite)


def with_hard_rows(
    model: Transformer, candidates: Batch, recipe: Recipe, rng: np.random.Generator
) -> Batch:
    """Hard example mining: the candidates nearest to a mistake, and others at random."""
    hardest_first = least_margins(model, candidates).argsort(kind="stable")
    hard, others = np.split(hardest_first, [round(recipe.hard_fraction * recipe.batch_size)])
    drawn = rng.choice(others, recipe.batch_size - len(hard), replace=False)
    return candidates[np.sort(np.concatenate([hard, drawn]))]


def _fresh_sequences(config: Config, suite: Suite) -> Batches:
    recipe = config.recipe
    rows = np.arange(recipe.batch_size * (_CANDIDATES_A_ROW if recipe.hard_fraction else 1))
    n_lengths = min(recipe.lengths_per_batch or len(rows), len(rows))

    def batch(step: int) -> Batch:
        rng = stream(config.seed, "training", step)
        lengths = _draw_lengths(recipe, n_lengths, rng)[rows * n_lengths // len(rows)]
        return fresh_lists(recipe, suite, lengths, rng)

    return batch


def fresh_lists(
    recipe: Recipe, suite: Suite, lengths: Int[np.ndarray, " row"], rng: np.random.Generator
) -> Batch:
    rows = np.arange(len(lengths))
    # Tasks take turns, from a random start, so that each length has some of each.
    tasks = (rows + rng.integers(len(suite.tasks))) % len(suite.tasks)
    item_weights, label_weights = _log_weights(recipe, suite, lengths, rng)
    left_out = held_out_mask(suite)[tasks] if suite.held_out else None
    sequences = suite.draw(rng, lengths, item_weights, label_weights, left_out=left_out)
    if recipe.excerpt_fraction:
        is_excerpt = rng.random(len(rows)) < recipe.excerpt_fraction
        sequences = joined([sequences, _excerpts(suite, lengths, tasks, left_out, rng)])
        sequences = sequences[rows + is_excerpt * len(rows)]
    return Batch(suite, sequences, rows, tasks)


def _excerpts(
    suite: Suite,
    lengths: Int[np.ndarray, " row"],
    tasks: Int[np.ndarray, " row"],
    left_out: Bool[np.ndarray, "row item_pool"] | None,
    rng: np.random.Generator,
) -> Sequences:
    """Short sequences in which most steps are as close a call as in a long one."""
    long_lengths = rng.integers(lengths, suite.max_length + 1)
    long = suite.draw(rng, long_lengths, left_out=left_out)
    answers = answer_order(suite, long.items.astype(int), long_lengths, tasks)

    items, labels = np.zeros((2, len(lengths), lengths.max()), dtype=int)
    for row, length in enumerate(lengths):
        answer = answers[row][answers[row] != NA]
        size = rng.integers(length // 2, length + 1)
        # A stretch may hang over either end, so that the first and last steps get their share.
        start = rng.integers(-size, len(answer) + 1)
        priority = rng.random(long_lengths[row])
        priority[answer[max(start, 0) : start + size]] = -1
        kept = np.sort(priority.argsort()[:length])
        items[row, :length], labels[row, :length] = long.items[row, kept], long.labels[row, kept]
    return Sequences(items, labels, lengths)


def _draw_lengths(
    recipe: Recipe, count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    low, high = recipe.lengths
    if not recipe.length_power:
        return rng.integers(low, high + 1, count)
    lengths = np.arange(low, high + 1)
    weights = (lengths / high) ** recipe.length_power
    return rng.choice(lengths, count, p=weights / weights.sum())


def _log_weights(
    recipe: Recipe,
    suite: Suite,
    lengths: Int[np.ndarray, " sequence"],
    rng: np.random.Generator,
) -> tuple[ItemWeights | None, LabelWeights | None]:
    """How likely each item and each label is in each sequence. None is uniform."""
    items = labels = None
    if recipe.crowded_fraction:
        items, labels = _crowding(suite, lengths, recipe.crowded_fraction, rng)
    if recipe.clustered_fraction:
        is_clustered = rng.random((len(lengths), 1)) < recipe.clustered_fraction
        others = 0.0 if labels is None else labels
        labels = np.where(is_clustered, _clustered_labels(suite, lengths, rng), others)
    return items, labels


def _crowding(
    suite: Suite, lengths: Int[np.ndarray, " sequence"], fraction: float, rng: np.random.Generator
) -> tuple[ItemWeights, LabelWeights]:
    """Log-weights that give short sequences the large groups and close labels of long ones."""
    n, lengths = len(lengths), lengths[:, None]
    skewed, narrow = rng.random((2, n, 1)) < fraction

    items = np.zeros((n, suite.vocab.n_items))
    for values in suite.feature_values(np.arange(suite.vocab.n_items)).values():
        skew = np.where(skewed, rng.uniform(0, _MOST_SKEW, (n, 1)), 0.0)
        items += (skew * rng.standard_normal((n, values.max() + 1)))[:, values]

    # A window may hang over either end of the pool, so that the end labels get their share.
    width = rng.integers(lengths, 2 * lengths + 1).clip(max=suite.n_labels)
    start = rng.integers(-width // 2, suite.n_labels - width // 2).clip(0, suite.n_labels - width)
    place = np.arange(suite.n_labels) - start
    return items, np.where(narrow & ((place < 0) | (place >= width)), -np.inf, 0.0)


def _clustered_labels(
    suite: Suite, lengths: Int[np.ndarray, " sequence"], rng: np.random.Generator
) -> LabelWeights:
    """Log-weights that leave each sequence one choice of labels, with very uneven gaps.

    In a long sequence a group's next item can be far off, with a rival just behind it. A short one
    poses that problem only if its labels come in clusters.
    """
    weights = np.full((len(lengths), suite.n_labels), -np.inf)
    for row, length in enumerate(lengths):
        slack = rng.integers(suite.n_labels - length + 1)
        evenness = _LEAST_EVENNESS ** rng.random()
        gaps = 1 + rng.multinomial(slack, rng.dirichlet(np.full(length, evenness)))
        # They wrap around the pool, so that every label is as common as any other.
        weights[row, (rng.integers(suite.n_labels) + gaps.cumsum()) % suite.n_labels] = 0.0
    return weights


def _fixed_dataset(config: Config, suite: Suite) -> Batches:
    """The paper's: one dataset for all seeds, of which the training lengths are read in order."""
    recipe = config.recipe
    low, high = recipe.lengths
    longest = max(end for _, end in config.splits.values())
    rng = stream(0, "dataset")
    lengths = rng.integers(low, longest + 1, recipe.dataset_size)
    dataset = draw_batch(suite, rng, lengths, range(len(suite.tasks)))
    (trained_on,) = np.nonzero(dataset.lengths <= high)
    if len(trained_on) == 0:
        raise InputError("The dataset has no sequence of a training length. Raise dataset_size.")

    n_pairs, size = len(trained_on), recipe.batch_size

    def batch(step: int) -> Batch:
        if recipe.restart_epochs:  # so an epoch's last batch may be short
            first = step % math.ceil(n_pairs / size) * size
            pairs = np.arange(first, min(first + size, n_pairs))
        else:
            pairs = (step * size + np.arange(size)) % n_pairs
        rows = trained_on[pairs]
        return Batch(suite, dataset.sequences, dataset.sequence[rows], dataset.task[rows])

    return batch
