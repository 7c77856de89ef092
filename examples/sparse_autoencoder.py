"""Train a sparse autoencoder on layer 0 with sae-lens, splice it in, and name its latents.

Needs the extra: pip install ".[sae]"

    python examples/sparse_autoencoder.py --latents 1024 --steps 3000
"""

import argparse

import numpy as np
import pandas as pd
import torch
from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig

import interp

SITE = "blocks.0.hook_resid_post"
ROLES = ["input", "output"]
TOKENS_PER_STEP = 512

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="six-task", help="a shipped model, or a run folder")
parser.add_argument("--latents", type=int, default=256)
parser.add_argument("--active", type=int, default=16, help="latents that a token may use")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

model = interp.load(options.model)
lengths = (2, min(25, model.suite.max_length))
fitting, held_out = model.suite.sample(500, lengths, seed=options.seed).split(0.8, options.seed)
stream = torch.from_numpy(interp.collect(model, fitting, SITE, ROLES).values)


def training_batches():
    rng = torch.Generator().manual_seed(options.seed)
    while True:
        yield stream[torch.randint(len(stream), [TOKENS_PER_STEP], generator=rng)]


with torch.random.fork_rng():  # sae-lens draws its first weights from the global generator
    torch.manual_seed(options.seed)
    sizes = TopKTrainingSAEConfig(d_in=stream.shape[1], d_sae=options.latents, k=options.active)
    schedule = SAETrainerConfig(
        total_training_samples=options.steps * TOKENS_PER_STEP,
        train_batch_size_samples=TOKENS_PER_STEP,
        lr=3e-3,
        lr_end=3e-4,
        lr_scheduler_name="cosineannealing",
    )
    sae = SAETrainer(schedule, TopKTrainingSAE(sizes), training_batches()).fit()
sae.eval().requires_grad_(False)

tables = [interp.evaluate(model, held_out)]
# The mean is what a splice that kept nothing would score.
mean = stream.mean(0)
for name, splice in {"the autoencoder": sae, "its mean": lambda x: mean.expand_as(x)}.items():
    with interp.edit(model, SITE, splice, role=ROLES, name=name):
        tables.append(interp.evaluate(model, held_out))
accuracy = interp.summarize(pd.concat(tables), metrics=["item_accuracy", "label_accuracy"])
intact = tables[0][["item_accuracy", "label_accuracy"]].mean()
accuracy["kept"] = accuracy["mean"] / accuracy["metric"].map(intact)
print(accuracy.drop(columns=["mode", "sequences"]).round(3).to_string(index=False))


def encode(values, meta):
    return sae.encode(torch.from_numpy(values)), meta


def f1_scores(fires, holds):
    """For each latent, how well "it fires" stands for "the token has this value"."""
    return 2 * fires[holds].sum(axis=0) / (fires.sum(axis=0) + holds.sum())


# Each value's latent is chosen on half of the held-out sequences, and scored on the others.
latents = interp.collect(model, held_out, SITE, ROLES).map(encode)
fires = latents.values > 0
is_choosing = (latents.meta["sequence"] % 2 == 0).to_numpy()
matches = []
for column in ["task", "role", *model.suite.feature_names, "label"]:
    for value in latents.meta[column].unique():
        holds = (latents.meta[column] == value).to_numpy(dtype=bool)
        if holds[is_choosing].any() and holds[~is_choosing].any():
            latent = np.argmax(f1_scores(fires[is_choosing], holds[is_choosing]))
            f1 = f1_scores(fires[~is_choosing], holds[~is_choosing])[latent]
            always = 2 * holds.mean() / (1 + holds.mean())
            matches.append((column, value, latent, f1, always))
matches = pd.DataFrame(matches, columns=["column", "value", "latent", "f1", "always_firing"])
print("F1 of each value's best latent, averaged by column:")
print(matches.groupby("column", sort=False)[["f1", "always_firing"]].mean().round(2))
print(matches.nlargest(5, "f1").round(2).to_string(index=False))
