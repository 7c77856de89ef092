"""A batch is sequences under tasks. Its tokens and its table are built only when asked for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError, check_type
from interp.seeds import stream
from interp.tasks.layout import Layout
from interp.tasks.rules import answer_order
from interp.tasks.selection import Selection, Where
from interp.tasks.sequences import Sequences, joined
from interp.tasks.sort_keys import deciding_keys
from interp.tasks.vocabulary import NA, PAD, Roles

if TYPE_CHECKING:
    from interp.tasks.suite import Suite


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Rows of tokens, each a sequence under a task. `suite.sample`, `parse` and `batch` make them.

    `batch[rows]` selects rows, and `first + second` joins two batches. Columns that you add to
    `meta` are kept by both, and reach analyses. After any other edit in place to `meta` or
    `tokens`, the batch is refused.

    Attributes:
        suite: What the tokens mean.
        sequences: The items and labels.
        sequence: For each row, its index in `sequences`.
        task: For each row, its index in `suite.tasks`.
        origin: Where the sequences came from, in words.
    """

    suite: "Suite"
    sequences: Sequences
    sequence: Int[np.ndarray, " batch"]
    task: Int[np.ndarray, " batch"]
    origin: str = "custom sequences"

    def __len__(self) -> int:
        return len(self.sequence)

    def __repr__(self) -> str:
        tasks = ", ".join(self.suite.task_names[index] for index in np.unique(self.task))
        return f"Batch({len(self)} rows of {self.origin}; {tasks or 'empty'})"

    def __add__(self, other: "Batch") -> "Batch":
        """The rows of both. Equal sequences get one number, so that no split can part them."""
        check_type(other, Batch, "another batch to join")
        if len(self) == 0 or len(other) == 0:
            return self if len(self) else other
        check_compatible(self, self.suite)
        check_compatible(other, self.suite)
        sequences = joined([self.sequences, other.sequences])
        sequence = sequences.first_equal(
            np.append(self.sequence, other.sequence + len(self.sequences))
        )
        origin = f"{len(np.unique(sequence))} joined sequences"
        both = Batch(self.suite, sequences, sequence, np.append(self.task, other.task), origin)
        if self._built_meta or other._built_meta:
            meta = pd.concat([self.meta, other.meta], ignore_index=True)
            for name in meta.columns.drop(both.meta.columns):
                both.meta[name] = meta[name]
        return both

    def __getitem__(self, rows: Any) -> "Batch":
        """Some rows, by number, slice or mask. `row` restarts from 0; `sequence` is kept."""
        if isinstance(rows, str):
            raise InputError(
                f"Select rows by number or mask, as in batch[batch.rows['task'] == {rows!r}]."
            )
        if isinstance(rows, pd.Series) and pd.api.types.is_bool_dtype(rows):
            rows = rows.sort_index()  # a mask from a sorted table still means the same rows
        rows = rows if isinstance(rows, slice) else np.atleast_1d(np.asarray(rows))
        # An empty list becomes an array of floats, which cannot index.
        sequence = self.sequence[rows] if isinstance(rows, slice) or rows.size else np.empty(0)
        if len(sequence) == 0:
            raise InputError("That selection leaves an empty batch. Keep at least one row.")
        part = replace(self, sequence=sequence, task=self.task[rows])
        # Only these rows are checked, because a large batch is sliced once for each chunk.
        numbers = np.arange(len(self))[rows].copy()
        if "tokens" in vars(self):
            self._check_tokens(numbers, part.tokens)
        if self._built_meta:
            added = self._built_meta.added_columns(numbers)
            for name, column in added.items():
                part.meta[name] = column
        return part

    @property
    def lengths(self) -> Int[np.ndarray, " batch"]:
        """The number of items in each row's input."""
        return self.sequences.lengths[self.sequence]

    @property
    def answer_lengths(self) -> Int[np.ndarray, " batch"]:
        """The number of items in each row's true answer: fewer than `lengths` if a task selects."""
        if not self.suite.selects or not self:
            return self.lengths
        items = self.sequences.items[self.sequence]
        return (answer_order(self.suite, items.astype(int), self.lengths, self.task) != NA).sum(1)

    @property
    def row_sizes(self) -> Int[np.ndarray, " batch"]:
        """The number of tokens in each row of `tokens`, without its padding."""
        segment_size = self.suite.vocab.prompt_size
        return segment_size(self.lengths) + segment_size(self.answer_lengths)

    @property
    def sample(self) -> str:
        """What results call the sequences that `sequence` numbers. A slice keeps it."""
        return f"{self.origin} ({self.sequences.digest})"

    @property
    def rows(self) -> pd.DataFrame:
        """One line per row: its `sequence`, `task` and `length`."""
        task = np.array(self.suite.task_names, dtype=object)[self.task]
        table = pd.DataFrame({"sequence": self.sequence, "task": task, "length": self.lengths})
        return table.rename_axis("row")

    @property
    def texts(self) -> list[str]:
        """Each row as you would type it, for `suite.parse`, `explain` or `sortlens predict`.

        Examples:
            >>> import interp
            >>> interp.Suite().parse("reverse: red star solid 3, blue cross empty 9").texts
            ['reverse: star red solid #3, cross blue empty #9']
        """
        if not self:
            return []
        names = self.suite.vocab.token_names(self.tokens[self.mask("input")])
        per_row = np.split(np.array(names, dtype=object), self.lengths.cumsum()[:-1])
        rows = zip(self.rows["task"], per_row, strict=True)
        return [f"{task}: {', '.join(items)}" for task, items in rows]

    @cached_property
    def tokens(self) -> Int[Tensor, "batch pos"]:
        """Each row's prompt and then its true answer, for teacher forcing. Padded on the right."""
        return self._build_tokens()

    @property
    def prompts(self) -> Int[Tensor, "batch pos"]:
        """`tokens` without the answers, for generation: all after the first EOS is padding."""
        return self.tokens.masked_fill(torch.from_numpy(self.layout["segment"] != 0), PAD)

    @property
    def layout(self) -> Layout:
        """What each position of `tokens` is, as they are just now."""
        layout = vars(self).get("_layout")
        if layout is None or not layout.describes(self.tokens):
            layout = vars(self)["_layout"] = Layout(self.suite, self.tokens.clone())
        return layout

    @property
    def meta(self) -> pd.DataFrame:
        """The table of tokens: one line for each that is not padding, in (row, pos) order."""
        layout, table = self.layout, self._built_meta
        if table is None or table.layout is not layout:
            table = vars(self)["_cached_meta"] = _MetaTable(layout, self.sequence)
        return table.meta

    @property
    def _built_meta(self) -> "_MetaTable | None":
        """None until `meta` is first read. Only then can it have been edited."""
        return vars(self).get("_cached_meta")

    def split(self, fraction: float, seed: int = 0) -> "tuple[Batch, Batch]":
        """Divide the rows at random, keeping the rows of equal sequences together.

        Args:
            fraction: The share of the sequences in the first part.
            seed: For the draw.

        Returns:
            The first part, and the rest.

        Raises:
            InputError: If either would be empty.
        """
        first_equal = self.sequences.first_equal(self.sequence)
        sequences = stream(seed, "split").permutation(np.unique(first_equal))
        count = round(fraction * len(sequences)) if 0 < fraction < 1 else 0
        if not 0 < count < len(sequences):
            raise InputError(
                f"A fraction of {fraction} of {len(sequences)} sequences leaves none on one side. "
                "Sample more sequences."
            )
        chosen = np.isin(first_equal, sequences[:count])
        return self[chosen], self[~chosen]

    def mask(self, role: Roles = None, where: Where = None) -> Bool[Tensor, "batch pos"]:
        """Mark the tokens that have a role, or pass a test.

        Args:
            role: One role, or a list. By default, every token but padding.
            where: A test of the token's columns, such as `lambda token: token["step"] == 3`, or
                booleans in the shape of `tokens`.

        Returns:
            Booleans, in the shape of `tokens`.
        """
        return torch.from_numpy(Selection.of(self.suite, role, where).mask(self.layout))

    def log_probs(self, logits: Float[Tensor, "batch pos d_out"]) -> Float[Tensor, "batch pos"]:
        """The log-probability of each right item and its label, under teacher forcing.

        Gradients flow through it. A row's mean over its items is `evaluate`'s `log_prob`.

        Args:
            logits: From `model(batch.tokens)`.

        Returns:
            A value at each position that predicts an answer item, and 0 at the others.

        Raises:
            InputError: For logits of another shape.
        """
        check_are_logits_of(self, logits)
        is_wanted = self.mask("output").roll(-1, dims=1)
        wanted = self.tokens.roll(-1, dims=1).masked_fill(~is_wanted, self.suite.vocab.eos)
        by_field = self.suite.vocab.log_probs(logits, wanted.to(logits.device))
        return by_field[..., :-1].sum(-1)  # the last field is the kind, and EOS has no other

    def deciding_keys(self) -> pd.DataFrame:
        """Which sort key decides each step of each answer.

        A key's candidates are the input items that tie with the current item on the earlier keys,
        and come after it on this one. The next item is a candidate of the last key that has any. So
        this reads the prompt and the current item, and never the next one. An item that a task's
        `where` or `distinct` drops is no candidate.

        Returns:
            A line per `row` and `step`, in the order of `evaluate_tokens`. `decided_by` is a
            feature, "position", or "first" at step 0. `candidates` counts that key's candidates,
            and `gap` is how many values ahead the nearest is, which for "position" is counted in
            labels. Both are NA at step 0. The row's `sequence`, `task` and `length` come too, so
            that a merge with the scores of a slice cannot pair different rows.

        Raises:
            InputError: If a row's task is a function.

        Examples:
            >>> import interp
            >>> text = "red star solid, blue circle solid, blue star empty"
            >>> interp.Suite().parse(text, task="sort_shape").deciding_keys()["decided_by"].tolist()
            ['first', 'shape', 'color']
        """
        return deciding_keys(self.layout, self.tokens).join(self.rows, on="row")

    def _check_has_rows(self) -> None:
        if not self:
            raise InputError(f"This batch is empty: it holds the {self.origin}.")

    def _check_tokens(self, rows: Int[np.ndarray, " row"], built: Int[Tensor, "row pos"]) -> None:
        """Refuse `tokens` unless these rows of it are the ones that were built, with padding."""
        if self.tokens.ndim == 2 and len(self.tokens) == len(self):
            held, width = self.tokens[torch.from_numpy(rows)], built.shape[1]
            if torch.equal(held[:, :width], built) and (held[:, width:] == PAD).all():
                return
        raise InputError(
            "batch.tokens was edited in place, so it no longer matches the batch's sequences. "
            "Edit a clone and pass it to the model, or use suite.batch or suite.pairs."
        )

    def _build_tokens(self) -> Int[Tensor, "batch pos"]:
        self._check_has_rows()
        lengths = self.lengths
        items = self.sequences.items[self.sequence, : lengths.max()].astype(np.int64)
        labels = self.sequences.labels[self.sequence, : lengths.max()]
        inputs = self.suite.vocab.item_tokens(items, labels)
        order = answer_order(self.suite, items, lengths, self.task)
        answers = self._segment(np.take_along_axis(inputs, order, 1), (order != NA).sum(axis=1))
        both = np.hstack([self._segment(inputs, lengths), answers])

        # Close the gap that a short prompt leaves before its answer.
        is_real = both != PAD
        row_sizes = is_real.sum(axis=1)
        tokens = np.full((len(self), row_sizes.max()), PAD)
        tokens[np.arange(tokens.shape[1]) < row_sizes[:, None]] = both[is_real]
        return torch.from_numpy(tokens)

    def _segment(
        self, item_tokens: Int[np.ndarray, "batch item"], lengths: Int[np.ndarray, " batch"]
    ) -> Int[np.ndarray, "batch pos"]:
        """A prompt or an answer: the task token, `lengths` items, EOS and padding."""
        first, longest = int(self.suite.task_tokens), item_tokens.shape[1]
        tokens = np.full((len(self), first + longest + 1), PAD)
        tokens[:, :first] = 1 + self.task[:, None]
        np.copyto(tokens[:, first:-1], item_tokens, where=np.arange(longest) < lengths[:, None])
        tokens[np.arange(len(self)), first + lengths] = self.suite.vocab.eos
        return tokens


