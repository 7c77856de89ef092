"""TransformerLens 4's interchange tools on a sortlens model.

Swap one subspace of layer 0's output between two tasks, at the position that predicts the first
answer item. Does the answer start as the other task's would?
"""

import torch
from transformer_lens.tools.analysis import interchange

import interp

model = interp.load("six-task")
site = "blocks.0.hook_resid_post"
first = 12  # the position that predicts the first answer item
pairs = model.suite.pairs(model.suite.sample(100, 10, task="copy"), "task", to="reverse")
positions = torch.full([len(pairs.base)], first)
wanted = torch.from_numpy(pairs.source.layout["next_label"][:, first])


def label_logits(tokens):
    return model.suite.split_logits(model(tokens))["label"][:, first]


base, source = (
    interchange.collect_activations(model, site, side.tokens, label_logits, positions=positions)
    for side in (pairs.base, pairs.source)
)
tasks = ["copy"] * len(base) + ["reverse"] * len(source)
swap = interchange.SubspaceInterchange(
    interchange.mean_difference_basis(torch.cat([base, source]), tasks)
)
placebo = interchange.NormMatchedPlacebo(
    swap, interchange.random_basis(model.cfg.d_model, 1, seed=0)
)
for name, edit in {"task direction": swap, "placebo": placebo}.items():
    logits = interchange.intervened_logits(
        model, site, edit, pairs.base.tokens, source, label_logits, positions=positions
    )
    print(f"{name}: {(logits.argmax(-1) == wanted).float().mean():.0%} start with the last item")
