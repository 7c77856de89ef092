"""The logits behind each answer token, in each mode, a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import check_choice
from interp.model.loss import is_scored
from interp.model.network import check_batch
from interp.model.running import chunks
from interp.model.running.decoding import check_logits
from interp.model.running.drafting import AnswerDecoder
from interp.model.running.routes import answer_logits, choose_route
from interp.model.transformer import Transformer
from interp.model.watching import refusing_edits_of_padding
from interp.tasks import Batch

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
    check_batch(model, batch)
    route = choose_route(model, "score" if mode == "teacher" else "rollout")
    decoder = AnswerDecoder(model, route, given_kinds=mode == "rollout")
    size = chunks.TOKENS_PER_PASS if mode == "teacher" else chunks.TOKENS_PER_DRAFT
    for rows, part in chunks.split_batch(route, batch, size):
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
