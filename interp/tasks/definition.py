"""What a suite is: its features, tasks and labels, and the sizes and answers that follow.

Batches and layouts are built on this. `Suite` adds the methods that make batches.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from operator import getitem
from typing import Any, Literal, Self, TypeVar

import numpy as np
from jaxtyping import Float, Int, Integer
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from interp import limits
from interp.digests import digest
from interp.errors import InputError, check_choice, check_choices
from interp.seeds import stream
from interp.settings import Count, Settings
from interp.tasks import paper
from interp.tasks.held_out import COLUMNS, HeldOut
from interp.tasks.rules import (
    POSITION,
    Feature,
    KeyFunction,
    Task,
    check_names,
    fold,
    written_words,
)
from interp.tasks.vocabulary import RESERVED_NAMES, Vocabulary

TaskNames = str | Iterable[str] | None
Size = TypeVar("Size", int, np.ndarray, Tensor)

_PAPER_FEATURES = {feature.name for feature in paper.FEATURES}
_PAPER_TASKS = {task.name: task for task in paper.TASKS}
_TRIAL_SEQUENCES, _TRIAL_LENGTH = 32, 50


class SuiteDefinition(Settings):
    features: tuple[Feature, ...] = Field(default=paper.FEATURES, min_length=1)
    tasks: tuple[Task, ...] = Field(default=paper.TASKS, min_length=1)
    n_labels: Count = Field(default=50, le=limits.LABELS)
    task_tokens: bool = True
    # A model sets this from its encoding: the position baselines label items by input index.
    labels: Literal["random", "shuffled", "index", "none"] = "random"
    repeats: bool = False
    held_out: tuple[str, ...] = ()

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
        for name in (task for task in tasks if isinstance(task, str)):
            check_choice("task", name, _PAPER_TASKS)
        if any(callable(task) for task in tasks):
            raise InputError("A function becomes a task with @interp.register_task.")
        return [_PAPER_TASKS[task] if isinstance(task, str) else task for task in tasks]

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_names("feature", self.feature_names)
        check_names("task", self.task_names)
        for name in {fold(name) for name in self.task_names} & {"eos", "pad", "item", "all"}:
            raise InputError(f"Rename task {name!r}: tokens and results use that name.")
        for name in self.feature_names:
            if name in RESERVED_NAMES or name.startswith("next_"):
                raise InputError(f"Rename feature {name!r}: results use that name for a column.")
        if "tasks" not in self.model_fields_set and _PAPER_FEATURES - {*self.feature_names}:
            raise InputError("The default tasks sort by the paper's features. Pass tasks= too.")
        for task in self.tasks:
            for key in task.keys or ():
                known = [*self.feature_names, POSITION]
                check_choice(f"sort key of {task.name!r}:", key.removeprefix("-"), known)
        if len(self.tasks) > 1 and not self.task_tokens:
            raise InputError("Without task tokens a suite holds one task. Set task_tokens=True.")
        pool = math.prod(len(feature.values) for feature in self.features)
        limits.check_size("The item pool", pool, limits.ITEM_POOL, "Use fewer feature values.")
        if self.held_out:
            self._check_held_out()
        if self.labels == "shuffled":
            self._check_needs_no_input_order()
        return self

    def _check_held_out(self) -> None:
        for name in set(COLUMNS) & set(self.feature_names):
            raise InputError(f"Rename feature {name!r}: batch.meta uses that name for a column.")
        _ = self.held_out_items  # which reads the descriptions

    def _check_needs_no_input_order(self) -> None:
        if self.repeats:
            raise InputError(
                "With repeats=True, equal items keep their input order under every task, and "
                "shuffled labels do not show that order. Drop repeats, or labels='shuffled'."
            )
        with_keys = [task for task in self.tasks if task.keys is not None]
        if names := [task.name for task in with_keys if not task.ranks_by(self.feature_names)]:
            raise _needs_input_order(names)
        # A function is tried now to refuse it early. `answer_order` checks every real answer too.
        rng, length = stream(0, "input order"), min(_TRIAL_LENGTH, self.max_length)
        rows = [
            rng.choice(self.vocab.n_items, length, replace=False) for _ in range(_TRIAL_SEQUENCES)
        ]
        items, lengths = np.stack(rows), np.full(len(rows), length)
        for index, task in enumerate(self.tasks):
            if task.function:
                self.answer_order(items, lengths, tasks=np.full(len(rows), index))

    @property
    def feature_names(self) -> list[str]:
        """The features' names, in order."""
        return [feature.name for feature in self.features]

    @property
    def task_names(self) -> list[str]:
        """The tasks' names, in the order of their tokens."""
        return [task.name for task in self.tasks]

    @property
    def max_length(self) -> int:
        """The most items in a sequence: each needs a label, and without repeats its own item."""
        if self.repeats:
            return self.n_labels
        return min(self.n_labels, self.held_out_items.fewest_left)

    @cached_property
    def held_out_items(self) -> HeldOut:
        """For the library: `held_out`, as a table of tasks and items."""
        return HeldOut(self.held_out, self.features, self.task_names)

    @cached_property
    def vocab(self) -> Vocabulary:
        """The token ids, and the fields and units that they stand for."""
        # Without labels the field stays, with one value, so it is always right and costs no loss.
        n_labels = 1 if self.labels == "none" else self.n_labels
        return Vocabulary(self.features, self.task_names if self.task_tokens else (), n_labels)

    def prompt_size(self, length: Size) -> Size:
        """For the library: the tokens in a prompt of `length` items: its task token, the items and
        EOS.
        """
        return length + int(self.task_tokens) + 1

    def answer_size(self, prompt_size: Size) -> Size:
        """For the library: the tokens in the right answer to a prompt. An answer rearranges it, so
        as many.
        """
        return prompt_size

    def row_size(self, length: Size) -> Size:
        """For the library: the tokens in a teacher-forced row of `length` items: its prompt and its
        answer.
        """
        prompt_size = self.prompt_size(length)
        return prompt_size + self.answer_size(prompt_size)

    def check_batch_size(self, n_rows: int, longest: int) -> None:
        """For the library: refuse a batch whose tokens would not fit, before any is made."""
        size = n_rows * self.row_size(longest)
        limits.check_size("The batch's tokens", size, limits.BATCH_TOKENS, "Make it in parts.")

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

    def token_names(self, tokens: Int[Tensor, " pos"]) -> list[str]:
        """For the library: such as "<copy>", "circle red solid #7" and "<eos>"."""
        self.vocab.check(tokens)
        words, specials = written_words(self.features), self.vocab.special_names
        if self.labels != "none":
            words.append([f"#{label}" for label in range(self.n_labels)])
        return [
            specials[token] if token < len(specials) else " ".join(map(getitem, words, values))
            for token, values in zip(
                tokens.tolist(), self.vocab.decode(tokens).tolist(), strict=True
            )
        ]

    def feature_values(self, items: Integer[np.ndarray, "*shape"]) -> dict[str, np.ndarray]:
        """Look up items' features.

        Args:
            items: Their numbers in the pool, as in the column `item`.

        Returns:
            For each feature, the number of each item's value.
        """
        values = np.unravel_index(items, self.vocab.feature_sizes)
        return dict(zip(self.feature_names, values, strict=True))

    def answer_order(
        self,
        items: Integer[np.ndarray, "batch item"],
        lengths: Integer[np.ndarray, " batch"],
        tasks: Integer[np.ndarray, " batch"],
    ) -> Int[np.ndarray, "batch item"]:
        """For the library: the input position of each answer item, under each row's own task."""
        order = self._order(items, lengths, tasks)
        if self.labels == "shuffled" and any(task.keys is None for task in self.tasks):
            self._check_same_from_sorted_input(items, lengths, tasks, order)
        return order

    def _check_same_from_sorted_input(
        self,
        items: Integer[np.ndarray, "batch item"],
        lengths: Integer[np.ndarray, " batch"],
        tasks: Integer[np.ndarray, " batch"],
        order: Int[np.ndarray, "batch item"],
    ) -> None:
        """An answer that passes is the same for every order of its input that passes."""
        is_real = np.arange(items.shape[1]) < lengths[:, None]
        sorted_input = np.take_along_axis(items, np.lexsort([items, ~is_real]), axis=1)
        expected = np.take_along_axis(sorted_input, self._order(sorted_input, lengths, tasks), 1)
        answers = np.take_along_axis(items, order, 1)
        differs = (is_real & (answers != expected)).any(axis=1)
        if differs.any():
            raise _needs_input_order([self.task_names[task] for task in np.unique(tasks[differs])])

    def _order(
        self,
        items: Integer[np.ndarray, "batch item"],
        lengths: Integer[np.ndarray, " batch"],
        tasks: Integer[np.ndarray, " batch"],
    ) -> Int[np.ndarray, "batch item"]:
        position = np.broadcast_to(np.arange(items.shape[1]), items.shape)
        columns = self.feature_values(items) | {POSITION: position}
        order = position.copy()
        for index in np.unique(tasks):
            rows = tasks == index
            chosen = {name: column[rows] for name, column in columns.items()}
            order[rows] = self.tasks[index].order(chosen, lengths[rows], self.vocab.value_names)
        return order

    def task_indices(self, task: TaskNames) -> list[int]:
        """For the library: the number of each named task, or of every task for None."""
        if isinstance(task, str | list | tuple):
            asked = {task} if isinstance(task, str) else set(task)
            missing = (asked & _PAPER_TASKS.keys()) - set(self.task_names)
            if missing:
                raise InputError(
                    f"Task {min(missing)!r} is not in this suite, so its models were not trained "
                    f"on it. Choose from: {', '.join(self.task_names)}."
                )
        names = check_choices("task", self.task_names if task is None else task, self.task_names)
        return [self.task_names.index(name) for name in names]

    def length_range(self, length: Any) -> tuple[int, int]:
        """For the library: one length or a (low, high) pair, as a pair that this suite can draw."""
        ends = length if isinstance(length, tuple | list) else (length, length)
        if len(ends) != 2:
            raise InputError(f"A length is a number or a (low, high) pair, not {length!r}.")
        low, high = (limits.check_whole("A length", end) for end in ends)
        if low > high:
            raise InputError(f"The length range {length!r} is empty. Write it as (low, high).")
        if high > self.max_length:
            pool = "labels" if high > self.n_labels else "distinct items"
            pool += " that are not held out" if self.held_out and high <= self.n_labels else ""
            raise InputError(
                f"Length {high} needs more {pool} than the suite has. "
                f"Use a length of at most {self.max_length}."
            )
        return low, high


