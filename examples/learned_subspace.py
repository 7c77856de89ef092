"""Distributed alignment search (DAS): learn a subspace that holds the task."""

import torch

import interp

model, site, rank = interp.load("six-task").requires_grad_(False), "blocks.0.hook_resid_post", 5
directions = torch.randn(model.cfg.d_model, rank, generator=torch.Generator().manual_seed(0))
optimizer = torch.optim.Adam([directions.requires_grad_()], lr=0.03)
for seed in range(1, 101):
    pairs = model.suite.pairs(model.suite.sample(8, 8, seed=seed), "task", seed=seed)
    with interp.patch(model, pairs, site, subspace=torch.linalg.qr(directions).Q):
        _, source = pairs.log_probs(model(pairs.base))
    optimizer.zero_grad()
    (-source.nanmean()).backward()
    optimizer.step()

acts = interp.collect(model, model.suite.sample(50, 8, seed=1), site)
subspaces = {
    "learned": torch.linalg.qr(directions.detach()).Q,
    "the tasks' means": interp.feature_subspace(acts, "task", factors=["task"]),
    "random": interp.random_subspace(acts, rank, matched=True),
    "the whole site": None,
}
held_out = model.suite.pairs(model.suite.sample(100, 8, seed=0), "task")
for name, subspace in subspaces.items():
    with interp.patch(model, held_out, site, subspace=subspace):
        switched = interp.evaluate_pairs(model, held_out)["source_accuracy"].mean()
    print(f"{name}: {switched:.0%} of held-out answers switch to the other task")
