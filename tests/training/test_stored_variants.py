"""Folders that use what each format added, as they were first written."""

import shutil
from pathlib import Path

import safetensors.torch
import torch
from small_runs import train

import interp
from interp.runs.records import read_record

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
