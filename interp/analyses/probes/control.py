"""The control task of Hewitt and Liang (2019): a target of the same kind that means nothing."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from interp.analyses.activations.core import Activations
from interp.seeds import stream


def control_target(acts: Activations, target: pd.DataFrame, seed: int) -> pd.DataFrame:
    """A random target, with a line for each row of `acts`, which must have an item column.

    Each item gets one of the lines of `target`, so a class is about as common as it is there.
    """
    item, n_items = _item_numbers(acts)
    drawn = stream(seed, "control").choice(len(target), n_items)
    return target.iloc[drawn[item]].set_axis(acts.meta.index)


def _item_numbers(acts: Activations) -> tuple[Int[np.ndarray, " token"], int]:
    """A suite's item has the same number in every sample. Task tokens and EOS are two more."""
    items = acts.meta[acts.item]
    if acts.suite is not None and acts.item == "item" and "role" in acts.meta:
        n_items = acts.suite.vocab.n_items
        # `map` may have numbered items of its own.
        if pd.api.types.is_numeric_dtype(items) and items.dropna().isin(range(n_items)).all():
            special = n_items + (acts.meta["role"] == "eos").to_numpy()
            return np.where(items.isna(), special, items.fillna(0).to_numpy(int)), n_items + 2
    numbers, distinct = pd.factorize(items, sort=True, use_na_sentinel=False)
    return numbers, len(distinct)
