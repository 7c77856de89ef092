"""The optimizers of a recipe, with their state as named tensors that a checkpoint can hold."""

from collections.abc import Mapping

import torch
from torch import nn

from training.recipes import Recipe
from training.soap import State, soap_step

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
    """For matrices only."""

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
