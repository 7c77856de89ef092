"""SOAP (Vyas et al., 2024): AdamW in the eigenbasis of each weight's gradient covariances.

torch has no such optimizer. This one keeps its state in plain tensors, so that a checkpoint needs
no pickle.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Matrix = Float[Tensor, "row column"]
State = dict[str, Tensor]


class SOAP(torch.optim.Optimizer):
    """For matrices, and for [head, d_model, d_head] weights, whose heads are set side by side."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float],
        weight_decay: float = 0.0,
        refresh_every: int = 20,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.refresh_every = refresh_every

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                # Rows lead, so a head's columns lie beside the next head's.
                view = weight.movedim(-2, 0)
                gradient = weight.grad.movedim(-2, 0).flatten(1)
                direction = self._direction(self.state[weight], gradient, *group["betas"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                view.sub_(direction.view(view.shape), alpha=group["lr"])

    def _direction(self, state: State, gradient: Matrix, beta1: float, beta2: float) -> Matrix:
        if not state:
            state.update(_initial_state(gradient))
        step = int(state["step"].add_(1))
        state["left_covariance"].addmm_(gradient, gradient.T, beta=beta2, alpha=1 - beta2)
        state["right_covariance"].addmm_(gradient.T, gradient, beta=beta2, alpha=1 - beta2)

        left, right = state["left"], state["right"]
        rotated = left.T @ gradient @ right
        mean = state["mean"].lerp_(rotated, 1 - beta1)
        square = state["square"].lerp_(rotated.square(), 1 - beta2)
        spread = (square / (1 - beta2**step)).sqrt_().add_(1e-8).mul_(1 - beta1**step)
        direction = left @ (mean / spread) @ right.T
        if step % self.refresh_every == 1 % self.refresh_every:
            _refresh_bases(state)
        return direction


def _initial_state(gradient: Matrix) -> State:
    state = {"step": torch.zeros(()), "mean": gradient * 0, "square": gradient * 0}
    for side, size in zip(("left", "right"), gradient.shape, strict=True):
        state[side] = torch.eye(size).to(gradient)
        state[f"{side}_covariance"] = gradient.new_zeros(size, size)
    return state


def _refresh_bases(state: State) -> None:
    """Move to the current eigenbases, and carry Adam's moments into them."""
    turns = []
    for side in ("left", "right"):
        covariance = state[f"{side}_covariance"]
        # Scaled and lifted off zero: eigh can fail on tiny or repeated zero eigenvalues.
        lifted = covariance / (covariance.trace() + 1e-30) + 1e-9 * torch.eye(len(covariance)).to(
            covariance
        )
        basis = torch.linalg.eigh(lifted).eigenvectors.contiguous()
        turns.append(basis.T @ state[side])
        state[side] = basis
    left, right = turns
    state["mean"] = left @ state["mean"] @ right.T
    state["square"] = left.square() @ state["square"] @ right.square().T
