"""Estimate what patching does from gradients, for many sites in one pass.

Each site is patched by an amount: 0 leaves it alone, and 1 is the exact patch. A score's slope in
that amount comes from autograd, through the same edits that make the exact patch. So every norm is
differentiated as the model computes it, and the stream is never taken for a plain sum.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.evaluation.pairs import LOG_PROBS, pair_scores
from interp.interventions.patching import EMBED, find_receivers, from_source, path_edits
from interp.interventions.replacing import chosen_roles, replacing
from interp.interventions.source_runs import SourceRunner
from interp.model.hook_points import Edit, editing
from interp.model.passes import Pass
from interp.model.running.capture import Captured
from interp.model.running.routes import answer_logits, choose_route
from interp.model.sites import Site, SiteNames, positions_first
from interp.model.transformer import Transformer
from interp.tasks import Pairs, Roles

Rows = Int[np.ndarray, " row"]
Slopes = Float[Tensor, "site row metric"]


@torch.inference_mode(False)
def estimate_rises(
    model: Transformer,
    pairs: Pairs,
    sites: Sequence[Site],
    to: SiteNames | None,
    role: Roles,
    along: str | None,
    steps: int,
    at: str,
) -> Float[np.ndarray, "site batch metric"]:
    """The rise in each of `LOG_PROBS`, from the slope at the base or its mean `along` a line."""
    patches = _PartialPatches(model, pairs, sites, to, role, at)
    midpoints = [(step + 0.5) / steps for step in range(steps)]
    rises = np.empty((len(sites), len(pairs.base), len(LOG_PROBS)))
    for rows, _ in choose_route(model, "score").split(pairs.base):
        if along == "site":
            slopes = torch.cat([patches.along_site(rows, site, midpoints) for site in sites])
        elif along == "input":
            slopes = patches.along_input(rows, midpoints)
        else:
            slopes = patches.at_base(rows)
        rises[:, rows] = slopes.numpy()
    return rises


class _PartialPatches:
    """Slopes of the scores in how far sites, or their direct paths, are patched."""

    def __init__(
        self,
        model: Transformer,
        pairs: Pairs,
        sites: Sequence[Site],
        to: SiteNames | None,
        role: Roles,
        at: str,
    ) -> None:
        self.model, self.pairs, self.sites, self.at = model, pairs, sites, at
        self.roles = chosen_roles(model.suite, role)
        self.receivers = None if to is None else find_receivers(model, to)
        self.runner = SourceRunner(model, [site.hook for site in (EMBED, *sites)])
        self.source = from_source(self.runner, pairs, raw=to is not None)

    def at_base(self, rows: Rows) -> Slopes:
        return self._slopes(rows, self.sites, 0.0)

    def along_site(self, rows: Rows, site: Site, amounts: Sequence[float]) -> Slopes:
        """The mean slope as one site goes from the base's activation to the source's."""
        return torch.stack([self._slopes(rows, [site], amount) for amount in amounts]).mean(0)

    def along_input(self, rows: Rows, amounts: Sequence[float]) -> Slopes:
        """The mean slope towards each site's whole change, as the embeddings go to the source's."""
        with torch.no_grad():
            tokens, hooks = self.pairs.base[rows].tokens, self.runner.hooks
            raw_hooks = [] if self.receivers is None else hooks
            base = self.runner.run(tokens, rows, hooks, raw_hooks, row_specific=True)
        slopes = []
        for amount in amounts:
            moved = self._moved(EMBED, None, torch.tensor([amount]), base)
            with editing(self.model, moved, row_specific=True):
                slopes.append(self._slopes(rows, self.sites, 0.0, base))
        return torch.stack(slopes).mean(0)

    @torch.enable_grad()
    def _slopes(
        self, rows: Rows, sites: Sequence[Site], amount: float, base: Captured | None = None
    ) -> Slopes:
        model, tokens = self.model, self.pairs.base[rows].tokens
        # An amount for each row, so that one backward pass gives every row its own slope.
        amounts = {site: torch.full([len(rows)], amount, requires_grad=True) for site in sites}
        moves = [self._moved(site, self.roles, amounts[site], base) for site in sites]
        if self.receivers is not None:
            moves = [path_edits(self.runner, moves, self.receivers)]
        with ExitStack() as stack:
            for edits in moves:
                stack.enter_context(editing(model, edits, runner=self.runner, row_specific=True))
            route = choose_route(model, "score")
            logits = answer_logits(model, route, tokens.to(model.cfg.device), rows).float().cpu()

        scores = pair_scores(model, logits, tokens, self.pairs.source[rows].tokens, self.at)
        of_base, of_source = (_gradient(scores[name], amounts) for name in LOG_PROBS[:2])
        return torch.stack([of_base, of_source, of_source - of_base], dim=-1)

    def _moved(
        self,
        site: Site,
        roles: Sequence[str] | None,
        amounts: Float[Tensor, " #row"],
        base: Captured | None = None,
    ) -> dict[str, Edit]:
        """Add a share of the way to the source: from the activation as it comes, or from `base`."""

        def values(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
            start = activation if base is None else positions_first(hook, base[hook])
            end = self.source(hook, start, forward_pass)
            # Masked attention scores are minus infinity in both.
            change = torch.where(end == start, 0.0, end - start)
            return activation + amounts.to(change).view(-1, *[1] * (change.ndim - 1)) * change

        return replacing([site], roles, values)


def _gradient(
    scores: Float[Tensor, " row"], amounts: dict[Site, Tensor]
) -> Float[Tensor, "site row"]:
    total = scores.nansum().requires_grad_()
    gradients = torch.autograd.grad(
        total, [*amounts.values()], retain_graph=True, allow_unused=True
    )
    for site, gradient in zip(amounts, gradients, strict=True):
        if gradient is None or not gradient.isfinite().all():
            raise InputError(
                f"No finite gradient reaches {site.name}. A hook or a module may detach or replace "
                "what follows it. Leave that site out, or use method='exact'."
            )
    return torch.stack(gradients)
