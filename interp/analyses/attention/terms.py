"""Describe a token by the values that it holds, and fit activations as a sum over them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse
from jaxtyping import Bool, Float

from interp.tasks import NA, Layout, Suite
from interp.tasks.vocabulary import SEGMENTS

# Ridge penalties, too small to shrink anything. They only settle what the data leave open: "item"
# takes the mean, a field's values sum to zero, and an interaction holds what its fields cannot.
_KIND_PENALTY = 1e-8
_VALUE_PENALTY = 1e-5
_INTERACTION_PENALTY = 1e-2


@dataclass(frozen=True)
class Terms:
    """A term is a value of one field, or of an interaction: several fields taken together.

    With `by_segment`, the prompt and the answer each have terms of their own.
    """

    suite: Suite
    interactions: tuple[tuple[str, ...], ...] = ()
    by_segment: bool = False

    def __len__(self) -> int:
        return sum(self._sizes) * (len(SEGMENTS) if self.by_segment else 1)

    @cached_property
    def names(self) -> pd.DataFrame:
        """A line per term: its `field` and `value`, after its `segment` if it has one."""
        values: dict[str, list[str]] = {}
        for field, value in self.suite.vocab.unit_names:
            values.setdefault(field, []).append(value)
        lines = [
            (" & ".join(fields), " & ".join(combination))
            for fields in self._groups
            for combination in itertools.product(*(values[field] for field in fields))
        ]
        names = pd.DataFrame(lines, columns=["field", "value"])
        segments = pd.DataFrame({"segment": SEGMENTS})
        return segments.merge(names, how="cross") if self.by_segment else names

    @property
    def penalties(self) -> Float[np.ndarray, " term"]:
        of_fields = [
            _KIND_PENALTY if field == "kind" else _VALUE_PENALTY
            for field in self.suite.vocab.fields
        ]
        of_groups = of_fields + [_INTERACTION_PENALTY] * len(self.interactions)
        return np.resize(np.repeat(of_groups, self._sizes), len(self))

    def design_matrix(self, layout: Layout) -> scipy.sparse.csr_array:
        """Ones where a token holds a term, as [batch * pos, term]."""
        segment = layout["segment"].ravel()
        start = sum(self._sizes) * segment if self.by_segment else np.zeros_like(segment)
        tokens, terms = [], []
        for fields, size in zip(self._groups, self._sizes, strict=True):
            values = np.stack([layout[field].ravel() for field in fields])
            (holders,) = np.nonzero((values != NA).all(axis=0))
            tokens.append(holders)
            cell = np.ravel_multi_index(tuple(values[:, holders]), self._shape(fields))
            terms.append(start[holders] + cell)
            start = start + size
        cells = (np.concatenate(tokens), np.concatenate(terms))
        ones = np.ones(len(cells[0]), dtype=np.float32)
        return scipy.sparse.csr_array((ones, cells), shape=(len(start), len(self)))

    def add_up(
        self, layout: Layout, by_term: Float[np.ndarray, "term ..."]
    ) -> Float[np.ndarray, "batch pos ..."]:
        """For each token, the sum of its terms' rows."""
        sums = self.design_matrix(layout) @ by_term.reshape(len(self), -1)
        return sums.reshape(*layout["pos"].shape, *by_term.shape[1:])

    @property
    def _groups(self) -> Sequence[tuple[str, ...]]:
        return [*((field,) for field in self.suite.vocab.fields), *self.interactions]

    @cached_property
    def _sizes(self) -> list[int]:
        return [int(np.prod(self._shape(fields), dtype=object)) for fields in self._groups]

    def _shape(self, fields: Sequence[str]) -> list[int]:
        return [self.suite.vocab.field_sizes[field] for field in fields]


class TermFit:
    """Least squares of an activation on the terms, gathered a chunk at a time."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._gram = np.zeros((len(terms), len(terms)))
        self._moments: np.ndarray | float = 0.0

    def add(
        self,
        layout: Layout,
        chosen: Bool[np.ndarray, "batch pos"],
        activation: Float[np.ndarray, "batch pos *width"],
    ) -> None:
        design = self._terms.design_matrix(layout)[chosen.ravel()].astype(np.float64)
        self._gram += (design.T @ design).toarray()
        moments = design.T @ activation[chosen].reshape(design.shape[0], -1)
        self._moments = self._moments + moments.reshape(-1, *activation.shape[2:])

    @property
    def was_seen(self) -> Bool[np.ndarray, " term"]:
        return self._gram.diagonal() > 0

    def solve(self) -> Float[np.ndarray, "term ..."]:
        """What each term adds to the activation. One that was never seen adds nothing."""
        moments = np.asarray(self._moments)
        factor = scipy.linalg.cho_factor(self._gram + np.diag(self._terms.penalties))
        rows = scipy.linalg.cho_solve(factor, moments.reshape(len(moments), -1))
        return rows.reshape(moments.shape).astype(np.float32)
