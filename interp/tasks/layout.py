"""What each position of a token tensor is, worked out from the tokens alone.

So roles and relations mean the same under teacher forcing and during generation.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError, check_choice
from interp.tasks.held_out import HELD_OUT_COLUMNS, held_out_mask
from interp.tasks.rules import answer_order, in_order
from interp.tasks.vocabulary import NA, PAD, PREDICTING, ROLES, SEGMENTS, Roles, check_roles

if TYPE_CHECKING:
    from interp.tasks.suite import Suite

PerToken = Int[np.ndarray, "batch pos"]


class Layout:
    """The columns of `batch.meta` as integers of shape [batch, pos], with NA where none applies.

    `layout[name]` is a column. They are computed on first use, in three sets: `_structure`,
    `_contents` and `_from_answer`. Add a new column to one of those, and to `table`.
    """

    def __init__(self, suite: "Suite", tokens: Int[Tensor, "batch pos"]) -> None:
        self.suite = suite
        self._tokens = tokens.cpu()
        self._first_input = int(suite.task_tokens)
        ids = self._tokens.numpy()
        is_eos = ids == suite.vocab.eos
        self.tasks = ids[:, 0] - 1 if suite.task_tokens else np.zeros(len(ids), dtype=int)
        self.lengths = is_eos.argmax(axis=1) - self._first_input

        pos = np.arange(ids.shape[1])
        self._is_input = (pos >= self._first_input) & (
            pos < self._first_input + self.lengths[:, None]
        )
        well_formed = (self.lengths > 0) & (self.tasks >= 0) & (self.tasks < len(suite.tasks))
        well_formed &= ~(self._is_input & (ids < suite.vocab.first_item)).any(axis=1)
        if not well_formed.all():
            start = "a task token, items" if suite.task_tokens else "items"
            raise InputError(
                f"Row {well_formed.argmin()} is no prompt: start with {start} and EOS."
            )

    def __getitem__(self, name: str) -> PerToken:
        if name in self._structure:
            return self._structure[name]
        if name == "step":
            return self._steps
        if name in self._contents:
            return self._contents[name]
        known = [*self._contents, *self._structure, "step", *self._from_answer]
        check_choice("column", name, known)
        return self._from_answer[name]

    def describes(self, tokens: Int[Tensor, "..."]) -> bool:
        """Whether this is the layout of these very tokens."""
        return self._tokens.equal(tokens)

    def needs_answer(self, name: str) -> bool:
        """Whether a column is computed from the true answer, which the model has not seen."""
        if name == "step":  # it ends with the answer, so it can tell when to stop
            return self.suite.selects
        return name not in self._structure and name not in self._contents

    def mask(self, role: Roles = None) -> Bool[np.ndarray, "batch pos"]:
        """The tokens that have one of these roles."""
        roles = check_roles(role)
        chosen = np.isin(self["role"], [ROLES.index(name) for name in roles if name in ROLES])
        return chosen | self._is_predicting if PREDICTING in roles else chosen

    @property
    def has_step(self) -> Bool[np.ndarray, "batch pos"]:
        """The positions that predict an item of the true answer."""
        return self["step"] != NA

    def names(self, column: str) -> Sequence[str] | None:
        """What a column's integers stand for, if `meta` shows it as text."""
        return {"task": self.suite.task_names, "role": ROLES, "segment": SEGMENTS}.get(column)

    def table(self, sequence: Int[np.ndarray, " batch"]) -> pd.DataFrame:
        """`batch.meta`, given each row's number of its sequence."""
        row, pos = np.nonzero(self.mask())
        table = {"row": row, "pos": pos, "sequence": sequence[row]}
        for column in ("task", "role", "segment"):
            table[column] = np.array(self.names(column), dtype=object)[self[column][row, pos]]
        values = [*self.suite.feature_names, "label"]
        nullable = [*values, *(f"next_{name}" for name in values)]
        nullable += ["item", "next_item", "group", "rank", "step"]
        if self.suite.selects:
            nullable.append("kept")
        if self.suite.held_out:
            nullable += HELD_OUT_COLUMNS
        for column in nullable:
            numbers = self[column][row, pos]
            table[column] = pd.arrays.IntegerArray(numbers, mask=numbers < 0)
        if self.suite.selects:
            table["kept"] = table["kept"].astype("boolean")
        return pd.DataFrame(table | {"length": self.lengths[row]})

    @cached_property
    def _structure(self) -> dict[str, PerToken]:
        """Where each position stands in its row. Decoding under a role reads these at each step."""
        vocab, ids = self.suite.vocab, self._tokens.numpy()
        real, is_item = ids != PAD, ids >= vocab.first_item
        pos = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        lengths = self.lengths[:, None]
        is_task, is_eos = real & (ids < vocab.eos), ids == vocab.eos
        # In the order of ROLES. The first that holds counts, so any other item is an output.
        role_tests = [is_task, self._is_input, is_eos, is_item]
        return {
            "pos": pos,
            "task": np.broadcast_to(self.tasks[:, None], ids.shape),
            "length": np.broadcast_to(lengths, ids.shape),
            "role": np.select(role_tests, range(len(ROLES)), NA),
            "segment": np.where(real, pos >= self.suite.vocab.prompt_size(lengths), NA),
        }

    @cached_property
    def _steps(self) -> PerToken:
        """Which item of the true answer each position predicts."""
        n_steps = (self._order != NA).sum(axis=1) if self.suite.selects else self.lengths
        step = self["pos"] + 1 - self._first_output
        return np.where((self["role"] != NA) & (step >= 0) & (step < n_steps[:, None]), step, NA)

    @property
    def _is_predicting(self) -> Bool[np.ndarray, "batch pos"]:
        """Where tasks select, each position of an answer also decides whether to stop."""
        if not self.suite.selects:
            return self.has_step
        is_first = self["pos"] + 1 == self._first_output
        return is_first & (self["role"] != NA) | (self["role"] == ROLES.index("output"))

    @cached_property
    def _contents(self) -> dict[str, PerToken]:
        """What each position's own token holds."""
        vocab, ids = self.suite.vocab, self._tokens.numpy()
        fields = np.moveaxis(vocab.decode(self._tokens).numpy(), -1, 0)
        columns = dict(zip(vocab.fields, fields, strict=True))
        group = np.full(ids.shape, NA)
        for index, task in enumerate(self.suite.tasks):
            if task.group_by:
                group[self.tasks == index] = columns[task.group_by][self.tasks == index]
        item = np.where(ids >= vocab.first_item, (ids - vocab.first_item) // vocab.n_labels, NA)
        if self.suite.held_out:
            is_held_out = held_out_mask(self.suite)[self.tasks[:, None], item]
            columns["held_out"] = np.where(item == NA, NA, is_held_out)
        return columns | {"item": item, "group": group}

    @property
    def _first_output(self) -> Int[np.ndarray, "batch 1"]:
        """The position of each row's first answer item."""
        return self.suite.vocab.first_step(self.lengths[:, None]) + 1

    @property
    def _inputs(self) -> slice:
        return slice(self._first_input, self._first_input + self.lengths.max())

    @cached_property
    def _order(self) -> Int[np.ndarray, "batch step"]:
        items = self["item"][:, self._inputs].clip(min=0)
        return answer_order(self.suite, items, self.lengths, self.tasks)

    @cached_property
    def _from_answer(self) -> dict[str, PerToken]:
        """Columns that follow the true answer, whatever the model has generated."""
        step = self["step"]

        def at_step(in_answer_order: np.ndarray) -> PerToken:
            return np.where(step == NA, NA, np.take_along_axis(in_answer_order, step, axis=1))

        def sort(name: str) -> np.ndarray:
            return in_order(self[name][:, self._inputs], self._order)

        names = [*self.suite.feature_names, "label", "item", "pos"]
        if self.suite.held_out:
            names.append("held_out")
        columns = {f"next_{name}": at_step(sort(name)) for name in names}
        columns["next_group_rank"] = at_step(_next_group_start(sort("group")))
        return columns | self._ranks()

    def _ranks(self) -> dict[str, PerToken]:
        """An input item's first and last place in the answer, and an output item's own."""
        rows, steps = np.nonzero(self._order != NA)
        places = rows, self._first_input + self._order[rows, steps]
        last = np.full(self["pos"].shape, NA)
        np.maximum.at(last, places, steps)
        first = last.copy()
        np.minimum.at(first, places, steps)
        outputs_before = self["pos"] - self._first_output
        is_output = self["role"] == ROLES.index("output")
        return {
            "rank": np.where(is_output, outputs_before, first),
            "last_rank": np.where(is_output, outputs_before, last),
            "kept": np.where(self._is_input, last != NA, NA),
        }


def _next_group_start(groups: Int[np.ndarray, "batch step"]) -> Int[np.ndarray, "batch step"]:
    """The first step, at or after each, at which the answer starts a new group. NA if none does."""
    step, never = np.arange(groups.shape[1]), groups.shape[1]
    is_start = (np.diff(groups, axis=1, prepend=NA) != 0) & (groups != NA)
    starts = np.where(is_start, step, never)
    next_start = np.minimum.accumulate(starts[:, ::-1], axis=1)[:, ::-1]
    return np.where(next_start == never, NA, next_start)
