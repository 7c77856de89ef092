import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import interp
from interp import InputError
from interp.runs.folders import SHIPPED_RUNS

RELEASED = Path(__file__).parents[2] / "fixtures/released-report"


@interp.experiment
def first(seed):
    return seed


@interp.experiment
def second(seed):
    return seed


def contents(folder):
    paths = (path for path in folder.rglob("?*.*") if path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


@pytest.mark.parametrize("manifest", ['{"files": ["data/raw.csv"]}', '["files"]', "3", "{"])
def test_a_folder_with_another_programs_manifest_is_left_alone(tmp_path, manifest):
    (tmp_path / "data").mkdir()
    mine = {"report.json": manifest, "data/raw.csv": "1", "index.html": "mine"}
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="not a report"):
        interp.write_report(first, None, tmp_path)
    assert contents(tmp_path) == mine


def test_a_released_report_keeps_its_section_and_a_users_file(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "report")
    (folder / "first").mkdir()
    (folder / "first/first.csv").write_text("mine")
    page = interp.write_report(first, None, folder, seed=5)
    tables = {name: text.split() for name, text in contents(folder).items() if ".csv" in name}
    assert tables == {
        "first/first.csv": ["mine"],
        "first/first_.csv": ["first", "5"],
        "released/released.csv": ["seed", "0"],
    }
    assert "first/first_.csv" in page.read_text()
    assert "released/released.csv" in page.read_text()


def test_a_section_that_is_not_run_again_stays_on_the_page(tmp_path):
    interp.write_report([first, second], None, tmp_path, seed=1)
    for seed in (2, 3):
        page = interp.write_report(first, None, tmp_path, seed=seed).read_text()
        assert page.count("Kept from an earlier report") == 1
        assert "second/second.csv" in page
        assert contents(tmp_path)["second/second.csv"].split() == ["second", "1"]
    page = interp.write_report(second, None, tmp_path, seed=4).read_text()
    assert page.count("Kept from an earlier report") == 1
    assert contents(tmp_path)["first/first.csv"].split() == ["first", "3"]


@interp.experiment
def of_a_model(model):
    return model.cfg.d_model


@interp.experiment
def of_runs(runs):
    return len(runs.records)


def sweep(folder, *names):
    for name in names:
        shutil.copytree(SHIPPED_RUNS / name, folder / name)
    return interp.Runs(folder)


def test_a_folder_holds_one_model(model, tmp_path):
    retrained = model.copy()
    retrained.W_U.data += 1
    scaled = interp.Transformer(model.suite, model.architecture.replace(length_scaling=True))
    scaled.load_state_dict(model.state_dict())
    interp.write_report(of_a_model, model, tmp_path)
    interp.write_report(first, None, tmp_path)
    interp.write_report(of_a_model, model.copy(), tmp_path, seed=1)
    before = contents(tmp_path)
    for other in (retrained, scaled):
        with pytest.raises(InputError, match="another subject"):
            interp.write_report(of_a_model, other, tmp_path, on_start=pytest.fail)
    assert contents(tmp_path) == before


def test_a_folder_holds_one_sweep_which_may_grow(model, tmp_path):
    out = tmp_path / "report"
    interp.write_report(of_runs, None, out, runs=sweep(tmp_path / "a", "copy-fast-0"))
    interp.write_report(of_runs, None, out, runs=sweep(tmp_path / "a", "copy-fast-1"))
    before = contents(out)
    assert before["of_runs/of_runs.csv"].split() == ["of_runs", "2"]
    for runs in (sweep(tmp_path / "b", "copy-fast-0", "copy-fast-2"), interp.Runs()):
        with pytest.raises(InputError, match="holds a report on a sweep"):
            interp.write_report(of_runs, None, out, runs=runs)
    with pytest.raises(InputError, match="holds a report on a sweep"):
        interp.write_report(of_a_model, model, out)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("stored", "subject"),
    [
        ({"runs": 147}, "the shipped runs"),
        ({"runs": 12}, "a sweep"),
        ({"model": "mine", "weights_sha256": "a" * 64}, "mine"),
    ],
)
def test_an_old_report_keeps_its_subject(model, tmp_path, stored, subject):
    folder = shutil.copytree(RELEASED, tmp_path / "report")
    manifest = folder / "report.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | stored))
    with pytest.raises(InputError, match=f"holds a report on {subject}"):
        interp.write_report(of_a_model, model, folder)


def test_a_file_that_was_edited_outlives_the_next_report(tmp_path):
    interp.write_report(first, None, tmp_path, seed=1)
    interp.write_report(first, None, tmp_path, seed=2)
    assert not list(tmp_path.rglob("*.kept-*"))
    for name in ("first/first.csv", "index.html"):
        (tmp_path / name).write_text(f"my notes on {name}")
    interp.write_report(first, None, tmp_path, seed=3)
    files = contents(tmp_path)
    assert {"my notes on first/first.csv", "my notes on index.html"} <= set(files.values())
    assert files["first/first.csv"].split() == ["first", "3"]


def test_at_no_moment_does_a_page_link_to_another_reports_tables(tmp_path, monkeypatch):
    interp.write_report([first, second], None, tmp_path, seed=1)
    before, moments = contents(tmp_path), []

    def check_still_whole(experiment):
        assert contents(tmp_path) == before

    monkeypatch.setattr(os, "fsync", lambda _: moments.append(contents(tmp_path)))
    interp.write_report([first, second], None, tmp_path, seed=2, on_start=check_still_whole)
    assert len(moments) > 3
    assert "Samples have seed 2." in contents(tmp_path)["index.html"]
    for files in [*moments, contents(tmp_path)]:
        seeds = {files[f"{name}/{name}.csv"].split()[1] for name in ("first", "second")}
        if "index.html" in files:
            assert all(f"Samples have seed {seed}." in files["index.html"] for seed in seeds)


def test_a_report_inside_an_intervention_is_refused(model, tmp_path):
    @interp.experiment
    def width(model):
        return model.cfg.d_model

    with interp.ablate(model, "L0H0"):
        with pytest.raises(InputError, match="would lose zero ablation of L0H0"):
            interp.write_report(width, model, tmp_path)
        with pytest.raises(InputError, match="would lose"):
            width.run(model, None, 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_killed_report_leaves_no_process(tmp_path):
    script = f"""
import time, interp
def slow():
    print("started", flush=True)
    time.sleep(600)
def quick():
    return 1
interp.write_report(map(interp.experiment, [slow, quick]), None, {str(tmp_path)!r}, processes=2)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as report:
        assert report.stdout.readline().strip() == b"started"
        children = psutil.Process(report.pid).children(recursive=True)
        report.kill()
    _, listed = psutil.wait_procs(children, timeout=30)
    running = [child for child in listed if child.status() != psutil.STATUS_ZOMBIE]
    for child in running:
        child.kill()
    assert len(children) >= 2
    assert running == []
