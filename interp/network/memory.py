"""The key-value cache."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn


@dataclass(eq=False)
class Memory:
    """The keys and values so far, for a batch of this `shape`: rows by positions.

    The next pass computes `positions`, of which each row has its own.
    """

    shape: tuple[int, int]
    positions: Int[Tensor, "batch query"] = field(init=False)
    _starting: Int[Tensor, " batch"] | None = field(default=None, init=False)
    _stored: dict[nn.Module, Tensor] = field(default_factory=dict, init=False)

    def start(self, rows: Int[Tensor, " batch"], size: int) -> None:
        """Next comes a pass over the first `size` positions of these rows."""
        self._starting = rows
        self.positions = torch.arange(size, device=rows.device).expand(len(rows), -1)

    def advance(self, at: Int[Tensor, " batch"]) -> None:
        """Next comes a pass over one position of each of the first `len(at)` rows."""
        self._starting, self.positions = None, at[:, None]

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
        keys, values = self._stored[layer]
        if self._starting is not None:
            keys[self._starting, :, : k.shape[2]] = k
            values[self._starting, :, : k.shape[2]] = v
            return k, v
        rows = torch.arange(len(k), device=k.device)[:, None]
        keys[rows, :, self.positions] = k.transpose(1, 2)
        values[rows, :, self.positions] = v.transpose(1, 2)
        seen = int(self.positions.max()) + 1
        return keys[: len(k), :, :seen], values[: len(k), :, :seen]
