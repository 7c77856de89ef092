"""What `patching_effects` patches one at a time: sites, their units, edges or paths.

Each target can be patched exactly, or by an amount: 0 leaves it alone, and 1 is the exact patch.
`layers` has the first layer that each changes. Those before it can run once, under `upstream`.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.interventions.edges import EdgePatcher
from interp.interventions.patching import check_pairs, from_source, patch_note
from interp.interventions.replacing import Values, coordinates, replacing
from interp.interventions.source_runs import SourceRunner
from interp.model.hook_points import editing
from interp.model.passes import Pass
from interp.model.sites import EMBED, Site, receivers, with_gap_weights
from interp.model.transformer import Transformer
from interp.tasks import Pairs, Selection

# By a target's number, an amount for each row of the pass.
Amounts = Mapping[int, Float[Tensor, " row"]]


def columns_of(site: Site, by_unit: bool) -> dict[str, str | int]:
    """What names a site's lines in a table of effects."""
    if by_unit and site.units:
        return {"component": site.name, "unit": site.units[0]}
    return {"component": site.label}


class SiteTargets:
    def __init__(
        self,
        model: Transformer,
        pairs: Pairs,
        tokens: Selection,
        sites: Sequence[Site],
        by_unit: bool,
    ) -> None:
        check_pairs(model, pairs)
        self.model, self.tokens = model, tokens
        self.columns = [columns_of(site, by_unit) for site in sites]
        self.notes = [patch_note(pairs, tokens.describe([site.label])) for site in sites]
        self.layers, self.upstream = [site.layer for site in sites], nullcontext
        self._sites = [with_gap_weights(model, [site]) for site in sites]
        hooks = [site.hook for site in with_gap_weights(model, [EMBED, *sites])]
        self.runner = SourceRunner(model, hooks, pairs.source)
        self.source = from_source(self.runner, pairs)
        self._editing = partial(
            editing, model, runner=self.runner, row_specific=True, tokens=tokens
        )

    def patched(self, target: int) -> AbstractContextManager[None]:
        edits = replacing(self._sites[target], self.tokens, self.source)
        return self._editing(edits, self.notes[target])

    def patched_by(self, amounts: Amounts, change: Values) -> AbstractContextManager[None]:
        moved = [(site, amounts[target]) for target in amounts for site in self._sites[target]]

        def values(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
            by_row = (-1, *[1] * (activation.ndim - 1))
            shares = sum(
                amount.to(activation).view(by_row) * coordinates([site], activation)
                for site, amount in moved
                if site.hook == hook
            )
            return activation + shares * change(hook, activation, forward_pass)

        return self._editing(replacing([site for site, _ in moved], self.tokens, values))


class EdgeTargets:
    """Each is a set of edges. `column` names it: an "edge", or a "component" for its path."""

    def __init__(
        self,
        model: Transformer,
        pairs: Pairs,
        tokens: Selection,
        paths: Mapping[str, list[str]],
        column: str,
    ) -> None:
        self.model, self._paths = model, list(paths.values())
        self._patcher = patcher = EdgePatcher(model, pairs, tokens)
        self._weights = torch.stack([patcher.ones_at(path) for path in self._paths])
        self.columns: list[dict[str, str | int]] = [{column: name} for name in paths]
        if column == "edge":
            self.notes = [patcher.note(weights) for weights in self._weights]
        else:
            self.notes = [patcher.path_note(path) for path in self._paths]
        self.runner, self.source = patcher.runner, patcher.source
        layers = {name: site.layer for name, site in receivers(model).items()}
        self.layers = [min(layers[edge.split("->")[1]] for edge in path) for path in self._paths]
        self.upstream = patcher.noting

    def patched(self, target: int) -> AbstractContextManager[None]:
        return self._patcher.patching(self._weights[target], self.notes[target])

    def patched_by(self, amounts: Amounts, change: Values) -> AbstractContextManager[None]:
        weights = torch.stack(list(amounts.values()), dim=1) @ self._weights[list(amounts)]
        edges = [edge for target in amounts for edge in self._paths[target]]
        return self._patcher.patching(weights, change=change, edges=edges)


Targets = SiteTargets | EdgeTargets
