"""What ablation and patching share: put other values at some sites and tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.digests import digest
from interp.errors import InputError
from interp.model.hook_points import Edit
from interp.model.passes import Pass
from interp.model.running.capture import capture_with_graph
from interp.model.running.routes import example_row
from interp.model.sites import Site, SiteNames, find_sites, is_attention_map, positions_first
from interp.model.transformer import Transformer
from interp.seeds import forked_generators
from interp.tasks import Selection

Units = int | Iterable[int] | None
# (hook, activation, pass) -> values. Both tensors have their positions on axis 1.
Values = Callable[[str, Tensor, Pass], Tensor]


def replacing(sites: Sequence[Site], tokens: Selection, values: Values) -> dict[str, Edit]:
    def edit(hook: str, at_hook: list[Site], activation: Tensor, forward_pass: Pass) -> Tensor:
        activation = positions_first(hook, activation)
        chosen = coordinates(at_hook, activation)
        if not tokens.is_everything:
            chosen = chosen & spread_over(activation, forward_pass.chosen(tokens))
        replacement = values(hook, activation, forward_pass).to(activation)
        return positions_first(hook, torch.where(chosen, replacement, activation))

    return {hook: partial(edit, hook, at_hook) for hook, at_hook in by_hook(sites).items()}


def coordinates(sites: Sequence[Site], activation: Tensor) -> Bool[Tensor, "..."]:
    """Which of a token's values these sites of one hook cover."""
    chosen = torch.zeros(activation.shape[2:], dtype=torch.bool, device=activation.device)
    for site in sites:
        of_site = chosen if site.head is None else chosen[site.head]
        of_site.view(-1)[slice(None) if site.units is None else list(site.units)] = True
    return chosen


def find_units(model: Transformer, names: SiteNames, units: Units) -> list[Site]:
    """The named sites, each cut down to `units`."""
    sites = find_sites(model, names)
    if units is None:
        return sites
    listed = units.tolist() if isinstance(units, Tensor | np.ndarray) else units
    numbers = np.array(list(listed) if isinstance(listed, Iterable) else [listed])
    if numbers.size == 0 or numbers.ndim > 1 or numbers.dtype.kind not in "iu":
        raise InputError(
            f"units= takes the numbers of coordinates, such as [3, 17], not {units!r}."
        )
    for site, width in widths(model, sites).items():
        outside = numbers[(numbers < 0) | (numbers >= width)]
        if len(outside):
            raise InputError(f"{site.name} has no unit {outside[0]}. It has 0 to {width - 1}.")
    return [replace(site, units=tuple(np.unique(numbers).tolist())) for site in sites]


def each_unit(model: Transformer, sites: Sequence[Site]) -> list[Site]:
    """A site for each of their units."""
    return [
        replace(site, units=(unit,))
        for site, width in widths(model, sites).items()
        for unit in site.units or range(width)
    ]


def widths(model: Transformer, sites: Sequence[Site]) -> dict[Site, int]:
    return {site: tokens[0].numel() for site, tokens in example_activations(model, sites).items()}


@torch.no_grad()
def example_activations(model: Transformer, sites: Sequence[Site]) -> dict[Site, Tensor]:
    """Each site's activations on a short row, by token."""
    check_have_widths(sites)
    hooks, row = [site.hook for site in sites], example_row(model.suite)
    with forked_generators(model.cfg.device):
        captured = capture_with_graph(model.copy(), row, hooks)
    for hook, activation in captured.items():
        if activation.shape[:2] != row.shape:
            raise InputError(f"{hook} must hold [batch, pos, ...], not {list(activation.shape)}.")
    by_token = {site: captured[site.hook][0] for site in sites}
    return {site: x if site.head is None else x[:, site.head] for site, x in by_token.items()}


def check_have_widths(sites: Sequence[Site]) -> None:
    for site in sites:
        if is_attention_map(site.hook):
            raise InputError(f"{site.name} has no fixed width. Use interp.knock_out, or a hook.")


def by_hook(sites: Sequence[Site]) -> dict[str, list[Site]]:
    grouped: dict[str, list[Site]] = {}
    for site in sites:
        grouped.setdefault(site.hook, []).append(site)
    return grouped


def spread_over(activation: Tensor, mask: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "..."]:
    """A mask of tokens, with axes of size 1 to broadcast against a [batch, pos, ...] activation."""
    if mask.shape != activation.shape[:2]:
        raise InputError(f"Tokens need a site of [batch, pos, ...], not {list(activation.shape)}.")
    return mask.reshape(*mask.shape, *[1] * (activation.ndim - 2))


def take(
    stored: Tensor, rows: Int[np.ndarray, " batch"], at: Int[np.ndarray, "batch query"]
) -> Tensor:
    """Rows of `stored` at some positions. A position past its end gets the last one."""
    return stored[torch.tensor(rows)[:, None], torch.tensor(at).clamp(max=stored.shape[1] - 1)]


def name_of(*values: Tensor) -> str:
    """Paused runs know their interventions by these, so they must not change."""
    return digest(*(tensor.detach().cpu().double() for tensor in values), size=6)
