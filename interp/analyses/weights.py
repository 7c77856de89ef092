"""Read layer 0's attention from the weights alone."""

import pandas as pd
import torch

from interp import limits
from interp.errors import InputError
from interp.execution.recording import widened
from interp.model import Transformer
from interp.model.sites import heads
from interp.network.network import require_stock


@torch.no_grad()
def attention_tables(model: Transformer) -> pd.DataFrame:
    """What each value of a query token and each value of a key token add to layer 0's `score`.

    A token has one value in each of its fields: every feature, "label", and "kind" (a task, "eos"
    or "item"). Its embedding is a sum over them, so a head's score for two tokens is exactly the
    sum of their lines. With `length_scaling`, multiply by log(2 + query position) / log 32.
    """
    require_stock(model, "attention_tables", ["wiring", "embed", "pos_embed", "attn"])
    attn, units = model.blocks[0].attn, widened(model.unit_embeddings)
    names = [name for name in heads(model) if name.startswith("L0H")]
    size = 6 * len(names) * len(units) ** 2
    limits.check_size("The tables", size, limits.STORED_VALUES, "Use blocks[0].attn.QK.")
    scores = (units @ widened(attn.W_Q)) @ (units @ widened(attn.W_K)).mT / attn.attn_scale
    if not scores.isfinite().all():
        raise InputError("Layer 0's scores hold NaN or infinity. Check the model's weights.")

    values = pd.DataFrame(model.suite.vocab.unit_names, columns=["field", "value"])
    table = pd.DataFrame({"head": names})
    for side in ("query_", "key_"):
        table = table.merge(values.add_prefix(side), how="cross")
    return table.assign(score=scores[: len(names)].flatten().cpu().numpy())
