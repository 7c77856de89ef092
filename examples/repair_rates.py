"""How often does one head's repair mend a mistake, and does it name a head that we broke?"""

import argparse
from itertools import compress

import numpy as np
import pandas as pd
import torch

import interp

CONFIDENCE = 0.9
CONTROLS_PER_HEAD = 4  # as many as there are repairs without the answer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="six-task")
parser.add_argument("--sequences", type=int, default=100)
parser.add_argument("--planted", type=int, default=30, help="mistakes for each broken head")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

model = interp.load(options.model).requires_grad_(False)
heads = [(layer, head) for layer, count in enumerate(model.cfg.heads) for head in range(count)]
rng = torch.Generator().manual_seed(options.seed)


def mended_by_chance(wrong, steps):
    """The control: a head attends to one random token. Does any head's draw mend the step?"""
    rows = np.arange(len(wrong))
    mended = np.zeros(len(wrong), dtype=bool)
    positions = (wrong.layout["step"] == steps[:, None]).argmax(axis=1)
    for layer, head in heads * CONTROLS_PER_HEAD:
        keys = (torch.rand(len(wrong), generator=rng) * torch.tensor(positions + 1)).long()

        def distract(pattern, hook, head=head, keys=keys):
            pattern[rows, head, positions] = torch.eye(pattern.shape[-1])[keys]

        with model.hooks([(f"blocks.{layer}.attn.hook_pattern", distract)]):
            tokens = interp.evaluate_tokens(model, wrong)
        at_step = tokens[tokens["step"] == steps[tokens["row"]]]
        mended |= np.exp(at_step["log_prob"].to_numpy()) >= CONFIDENCE
    return mended


def outcomes(explanation):
    repairs = explanation.repairs
    answer_free = repairs[~repairs["uses_answer"]]
    return {
        "without the answer": answer_free["mends"].any(),
        **repairs.groupby("repair")["mends"].any(),
        "any repair": repairs["mends"].any(),
        "without the answer, at confidence 0": answer_free["right"].any(),
    }


batch = model.suite.sample(options.sequences, (26, 50), seed=options.seed)
wrong = batch[~interp.evaluate(model, batch)["exact"]]
explanations = [interp.explain(model, wrong, row) for row in range(len(wrong))]
# The control and `redirect` are for steps that want an item.
wants_item = np.array([not explanation.wanted.startswith("<") for explanation in explanations])
wrong, explanations = wrong[wants_item], list(compress(explanations, wants_item))
real = pd.DataFrame(map(outcomes, explanations)).assign(sequence=wrong.sequence)
wrong_steps = np.array([explanation.step for explanation in explanations])
real["control"] = mended_by_chance(wrong, wrong_steps)
rates = interp.summarize(real)
print(f"The first wrong step of {len(wrong)} rows, out of {len(batch)}:")
print(rates.round(3).to_string(index=False))

batch = model.suite.sample(options.sequences, (5, 25), seed=options.seed)
batch = batch[interp.evaluate(model, batch)["exact"]]
lines = []
for layer, head in heads:
    broken = model.copy()
    W_Q = broken.blocks[layer].attn.W_Q
    W_Q[head] = W_Q[head].std() * torch.randn(W_Q[head].shape, generator=rng)
    for row in np.flatnonzero(~interp.evaluate(broken, batch)["exact"])[: options.planted]:
        for healthy in (None, model):
            named = interp.explain(broken, batch, row, healthy=healthy).head
            outcome = {f"L{layer}H{head}": "that head", None: "none"}.get(named, "another")
            lines.append((healthy is not None, f"L{layer}H{head}", outcome))
planted = pd.DataFrame(lines, columns=["with healthy", "broken", "named"])
print("\nThe head that is named, when one head's W_Q is replaced by noise:")
print(pd.crosstab([planted["with healthy"], planted["broken"]], planted["named"]))
