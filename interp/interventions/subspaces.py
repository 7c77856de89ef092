"""Edit only the part of an activation that lies in a subspace."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError
from interp.interventions.replacing import Values, name_of, replacing
from interp.model.hook_points import editing
from interp.model.passes import Pass
from interp.model.sites import SiteNames, find_sites, is_attention_map
from interp.model.transformer import Transformer
from interp.tasks import Roles, Selection, Where


def project_out(
    model: Transformer,
    sites: SiteNames,
    subspace: Any,
    centre: Any = 0.0,
    *,
    role: Roles = None,
    where: Where = None,
) -> AbstractContextManager[None]:
    """Remove what activations hold along a subspace, inside a `with` block.

    Gradients reach a subspace or a centre that requires them.

    Args:
        model: The model to edit.
        sites: Names of hooks or components.
        subspace: One direction, orthonormal columns of shape [width, rank], or a `Probe`. Another
            probe can often read what is left: `erase` leaves nothing.
        centre: What the activations are set to along the subspace. With their mean, only their
            variation there is removed.
        role: Edit only tokens with this role, or with any of a list. By default, all.
        where: Edit only the tokens that pass a test, such as `lambda token: token["step"] == 3`,
            or that are true in booleans of the shape of `batch.tokens`.

    Returns:
        A context manager.

    Raises:
        InputError: If the columns are not orthonormal, or have another width than a site.
    """
    edited_sites, tokens = find_sites(model, sites), Selection.of(model.suite, role, where)
    part, point = Subspace(subspace), torch.as_tensor(centre)
    if point.shape not in ((), (part.width,)):
        raise InputError(f"The centre needs {part.width} values, not shape {tuple(point.shape)}.")
    place = tokens.describe(site.name for site in edited_sites)
    edits = replacing(edited_sites, tokens, part.within(lambda *_: point))
    return editing(
        model, edits, lambda: f"project {part.name(point)} out of {place}", tokens=tokens
    )


class Subspace:
    """One that is being learned is read at every pass, so it follows the optimizer's steps."""

    def __init__(self, subspace: Any) -> None:
        self._given = torch.as_tensor(getattr(subspace, "subspace", subspace))  # a Probe has one
        self._is_learned = self._given.requires_grad
        self._at_first = _orthonormal(self._given)
        self.width = len(self._at_first)

    @property
    def basis(self) -> Float[Tensor, "width rank"]:
        return _orthonormal(self._given) if self._is_learned else self._at_first

    def name(self, *others: Tensor) -> str:
        return f"{self.basis.shape[1]} dimensions ({name_of(self.basis, *others)})"

    def within(self, values: Values) -> Values:
        """`values` inside the subspace, and the activation as it is outside."""

        def mixed(hook: str, activation: Tensor, forward_pass: Pass) -> Tensor:
            if is_attention_map(hook) or activation.shape[-1] != self.width:
                raise InputError(
                    f"This subspace is for {self.width} dimensions, which {hook} does not have."
                )
            change = values(hook, activation, forward_pass).to(activation) - activation
            basis = self.basis.to(activation.dtype).to(activation.device)
            return activation + change @ basis @ basis.T

        return mixed


def _orthonormal(subspace: Tensor) -> Float[Tensor, "width rank"]:
    basis = subspace.cpu().double()  # in that order, because not every device has float64
    if basis.ndim == 1:
        basis = basis[:, None] / basis.norm()
    rounding = torch.finfo(subspace.dtype).eps if subspace.is_floating_point() else 0.0
    is_orthonormal = basis.ndim == 2 and torch.allclose(
        basis.T @ basis, torch.eye(basis.shape[1]).double(), atol=max(1e-4, rounding)
    )
    if not is_orthonormal:
        raise InputError(
            "A subspace is one direction, or a [width, rank] matrix with orthonormal columns, as "
            "from feature_subspace or scipy.linalg.orth. To learn one, pass torch.linalg.qr(W).Q."
        )
    return basis
