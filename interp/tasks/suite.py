"""A suite is what a model is asked to do. It makes batches: sampled, typed, given or paired."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Integer
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from interp import limits
from interp.errors import (
    InputError,
    check_choice,
    check_choices,
    check_ordered,
    check_type,
    is_collection,
)
from interp.seeds import stream
from interp.settings import Count, Settings
from interp.tasks import paper, sampling
from interp.tasks.batch import Batch, check_compatible
from interp.tasks.held_out import HELD_OUT_COLUMNS, held_out_mask, tasks_holding_out
from interp.tasks.pairs import Pairs, make_pairs
from interp.tasks.rules import Task, TaskNames, check_fits_features, check_ignore_input_order
from interp.tasks.sequences import Length, Sequences, length_range, padded, sequences_from_arrays
from interp.tasks.text import parse_sequences
from interp.tasks.vocabulary import RESERVED_NAMES, Feature, Vocabulary, check_names, fold

SPLITS = ("seen", "held_out", "shared")

_PAPER_FEATURES = {feature.name for feature in paper.FEATURES}
_PAPER_TASKS = {task.name: task for task in paper.TASKS}


class Suite(Settings):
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

    features: tuple[Feature, ...] = Field(default=paper.FEATURES, min_length=1)
    tasks: tuple[Task, ...] = Field(default=paper.TASKS, min_length=1)
    n_labels: Count = Field(default=50, le=limits.LABELS)
    task_tokens: bool = True
    # A model sets this from its encoding: the position baselines label items by input index.
    labels: Literal["random", "shuffled", "index", "none"] = "random"
    repeats: bool = False
    held_out: tuple[str, ...] = ()

    @property
    def feature_names(self) -> list[str]:
        """The features' names, in order."""
        return [feature.name for feature in self.features]

    @property
    def task_names(self) -> list[str]:
        """The tasks' names, in the order of their tokens."""
        return [task.name for task in self.tasks]

    @property
    def selects(self) -> bool:
        """Whether any task's answer can be anything but a rearrangement of its input."""
        return any(task.selects for task in self.tasks)

    @property
    def max_length(self) -> int:
        """The most items in a sequence: each needs a label, and without repeats its own item."""
        if self.repeats:
            return self.n_labels
        n_not_held_out = (~held_out_mask(self)).sum(axis=1)
        return min(self.n_labels, int(n_not_held_out.min()))

    @cached_property
    def vocab(self) -> Vocabulary:
        """The token ids, and the fields and units that they stand for."""
        n_labels = None if self.labels == "none" else self.n_labels
        return Vocabulary(self.features, self.task_names if self.task_tokens else (), n_labels)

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
            even_lengths: Cycle through the lengths instead of drawing them.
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
        low, high = length_range(self, length)
        check_choice("split", split, SPLITS)
        tasks = task_indices(self, task)
        if split == "held_out":
            tasks = tasks_holding_out(self, tasks, must_all=task is not None)
        self.vocab.check_batch_size(n * len(tasks), high)

        rng = stream(seed, purpose)
        if even_lengths:
            lengths = sampling.cycled_lengths(n, low, high)
        else:
            lengths = rng.integers(low, high + 1, n)
        span = str(low) if low == high else f"{low}-{high}"
        kind = "" if split == "seen" else f"{split.replace('_', '-')} "
        origin = f"{n} {kind}sequences of length {span}, seed {seed}"
        return sampling.draw_batch(self, rng, lengths, tasks, split, origin)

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
        tasks = task_indices(self, names)
        if isinstance(names, list) and len(tasks) < len(names):
            raise InputError(
                "Every sequence goes under every task that is named, so name each once. "
                "Then select rows by batch.rows."
            )
        sequences = sequences_from_arrays(self, items, labels, len(tasks))
        return self._under_tasks(sequences, [tasks] * len(sequences), "given")

    def parse(self, sequences: str | Iterable[str], *, task: TaskNames = None) -> Batch:
        """A batch of typed sequences, such as "red circle solid, blue square dotted".

        Args:
            sequences: One text or several, such as the lines of a file. Blank ones are skipped.
                Letter case, spacing and word order are free. A number in an item is its label.
                Without numbers the labels ascend, spread evenly. A text may start with its own
                task, as in "reverse: red circle solid, ...".
            task: The task, or tasks, that the other sequences go under. By default, all.

        Returns:
            A row for each sequence under each task.

        Raises:
            InputError: For an unknown word, an item that lacks a feature, or a sequence that the
                suite could not hold. It says which sequence, counting from 1.
        """
        check_type(sequences, Iterable, "a text or a list of texts, such as a file's lines")
        check_ordered("sequences", sequences)
        texts = [sequences] if isinstance(sequences, str) else list(sequences)
        asked = None if task is None else task_indices(self, task)
        parsed, tasks = zip(*parse_sequences(self, texts, asked), strict=True)
        return self._under_tasks(padded(self, parsed, max(map(len, tasks))), tasks, "typed")

    def pairs(self, batch: Batch, change: str, *, seed: int = 0, to: str | None = None) -> Pairs:
        """`batch`, and an aligned copy in which each row differs in one thing.

        They are the clean and the corrupted prompts of activation patching. A change never turns
        an item that is trained on into a held-out one.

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
        check_compatible(batch, self)
        check_choice("change", change, ["task", *self.feature_names, "label"])
        if to is None:
            return make_pairs(batch, change, seed, None)
        if change != "task":
            raise InputError(f"`to` names a task, so it cannot go with change={change!r}.")
        (new_task,) = task_indices(self, to)
        return make_pairs(batch, change, seed, new_task)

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
        return sampling.draw(self, rng, lengths, item_log_weights, label_log_weights, left_out)

    def split_logits(
        self, logits: Float[Tensor, "*shape d_out"]
    ) -> dict[str, Float[Tensor, "*shape _"]]:
        """Split logits into their fields, each of which has a softmax of its own.

        Args:
            logits: From a model of this suite, of any shape.

        Returns:
            The logits of each feature, of "label", and of "kind" (each task, EOS, item).

        Raises:
            InputError: For logits of another width.
        """
        return self.vocab.split(logits)

    def best_tokens(self, logits: Float[Tensor, "*shape d_out"]) -> Int[Tensor, "*shape"]:
        """The likeliest tokens. A plain argmax is no token id, as the logits hold several fields.

        Args:
            logits: From a model of this suite, of any shape.

        Returns:
            Token ids, in that shape without its last axis.
        """
        return self.vocab.encode(self.vocab.best_values(logits))

    def kl_divergence(
        self, logits: Float[Tensor, "*shape d_out"], reference: Float[Tensor, "*same d_out"]
    ) -> Float[Tensor, "*shape"]:
        """KL(reference || logits) in nats, summed over the fields. Gradients flow through it.

        Every field counts at every position, so select with `batch.mask("predicting")`.

        Args:
            logits: From a model of this suite, usually under an intervention.
            reference: The logits to compare with, in the same shape.

        Returns:
            A value for each position.

        Raises:
            InputError: For logits of another width, or of two shapes.
        """
        return self.vocab.kl_divergence(logits, reference)

    def feature_values(self, items: Integer[np.ndarray, "*shape"]) -> dict[str, np.ndarray]:
        """Look up items' features.

        Args:
            items: Their numbers in the pool, as in the column `item`.

        Returns:
            For each feature, the number of each item's value.
        """
        values = np.unravel_index(items, self.vocab.feature_sizes)
        return dict(zip(self.feature_names, values, strict=True))

    def _under_tasks(self, sequences: Sequences, tasks: Sequence[list[int]], how: str) -> Batch:
        """Each sequence under each of its own tasks, with a sequence's rows together."""
        sequence = np.repeat(np.arange(len(sequences)), [len(own) for own in tasks])
        origin = f"{len(sequences)} {how} sequences"
        return Batch(self, sequences, sequence, np.concatenate(tasks), origin)

    @field_validator("held_out", mode="before")
    @classmethod
    def _one_or_several(cls, held_out: Any) -> Any:
        descriptions = held_out if isinstance(held_out, list | tuple) else [held_out]
        if not all(isinstance(description, str) for description in descriptions):
            raise InputError('Describe items in words, as in ["red circle", "sort_shape: blue"].')
        return descriptions

    @field_validator("tasks", mode="before")
    @classmethod
    def _look_up_names(cls, tasks: Any) -> Any:
        tasks = tasks if isinstance(tasks, list | tuple) else [tasks]
        for task in tasks:
            if isinstance(task, str):
                check_choice("task", task, _PAPER_TASKS)
            if callable(task):
                raise InputError("A function becomes a task with @interp.register_task.")
        return [_PAPER_TASKS[task] if isinstance(task, str) else task for task in tasks]

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_names()
        if "tasks" not in self.model_fields_set and _PAPER_FEATURES - {*self.feature_names}:
            raise InputError("The default tasks sort by the paper's features. Pass tasks= too.")
        for task in self.tasks:
            check_fits_features(task, {feature.name: feature.values for feature in self.features})
        if len(self.tasks) > 1 and not self.task_tokens:
            raise InputError("Without task tokens a suite holds one task. Set task_tokens=True.")
        pool = math.prod(len(feature.values) for feature in self.features)
        limits.check_size("The item pool", pool, limits.ITEM_POOL, "Use fewer feature values.")
        if self.held_out:
            held_out_mask(self)  # which refuses a description that it cannot read
        if self.labels == "shuffled":
            check_ignore_input_order(self)
        return self

    def _check_names(self) -> None:
        check_names("feature", self.feature_names)
        check_names("task", self.task_names)
        for name in map(fold, self.task_names):
            if name in ("eos", "pad", "item", "all"):
                raise InputError(f"Rename task {name!r}: tokens and results use that name.")
        reserved = RESERVED_NAMES.union(HELD_OUT_COLUMNS) if self.held_out else RESERVED_NAMES
        if self.selects:
            reserved |= {"kept", "last_rank"}
        for name in self.feature_names:
            if name in reserved or name.startswith("next_"):
                raise InputError(f"Rename feature {name!r}: results use that name for a column.")


def task_indices(suite: Suite, task: TaskNames) -> list[int]:
    """The number of each named task in `suite.tasks`, or of every task for None."""
    if isinstance(task, str | list | tuple):
        asked = {task} if isinstance(task, str) else set(task)
        missing = (asked & _PAPER_TASKS.keys()) - set(suite.task_names)
        if missing:
            raise InputError(
                f"Task {min(missing)!r} is not in this suite, so its models were not trained "
                f"on it. Choose from: {', '.join(suite.task_names)}."
            )
    names = check_choices("task", suite.task_names if task is None else task, suite.task_names)
    return [suite.task_names.index(name) for name in names]