def check_are_logits_of(batch: Batch, logits: Any) -> None:
    if not isinstance(logits, Tensor) or logits.shape[:-1] != batch.tokens.shape:
        raise InputError(
            f"Pass the logits of this batch's tokens, which have shape "
            f"{tuple(batch.tokens.shape)}. These have shape {tuple(np.shape(logits))}."
        )


def check_has_steps(batch: Batch) -> None:
    if not batch.answer_lengths.any():
        raise InputError("Every answer is empty, so no item is predicted. Sample longer sequences.")


def check_compatible(batch: Batch, suite: "Suite") -> None:
    """Refuse a batch that is empty or edited, or whose tokens mean something else in `suite`."""
    batch._check_has_rows()
    # What is held out changes no token, so a model and its control can share a batch.
    fields = [name for name in type(suite).model_fields if name != "held_out"]
    differing = [name for name in fields if getattr(suite, name) != getattr(batch.suite, name)]
    if differing:
        raise InputError(
            f"This batch comes from a suite with other {' and '.join(differing)} than the one "
            "that it is used with. Make it with that suite's sample, or parse(batch.texts)."
        )
    if "tokens" in vars(batch):
        batch._check_tokens(np.arange(len(batch)), batch._build_tokens())
    if batch._built_meta:
        batch._built_meta.check()


