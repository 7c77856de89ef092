"""Edit only the part of an activation that lies in a subspace."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError
from interp.interventions.replacing import Values, chosen_roles, describe, replacing
from interp.model import Transformer
from interp.model.passes import Pass, editing
from interp.model.sites import SiteNames, find_sites, is_attention_map
from interp.model.storage import checksum
from interp.tasks import Roles


def project_out(
    model: Transformer, sites: SiteNames, subspace: Any, centre: Any = 0.0, *, role: Roles = None
) -> AbstractContextManager[None]:
    """Set activations to `centre` along `subspace`: a direction, or orthonormal columns.

    With the activations' mean as `centre`, only their variation there is removed.
    """
    found, roles, basis = (
        find_sites(model, sites),
        chosen_roles(model.suite, role),
        check_basis(subspace),
    )
    point = torch.as_tensor(centre)
    if point.shape not in ((), (len(basis),)):
        raise InputError(f"The centre needs {len(basis)} values, not shape {tuple(point.shape)}.")
    values = within(basis, lambda *_: point)
    note = (
        f"project {name_subspace(basis, point)} out of {describe((s.name for s in found), roles)}"
    )
    return editing(model, replacing(found, roles, values), note)


def within(basis: Float[Tensor, "unit rank"], values: Values) -> Values:
    """`values` inside the subspace, and the activation as it is outside."""

    def mixed(hook: str, activation: Tensor, this: Pass) -> Tensor:
        if is_attention_map(hook) or activation.shape[-1] != len(basis):
            raise InputError(
                f"This subspace is for {len(basis)} units, which {hook} does not have."
            )
        change, own = (
            values(hook, activation, this).to(activation) - activation,
            basis.to(activation),
        )
        return activation + change @ own @ own.T

    return mixed


def name_subspace(basis: Float[Tensor, "unit rank"], *others: Tensor) -> str:
    """With a digest, so that results for two subspaces of one rank are never pooled."""
    content = b"".join(each.detach().cpu().double().numpy().tobytes() for each in (basis, *others))
    return f"{basis.shape[1]} dimensions ({checksum(content)[:6]})"


def check_basis(subspace: Any) -> Float[Tensor, "unit rank"]:
    basis = torch.as_tensor(subspace).detach().double().cpu()
    if basis.ndim == 1:
        basis = basis[:, None] / basis.norm()
    if basis.ndim != 2 or not torch.allclose(
        basis.T @ basis, torch.eye(basis.shape[1]).double(), atol=1e-4
    ):
        raise InputError(
            "A subspace is one direction, or a [units, rank] matrix with orthonormal columns, "
            "as from feature_subspace or scipy.linalg.orth."
        )
    return basis
