"""Folders that use what each format added, as they were first written."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from small_runs import train

import interp
import training
from interp.runs.records import read_record, record_text
from training.config import stored_config

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_fine_tuned_run_with_repeats_and_held_out_items_opens(tmp_path):
    expected = safetensors.torch.load_file(FIXTURES / "format-2-variants-logits.safetensors")
    model = interp.load(FIXTURES / "format-2-variants")
    logits = model(model.suite.batch([[7, 7, 4], [30, 2, 30]]))
    torch.testing.assert_close(logits, expected["logits"], atol=1e-5, rtol=1e-4)

    for name in ("format-1", "format-2-variants"):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    lines = interp.Runs(tmp_path).metrics.query("lengths == 'held_out'")
    assert lines["held_out_item_accuracy"].notna().all()
    assert lines[["repeats", "held_out", "start_from"]].drop_duplicates().to_numpy().tolist() == [
        [True, "red circle, copy: blue", "format-2"]
    ]


def test_a_paused_fine_tuning_with_shuffled_labels_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2-paused", tmp_path / "run")
    assert train(out=folder, resume=True).suite.labels == "shuffled"
    start = read_record(folder)["training"]["start_from"]
    assert start["weights_sha256"] == read_record(FIXTURES / "format-2")["weights_sha256"]
    steps = interp.over_training(folder, lambda model: {"is_there": True})["step"]
    assert steps.tolist() == [1, 2, 3, 4, 5, 6, 8, 10, 12]


def test_a_paused_run_whose_recipe_had_the_length_scaling_resumes_with_it(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2-scaled-paused", tmp_path / "run")
    assert train(out=folder, resume=True).architecture.length_scaling
    assert interp.load(folder).architecture.length_scaling


def test_format_3_keeps_what_the_weights_have_seen():
    history = interp.load(FIXTURES / "format-3").history
    assert [run.longest for run in history] == [4, 3]


@pytest.mark.parametrize("number", [3, 4])
@pytest.mark.usefixtures("global_draws")
def test_a_paused_run_with_hooks_and_searches_ends_as_a_whole_one(tmp_path, number):
    folder = shutil.copytree(FIXTURES / f"format-{number}-paused", tmp_path / "run")
    config = stored_config(read_record(folder))

    def hooked():
        model, mask = interp.Transformer(*config.built), torch.tensor([0.0, 1.0]).view(2, 1, 1)
        model.blocks[1].attn.W_Q.register_hook(lambda gradient: gradient * mask)
        model.add_hook(
            "blocks.0.hook_mlp_out",
            lambda x, hook: 2 * x if number == 3 else torch.dropout(x, 0.3, model.training),
        )
        return model

    torch.manual_seed(0)
    whole = train(config, model=hooked())
    resumed = train(out=folder, resume=True, model=hooked())
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-4, rtol=0)
    assert interp.Runs(folder).curves["step"].value_counts().to_dict() == {0: 4, 4: 4, 8: 4, 12: 4}
    assert read_record(folder)["format"] == 4


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "format-4"])
def test_every_format_reads_with_all_of_todays_settings(name):
    """If this fails for a new field of `Recipe`, add it to `old_formats.ADDED_TO_RECIPE`."""
    record = read_record(FIXTURES / name)
    stored = json.loads((FIXTURES / name / "run.json").read_text())
    recipe = {
        key: value for key, value in stored["training"]["recipe"].items() if key != "length_scaling"
    }
    assert record["training"]["recipe"] == training.Recipe(**recipe).model_dump(mode="json")
    for key, kind in {"suite": interp.Suite, "architecture": interp.Architecture}.items():
        assert record[key] == kind(**stored[key]).model_dump(mode="json")
    assert record["conditions"].keys() == read_record(FIXTURES / "format-4")["conditions"].keys()


def test_a_run_from_before_a_setting_existed_pools_with_one_from_after(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-4", tmp_path / "before")
    record = read_record(folder)
    config = stored_config(record)
    del record["architecture"]["norm"], record["suite"]["repeats"]
    del record["training"]["recipe"]["optimizer"]
    (folder / "run.json").write_text(record_text(record))
    train(config, out=folder, resume=True)
    train(config, seed=1, out=tmp_path / "after")
    assert interp.Runs(tmp_path).settings.columns.tolist() == ["name", "recipe", "seed"]


def test_a_model_keeps_the_name_that_stored_results_know_it_by():
    model = interp.load(FIXTURES / "format-2")
    assert interp.evaluate(model, model.suite.sample(1, 2))["model"][0] == "format-2 (92e97ceb)"
