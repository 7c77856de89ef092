"""ACDC finds a circuit: from the logits down, cut each edge that the output hardly needs."""

import torch

import interp

model = interp.load("six-task").requires_grad_(False)
lists = [model.suite.sample(32, 8, task="sort_shape", seed=seed) for seed in range(4)]
search, held_out = interp.Pairs(*lists[:2], "list"), interp.Pairs(*lists[2:], "list")


def divergence(kept, pairs):
    """From the intact model, in nats a step, when all other edges carry another list's values."""
    intact = model(pairs.base)
    with interp.patch_edges(model, pairs, [edge for edge in model.edges if edge not in kept]):
        by_token = model.suite.kl_divergence(model(pairs.base), intact)
    return by_token[pairs.base.mask("predicting")].mean().item()


kept, so_far = set(model.edges), 0.0
for edge in reversed(model.edges):
    without = divergence(kept - {edge}, search)
    if without - so_far < 0.01:
        kept, so_far = kept - {edge}, without

orders = torch.rand(10, len(model.edges), generator=torch.Generator().manual_seed(0)).argsort()
controls = [divergence({model.edges[i] for i in order[: len(kept)]}, held_out) for order in orders]
print(f"ACDC keeps {len(kept)} of {len(model.edges)} edges: KL {divergence(kept, held_out):.2f}")
print(f"the best of 10 random sets of that size: KL {min(controls):.2f}")
