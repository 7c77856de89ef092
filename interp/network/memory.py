"""The key-value cache."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn


class Memory:
    """The keys and values so far. `positions` are those to compute next: each row has its own."""

    def __init__(self, n_positions: int, positions: Int[Tensor, "batch query"]) -> None:
        self.positions = positions
        self._n_positions = n_positions
        self._stored: dict[nn.Module, Tensor] = {}

    def extend(
        self,
        layer: nn.Module,
        k: Float[Tensor, "batch head query d_head"],
        v: Float[Tensor, "batch head query d_head"],
    ) -> tuple[Float[Tensor, "batch head key d_head"], Float[Tensor, "batch head key d_head"]]:
        """Store a layer's keys and values at `positions`, and return all that it has so far."""
        if layer not in self._stored:
            self._stored[layer] = k.new_zeros(2, *k.shape[:2], self._n_positions, k.shape[3])
        keys, values = self._stored[layer]
        rows = torch.arange(len(k), device=k.device)[:, None]
        keys[rows, :, self.positions] = k.transpose(1, 2)
        values[rows, :, self.positions] = v.transpose(1, 2)
        seen = int(self.positions.max()) + 1
        return keys[:, :, :seen], values[:, :, :seen]
