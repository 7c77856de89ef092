"""Put a sparse transcoder in the place of layer 0's MLP, and rank its latents by ablation."""

import torch
from torch import nn
from transformer_lens.hook_points import HookPoint

import interp

torch.manual_seed(0)
model = interp.load("six-task")
train, search, held_out = (model.suite.sample(n, 8, seed=n) for n in (200, 6, 50))
inputs = torch.from_numpy(interp.collect(model, train, "blocks.0.hook_resid_mid").values)
coder = nn.Sequential(nn.Linear(192, 128), nn.ReLU(), HookPoint(), nn.Linear(128, 192))
optimizer = torch.optim.AdamW(coder.parameters(), lr=3e-3)
for rows in torch.randint(len(inputs), (1500, 256)):
    latents = coder[:3](inputs[rows])
    error = coder[3](latents) - model.blocks[0].mlp(inputs[rows]).detach()
    optimizer.zero_grad()
    (error.square().sum(1) + 0.1 * latents @ coder[3].weight.norm(dim=0)).mean().backward()
    optimizer.step()

model.blocks[0].mlp, site = coder, "blocks.0.mlp.2"  # the HookPoint, by its path
print(f"spliced in: {interp.evaluate(model, held_out)['item_accuracy'].mean():.1%} of items right")
effects = interp.ablation_effects(model, search, site, by_unit=True).query("metric == 'log_prob'")
drops = effects.groupby("unit")["mean"].mean()
choices = {"top": drops.nlargest(8), "random live": drops[drops != 0].sample(8, random_state=0)}
for name, chosen in choices.items():
    with interp.ablate(model, site, units=chosen.index):
        accuracy = interp.evaluate(model, held_out)["item_accuracy"].mean()
    print(f"without 8 {name} latents, {chosen.index.tolist()}: {accuracy:.1%}")
