import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import interp
from interp import InputError
from interp.runs.records import read_record, record_text

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def folder(model, tmp_path):
    return interp.save(model, tmp_path / "é run")


def test_a_saved_model_loads_whole(make_model, other_suite, tmp_path):
    model = make_model(other_suite, heads=(2, 3), encoding="sinusoidal", length_scaling=True)
    loaded = interp.load(interp.save(model, tmp_path))
    batch = model.suite.sample(2, 5)
    assert torch.equal(loaded(batch), model(batch))
    assert not loaded.training
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["model.safetensors", "run.json"]


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "format-4"])
def test_every_format_always_loads_and_gives_the_same_logits(name):
    expected = safetensors.torch.load_file(FIXTURES / f"{name}-logits.safetensors")
    model = interp.load(FIXTURES / name)
    torch.testing.assert_close(model(expected["tokens"]), expected["logits"], atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_own_tasks_load_in_a_fresh_process_that_imports_nothing_for_them(make_model, tmp_path):
    @interp.register_task
    def by_rule(items):
        return -items["color"]

    suite = interp.Suite(tasks=[interp.Task(name="by_keys", keys=["-texture"]), by_rule])
    model = make_model(suite)
    script = f"""
import interp
model = interp.load({str(interp.save(model, tmp_path))!r})
print(model(model.suite.sample(2, 5, task="by_keys")).sum().item())
model.suite.sample(2, 5, task="by_rule").tokens
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert float(result.stdout) == pytest.approx(
        model(suite.sample(2, 5, task="by_keys")).sum().item()
    )
    assert "has not registered" in result.stderr


def test_shipped_models_load_and_are_listed():
    listed = interp.list_models()
    assert {"six-task", "sort"} <= set(listed.index)
    for name, line in listed.iterrows():
        model = interp.load(name)
        longer = (26, 50) if model.suite.max_length >= 50 else (7, 8)  # the testbed has 8 labels
        scores = interp.evaluate(model, model.suite.sample(25, longer, even_lengths=True))
        assert list(model.cfg.heads) == line["heads"]
        assert scores["item_accuracy"].mean() == pytest.approx(line["item_accuracy"], abs=0.01)


def edit_record(folder, **changes):
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | changes))


def rewrite_record(folder, **changes):
    (folder / "run.json").write_text(record_text(read_record(folder) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").write_bytes(b"short"), "cut short"),
        (lambda f: (f / "model.safetensors").unlink(), "but no model.safetensors"),
        (lambda f: (f / "run.json").write_text('{"format": 1, "su'), "is damaged"),
        (lambda f: (f / "run.json").write_text("[]"), "is damaged"),
        (lambda f: (f / "run.json").unlink(), "not a run folder"),
        (lambda f: edit_record(f, format=5), "Upgrade sortlens"),
        (lambda f: edit_record(f, format=1), "was edited"),
        (lambda f: edit_record(f, record_sha256=None), "was edited"),
        (lambda f: edit_record(f, made_under="nothing"), "was edited"),
        (lambda f: rewrite_record(f, architecture={"d_model": 48}), "does not describe"),
        (lambda f: rewrite_record(f, weights_sha256=None), "--resume"),
    ],
)
def test_a_damaged_folder_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        interp.load(folder)


def test_mistakes_are_named(model, folder, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'six-task'"):
        interp.load("six_task")
    with pytest.raises(InputError, match="Device 'gpu'"):
        interp.load(folder, "gpu")
    with pytest.raises(InputError, match="already holds a run"):
        interp.save(model, folder)
    with pytest.raises(InputError, match="padded heads"):
        interp.save(model.with_uniform_heads(), tmp_path / "new")
