"""Split activations for a probe, so that the test holds nothing that training has been shown.

Units are dealt into blocks, whole. Mapped activations are split as they were before `map`, and its
function is then called on each block alone.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool

from interp.analyses.activations import groups
from interp.analyses.activations.baselines import Baselines, baselines_of
from interp.analyses.activations.core import Activations
from interp.analyses.activations.groups import ByRow, ByUnit
from interp.analyses.activations.mapping import check_repeatable, mapped_by_block, unmapped
from interp.errors import InputError
from interp.seeds import stream

Mask = Bool[np.ndarray, " token"]
# Where the blocks of Voita and Titov (2020) end, as shares of the data.
_CODE_BLOCKS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)
_HELD_OUT = -1


@dataclass(frozen=True, eq=False)
class Split:
    """Held-out rows, and training rows in numbered blocks. Only a code length has several.

    Attributes:
        acts: The rows. If they were mapped, each is made from its own block and fold alone.
        block: Each row's block.
        units: Rows of different units are independent. None if `map`'s function made other lines
            than from all rows, as it may then have joined any groups of a block.
        folds: What an estimator's own cross-validation must keep whole.
    """

    acts: Activations
    block: ByRow
    units: ByRow | None
    folds: ByRow

    @cached_property
    def baselines(self) -> Baselines:
        return baselines_of(self.acts)

    @property
    def is_train(self) -> Mask:
        return self.block != _HELD_OUT

    @cached_property
    def is_test(self) -> Mask:
        """The held-out rows, less those whose context training has met."""
        contexts = self.acts._contexts
        return ~self.is_train & ~np.isin(contexts, contexts[self.is_train])


class Splitter:
    """Holds out a `fraction` of the units, stratified by the `classes` of some rows, by place.

    `n_folds` is the most that the estimator's own cross-validation needs.
    """

    def __init__(
        self,
        acts: Activations,
        fraction: float,
        seed: int,
        classes: pd.DataFrame | None = None,
        n_folds: int = 1,
    ) -> None:
        if acts._mixes_groups:
            raise InputError(
                "These activations were saved after a map that may have made a row from several "
                "groups, so no split holds. Save before map, and map after loading. If each row is "
                "from one group, pass values, meta and baselines to Activations.from_arrays."
            )
        check_repeatable(acts)
        self.acts, self.seed, self.n_folds = acts, seed, n_folds
        source = unmapped(acts)
        by_group = groups.group_units(source)
        self._source_units = groups.row_units(source)
        # Of the rows of `acts`, unless `map` has dropped the column that says.
        self._units = groups.units_in(acts.meta, source.group, by_group)
        self._strata = np.zeros(by_group.max() + 1, int)
        if classes is not None and self._units is not None:
            by_unit = classes.set_axis(self._units[classes.index])
            self._strata = groups.rarest_classes(by_unit, len(self._strata))
        self._block = np.zeros_like(self._strata)
        self._block[groups.held_out_units(self._strata, fraction, seed)] = _HELD_OUT

    def train_and_test(self) -> Split:
        return self._into(self._block)

    def code_blocks(self, rows: Mask) -> Split:
        """The training units of these rows of `acts`, shuffled, in blocks that double in size."""
        units = np.unique(self._source_units if self._units is None else self._units[rows])
        units = stream(self.seed, "code").permutation(units[self._block[units] != _HELD_OUT])
        ends = np.unique(np.ceil(np.array(_CODE_BLOCKS) * len(units)))
        block = np.full_like(self._block, _HELD_OUT)
        block[units] = np.searchsorted(ends, np.arange(len(units)), side="right")
        return self._into(block)

    def _into(self, block_of_unit: ByUnit) -> Split:
        if self.acts._step is None:
            units = self._source_units
            return Split(self.acts, block_of_unit[units], units, units)

        shuffled = stream(self.seed, "folds").permutation(len(block_of_unit))
        place = np.lexsort([shuffled, self._strata, block_of_unit]).argsort()
        fold_of_unit = np.where(block_of_unit == _HELD_OUT, 0, place % self.n_folds)
        part_of_unit = block_of_unit * self.n_folds + fold_of_unit
        acts, part = mapped_by_block(self.acts, part_of_unit[self._source_units])
        if pd.Series(part).groupby(acts.meta[acts.group].to_numpy()).nunique().max() > 1:
            raise InputError(
                f"A probe splits before it calls map's function, which puts some {acts.group!r} on "
                "both sides. Give meta the grouping column before map, and keep it as it is."
            )
        block, fold = np.divmod(part, self.n_folds)
        has_units = acts.meta is self.acts.meta
        return Split(acts, block, groups.row_units(acts) if has_units else None, fold)
