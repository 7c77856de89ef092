"""The scripts behind the figures in docs/interventions.md and docs/explaining.md, run in small."""

import runpy
from pathlib import Path

import pytest

import interp

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(monkeypatch, script, *arguments):
    monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / script))


def test_the_estimates_are_ranked_against_the_exact_effects(monkeypatch, make_model, tmp_path):
    model = make_model(interp.Suite(tasks=["copy", "reverse"]), heads=[1], d_mlp=0)
    interp.save(model, tmp_path / "model")
    arguments = ["--models", tmp_path / "model", "--sequences", 2, "--length", 3, "--steps", 2]
    table = run(monkeypatch, "patching_estimates.py", *arguments)["table"]
    errors = table.pivot(index="kind", columns="method", values="error")
    assert (errors["integrated along the site"] < errors["gradient"]).tolist() == [True, True]
    assert errors["integrated along the site"].max() < errors["gradient"].min() / 2
    ranks = table.pivot(index="kind", columns="method", values="spearman")
    assert ranks["gradient"].max() < 0.98 < ranks["integrated along the site"].min()


def test_repairs_are_counted(monkeypatch):
    names = run(
        monkeypatch, "repair_rates.py", "--model", "sort", "--sequences", 12, "--planted", 1
    )
    rates = names["rates"].set_index("metric")["mean"]
    assert rates[["sharpen", "without the answer", "any repair"]].tolist() == [1, 1, 1]
    assert rates[["silence", "control"]].tolist() == [0, 0]
    assert names["planted"]["named"].tolist() == ["that head"] * 4
