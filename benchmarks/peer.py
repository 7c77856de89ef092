"""A stock TransformerLens 4 model of our size.

It reads and predicts 73 ids, as many as our model has units. With our 6,258 ids its unembedding
would be most of its work, and the comparison would flatter us.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

import interp

IDS = 73


class Peer:
    def __init__(self) -> None:
        sizes = {"n_layers": 2, "d_model": 192, "n_heads": 4, "d_head": 48, "d_mlp": 64}
        config = sizes | {"n_ctx": 104, "d_vocab": IDS, "act_fn": "relu", "seed": 0}
        self.model: Any = TransformerBridge.boot_native(config, device="cpu")
        self.optimizer = torch.optim.Adam(self.model.parameters(), 5e-4, fused=True)

    def step(self, batch: interp.Batch) -> None:
        ids, scored = _ids(batch), batch.mask("predicting")[:, :-1]
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(ids[:, :-1])[scored], ids[:, 1:][scored]).backward()
        self.optimizer.step()

    def generate(self, batch: interp.Batch) -> None:
        """A call for each length, so that it spends nothing on padding."""
        for length in set(batch.lengths.tolist()):
            prompts = _ids(batch[batch.lengths == length])[:, : length + 2]
            self.model.generate(
                prompts, length + 2, stop_at_eos=False, do_sample=False, verbose=False
            )

    def run_with_cache(self, batch: interp.Batch) -> None:
        self.model.run_with_cache(_ids(batch))


def _ids(batch: interp.Batch) -> Int[Tensor, "batch pos"]:
    return batch.tokens % IDS
