"""The examples, the notebook and the code in the docs all run."""

import re
import runpy
import tomllib
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

import interp
import training
from interp.tasks import relations
from training.grids import plan

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(relations, "RELATIONS", relations.RELATIONS.copy())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def assert_read_as_written(written, configs):
    """Every number, flag and word that a TOML block sets is in the configurations that it gives."""
    stored = [config.model_dump(mode="json") for config in configs]
    for key, values in written.pop("grid", {}).items():
        tables = [config["recipe"] | config["architecture"] for config in stored]
        assert sorted({str(table[key]) for table in tables}) == sorted(map(str, values))
    if "preset" in written:
        assert configs[0].suite == training.preset(written.pop("preset")).suite
    for key, value in written.items():
        if not isinstance(value, dict):
            assert stored[0][key] == value
            continue
        for name, setting in value.items():
            if name in ("tasks", "held_out"):  # which are stored in a longer form
                assert len(stored[0][key][name]) == len(setting)
                words = re.findall(r"[\w-]+", str(setting))
                assert set(words) <= set(re.findall(r"[\w-]+", str(stored[0][key][name])))
            else:
                assert stored[0][key][name] == setting


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path):
    exec("\n".join(blocks(page, "python")), {"__name__": page.stem})
    for text in blocks(page, "toml"):
        (tmp_path / "config.toml").write_text(text)
        written = tomllib.loads(text)
        if "grid" in written:
            configs = [run.config for run in plan("config.toml", [0], None, {}).values()]
        else:
            configs = [training.read_config("config.toml")]
        assert_read_as_written(written, configs)
    for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists()


def test_the_hook_example_agrees_with_the_library():
    names = runpy.run_path(str(ROOT / "examples/hook_experiment.py"))
    assert names["by_hook"]["log_prob"].to_numpy() == pytest.approx(
        names["by_library"]["log_prob"], abs=1e-3
    )


def test_the_view_example_writes_its_files(tmp_path):
    runpy.run_path(str(ROOT / "examples/view_heads.py"))
    assert {path.name for path in tmp_path.iterdir()} == {"heads.html", "head_scores.png"}


def test_the_probe_example_is_an_experiment(trained):
    (experiment,) = interp.find_experiments(ROOT / "examples/my_probe.py")
    last = experiment(trained, seed=0)["scores"].iloc[-1]
    assert last["accuracy"] > last["embedding"]


def test_the_new_tasks_are_learned():
    model = runpy.run_path(str(ROOT / "examples/new_task.py"))["model"]
    assert interp.evaluate(model, model.suite.sample(50, 4))["item_accuracy"].mean() > 0.7


def test_the_interchange_example_beats_its_placebo(capsys):
    runpy.run_path(str(ROOT / "examples/interchange.py"))
    swapped, placebo = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert swapped > placebo + 50


def printed_by(example, capsys):
    """The figures that it prints, each of which the docs must give too."""
    with torch.random.fork_rng():
        runpy.run_path(str(ROOT / "examples" / example))
    figures = re.findall(r"[\d.]+(?=%)|(?<=KL )[\d.]+", capsys.readouterr().out)
    page = (ROOT / "docs/interventions.md").read_text(encoding="utf-8")
    (line,) = [line for line in page.splitlines() if f"examples/{example}" in line]
    in_docs = re.findall(r"[\d.]+(?=%)|(?<=KL )[\d.]+", line)
    # Learning rounds otherwise on another processor.
    assert list(map(float, in_docs)) == pytest.approx(list(map(float, figures)), abs=6)
    return list(map(float, figures))


def test_acdc_beats_random_sets_of_edges(capsys):
    found, control = printed_by("acdc.py", capsys)
    assert found < 0.5 and control > 5


def test_integrated_gradients_beat_a_random_ranking_of_edges(capsys):
    integrated, _, control = np.reshape(printed_by("edge_attribution.py", capsys), (3, 3))
    assert (integrated > control).all() and integrated[-1] > 80


def test_a_learned_subspace_beats_its_controls(capsys):
    learned, means, control, whole = printed_by("learned_subspace.py", capsys)
    assert max(means, control) + 30 < learned < whole


def test_a_transcoders_top_latents_matter_most(capsys):
    spliced, without_top, without_random = printed_by("transcoder.py", capsys)
    assert spliced > 99 and without_top < without_random - 10


@pytest.mark.parametrize(("low", "high", "coverage"), [(-1e9, 1e9, 1), (2, 3, 0)])
def test_the_coverage_example_counts_planted_intervals(monkeypatch, low, high, coverage):
    summarize = interp.summarize
    monkeypatch.setattr(interp, "summarize", lambda *a: summarize(*a).assign(low=low, high=high))
    monkeypatch.setattr("sys.argv", ["interval_coverage.py", "--sequences", "8", "--samples", "2"])
    table = runpy.run_path(str(ROOT / "examples/interval_coverage.py"))["table"]
    assert table["coverage"].tolist() == [coverage] * 19 * 3


def test_the_notebook_runs_and_shows_its_figures():
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("image/png" in each for each in shown) == 5
    assert sum("<iframe" in each.get("text/html", "") for each in shown) == 1
