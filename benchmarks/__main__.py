"""`python -m benchmarks [ROW ...]` prints the figures of docs/performance.md."""

import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import interp
import training
from benchmarks.peer import Peer
from benchmarks.timing import medians, profile
from interp.errors import check_choices
from training.data import training_batches
from training.learner import Learner, choose_precision


def step() -> Iterator[str]:
    """128 sequences of mixed lengths 5-25, sampling and plain Adam included."""
    config = training.Config(recipe=training.Recipe(steps=1, learning_rate=5e-4))
    precision = choose_precision("auto", torch.device("cpu"))
    learner = Learner(interp.Transformer(), config.recipe, precision)
    batches, peer = training_batches(config, config.suite), Peer()
    own_steps, peer_steps = itertools.count(), itertools.count()

    def ours() -> None:
        learner.backward(batches(next(own_steps)))
        learner.update(0)

    for _ in range(200):  # bfloat16 compiles a kernel for each new shape, early in a run
        ours()
    square = torch.ones(2048, 2048, dtype=getattr(torch, precision))
    work = {"ours": ours, "peer": lambda: peer.step(batches(next(peer_steps)))}
    times = medians(work, 30) | medians({"product": lambda: square @ square}, 10)
    peak = 2 * len(square) ** 3 / times["product"]
    yield f"training step, {precision}: {_compared(times, 'peer')}"
    yield f"  the measured matrix-product peak is {peak / 1e9:.0f} GFLOP/s"
    profiles = {name: profile(function, 20) for name, function in work.items()}
    for name, (flops, _) in profiles.items():
        yield f"  {name}: {flops / 1e9:.1f} GFLOP, at {flops / times[name] / peak:.0%} of the peak"
    yield f"  our time: {profiles['ours'][1]}"


def recipes() -> Iterator[str]:
    """Whole calls of `train`, with their learning curves and without the final scoring."""
    work = {
        name: partial(training.train, "six-task", recipe=recipe, progress=False)
        for name, recipe in {"ours": "quick", "fast": "fast"}.items()
    }
    yield f"training six-task with quick: {_compared(medians(work, 1, warm_up=False), 'fast')}"


def rollout() -> Iterator[str]:
    models = {name: interp.load(name) for name in ("six-task", "six-task-exact")}
    model, peer = models["six-task"], Peer()
    batch = model.suite.sample(200, (26, 50), even_lengths=True)

    def under(intervention: AbstractContextManager) -> None:
        with intervention:
            interp.evaluate(model, batch, "rollout")

    # Silencing a head in two ways makes the same mistakes, so only the way differs.
    edited = interp.edit(model, "L1H1", torch.zeros_like)
    steered = interp.edit(model, "blocks.0.hook_resid_post", torch.relu, role="output")
    work: dict[str, Callable[[], object]] = {
        f"{name}, {mode}": partial(interp.evaluate, models[name], batch, mode)
        for name in models
        for mode in ("rollout", "free")
    }
    work |= {
        "six-task, generate": partial(model.generate, batch),
        "untrained, rollout": partial(interp.evaluate, interp.Transformer(), batch, "rollout"),
        "rollout under ablate": partial(under, interp.ablate(model, "L1H1")),
        "rollout under the same edit": partial(under, edited),
        "rollout under an edit of the stream at a role": partial(under, steered),
    }
    times = medians(work | {"peer": partial(peer.generate, batch)}, 3, warm_up=False)
    yield f"decoding 1,200 sequences: the peer takes {times['peer']:.1f} s"
    for name in work:
        yield f"  {name}: {times[name]:.2f} s ({times['peer'] / times[name]:.1f}x)"
    flops, shares = profile(work["six-task, rollout"], 1)
    yield f"  six-task, rollout: {flops / 1e9:.0f} GFLOP; {shares}"


