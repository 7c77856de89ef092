"""The optimizers, with their state as named tensors that a checkpoint can hold."""

from collections.abc import Mapping

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from training.recipes import Recipe

Weights = Mapping[str, nn.Parameter]
Matrix = Float[Tensor, "rows columns"]
State = dict[str, Tensor]

_NEW_BASES_EVERY = 10
_EPSILON = 1e-8
_SIDES = ("left", "right")


class AdamW:
    """Only matrices decay."""

    def __init__(self, weights: Weights, recipe: Recipe) -> None:
        self._weights = weights
        matrices = [weight for weight in weights.values() if weight.ndim > 1]
        vectors = [weight for weight in weights.values() if weight.ndim <= 1]
        groups: list[dict] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
        self._adam = torch.optim.AdamW(
            groups, recipe.learning_rate, recipe.betas, weight_decay=recipe.weight_decay, fused=True
        )

    def step(self, learning_rate: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._adam.step()

    def state(self) -> State:
        return {
            f"{name}/{key}": value
            for name, weight in self._weights.items()
            for key, value in self._adam.state.get(weight, {}).items()
        }

    def restore(self, state: State) -> None:
        for name, weight in self._weights.items():
            self._adam.state[weight] = _copied_to(weight.device, under(f"{name}/", state))


class Soap:
    """SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each matrix's gradients.

    It takes the same steps as pytorch-optimizer's, in less time, because the momentum is kept in
    the eigenbasis and is not rotated into it at every step. A matrix's state is its "step", Adam's
    two moments, and each side's "covariance" and "basis".
    """

    def __init__(self, weights: Weights, recipe: Recipe) -> None:
        self._weights, self._recipe = weights, recipe
        self._states: dict[str, State] = {name: {} for name in weights}

    def step(self, learning_rate: float) -> None:
        for name, weight in self._weights.items():
            if weight.grad is not None:
                soap_step(weight, self._states[name], self._recipe, learning_rate)

    def state(self) -> State:
        return {
            f"{name}/{key}": value
            for name, state in self._states.items()
            for key, value in state.items()
        }

    def restore(self, state: State) -> None:
        for name, weight in self._weights.items():
            self._states[name] = _copied_to(weight.device, under(f"{name}/", state))


def make_optimizers(weights: Weights, recipe: Recipe) -> list[AdamW | Soap]:
    matrices = {name: weight for name, weight in weights.items() if weight.ndim > 1}
    if recipe.optimizer == "adamw":
        return [AdamW(weights, recipe)]
    vectors = {name: weight for name, weight in weights.items() if name not in matrices}
    return [Soap(matrices, recipe), AdamW(vectors, recipe)]


def under(prefix: str, state: State) -> State:
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }


def _copied_to(device: torch.device, state: State) -> State:
    return {key: value.to(device, copy=True) for key, value in state.items()}


@torch.no_grad()
def soap_step(weight: Tensor, state: State, recipe: Recipe, learning_rate: float) -> None:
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
