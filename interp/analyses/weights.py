"""Read layer 0's attention from the weights alone."""

import pandas as pd
import torch

from interp import limits
from interp.model import Transformer
from interp.model.sites import heads


@torch.no_grad()
def attention_tables(model: Transformer) -> pd.DataFrame:
    """What each value of a query token and each value of a key token add to layer 0's `score`.

    A token has one value in each of its fields: every feature, "label", and "kind" (a task, "eos"
    or "item"). Its embedding is a sum over them, so a head's score for two tokens is exactly the
    sum of their lines. With `length_scaling`, multiply by log(2 + query position) / log 32.
    """
    attn, units = model.blocks[0].attn, model.unit_embeddings
    names = [name for name in heads(model) if name.startswith("L0H")]
    size = 6 * len(names) * len(units) ** 2
    limits.check_size("The tables", size, limits.STORED_VALUES, "Use blocks[0].attn.QK.")
    scores = (units @ attn.W_Q) @ (units @ attn.W_K).mT / attn.attn_scale

    values = pd.DataFrame(model.suite.vocab.unit_names, columns=["field", "value"])
    table = pd.DataFrame({"head": names})
    for side in ("query_", "key_"):
        table = table.merge(values.add_prefix(side), how="cross")
    return table.assign(score=scores[: len(names)].flatten().cpu().numpy())
