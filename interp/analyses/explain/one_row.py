"""Run one row of a batch, and say in words what the model predicts."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyses.explain.repairs import Step
from interp.errors import InputError
from interp.model.running.capture import Captured, capture, widened
from interp.model.running.decoding import check_logits
from interp.model.running.routes import choose_route, forward_logits
from interp.model.sites import positions_first
from interp.model.transformer import Transformer
from interp.tasks import Batch

Logits = Float[Tensor, " d_out"]


@dataclass
class RowRunner:
    """Runs one row: alone, or inside its batch if a user's hook or code may count on the rest."""

    model: Transformer
    batch: Batch
    row: int

    def __post_init__(self) -> None:
        needs_batch = not choose_route(self.model, "capture").chunked
        self._rows = np.arange(len(self.batch)) if needs_batch else np.array([self.row])
        self._line = self.row if needs_batch else 0
        self._tokens = self.batch[self._rows].tokens.to(self.model.cfg.device)
        self._size = int(self.batch[self.row].row_sizes[0])

    def logits(self) -> Float[Tensor, "pos d_out"]:
        logits = forward_logits(self.model, self._tokens, self._rows)[self._line, : self._size]
        return check_logits(self.model, widened(logits).cpu())

    def repeatable_logits(self) -> Float[Tensor, "pos d_out"]:
        first, second = self.logits(), self.logits()
        if not torch.allclose(first, second, atol=1e-4):
            raise InputError(
                "This model gives other logits each time it runs, so a repair could mend a step by "
                "luck. Call model.eval(), or seed the noise anew in each pass."
            )
        return first

    def capture(self, hooks: Iterable[str], step: Step) -> Captured:
        """Activations as [pos, ...], up to the step's position."""
        captured = capture(self.model, self._tokens, hooks, self._rows)
        return {
            hook: positions_first(hook, activation)[self._line, : step.pos + 1].cpu()
            for hook, activation in captured.items()
        }


def score_prediction(model: Transformer, logits: Logits, wanted_token: int) -> dict[str, object]:
    """The token that `logits` predict, whether it is the wanted one, and that one's probability."""
    predicted = int(model.suite.best_tokens(logits))
    log_probs = model.suite.vocab.log_probs(logits, torch.tensor(wanted_token))
    return {
        "predicted": token_name(model, predicted),
        "right": predicted == wanted_token,
        "probability": log_probs.sum().exp().item(),
    }


def has_stock_code(model: Transformer) -> bool:
    return not any(change.code for change in model.changes())


def token_name(model: Transformer, token: int) -> str:
    return model.suite.vocab.token_names(torch.tensor([token]))[0]