class _MetaTable:
    """`batch.meta`, and a copy that shows edits.

    Analyses match the table to activations line by line, so only new columns are safe.
    """

    def __init__(self, layout: Layout, sequence: Int[np.ndarray, " batch"]) -> None:
        self.layout = layout
        self.meta = layout.table(sequence)
        self._as_built = self.meta.copy()
        self._row_starts = np.append(0, layout.mask().sum(axis=1).cumsum())

    def check(self, lines: Int[np.ndarray, " line"] | slice = slice(None)) -> None:
        """Refuse a table in which these lines are not as they were built."""
        columns, as_built = self._as_built.columns, self._as_built.iloc[lines]
        has_its_shape = len(self.meta) == len(self._as_built) and set(columns) <= set(self.meta)
        if not (has_its_shape and self.meta.iloc[lines][columns].equals(as_built)):
            raise InputError(
                "batch.meta was sorted, cut or edited in place, so it no longer matches "
                "batch.tokens. Make the batch again, and edit batch.meta.copy() or add a column "
                "under a new name."
            )

    def added_columns(self, rows: Int[np.ndarray, " row"]) -> pd.DataFrame:
        """The user's own columns, for a batch of these rows."""
        starts, ends = self._row_starts[rows], self._row_starts[rows + 1]
        lines = np.concatenate([np.arange(*span) for span in zip(starts, ends, strict=True)])
        self.check(lines)
        return self.meta.iloc[lines].drop(columns=self._as_built.columns).reset_index(drop=True)
