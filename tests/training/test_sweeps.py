import json
import os
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pandas as pd
import pytest
from small_runs import stored, tiny, train

import interp
import training
from interp import InputError
from interp.files import claim
from training import cluster

pytestmark = pytest.mark.slow


def test_a_sweep_skips_resumes_and_survives_a_failure(tmp_path):
    good = tiny().replace(name="good")
    diverging = tiny(learning_rate=1e30).replace(name="bad")
    train(good, seed=0, out=tmp_path / "good-fast-0")
    with pytest.raises(training.Paused):
        train(good, seed=1, out=tmp_path / "good-fast-1", pause_after=0)

    outcomes = training.sweep([good, diverging], [0, 1], tmp_path, processes=2, progress=False)
    assert outcomes["status"].tolist() == ["skipped", "failed", "trained", "failed"]
    assert "not finite" in outcomes["error"][1]
    train(good, seed=1, out=tmp_path / "elsewhere" / "whole")
    assert stored(tmp_path / "good-fast-1") == stored(tmp_path / "elsewhere" / "whole")
    with pytest.raises(InputError, match="not two seeds of one configuration"):
        interp.Runs(tmp_path)

    training.sweep(good, [2], tmp_path / "elsewhere", keep_weights=False, progress=False)
    runs = interp.Runs(tmp_path / "elsewhere")
    assert runs.table.set_index("seed")["has_weights"].to_dict() == {1: True, 2: False}
    assert list(runs.models("good")) == [("good", "fast", 1)]
    with pytest.raises(InputError, match=r"Unknown run name 'god'.*'good'"):
        runs.models("god")
    assert (
        training.sweep(good, [2], tmp_path / "elsewhere", progress=False)["status"][0] == "skipped"
    )


@pytest.mark.parametrize("kind", [str, Path])
def test_a_sweep_reads_a_configuration_file(tmp_path, kind):
    file = tmp_path / "mine.toml"
    file.write_text('preset = "copy"\ntest_rows = 8\ndecoded_rows = 8\n[recipe]\nsteps = 2')
    train(training.read_config(file), seed=3, out=tmp_path / "runs" / "mine-fast-3")
    outcomes = training.sweep(kind(file), [3], tmp_path / "runs", progress=False)
    assert outcomes[["name", "status"]].to_numpy().tolist() == [["mine", "skipped"]]


def test_recorded_scores_are_those_of_the_test_sample(tmp_path):
    model = train(tiny().replace(test_rows=48), out=tmp_path, snapshot_every=6)
    runs, batch = (
        interp.Runs(tmp_path),
        model.suite.sample(24, (5, 8), even_lengths=True, purpose="test"),
    )
    recorded = runs.scores.query("lengths == 'longer' and mode == 'teacher'").set_index(
        ["by", "task", "at"]
    )
    for by, table in {
        "length": interp.evaluate(model, batch),
        "step": interp.evaluate_tokens(model, batch),
    }.items():
        expected = table.groupby(["task", by])["item_accuracy"].mean()
        own = recorded["item_accuracy"][by].sort_index()
        pd.testing.assert_series_equal(
            own, expected, atol=1e-4, check_names=False, check_index_type=False
        )
    assert len(runs.table) == 1


def test_a_bad_plan_is_refused_before_anything_runs(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'table-s2'"):
        training.sweep(["sort", "table_s2"], [0], tmp_path)
    with pytest.raises(InputError, match="Two configurations are named"):
        training.sweep([tiny(), tiny(steps=5)], [0], tmp_path)
    assert not list(tmp_path.iterdir())


def test_damaged_weights_are_not_skipped(tmp_path):
    train(tiny(), out=tmp_path / "custom-fast-0")
    (tmp_path / "custom-fast-0/model.safetensors").write_bytes(b"cut")
    assert "cut short" in training.sweep(tiny(), [0], tmp_path, progress=False)["error"][0]


@pytest.mark.slow
def test_a_killed_sweep_frees_its_folders(tmp_path):
    script = f"import training; training.sweep('copy', [0], {str(tmp_path)!r}, steps=10**7)"
    with subprocess.Popen([sys.executable, "-c", script]) as sweep:
        wait_for((tmp_path / "copy-fast-0/run.json").exists)
        sweep.kill()

    def is_free():
        with suppress(InputError), claim(tmp_path / "copy-fast-0"):
            return True

    assert wait_for(is_free, seconds=20)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.fixture
def dask_cluster(tmp_path):
    """A real scheduler and two workers on loopback. Each has a folder of its own."""
    pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, local = f"tcp://127.0.0.1:{port}", ["--host", "127.0.0.1", "--no-dashboard"]
    local += ["--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, "--nthreads", "1", "--no-nanny", "--preload", "training", "--name"]
    commands = {
        "scheduler": ["scheduler", "--port", str(port)],
        "a": [*worker, "a"],
        "b": [*worker, "b"],
    }
    with ExitStack() as stack:
        processes = {}
        for name, command in commands.items():
            (folder := tmp_path / name).mkdir()
            processes[name] = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "dask", *command, *local],
                    cwd=folder,
                    env=os.environ | {"TMPDIR": str(folder)},
                    stderr=subprocess.DEVNULL,
                )
            )
            stack.callback(processes[name].kill)
        with cluster.connect(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes


@pytest.mark.slow
def test_a_cluster_sweep_survives_a_killed_worker(dask_cluster, tmp_path, monkeypatch):
    (address, processes), out = dask_cluster, tmp_path / "sweep"
    config = tiny(steps=150)
    monkeypatch.setattr(cluster, "STRETCH_SECONDS", 0.2)
    with ThreadPoolExecutor() as background:
        sweep = background.submit(
            training.sweep, config, [0, 1], out, scheduler=address, progress=False
        )
        wait_for(lambda: len(list(out.glob("*/checkpoint.safetensors"))) == 2)
        wait_for(lambda: list((tmp_path / "a").glob("tmp*/run.json")))
        processes["a"].kill()
        assert not any(
            json.loads(path.read_text())["weights_sha256"] for path in out.glob("*/run.json")
        )
        assert sweep.result(timeout=120)["status"].tolist() == ["trained"] * 2
    for seed in (0, 1):
        train(config, seed=seed, out=tmp_path / f"local-{seed}")
        assert stored(out / f"custom-fast-{seed}") == stored(tmp_path / f"local-{seed}")
    assert not list(out.glob("*/checkpoint*"))


def test_runs_can_leave_out_a_recipe():
    runs = interp.Runs()
    assert set(runs.without("exact").metrics["recipe"]) == set(runs.metrics["recipe"]) - {"exact"}
    assert "exact" in set(runs.table["recipe"])


def test_a_sweep_says_that_it_waits_for_workers(tmp_path, capsys):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())  # Dask draws from the global generator
        background = stack.enter_context(ThreadPoolExecutor())
        local = stack.enter_context(
            distributed.LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **options)
        )
        sweep = background.submit(
            training.sweep, tiny(steps=1), [0], tmp_path, scheduler=local.scheduler_address
        )
        wait_for(lambda: "waiting for them" in capsys.readouterr().err, seconds=20)
        local.scale(1)
        assert sweep.result(timeout=120)["status"].tolist() == ["trained"]
