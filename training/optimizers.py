"""The optimizers: AdamW, and SOAP for the matrices."""

from collections.abc import Collection
from functools import partial

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from training.recipes import Recipe

Matrix = Float[Tensor, "rows columns"]
State = dict[str, Tensor]

_NEW_BASES_EVERY = 10
_EPSILON = 1e-8
_SIDES = ("left", "right")


def make_optimizers(
    weights: Collection[nn.Parameter], recipe: Recipe
) -> list[torch.optim.Optimizer]:
    """Only matrices have weight decay."""
    matrices = [weight for weight in weights if weight.ndim > 1]
    vectors = [weight for weight in weights if weight.ndim <= 1]
    adam = partial(torch.optim.AdamW, lr=recipe.learning_rate, betas=recipe.betas, fused=True)
    # As a group, which may be empty.
    for_vectors = adam([{"params": vectors}], weight_decay=0.0)
    if recipe.optimizer == "soap":
        return [Soap(matrices, recipe), for_vectors]
    return [adam(matrices, weight_decay=recipe.weight_decay), for_vectors]


class Soap(torch.optim.Optimizer):
    """SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each matrix's gradients.

    It takes the same steps as pytorch-optimizer's, in less time, because the momentum is kept in
    the eigenbasis and is not rotated into it at every step. A matrix's state is its "step", Adam's
    two moments, and each side's "covariance" and "basis".
    """

    def __init__(self, matrices: list[nn.Parameter], recipe: Recipe) -> None:
        super().__init__(matrices, {"lr": recipe.learning_rate})
        self._recipe = recipe

    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is not None:
                _soap_step(weight, self.state[weight], self._recipe, group["lr"])


@torch.no_grad()
def _soap_step(weight: Tensor, state: State, recipe: Recipe, learning_rate: float) -> None:
    """Update `weight` and `state` in place. The first step only finds the bases."""
    assert weight.grad is not None
    # A layer's heads count as one matrix, side by side. W_O has the stream's axis last.
    gradient = weight.grad
    if weight.ndim == 3 and weight.shape[1] < weight.shape[2]:
        weight, gradient = weight.mT, gradient.mT
    gradient = einops.rearrange(gradient, "... rows columns -> rows (... columns)")
    if not state:
        state |= _first_state(gradient, recipe.betas[1])
        return
    step = int(state["step"].add_(1))
    left, right = state["left_basis"], state["right_basis"]
    first_beta, second_beta = recipe.betas

    rotated = left.T @ gradient @ right
    state["mean"].lerp_(rotated, 1 - first_beta)
    state["mean_square"].lerp_(rotated.square_(), 1 - second_beta)
    direction = left @ (state["mean"] / state["mean_square"].sqrt().add_(_EPSILON)) @ right.T
    by_head = direction.unflatten(1, (*weight.shape[:-2], -1)).movedim(0, -2)
    bias_correction = (1 - second_beta**step) ** 0.5 / (1 - first_beta**step)
    weight.sub_(by_head, alpha=learning_rate * bias_correction)
    weight.mul_(1 - learning_rate * recipe.weight_decay)

    for side, matrix in zip(_SIDES, (gradient, gradient.T), strict=True):
        state[f"{side}_covariance"].addmm_(
            matrix, matrix.T, beta=second_beta, alpha=1 - second_beta
        )
    if step % _NEW_BASES_EVERY == 0:
        _renew_bases(state)


def _first_state(gradient: Matrix, beta: float) -> State:
    state = {
        "step": torch.zeros((), dtype=torch.long),
        "mean": gradient.new_zeros(gradient.shape),
        "mean_square": gradient.new_zeros(gradient.shape),
    }
    for side, matrix in zip(_SIDES, (gradient, gradient.T), strict=True):
        covariance = (1 - beta) * (matrix @ matrix.T)
        # In float64, where a covariance of low rank cannot fail to converge.
        _, vectors = torch.linalg.eigh(covariance.cpu().double())
        state[f"{side}_covariance"] = covariance
        state[f"{side}_basis"] = vectors.flip(1).to(covariance.dtype).to(covariance).contiguous()
    return state


def _renew_bases(state: State) -> None:
    """One round of power iteration on each side, with the largest eigenvalues first."""
    momentum = state["left_basis"] @ state["mean"] @ state["right_basis"].T
    for axis, side in enumerate(_SIDES):
        basis = state[f"{side}_basis"]
        stretched = state[f"{side}_covariance"] @ basis
        order = (basis * stretched).sum(0).argsort(descending=True, stable=True)
        state["mean_square"] = state["mean_square"].index_select(axis, order)
        # In place, to keep the layout of a checkpoint's tensors: rounding depends on it.
        basis.copy_(torch.linalg.qr(stretched[:, order].cpu()).Q)
    state["mean"] = state["left_basis"].T @ momentum @ state["right_basis"]
