"""On a stand-in for a GPU, results equal the CPU's. test_machines.py runs this file apart."""

import importlib
import re
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from stand_in import DEVICE, generator

import interp
import training
from training import sweeps

TESTS = Path(__file__).parent
ANALYSES = importlib.import_module("tests.interp.test_every_analysis").ANALYSES | {
    "free": lambda m, b: interp.evaluate(m, b, "free"),
    "edges": lambda m, b: interp.patching_effects(m, m.suite.pairs(b, "color"), "edges"),
    "units": lambda m, b: interp.ablation_effects(m, b, "L1H0", by_unit=True),
    "failures": lambda m, b: interp.evaluate(m, interp.find_failures(m, 30, climbs=6, rounds=20)),
}
TINY = training.preset("sort").replace(
    architecture={"heads": (1, 2), "d_model": 16, "d_mlp": 8},
    recipe={"steps": 3, "batch_size": 4, "precision": "float32", "validation_rows": 4},
    test_rows=4,
    decoded_rows=4,
)


def test_the_stand_in_refuses_what_a_gpu_refuses():
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    assert (there[torch.tensor([0])] + here.sum()).tolist() == [3]
    for mistake in (lambda: here + there, lambda: here[there.long()], there.numpy):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_gives_what_it_gives_on_the_cpu(trained, name):
    batch = trained.suite.sample(3, 5, task=["copy", "sort_shape"])
    table = ANALYSES[name](trained.copy().to(DEVICE), batch).select_dtypes("float")
    expected = ANALYSES[name](trained, batch).select_dtypes("float")
    pd.testing.assert_frame_equal(table, expected, atol=2e-3)


def test_label_gaps_and_selecting_tasks_give_the_same_answers():
    model = interp.load("six-select")
    batch = model.suite.sample(2, 6)
    assert torch.equal(model.copy().to(DEVICE).generate(batch).cpu(), model.generate(batch))


def test_the_manuals_interventions_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(interp, "load", partial(interp.load, device=DEVICE))
    page = (TESTS.parent / "docs/interventions.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["model"].cfg.device == str(DEVICE)


def test_a_noise_edit_has_one_name_and_leaves_the_devices_generator(trained):
    model, names = trained.copy().to(DEVICE), set()
    for seed in (1, 2):
        before = generator.manual_seed(seed).get_state()
        with interp.edit(model, "L0H0", lambda x: x + torch.randn_like(x)):
            names.add(model.intervention)
        assert torch.equal(generator.get_state(), before)
    assert len(names) == 1


# SOAP's first bases hang on rounding: on the CPU, a nudge of 1e-7 changes its steps by 60% too.
@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw", 1e-3), ("soap", 0.85)])
def test_a_model_trains_where_it_is(optimizer, tolerance):
    config = TINY.replace(recipe={"optimizer": optimizer})
    on_cpu = interp.Transformer(*config.built)
    on_device, untrained = on_cpu.copy().to(DEVICE), on_cpu.W_U.clone()
    training.train(config, model=on_cpu, progress=False)
    training.train(config, model=on_device, progress=False)
    assert on_device.cfg.device == str(DEVICE)
    learned = on_cpu.W_U - untrained
    assert (on_device.W_U.cpu() - on_cpu.W_U).norm() < tolerance * learned.norm()


def test_a_sweep_puts_one_process_on_a_device(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sweeps, "_train_in_a_process", lambda *_: None)
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    for device, at_once in ((str(DEVICE), 1), ("cpu", 8)):
        training.sweep(TINY, [0, 1], tmp_path, device=device)
        assert f"2 runs, {at_once} at once" in capsys.readouterr().err
