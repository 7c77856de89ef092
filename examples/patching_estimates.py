"""How well do the estimates of patching rank the exact effects, and what do they cost?

An effect is the mean rise in log_prob_diff, for one site under one task.
"""

import argparse
import time

import pandas as pd

import interp

METHODS = {
    "exact": {},
    "gradient": {"method": "gradient"},
    "integrated along the input": {"method": "integrated", "along": "input"},
    "integrated along the site": {"method": "integrated"},
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--models", nargs="+", default=["six-task", "six-task-exact"])
parser.add_argument("--change", default="task")
parser.add_argument("--sequences", type=int, default=8)
parser.add_argument("--length", type=int, default=10)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()


def searches(model):
    """Nodes: each head, head input and MLP. Paths: into the logits and the last heads' inputs."""
    heads = model.all_head_labels()
    last = model.cfg.n_layers - 1
    inputs = [f"{head}.{part}" for head in heads for part in "qkv"]
    mlps = [f"L{layer}MLP" for layer in range(last + 1) if model.cfg.d_mlp]
    receivers = ["logits", *(name for name in inputs if name.startswith(f"L{last}H"))]
    return {
        "nodes": [{"sites": [*heads, *inputs, *mlps]}],
        "paths": [{"to": receiver} for receiver in receivers],
    }


def measure(model, pairs, calls, method):
    """The effects, in an order that does not depend on the method, and the seconds they took."""
    steps = {"steps": options.steps} if method.get("method") == "integrated" else {}
    start = time.process_time()
    tables = [interp.patching_effects(model, pairs, **call, **method, **steps) for call in calls]
    seconds = time.process_time() - start
    return pd.concat(tables, ignore_index=True).query("metric == 'log_prob_diff'"), seconds


lines = []
for name in options.models:
    model = interp.load(name)
    batch = model.suite.sample(options.sequences, options.length, seed=options.seed)
    pairs = model.suite.pairs(batch, options.change, seed=options.seed)
    interp.patching_effects(model, pairs, "L0H0", method="gradient")  # imports are not timed
    for kind, calls in searches(model).items():
        for method, arguments in METHODS.items():
            effects, seconds = measure(model, pairs, calls, arguments)
            means = effects["mean"].reset_index(drop=True)
            if method == "exact":
                exact = means
            spearman = means.corr(exact, method="spearman")
            error = (means - exact).abs().sum() / exact.abs().sum()
            lines.append((name, kind, len(means), method, spearman, error, seconds))

columns = ["model", "kind", "effects", "method", "spearman", "error", "seconds"]
table = pd.DataFrame(lines, columns=columns)
print(table.round(3).to_string(index=False))
