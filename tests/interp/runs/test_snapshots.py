import shutil

import pandas as pd
import pytest
from small_runs import tiny, train

import interp
import training
from interp import InputError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with pytest.raises(training.Paused):
        train(tiny(steps=14), out=folder, snapshot_every="log", pause_after=0)
    train(out=folder, resume=True)
    return folder


def test_logarithmic_snapshots_survive_a_resume_and_give_the_run_s_own_curve(run):
    suite = interp.load(run).suite
    batch = suite.sample(4, (2, 4), even_lengths=True, purpose="validation")
    table = interp.over_training(
        run, lambda model: interp.evaluate(model, batch).groupby("task")["item_accuracy"].mean()
    )
    assert list(table) == ["step", "task", "item_accuracy"]
    assert list(table["step"].unique()) == [0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 14]
    curves = interp.Runs(run).curves.query("lengths == 'training'")
    both = table.merge(curves, on=["step", "task"])
    assert len(both) == 8
    assert both["item_accuracy_x"].tolist() == pytest.approx(both["item_accuracy_y"], abs=1e-5)


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_a_few_numbers_are_one_line(run, kind):
    table = interp.over_training(run, lambda model: kind({"size": model.W_U.norm().item()}))
    assert table.shape == (11, 2)
    assert table["size"].iloc[-1] == interp.load(run).W_U.norm().item()


def test_mistakes_are_refused(run, tmp_path):
    with pytest.raises(InputError, match="has a column 'step'"):
        interp.over_training(run, lambda model: {"step": 1})
    with pytest.raises(InputError, match="must return a table"):
        interp.over_training(run, lambda model: None)
    with pytest.raises(InputError, match="a number of steps or 'log'"):
        train(tiny(), out=tmp_path, snapshot_every="logs")
    train(tiny(steps=1), out=tmp_path)
    with pytest.raises(InputError, match="has no snapshots"):
        interp.over_training(tmp_path, lambda model: {})
    shutil.copytree(run / "snapshots", tmp_path / "snapshots")
    with pytest.raises(InputError, match="another run"):
        interp.over_training(tmp_path, lambda model: {})
