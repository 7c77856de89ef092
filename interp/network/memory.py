"""The key-value cache."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn


@dataclass(eq=False)
class Memory:
    """The keys and values so far, for a batch of this `shape`: rows by positions.

    The next pass computes `positions` of `rows`. Each row has its own.
    """

    shape: tuple[int, int]
    positions: Int[Tensor, "batch query"] = field(init=False)
    rows: slice = field(init=False)
    _stored: dict[nn.Module, Tensor] = field(default_factory=dict, init=False)

    def aim(self, positions: Int[Tensor, "batch query"], rows: slice = slice(None)) -> None:
        self.positions, self.rows = positions, rows

    def keep(self, rows: Bool[Tensor, " batch"]) -> None:
        """Forget the other rows."""
        self.shape = (int(rows.sum()), self.shape[1])
        self._stored = {layer: stored[:, rows] for layer, stored in self._stored.items()}

    def extend(
        self,
        layer: nn.Module,
        k: Float[Tensor, "batch head query d_head"],
        v: Float[Tensor, "batch head query d_head"],
    ) -> tuple[Float[Tensor, "batch head key d_head"], Float[Tensor, "batch head key d_head"]]:
        """Store a layer's keys and values at `positions`, and return all that it has so far."""
        if layer not in self._stored:
            n_rows, n_positions = self.shape
            self._stored[layer] = k.new_zeros(2, n_rows, k.shape[1], n_positions, k.shape[3])
        keys, values = self._stored[layer][:, self.rows]
        rows = torch.arange(len(k), device=k.device)[:, None]
        keys[rows, :, self.positions] = k.transpose(1, 2)
        values[rows, :, self.positions] = v.transpose(1, 2)
        seen = int(self.positions.max()) + 1
        return keys[:, :, :seen], values[:, :, :seen]