def _needs_input_order(task_names: list[str]) -> InputError:
    return InputError(
        f"The answers of {', '.join(task_names)} depend on the order of the input, which shuffled "
        "labels do not show. Pass tasks= that sort by every feature and so leave no ties, as "
        "sort_shape and sort_color do."
    )


def rule_checksums(suite: SuiteDefinition) -> dict[str, str]:
    """For each of the suite's functions that this process has registered."""
    return {
        task.name: _checksum(suite, index, task.function)
        for index, task in enumerate(suite.tasks)
        if task.function
    }


def check_rules(suite: SuiteDefinition, known: Mapping[str, str]) -> None:
    for name, checksum in rule_checksums(suite).items():
        if known.get(name, checksum) != checksum:
            raise InputError(
                f"Task {name!r} now gives other answers than it did for this model. Restore the "
                "function, or train a new model in another folder."
            )


@lru_cache(maxsize=64)
def _checksum(suite: SuiteDefinition, task: int, function: KeyFunction) -> str:
    """Run folders store this, so the sample must never change. RandomState's stream is frozen."""
    rng, longest = np.random.RandomState(0), min(12, suite.max_length)
    if suite.repeats:
        items = rng.randint(suite.vocab.n_items, size=(64, longest))
    else:
        items = np.stack([rng.permutation(suite.vocab.n_items)[:longest] for _ in range(64)])
    lengths, tasks = np.resize([min(8, longest), longest], len(items)), np.full(len(items), task)
    order = suite.answer_order(items, lengths, tasks)
    for row in range(len(items)):
        if (suite.answer_order(items[[row]], lengths[[row]], tasks[[row]]) != order[row]).any():
            raise InputError(
                f"Task {suite.tasks[task].name!r} gives a sequence another answer alone than in a "
                "batch. Draw nothing at random, and reduce along axis 1 only."
            )
    return digest(order.astype(np.uint8), size=16)
