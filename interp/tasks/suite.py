"""A suite is what a model is asked to do. It makes batches: sampled, typed, given or paired."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from interp import limits
from interp.errors import InputError, check_choice, check_ordered, check_type, is_collection
from interp.seeds import stream
from interp.tasks import text
from interp.tasks.arrays import sequences_from_arrays
from interp.tasks.batch import Batch
from interp.tasks.definition import SuiteDefinition, TaskNames
from interp.tasks.pairs import Pairs, make_pairs
from interp.tasks.sequences import (
    Sequences,
    ascending,
    draw_distinct,
    draw_with_repeats,
    joined,
    lengths_in_turn,
    with_one_of,
)

Length = int | tuple[int, int]
SPLITS = ("seen", "held_out", "shared")


class Suite(SuiteDefinition):
    """Items, tasks and labels. The defaults are the paper's.

    Attributes:
        features: What every item has one value of. The pool holds every combination.
        tasks: `Task`s, or names of the paper's six.
        n_labels: The size of the pool of labels, and so the greatest length.
        task_tokens: Start the prompt and the answer with the task's token. Several tasks need it.
        labels: "random" draws distinct labels and puts them in ascending order. "shuffled" leaves
            them in random order, so that they name the items and say nothing of their order.
            "index" is an item's position, and under "none" items carry nothing. A model's encoding
            sets those two.
        repeats: Draw items with replacement. Equal items keep their input order in the answer.
        held_out: Items that training never shows, by some of their values: "red circle" under
            every task, or "sort_shape: blue" under one.

    Raises:
        InputError: For a name that is unknown or taken, or for shuffled labels with a task whose
            answer depends on the order of the input. With `repeats`, every task's does.

    Examples:
        >>> from interp import Task
        >>> suite = Suite(tasks=["copy", Task(name="by_texture", keys=["texture"])])
        >>> suite.sample(3, length=5, seed=0).tokens.shape
        torch.Size([6, 14])
    """

    def sample(
        self,
        n: int,
        length: Length,
        *,
        seed: int = 0,
        task: TaskNames = None,
        even_lengths: bool = False,
        purpose: str = "sample",
        split: str = "seen",
    ) -> Batch:
        """Random sequences, each under every task.

        Args:
            n: How many sequences each task gets.
            length: One length, or an inclusive range.
            seed: The same seed gives the same batch.
            task: Only this task, or these.
            even_lengths: Let the lengths take turns instead of being drawn.
            purpose: Samples for different purposes share no draws, whatever their seeds.
            split: In a suite with `held_out`, "seen" draws what each task is trained on.
                "held_out" puts a held-out item at a random place among items of the whole pool,
                for the tasks that have any. In both, tasks share sequences only if they hold out
                the same items. "shared" draws only items that none of the tasks holds out, so all
                share every sequence.

        Returns:
            A batch of `n` rows a task.

        Raises:
            InputError: For an unknown task or split, a length that the pools are too small for, or
                the split "held_out" where nothing is held out.

        Examples:
            >>> suite = Suite(held_out=["reverse: red circle"])
            >>> suite.sample(2, length=5, split="held_out")
            Batch(2 rows of 2 held-out sequences of length 5, seed 0; reverse)
        """
        n = limits.check_whole("The number of sequences", n)
        low, high = self.length_range(length)
        check_choice("split", split, SPLITS)
        tasks = self._tasks_holding_out(task) if split == "held_out" else self.task_indices(task)
        self.check_batch_size(n * len(tasks), high)

        rng = stream(seed, purpose)
        lengths = lengths_in_turn(n, low, high) if even_lengths else rng.integers(low, high + 1, n)
        span = str(low) if low == high else f"{low}-{high}"
        kind = "" if split == "seen" else f"{split.replace('_', '-')} "
        origin = f"{n} {kind}sequences of length {span}, seed {seed}"
        return self.draw_batch(rng, lengths, tasks, split, origin)

    def batch(self, items: Any, labels: Any = None, task: TaskNames = None) -> Batch:
        """A batch of your own sequences, from arrays, tensors or lists. They are copied.

        Args:
            items: [sequence, item] numbers in the pool, as in `batch.meta["item"]`, or [sequence,
                item, feature] numbers of values. In a list, sequences may differ in length. A flat
                list is one sequence. Held-out items are allowed.
            labels: [sequence, item]: distinct in a sequence, and ascending unless the suite
                shuffles them. By default they ascend, spread evenly over the pool.
            task: The task, or tasks, that every sequence goes under. By default, all.

        Returns:
            A row for each sequence under each task, with a sequence's rows together.

        Raises:
            InputError: For a number out of range, a shape that does not fit, or a sequence that
                the suite could not hold: one too long, or with a repeat or disordered labels.

        Examples:
            >>> batch = Suite().batch([[7, 3, 90], [4, 1]], task="sort_shape")
            >>> batch.meta.query("role == 'output'")["item"].tolist()
            [3, 7, 90, 1, 4]
        """
        names = list(task) if task is not None and is_collection(task) else task
        tasks = self.task_indices(names)
        if isinstance(names, list) and len(tasks) < len(names):
            raise InputError(
                "Every sequence goes under every task that is named, so name each once. "
                "Then select rows by batch.rows."
            )
        sequences = sequences_from_arrays(self, items, labels, len(tasks))
        return Batch.crossed(self, sequences, tasks, f"{len(sequences)} given sequences")

    def parse(self, sequences: str | Sequence[str], *, task: TaskNames = None) -> Batch:
        """A batch of typed sequences, such as "red circle solid, blue square dotted".

        Args:
            sequences: One text or several. Letter case, spacing and word order are free. A number
                in an item is its label. Without numbers the labels ascend, spread evenly. A text
                may start with its own task, as in "reverse: red circle solid, ...".
            task: The task, or tasks, that the other sequences go under. By default, all.

        Returns:
            A row for each sequence under each task.

        Raises:
            InputError: For an unknown word, an item that lacks a feature, or a sequence that the
                suite could not hold.
        """
        check_ordered("sequences", sequences)
        texts = [sequences] if isinstance(sequences, str) else list(sequences)
        return text.parse_batch(self, texts, task)

    def pairs(self, batch: Batch, change: str, *, seed: int = 0, to: str | None = None) -> Pairs:
        """`batch`, and an aligned copy in which each row differs in one thing.

        A change never turns an item that is trained on into a held-out one.

        Args:
            batch: The base of the pairs.
            change: "task", a feature's name (one value of one item), or "label" (one label, moved
                so that ascending labels still ascend).
            seed: Decides what changes.
            to: The task to change to. By default, a random other one.

        Returns:
            The pairs, with the changed rows as their `source`.

        Raises:
            InputError: If some row allows no such change.
        """
        check_type(batch, Batch, "a batch from model.suite.sample")
        batch.check_for(self)
        return make_pairs(batch, change, seed, to)

    def draw(
        self,
        rng: np.random.Generator,
        lengths: Int[np.ndarray, " sequence"],
        item_log_weights: Float[np.ndarray, "sequence item_pool"] | None = None,
        label_log_weights: Float[np.ndarray, "sequence label_pool"] | None = None,
        *,
        left_out: Bool[np.ndarray, "*sequences item_pool"] | None = None,
    ) -> Sequences:
        """Items and labels for sequences of these lengths, before any task is applied.

        Args:
            rng: The source of every draw.
            lengths: One for each sequence.
            item_log_weights: How likely each item is in each sequence. By default, all alike.
            label_log_weights: The same for labels.
            left_out: Items that are not drawn, for all sequences or for each. By default, those
                that any task holds out.

        Returns:
            The sequences.

        Raises:
            InputError: If too few items are left for a length.
        """
        if left_out is None:
            left_out = np.asarray(self.held_out_items.items.any(axis=0))
        if left_out.any():
            self._check_enough_left(left_out, lengths)
            given = 0 if item_log_weights is None else item_log_weights
            weights = np.where(left_out, -np.inf, given)
            item_log_weights = np.broadcast_to(weights, (len(lengths), self.vocab.n_items))
        draw_items = draw_with_repeats if self.repeats else draw_distinct
        items = draw_items(rng, lengths, self.vocab.n_items, item_log_weights)
        if self.labels == "none":
            return Sequences(items, np.zeros_like(items), lengths)
        if self.labels == "index":
            indices = np.broadcast_to(np.arange(items.shape[1]), items.shape)
            return Sequences(items, indices, lengths)
        labels = draw_distinct(rng, lengths, self.n_labels, label_log_weights)
        if self.labels != "shuffled":
            labels = ascending(labels, lengths)
        return Sequences(items, labels, lengths)

    def draw_batch(
        self,
        rng: np.random.Generator,
        lengths: Int[np.ndarray, " sequence"],
        tasks: Sequence[int],
        split: str = "seen",
        origin: str = "custom sequences",
    ) -> Batch:
        """For the library: `sample`, with the lengths and the tasks' numbers given."""
        groups = [0] * len(tasks) if split == "shared" else self.held_out_items.groups(tasks)
        parts = []
        for group in range(max(groups) + 1):
            members = np.array(tasks)[np.array(groups) == group]
            held_out = self.held_out_items.items[members].any(axis=0)
            if split == "held_out":
                sequences = self.draw(rng, lengths, left_out=np.zeros_like(held_out))
                parts.append(with_one_of(rng, sequences, held_out.nonzero()[0], self.repeats))
            else:
                parts.append(self.draw(rng, lengths, left_out=held_out))
        sequence = np.arange(len(lengths))[:, None] + len(lengths) * np.array(groups)
        return Batch(self, joined(parts), sequence.ravel(), np.tile(tasks, len(lengths)), origin)

    def _tasks_holding_out(self, task: TaskNames) -> list[int]:
        asked = self.task_indices(task)
        holding = [index for index in asked if self.held_out_items.items[index].any()]
        if not self.held_out:
            raise InputError("This suite holds nothing out. Train on one with held_out=[...].")
        if task is not None and holding != asked:
            name = self.task_names[min(set(asked) - set(holding))]
            raise InputError(
                f"Task {name!r} holds nothing out, only: {'; '.join(self.held_out)}. "
                "Choose another task."
            )
        return holding

    def _check_enough_left(
        self, left_out: Bool[np.ndarray, "*sequences pool"], lengths: Int[np.ndarray, " sequence"]
    ) -> None:
        n_left = (~left_out).sum(axis=-1)
        if (n_left < (1 if self.repeats else lengths)).any():
            raise InputError(
                f"Between them these tasks hold out all but {n_left.min()} items, too few for a "
                f"length of {lengths.max()}. Choose fewer tasks, or shorter sequences."
            )
