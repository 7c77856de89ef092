"""Edge attribution with integrated gradients: which edges carry the task?"""

import torch

import interp

model = interp.load("six-task").requires_grad_(False)
search, held_out = (model.suite.pairs(model.suite.sample(16, 8, seed=s), "task") for s in (0, 1))


def mean_slopes(amounts):  # as all edges go together from the base's values to the source's
    weights = torch.zeros(len(model.edges), requires_grad=True)
    for amount in amounts:
        with interp.patch_edges(model, search, weights + amount):
            base, source = search.log_probs(model(search.base))
        (source - base).nanmean().backward()
    return weights.grad / len(amounts)


rankings = {
    "integrated gradients": mean_slopes([(step + 0.5) / 8 for step in range(8)]),
    "one gradient": mean_slopes([0.0]),
    "random": torch.rand(len(model.edges), generator=torch.Generator().manual_seed(0)),
}
for name, scores in rankings.items():
    for size in (10, 20, 30):
        is_outside = torch.ones(len(model.edges)).index_fill(0, scores.abs().topk(size).indices, 0)
        with interp.patch_edges(model, held_out, is_outside):
            right = interp.evaluate_pairs(model, held_out)["base_accuracy"].mean()
        print(f"{name}: with the top {size} edges, {right:.0%} of held-out rows keep their task")
