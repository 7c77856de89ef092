"""The logits behind each answer token, in each mode, a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import check_choice
from interp.model import Transformer, generation
from interp.model.loss import is_scored
from interp.model.packed import can_pack, packed_logits
from interp.model.passes import Pass, split_batch
from interp.tasks import PAD, Batch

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
    size = {} if mode == "teacher" else {"tokens": generation.TOKENS_PER_CHUNK}
    for rows, part in split_batch(model, batch, **size):
        tokens = part.tokens.to(model.cfg.device)
        scored = is_scored(model.suite.vocab, tokens)
        with torch.no_grad():
            logits = _logits(model, tokens, scored, rows, mode)
        owner, targets = scored.nonzero()[:, 0], tokens[:, 1:][scored]
        yield Answers(rows, owner.cpu(), targets.cpu(), logits.float().cpu())


def _logits(
    model: Transformer, tokens: Tensor, scored: Tensor, rows: np.ndarray, mode: str
) -> Tensor:
    if mode != "teacher":
        kinds = model.suite.vocab.decode(tokens)[..., -1] if mode == "rollout" else None
        prompts = tokens.clone()
        prompts[:, 1:][scored] = PAD
        return generation.decode(model, prompts, (tokens != PAD).sum(1), rows, kinds)[:, :-1][
            scored
        ]
    if can_pack(model):
        return generation.check_logits(packed_logits(model, tokens))
    resid = model.run(Pass(model.suite, tokens, rows))
    return generation.check_logits(model.unembed(resid[:, :-1][scored]))