def cache() -> Iterator[str]:
    model, peer = interp.load("six-task"), Peer()
    batch = model.suite.sample(200, 30, task="sort_shape")
    work = {
        "ours": partial(model.run_with_cache, batch.tokens),
        "peer": partial(peer.run_with_cache, batch),
    }
    yield f"run_with_cache on 200 sequences: {_compared(medians(work, 9), 'peer')}"


def edges() -> Iterator[str]:
    """The exact effect of each edge, on 64 lists of 8."""
    model = interp.load("six-task")
    for name, task in {"sort_shape": "sort_shape", "every task": None}.items():
        pairs = model.suite.pairs(model.suite.sample(64, 8, task=task, seed=0), "task")
        times = medians({"ours": partial(interp.patching_effects, model, pairs, "edges")}, 3)
        yield f"all {len(model.edges)} edges on 64 lists of 8 under {name}: {times['ours']:.1f} s"


def memory() -> Iterator[str]:
    """Each size in a fresh process, whose peak includes Python and torch. Linux only."""
    script = """
import pickle, re, sys, time, interp
model, started = interp.load("six-task"), time.perf_counter()
batch = model.suite.sample(int(sys.argv[1]), (26, 50), even_lengths=True)
table = interp.evaluate(model, batch)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(f"{len(table):,} sequences in {time.perf_counter() - started:.0f} s:",
      f"peak {peak / 1e6:.0f} MB,",
      f"of which the results table is {table.memory_usage(deep=True).sum() / 1e6:.0f} MB",
      f"and the sample {len(pickle.dumps(batch)) / 1e6:.0f} MB")
"""
    for sequences in ("12500", "125000"):
        yield subprocess.check_output([sys.executable, "-c", script, sequences], text=True).strip()


def partition() -> Iterator[str]:
    rng = np.random.default_rng(0)
    levels = {"shape": 5, "color": 5, "texture": 5, "label": 50}
    values = rng.standard_normal((720_000, 192), np.float32)
    factors = pd.DataFrame({name: rng.integers(n, size=len(values)) for name, n in levels.items()})
    tenth = values[:72_000], factors[:72_000]

    def fit_each_dimension() -> None:
        design = (
            pd.get_dummies(tenth[1].astype("category"), drop_first=True)
            .assign(one=1)
            .to_numpy(float)
        )
        for vector in np.linalg.svd(tenth[0] - tenth[0].mean(0), full_matrices=False).U.T:
            np.linalg.lstsq(design, vector)

    work = {
        "ours": partial(interp.partition_variance, *tenth),
        "10x the rows": partial(interp.partition_variance, values, factors),
        "a fit per dimension": fit_each_dimension,
    }
    times = medians(work, 3, warm_up=False)
    yield f"partition_variance on 72,000 x 192: {_compared(times, 'a fit per dimension')}"
    yield f"  {_compared(times, '10x the rows')}"


def startup() -> Iterator[str]:
    command = [str(Path(sys.executable).with_name("sortlens")), "--help"]
    times = medians({"ours": partial(subprocess.check_output, command)}, 9)
    yield f"sortlens --help: {1e3 * times['ours']:.0f} ms"
    imports = {"ours": "interp; interp.load", "its base": "torch, transformer_lens, pandas"}
    work = {
        name: partial(subprocess.check_output, [sys.executable, "-c", f"import {modules}"])
        for name, modules in imports.items()
    }
    yield f"import interp: {_compared(medians(work, 5), 'its base')}"


def _compared(times: dict[str, float], other: str) -> str:
    ours, theirs = times["ours"], times[other]
    return f"ours {1e3 * ours:,.0f} ms, {other} {1e3 * theirs:,.0f} ms ({theirs / ours:.2f}x)"


if __name__ == "__main__":
    every_row = (step, recipes, rollout, cache, edges, memory, partition, startup)
    rows = {row.__name__: row for row in every_row}
    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {instructions}")
    for name in check_choices("row", sys.argv[1:] or rows, rows):
        for line in rows[name]():
            print(line, flush=True)
