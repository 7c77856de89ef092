"""Decoding against a known answer, which serves as a draft.

Greedy decoding sees the same tokens as teacher forcing until a row's first mistake. So one
teacher-forced pass settles every row up to there, and only the rest is decoded.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.model.loss import is_scored
from interp.model.network import Network
from interp.model.running import chunks
from interp.model.running.decoding import Decoder, check_logits
from interp.model.running.routes import Route, answer_logits
from interp.tasks import PAD

# A draft that settles less than this share of the answers costs more than it saves.
_WORTH_DRAFTING = 0.4


@dataclass
class AnswerDecoder:
    """Under `given_kinds`, the paper's rollout, the model is told where items and EOS come."""

    model: Network
    route: Route
    given_kinds: bool

    def __post_init__(self) -> None:
        self._drafts = self.route in (Route.PACKED, Route.CHUNKED)
        self._decoder = Decoder(self.model, self.route, [self.model.suite.vocab.eos])

    @torch.no_grad()
    def logits(
        self, truth: Int[Tensor, "batch pos"], rows: Int[np.ndarray, " batch"]
    ) -> Float[Tensor, "scored d_out"]:
        """The logits behind each answer token, and NaN once free decoding has stopped."""
        scored, ends = is_scored(self.model.suite.vocab, truth), (truth != PAD).sum(1)
        shape = (int(scored.sum()), self.model.suite.vocab.n_units)
        logits = ends.new_empty(shape, dtype=torch.float32)
        line = scored.flatten().cumsum(0).view(scored.shape) - 1
        # How many of a row's true tokens the model is known to arrive at.
        settled = ends - scored.sum(1)

        for part in chunks.chunks(self.route, ends.cpu().numpy(), chunks.TOKENS_PER_PASS):
            if not self._drafts:
                break
            drafted, agreed = self._verify(truth[part, : int(ends[part].max())], rows[part])
            logits[line[part][scored[part]]] = drafted
            settled[part] += agreed
            self._drafts = bool(agreed.sum() >= _WORTH_DRAFTING * len(drafted))

        (unsettled,) = np.nonzero((settled < ends).cpu().numpy())
        sizes = ends[unsettled].cpu().numpy()
        for chunk in chunks.chunks(self.route, sizes, chunks.TOKENS_PER_DECODING):
            part = unsettled[chunk]
            width = int(ends[part].max())
            decoded = self._decode(truth[part, :width], settled[part], rows[part])
            positions = torch.arange(1, width, device=ends.device)
            is_new = scored[part, : width - 1] & (positions >= settled[part, None])
            logits[line[part, : width - 1][is_new]] = decoded[:, :-1][is_new]
        return logits

    def _verify(
        self, truth: Int[Tensor, "batch pos"], rows: Int[np.ndarray, " batch"]
    ) -> tuple[Float[Tensor, "scored d_out"], Int[Tensor, " batch"]]:
        """Teacher-forced logits, and the count of each row's answer tokens before a mistake."""
        logits = answer_logits(self.model, self.route, truth, rows).float()
        check_logits(self.model, logits)
        scored = is_scored(self.model.suite.vocab, truth)
        wanted, is_wrong = truth[:, 1:][scored], torch.zeros_like(scored)
        is_wrong[scored] = self._chosen(logits, wanted) != wanted
        return logits, (scored & (is_wrong.cumsum(1) == 0)).sum(1)

    def _decode(
        self,
        truth: Int[Tensor, "batch pos"],
        settled: Int[Tensor, " batch"],
        rows: Int[np.ndarray, " batch"],
    ) -> Float[Tensor, "batch pos d_out"]:
        positions = torch.arange(truth.shape[1], device=truth.device)
        tokens, following = truth.where(positions < settled[:, None], PAD), truth.roll(-1, dims=1)

        def choose(logits: Tensor, at: Tensor) -> Tensor:
            return self._chosen(logits, following.gather(1, at[:, None])[:, 0])

        return self._decoder.fill(tokens, (truth != PAD).sum(1), rows, choose)

    def _chosen(
        self, logits: Float[Tensor, "token d_out"], wanted: Int[Tensor, " token"]
    ) -> Int[Tensor, " token"]:
        vocab = self.model.suite.vocab
        values = vocab.best_values(logits)
        if self.given_kinds:
            values[:, -1] = vocab.decode(wanted)[:, -1]
        return vocab.encode(values)
