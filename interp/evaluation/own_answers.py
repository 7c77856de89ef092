"""A batch's rows as a model writes them, and the table of their tokens."""

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import check_choice
from interp.evaluation.answers import MODES, decode_answers
from interp.model.loss import is_scored
from interp.model.transformer import Transformer
from interp.tasks import PAD, Batch, Layout

Tokens = Int[Tensor, "batch pos"]


def said_tokens(model: Transformer, batch: Batch, mode: str) -> Tokens:
    """`batch.tokens`, with the answers that `evaluate` scores in this mode."""
    check_choice("mode", mode, MODES)
    vocab, tokens = model.suite.vocab, batch.tokens.clone()
    for answers in () if mode == "teacher" else decode_answers(model, batch, mode):
        values = vocab.best_values(answers.logits)
        if mode == "rollout":
            values[:, -1] = vocab.decode(answers.targets)[:, -1]
        has_stopped, rows = answers.logits[:, 0].isnan(), tokens[answers.rows]
        rows[:, 1:][is_scored(vocab, rows)] = vocab.encode(values).masked_fill(has_stopped, PAD)
        tokens[answers.rows] = rows
    return tokens


def said_meta(batch: Batch, said: Tokens) -> pd.DataFrame:
    """`batch.meta` for these tokens. `next_` is what was said next, and `wanted_` what was due."""
    meta = Layout(batch.suite, said).table(batch.sequence)
    is_step = meta["step"].notna()
    following = meta.groupby("row").shift(-1)
    for name in meta.filter(regex="^next_"):
        field = name.removeprefix("next_")
        meta[f"wanted_{field}"], meta[name] = meta[name], following[field].where(is_step)

    is_real, is_same = said != PAD, said == batch.tokens
    next_is_same = torch.cat([is_same[:, 1:], is_same[:, -1:]], dim=1)
    has_erred = (is_real & ~is_same).roll(-1, dims=1)[is_real].numpy()  # also about when to stop
    is_right = pd.Series(next_is_same[is_real], dtype="boolean")
    meta["said_right"] = is_right.where(is_step | has_erred)

    # A column of the user's may describe a true token that was not said.
    true_meta = batch.meta[is_real[batch.mask()].numpy()].reset_index(drop=True)
    for name in true_meta.columns.drop(meta.columns, errors="ignore"):
        is_by_row = batch.meta.groupby("row")[name].nunique(dropna=False).max() == 1
        meta[name] = true_meta[name].where((is_same & next_is_same)[is_real].numpy() | is_by_row)
    return meta
