"""What ablation and patching share: put other values at some sites and roles."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.digests import digest
from interp.errors import InputError
from interp.model.hook_points import Edit
from interp.model.passes import Pass
from interp.model.sites import Site, positions_first
from interp.tasks import Roles, Suite
from interp.tasks.vocabulary import check_roles

# (hook, activation, pass) -> values. Both tensors have their positions on axis 1.
Values = Callable[[str, Tensor, Pass], Tensor]


def replacing(
    sites: Sequence[Site], roles: Sequence[str] | None, values: Values
) -> dict[str, Edit]:
    def edit(hook: str, heads: list[int | None], activation: Tensor, forward_pass: Pass) -> Tensor:
        activation = positions_first(hook, activation)
        chosen = torch.ones([1] * activation.ndim, dtype=torch.bool, device=activation.device)
        if None not in heads:
            is_chosen = [head in heads for head in range(activation.shape[2])]
            chosen = chosen & torch.tensor(is_chosen, device=chosen.device)[:, None]
        if roles is not None:
            chosen = chosen & spread_over(activation, forward_pass.has_role(roles))
        replacement = values(hook, activation, forward_pass).to(activation)
        return positions_first(hook, torch.where(chosen, replacement, activation))

    return {
        hook: partial(edit, hook, [site.head for site in at_hook])
        for hook, at_hook in by_hook(sites).items()
    }


def by_hook(sites: Sequence[Site]) -> dict[str, list[Site]]:
    grouped: dict[str, list[Site]] = {}
    for site in sites:
        grouped.setdefault(site.hook, []).append(site)
    return grouped


def spread_over(activation: Tensor, mask: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "..."]:
    """A mask of tokens, with axes of size 1 to broadcast against a [batch, pos, ...] activation."""
    return mask.reshape(*mask.shape, *[1] * (activation.ndim - 2))


def take(
    stored: Tensor, rows: Int[np.ndarray, " batch"], at: Int[np.ndarray, "batch query"]
) -> Tensor:
    """Rows of `stored` at some positions. A position past its end gets the last one."""
    return stored[torch.tensor(rows)[:, None], torch.tensor(at).clamp(max=stored.shape[1] - 1)]


def chosen_roles(suite: Suite, role: Roles) -> list[str] | None:
    roles = None if role is None else check_roles(role)
    if roles == ["task"] and not suite.task_tokens:
        raise InputError("This suite has no task tokens. Choose another role.")
    return roles


def name_of(*values: Tensor) -> str:
    """Paused runs know their interventions by these, so they must not change."""
    return digest(*(tensor.detach().cpu().double() for tensor in values), size=6)


def describe(names: Iterable[str], roles: Sequence[str] | None) -> str:
    return ", ".join(names) + (f" at {' and '.join(roles)}" if roles else "")
