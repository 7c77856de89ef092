"""The logits behind each answer token, in each mode, a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import check_choice
from interp.execution import chunks
from interp.execution.decoding import Choose, Decoder, check_logits
from interp.execution.routes import Route, answer_logits, choose_route
from interp.execution.sampling import greedy
from interp.model import Transformer
from interp.network.loss import is_scored
from interp.network.network import check_batch
from interp.tasks import PAD, Batch
from interp.tasks.vocabulary import Vocabulary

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
    size = chunks.TOKENS_PER_PASS if mode == "teacher" else chunks.TOKENS_PER_DECODING
    for rows, part in chunks.split_batch(route, batch, size):
        tokens = part.tokens.to(model.cfg.device)
        scored = is_scored(model.suite.vocab, tokens)
        with torch.no_grad():
            if mode == "teacher":
                logits = check_logits(model, answer_logits(model, route, tokens, rows))
            else:
                logits = _decoded_logits(model, route, tokens, rows, mode)[:, :-1][scored]
        owner, targets = scored.nonzero()[:, 0], tokens[:, 1:][scored]
        yield Answers(rows, owner.cpu(), targets.cpu(), logits.float().cpu())


def _decoded_logits(
    model: Transformer,
    route: Route,
    truth: Int[Tensor, "batch pos"],
    rows: Int[np.ndarray, " batch"],
    mode: str,
) -> Float[Tensor, "batch pos d_out"]:
    vocab, prompts = model.suite.vocab, truth.clone()
    prompts[:, 1:][is_scored(vocab, truth)] = PAD
    choose = _with_true_kinds(vocab, truth) if mode == "rollout" else greedy(model.suite)
    return Decoder(model, route, [vocab.eos]).fill(prompts, (truth != PAD).sum(1), rows, choose)


def _with_true_kinds(vocab: Vocabulary, truth: Int[Tensor, "batch pos"]) -> Choose:
    """The paper's rollout: whether a task token, an item or EOS comes next is given."""
    next_kinds = vocab.decode(truth)[..., -1].roll(-1, dims=1)

    def choose(logits: Float[Tensor, "batch d_out"], at: Tensor) -> Int[Tensor, " batch"]:
        values = vocab.best_values(logits)
        values[:, -1] = next_kinds.gather(1, at[:, None])[:, 0]
        return vocab.encode(values)

    return choose
