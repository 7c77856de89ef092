"""The optimizers of a recipe, with their state as named tensors that a checkpoint can hold."""

from collections.abc import Mapping

import einops
import torch
from torch import Tensor, nn

from training.recipes import Recipe

State = dict[str, Tensor]
Weights = Mapping[str, nn.Parameter]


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
    """SOAP (Vyas et al., 2024): Adam, in the eigenbasis of each matrix's gradients.

    A layer's heads count as one matrix, side by side, so SOAP updates a copy of that shape.
    """

    # pytorch-optimizer keeps a matrix for each side under these keys, and two numbers.
    _PER_SIDE = ("GG", "Q")
    _NEW_BASES_EVERY = 10

    def __init__(self, weights: Weights, recipe: Recipe) -> None:
        from pytorch_optimizer import SOAP  # which takes seconds to import

        self._weights = weights
        self._matrices = {name: _as_matrix(weight).clone() for name, weight in weights.items()}
        self._numbers = {
            "precondition_frequency": self._NEW_BASES_EVERY,
            "shampoo_beta": recipe.betas[1],
        }
        self._soap = SOAP(
            self._matrices.values(),
            recipe.learning_rate,
            recipe.betas,
            weight_decay=recipe.weight_decay,
            **self._numbers,
        )
        (self._group,) = self._soap.param_groups

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for name, weight in self._weights.items():
            self._matrices[name].copy_(_as_matrix(weight))
            self._matrices[name].grad = None if weight.grad is None else _as_matrix(weight.grad)
        self._group["lr"] = learning_rate
        self._soap.step()
        for name, weight in self._weights.items():
            weight.copy_(_like_weight(self._matrices[name], weight))
        # A product's rounding depends on the layout, and a checkpoint's tensors are contiguous.
        for kept in self._soap.state.values():
            kept["Q"] = [basis.contiguous() for basis in kept["Q"]]

    def state(self) -> State:
        state = {"steps": torch.tensor(self._group.get("step", 0))}
        for name, matrix in self._matrices.items():
            for key, value in self._soap.state.get(matrix, {}).items():
                if key in self._PER_SIDE:
                    state |= {f"{name}/{key}/{side}": value[side] for side in (0, 1)}
                elif key not in self._numbers:
                    state[f"{name}/{key}"] = value
        return state

    def restore(self, state: State) -> None:
        self._group["step"] = int(state["steps"])
        self._soap.state.clear()
        for name, matrix in self._matrices.items():
            if kept := _copied_to(matrix.device, under(f"{name}/", state)):
                sides = {
                    key: [kept.pop(f"{key}/{side}") for side in (0, 1)] for key in self._PER_SIDE
                }
                self._soap.state[matrix] = {**kept, **sides, **self._numbers}


def make_optimizers(model: nn.Module, recipe: Recipe) -> list[AdamW | Soap]:
    weights = dict(model.named_parameters())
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


def _as_matrix(weight: Tensor) -> Tensor:
    """[head, d_model, d_head] as [d_model, head x d_head]. A matrix stays as it is."""
    return einops.rearrange(weight.detach(), "... rows columns -> rows (... columns)").contiguous()


def _like_weight(matrix: Tensor, weight: Tensor) -> Tensor:
    return matrix.unflatten(1, (*weight.shape[:-2], weight.shape[-1])).movedim(0, -2)
