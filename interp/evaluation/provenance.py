"""The columns that say what a line measured: model, sample, mode and intervention."""

import numpy as np
import pandas as pd

from interp.model.transformer import Transformer
from interp.runs.fingerprints import model_name
from interp.tasks import Batch


def measured_on(model: Transformer, batch: Batch | None = None) -> dict[str, str]:
    names = {"model": model_name(model)}
    return names if batch is None else names | {"sample": batch.sample}


def with_provenance(
    table: pd.DataFrame, model: Transformer, batch: Batch | None = None, mode: str | None = None
) -> pd.DataFrame:
    """`table`, saying how it was measured. Without a batch, it was read from the weights."""
    names = {} if mode is None else {"mode": mode}
    if batch is not None:
        names["intervention"] = model.intervention
    codes = np.zeros(len(table), np.int8)
    for name, value in (names | measured_on(model, batch)).items():
        if name not in table:  # a feature may be called "model"
            table[name] = pd.Categorical.from_codes(codes, [value])
    return table
