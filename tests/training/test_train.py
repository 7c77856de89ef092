import errno
import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from small_runs import stored, tiny, train

import interp
import training
from interp import InputError
from interp.files import claim
from training import loop
from training.learner import Learner


@pytest.mark.slow
def test_a_small_model_learns_and_its_folder_tells_the_story(tmp_path):
    config = tiny(steps=500, batch_size=32, validation_rows=64).replace(decoded_rows=200)
    model = train(config, out=tmp_path, snapshot_every=250)
    batch = model.suite.sample(100, (2, 4), seed=9)
    accuracy = interp.evaluate(model, batch, "free")["item_accuracy"].mean()
    assert accuracy > 0.9
    assert torch.equal(interp.load(tmp_path)(batch), model(batch))
    assert not model.training

    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["format"], record["training"]["seed"], record["step"]) == (4, 0, 500)
    assert record["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    recorded = record["metrics"]["training"]["free"]["all"]["item_accuracy"]
    assert recorded == pytest.approx(accuracy, abs=0.05)

    curves = (
        pd.read_csv(tmp_path / "curves.csv").set_index(["step", "lengths", "task"]).sort_index()
    )
    assert len(curves) == 4 * 2 * 2
    assert curves.loc[0].max(axis=None) < 0.4 < 0.9 < curves.loc[500, "training"].min(axis=None)
    first, _, last = map(interp.load, sorted((tmp_path / "snapshots").iterdir()))
    assert torch.equal(first.W_U, interp.Transformer(config.suite, config.architecture).W_U)
    assert torch.equal(last.W_U, model.W_U)


def test_the_seed_decides_the_weights_under_any_grad_mode():
    first = train(tiny())
    with torch.inference_mode():
        again = train(tiny())
    assert torch.equal(first.W_U, again.W_U)
    assert not torch.equal(first.W_U, train(tiny(), seed=1).W_U)


@pytest.mark.parametrize("recipe", [{}, {"name": "paper", "dataset_size": 50}])
@pytest.mark.slow
def test_a_run_interrupted_at_any_write_resumes_to_the_same_files(tmp_path, monkeypatch, recipe):
    config, countdown = tiny(steps=4, evaluations=2, **recipe), -1

    def interrupt(descriptor):
        nonlocal countdown
        if (countdown := countdown - 1) == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", interrupt)
    train(config, out=tmp_path / "whole")
    writes = -countdown - 1
    assert writes == 1 + 4 + 3 + 6  # the record, checkpoints, curves, and the final files
    for write in range(1, writes + 1):
        countdown, folder = write, tmp_path / str(write)
        with pytest.raises(KeyboardInterrupt):
            train(config, out=folder)
        train(config, out=folder, resume=True)
        assert stored(folder) == stored(tmp_path / "whole")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_killed_process_resumes_from_its_folder_alone(tmp_path):
    config, folder = tiny(steps=200), tmp_path / "killed"
    script = f"""
import training
training.loop.CHECKPOINT_SECONDS = 0
recipe = training.Recipe(**{config.recipe.model_dump()})
config = training.Config(**{config.model_dump(exclude={"recipe"})}, recipe=recipe)
training.train(config, out={str(folder)!r}, threads=1)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        curves = folder / "curves.csv"
        while process.poll() is None and not (curves.exists() and "\n67," in curves.read_text()):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="has not finished"):
        interp.load(folder)
    training.train(out=folder, resume=True, progress=False)
    train(config, out=tmp_path / "whole")
    assert stored(folder) == stored(tmp_path / "whole")


def test_item_accuracy_settles_a_tie_between_checkpoints(tmp_path, monkeypatch):
    planted = [(0.1, 0.1), (1.0, 0.5), (1.0, 0.9), (1.0, 0.7), (0.9, 1.0)]

    def curve_points(model, validation, step):
        scores = dict(zip(["label_accuracy", "item_accuracy"], planted[step], strict=True))
        return [{"step": step, "lengths": "longer", "task": "copy", **scores}]

    monkeypatch.setattr(training.measures, "curve_points", curve_points)
    config = tiny(keep="best", steps=4, evaluations=4)
    model = training.train(config, out=tmp_path, snapshot_every=1, progress=False)
    assert torch.equal(model.W_U, interp.load(tmp_path / "snapshots" / "step-000002").W_U)


def test_the_best_checkpoint_is_chosen_on_validation(tmp_path):
    config = tiny(keep="best", steps=30, evaluations=30, learning_rate=0.3, cooldown_fraction=0)
    model = train(config, out=tmp_path, snapshot_every=1)
    curves = pd.read_csv(tmp_path / "curves.csv").query("lengths == 'longer'")
    means = curves.groupby("step")[["label_accuracy", "item_accuracy"]].mean()
    best = max(means.index, key=lambda step: tuple(means.loc[step]))
    assert best < 30
    assert torch.equal(model.W_U, interp.load(tmp_path / "snapshots" / f"step-{best:06d}").W_U)


def test_the_best_checkpoint_is_never_the_start(trained):
    recipe = {"name": "tune", "keep": "best", "steps": 2, "learning_rate": 10.0}
    model = train(start_from=trained, recipe=recipe | {"validation_rows": 6})
    assert not torch.equal(model.W_U, trained.W_U)


def test_a_hook_takes_part_in_training():
    config = tiny(weight_decay=0)
    model = interp.Transformer(config.suite, config.architecture)
    before = model.blocks[1].attn.W_V.clone()
    with interp.ablate(model, "L1H0"):
        train(config, model=model)
    assert (before != model.blocks[1].attn.W_V).flatten(1).any(1).tolist() == [False, True]


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_last_good_weights(tmp_path, monkeypatch):
    update = Learner.update

    def spoil(learner, step):
        update(learner, step)
        if step == 5:
            learner.model.W_U.data[0] = torch.nan

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Learner, "update", spoil)
    with pytest.raises(training.DivergedError, match=r"at step 6.*step-000005"):
        train(tiny(), out=tmp_path)
    assert interp.load(tmp_path / "snapshots" / "step-000005").W_U.isfinite().all()


def test_a_last_step_that_diverges_is_caught_too(tmp_path):
    with pytest.raises(training.DivergedError, match="at step 1"):
        train(tiny(steps=1, learning_rate=1e30), out=tmp_path)
    with pytest.raises(InputError, match="is a snapshot"):
        train(out=tmp_path / "snapshots" / "step-000000", resume=True)


def test_another_suites_checkpoint_is_refused(tmp_path):
    mirrored = tiny().replace(suite={"tasks": ["reverse", "copy"], "n_labels": 8})
    for name, config in {"a": tiny(), "b": mirrored}.items():
        with pytest.raises(training.Paused):
            train(config, out=tmp_path / name, pause_after=0)
    (tmp_path / "a/checkpoint.safetensors").replace(tmp_path / "b/checkpoint.safetensors")
    with pytest.raises(InputError, match="belongs to another run"):
        train(out=tmp_path / "b", resume=True)


def test_naming_a_configurations_own_recipe_changes_nothing():
    assert torch.equal(train(tiny(), recipe="fast").W_U, train(tiny()).W_U)


def test_nothing_in_a_folder_is_written_over(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        train(tiny(), out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]

    train(tiny(), out=(folder := tmp_path / "run"))
    before = stored(folder)
    with pytest.raises(InputError, match="already holds a run"):
        train(tiny(), out=folder)
    with pytest.raises(InputError, match="its seed is 0, not 1"):
        train(tiny(), seed=1, out=folder, resume=True)
    with claim(folder), pytest.raises(InputError, match="Another process"):
        train(tiny(), out=folder, resume=True)
    train(tiny(), out=folder, resume=True)
    assert stored(folder) == before


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.slow
def test_a_failing_disk_is_named_and_the_run_can_resume(tmp_path, monkeypatch, code):
    def fail(descriptor):
        if (tmp_path / "checkpoint.safetensors").exists():
            raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(InputError, match=os.strerror(code)):
            train(tiny(), out=tmp_path)
    assert not list(tmp_path.glob("*.partial"))

    checkpoint = tmp_path / "checkpoint.safetensors"
    whole = checkpoint.read_bytes()
    for damaged in (whole[:-100], whole[:-100] + bytes(100)):
        checkpoint.write_bytes(damaged)
        with pytest.raises(InputError, match="is damaged"):
            train(out=tmp_path, resume=True)
    checkpoint.write_bytes(whole)
    assert torch.equal(train(out=tmp_path, resume=True).W_U, train(tiny()).W_U)


def test_a_run_that_was_trained_under_hooks_loads_only_as_bare_weights(tmp_path):
    model = interp.Transformer(*tiny().built)
    with model.hooks([("hook_pos_embed", lambda embedding, hook: 0 * embedding)]):
        train(tiny(), model=model, out=tmp_path / "run")
    for folder in (tmp_path / "run", interp.save(model, tmp_path / "saved later")):
        with pytest.raises(InputError, match="made under your own hooks"):
            interp.load(folder)
        assert torch.equal(interp.load(folder, bare_weights=True).W_U, model.W_U)
