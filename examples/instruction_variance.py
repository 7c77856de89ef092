"""The paper's question, asked of GPT-2: does an instruction reweight the variance of what follows?

The same lists of colored shapes follow "Sort by color" and "Sort by shape". At each item's last
token, the stream's variance is split by the item's color, its shape and its place in the list.

    python examples/instruction_variance.py --model distilbert/distilgpt2
"""

import argparse

import numpy as np
import pandas as pd
from transformer_lens.model_bridge import TransformerBridge

import interp

COLORS = ["red", "green", "blue", "yellow", "purple"]
SHAPES = ["circle", "square", "triangle", "star", "cross"]
TASKS = {"by color": "Sort these by color:", "by shape": "Sort these by shape:"}
FACTORS = ["color", "shape", "place"]
BLOCKS = 8

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="openai-community/gpt2", help="a name on Hugging Face")
parser.add_argument("--layer", type=int, help="by default, the last of the first half")
parser.add_argument("--lists", type=int, default=160)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--figure", default="instruction_variance.png")
options = parser.parse_args()

rng = np.random.default_rng(options.seed)
lines = []
pool = [f"{color} {shape}" for color in COLORS for shape in SHAPES]
for number in range(options.lists):
    items = ", ".join(rng.choice(pool, size=rng.integers(5, 9), replace=False))
    for task, instruction in TASKS.items():
        lines.append({"list": number, "task": task, "text": f"{instruction} {items}"})


def items_only(values, meta):
    """An item is read at its shape's token, where both of its words have been seen."""
    words = meta["token"].str.strip()
    meta = meta.assign(shape=words, color=words.shift(1))
    is_item = meta["shape"].isin(SHAPES) & meta["color"].isin(COLORS)
    meta = meta[is_item].assign(item=meta["color"] + " " + meta["shape"])
    return values[is_item], meta.assign(place=meta.groupby(["list", "task"]).cumcount())


model = TransformerBridge.boot_transformers(options.model, device="cpu")
layer = model.cfg.n_layers // 2 - 1 if options.layer is None else options.layer
site = f"blocks.{layer}.hook_resid_post"
tokens = interp.collect_text(model, pd.DataFrame(lines), site, position=None, group="list")
acts = tokens.map(items_only, item="item")

partition = interp.partition_by_task(acts, FACTORS, seed=options.seed)
interp.plot_partition(partition).savefig(options.figure)
print(f"{options.model}, {site}, {len(acts)} items. Shares of variance:")
print(partition.total.round(4))

# Each block of lists is an independent sample, so their spread gives the interval.
gains = []
for block in range(BLOCKS):
    in_block = acts[acts.meta["list"] % BLOCKS == block]
    shares = interp.partition_by_task(in_block, FACTORS, permutations=0).total
    difference = shares.loc["by color"] - shares.loc["by shape"]
    gains.append({"sequence": block, "color": difference["color"], "shape": -difference["shape"]})
summary = interp.summarize(pd.DataFrame(gains), seed=options.seed)
print("What a feature's share gains when the instruction names it:")
print(summary.drop(columns="sequences").round(4).to_string(index=False))
