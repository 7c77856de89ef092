"""A batch's table of tokens, kept beside a second copy that shows any edit in place."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from interp.errors import InputError
from interp.tasks.layout import Layout


class WatchedMeta:
    """Analyses match `meta` to activations line by line, so only new columns are safe."""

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
