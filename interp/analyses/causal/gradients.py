"""Attribution patching and integrated gradients: estimate many patches from one pass.

A score's slope in how far a target is patched comes from autograd, through the same edits that make
the exact patch. So every norm is differentiated as the model computes it, and the stream is never
taken for a plain sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyses.causal.targets import Amounts, Targets
from interp.errors import InputError
from interp.evaluation.pairs import LOG_PROBS, pair_scores
from interp.model.hook_points import editing
from interp.model.passes import Pass
from interp.model.running.capture import Captured
from interp.model.running.routes import answer_logits, choose_route
from interp.model.sites import EMBED, positions_first
from interp.tasks import Pairs

Rows = Int[np.ndarray, " row"]


@torch.inference_mode(False)
def estimate_rises(
    targets: Targets, pairs: Pairs, along: str | None, steps: int, at: str
) -> Float[np.ndarray, "target batch metric"]:
    """The rise in each of `LOG_PROBS`, from the slope at the base or its mean `along` a line."""
    numbers = range(len(targets.columns))
    midpoints = [(step + 0.5) / steps for step in range(steps)]
    rises = np.empty((len(numbers), len(pairs.base), len(LOG_PROBS)))
    for rows, _ in choose_route(targets.model, "score").split(pairs.base):
        slopes = _Slopes(targets, pairs, at, rows)
        if along == "site":
            estimates = torch.cat([slopes.along_site(number, midpoints) for number in numbers])
        elif along == "input":
            estimates = slopes.along_input(numbers, midpoints)
        else:
            estimates = slopes.at_amount(numbers, 0.0)
        rises[:, rows] = estimates.numpy()
    return rises


@dataclass
class _Slopes:
    """Of some rows' scores, in how far targets are patched. Each is [target, row, metric]."""

    targets: Targets
    pairs: Pairs
    at: str
    rows: Rows

    def along_site(self, number: int, amounts: Sequence[float]) -> Tensor:
        """The mean slope as one target goes from the base's activation to the source's."""
        return torch.stack([self.at_amount([number], amount) for amount in amounts]).mean(0)

    def along_input(self, numbers: Sequence[int], amounts: Sequence[float]) -> Tensor:
        """The mean slope towards each whole change, as the embeddings go to the source's."""
        runner, tokens = self.targets.runner, self.pairs.base[self.rows].tokens
        with torch.no_grad():
            base = runner.run(tokens, self.rows, runner.hooks, row_specific=True)
        slopes = []
        for amount in amounts:
            moved = {EMBED.hook: partial(self._moved_input, amount, base)}
            with editing(self.targets.model, moved, row_specific=True):
                slopes.append(self.at_amount(numbers, 0.0, base))
        return torch.stack(slopes).mean(0)

    @torch.enable_grad()
    def at_amount(
        self, numbers: Sequence[int], amount: float, base: Captured | None = None
    ) -> Tensor:
        model, tokens = self.targets.model, self.pairs.base[self.rows].tokens
        # An amount for each row, so that one backward pass gives every row its own slope.
        amounts = {n: torch.full([len(self.rows)], amount, requires_grad=True) for n in numbers}
        with self.targets.patched_by(amounts, partial(self._change, base)):
            route = choose_route(model, "score")
            logits = answer_logits(model, route, tokens.to(model.cfg.device), self.rows)
        source = self.pairs.source[self.rows].tokens
        scores = pair_scores(model, logits.float().cpu(), tokens, source, self.at)
        of_base, of_source = (self._gradient(scores[name], amounts) for name in LOG_PROBS[:2])
        return torch.stack([of_base, of_source, of_source - of_base], dim=-1)

    def _change(
        self, base: Captured | None, hook: str, activation: Tensor, forward_pass: Pass
    ) -> Tensor:
        """The way to the source: from the activation as it comes, or from `base`."""
        start = activation if base is None else positions_first(hook, base[hook])
        end = self.targets.source(hook, start, forward_pass).to(start)
        # Masked attention scores are minus infinity in both.
        return torch.where(end == start, 0.0, end - start)

    def _moved_input(
        self, amount: float, base: Captured, embedding: Tensor, forward_pass: Pass
    ) -> Tensor:
        return embedding + amount * self._change(base, EMBED.hook, embedding, forward_pass)

    def _gradient(
        self, scores: Float[Tensor, " row"], amounts: Amounts
    ) -> Float[Tensor, "target row"]:
        total = scores.nansum().requires_grad_()
        gradients = torch.autograd.grad(
            total, list(amounts.values()), retain_graph=True, allow_unused=True
        )
        for number, gradient in zip(amounts, gradients, strict=True):
            if gradient is None or not gradient.isfinite().all():
                name, *_ = self.targets.columns[number].values()
                raise InputError(
                    f"No finite gradient reaches {name}. A hook or a module may detach or replace "
                    "what follows it. Leave that site out, or use method='exact'."
                )
        return torch.stack(gradients)
