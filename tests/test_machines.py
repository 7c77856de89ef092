"""On the machines that users have: a GPU, a notebook, a Mac."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

import interp
from interp.workers import worker_pool

CELL = """
import interp, training

PARITY = 2

@interp.register_task
def evens_first(items):
    return items["position"] % PARITY

config = training.Config(
    suite={"tasks": [evens_first]},
    architecture={"heads": (1,), "d_model": 8, "d_mlp": 8},
    recipe={"steps": 1, "batch_size": 2, "lengths": (2, 3)},
    test_rows=4,
    decoded_rows=4,
)
(run,) = training.sweep(config, [0], "runs", progress=False).itertuples()
assert run.status == "trained", run.error
interp.load(run.folder).suite.sample(1, 3).tokens  # which checks the rule against the record
"""


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no backends in Python",
)
def test_a_stand_in_for_a_gpu_gives_the_cpus_results():
    checks = Path(__file__).with_name("device_checks.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", checks], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_sweep_trains_a_task_that_a_notebooks_cell_registered(tmp_path):
    subprocess.run([sys.executable, "-c", CELL], cwd=tmp_path, check=True)


def test_work_on_the_cpu_starts_no_gpu(trained, monkeypatch):
    started = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_rng_state", started.append)
    batch = trained.suite.sample(20, 4, task="copy")
    with interp.edit(trained, "L0H0", lambda x: 2 * x):
        acts = interp.collect(trained, batch, "blocks.0.hook_resid_post", role="input")
    assert interp.probe(acts, "shape")["accuracy"].item() > 0.9
    assert started == []


def test_a_mac_spawns_its_workers(monkeypatch):
    asked, get_context = [], multiprocessing.get_context
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(
        multiprocessing, "get_context", lambda how: asked.append(how) or get_context(how)
    )
    with worker_pool(1, run_the_script=True):
        assert asked == ["spawn"]
