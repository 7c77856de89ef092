"""A model's answers under teacher forcing, rollout or free decoding: logits, tokens and table."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import check_choice
from interp.model.inputs import check_batch_to_run
from interp.model.loss import is_scored
from interp.model.running.decoding import AnswerDecoder, check_logits
from interp.model.running.routes import (
    TOKENS_PER_DRAFT,
    TOKENS_PER_PASS,
    answer_logits,
    choose_route,
)
from interp.model.transformer import Transformer
from interp.model.user_hooks import refusing_edits_of_padding
from interp.tasks import PAD, Batch, Layout

Tokens = Int[Tensor, "batch pos"]
MODES = ("teacher", "rollout", "free")


@dataclass(frozen=True)
class Answers:
    """An entry per true answer token of some rows, in (row, pos) order, on the CPU."""

    rows: Int[np.ndarray, " row"]
    owner: Int[Tensor, " token"]  # an index into `rows`
    targets: Int[Tensor, " token"]
    logits: Float[Tensor, "token d_out"]  # NaN once free decoding has stopped


def decode_answers(model: Transformer, batch: Batch, mode: str) -> Iterator[Answers]:
    check_choice("mode", mode, MODES)
    check_batch_to_run(model, batch)
    route = choose_route(model, "score" if mode == "teacher" else "rollout")
    decoder = AnswerDecoder(model, route, given_kinds=mode == "rollout")
    size = TOKENS_PER_PASS if mode == "teacher" else TOKENS_PER_DRAFT
    for rows, part in route.split(batch, size):
        tokens = part.tokens.to(model.cfg.device)
        if mode == "teacher":
            with torch.no_grad(), refusing_edits_of_padding(model, tokens):
                logits = check_logits(model, answer_logits(model, route, tokens, rows))
        else:
            logits = decoder.logits(tokens, rows)
        scored = is_scored(model.suite.vocab, tokens)
        owner = scored.nonzero()[:, 0]
        targets = tokens[:, 1:][scored]
        yield Answers(rows, owner.cpu(), targets.cpu(), logits.float().cpu())


def generated_tokens(model: Transformer, batch: Batch, mode: str) -> Tokens:
    """`batch.tokens`, with the model's own answers. Where tasks select, those may be longer."""
    check_choice("mode", mode, MODES)
    vocab, tokens = model.suite.vocab, batch.tokens.clone()
    if mode == "teacher":
        return tokens
    if mode == "free" and model.suite.selects:
        said = model.generate(batch).cpu()
        return widened_to(said, max(said.shape[1], tokens.shape[1]))
    for answers in decode_answers(model, batch, mode):
        values = vocab.best_values(answers.logits)
        if mode == "rollout":
            values[:, -1] = vocab.decode(answers.targets)[:, -1]
        has_stopped, rows = answers.logits[:, 0].isnan(), tokens[answers.rows]
        rows[:, 1:][is_scored(vocab, rows)] = vocab.encode(values).masked_fill(has_stopped, PAD)
        tokens[answers.rows] = rows
    return tokens


def widened_to(tokens: Tokens, width: int) -> Int[Tensor, "batch width"]:
    return F.pad(tokens, (0, width - tokens.shape[1]), value=PAD)


def generated_meta(batch: Batch, said: Tokens) -> pd.DataFrame:
    """`batch.meta` for these tokens. `next_` is what was said next, and `wanted_` what was due."""
    layout = Layout(batch.suite, said)
    meta, is_real = layout.table(batch.sequence), said != PAD
    predicts = layout.mask("predicting")[is_real.numpy()]
    following = meta.groupby("row").shift(-1)
    for name in meta.filter(regex="^next_"):
        field = name.removeprefix("next_")
        meta[f"wanted_{field}"], meta[name] = meta[name], following[field].where(predicts)

    is_same = said == widened_to(batch.tokens, said.shape[1])
    next_is_same = torch.cat([is_same[:, 1:], is_same[:, -1:]], dim=1)
    has_erred = (is_real & ~is_same).roll(-1, dims=1)[is_real].numpy()  # also about when to stop
    is_right = pd.Series(next_is_same[is_real].numpy(), dtype="boolean")
    meta["said_right"] = is_right.where(predicts & following["pos"].notna() | has_erred)

    # A column of the user's may describe a true token that was not said.
    for name in batch.meta.columns.drop(meta.columns, errors="ignore"):
        by_row = batch.meta.groupby("row")[name]
        is_by_row = by_row.nunique(dropna=False).max() == 1
        places = meta[["row", "pos"]].assign(pos=0) if is_by_row else meta[["row", "pos"]]
        values = places.merge(batch.meta[["row", "pos", name]], how="left")[name]
        meta[name] = values.where((is_same & next_is_same)[is_real].numpy() | is_by_row)
    return meta
