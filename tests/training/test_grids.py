import numpy as np
import pytest
from small_runs import stored, tiny, train

import interp
import training
from experiments.options import parse_grid
from interp import InputError
from training.grids import plan


def planned(config, grid=None, **overrides):
    return {name: run.config for name, run in plan(config, [0], grid, overrides).items()}


@pytest.mark.slow
def test_a_grid_trains_each_point_and_runs_keeps_them_apart(tmp_path):
    config = tiny(steps=2)
    start = interp.Transformer(*config.built, 5)
    grid = {"start_from": [None, start], "clip_norm": [None]}
    outcomes = training.sweep(config, [0], tmp_path, grid=grid, processes=1, progress=False)
    assert outcomes["status"].tolist() == ["trained"] * 2
    assert outcomes["folder"][0] == str(tmp_path / "custom,clip_norm=none,start_from=none-fast-0")
    again = training.sweep(config, [0], tmp_path, grid=grid, progress=False)
    assert again["status"].tolist() == ["skipped"] * 2

    by_hand = tiny(steps=2, clip_norm=None).replace(name="by hand")
    train(by_hand, start_from=start, out=tmp_path / "by hand")
    assert stored(tmp_path / "by hand") == stored(tmp_path / outcomes["folder"][1])
    other = tiny(steps=3, optimizer="soap").replace(name="other")
    train(other.replace(suite=other.suite.replace(held_out="red")), out=tmp_path / "other")

    runs, source = interp.Runs(tmp_path), outcomes["start_from"][1]
    columns = ["held_out", "start_from", "recipe_steps", "optimizer", "clip_norm"]
    assert set(runs.settings) == {"name", "recipe", "seed", *columns}
    assert runs.settings.set_index("name")[columns].T.to_dict("list") == {
        "by hand": ["none", source, 2, "adamw", "none"],
        outcomes["name"][0]: ["none", "none", 2, "adamw", "none"],
        outcomes["name"][1]: ["none", source, 2, "adamw", "none"],
        "other": ["red", "none", 3, "soap", 1.0],
    }
    for table in (runs.table, runs.metrics, runs.curves, runs.scores):
        assert list(table)[-5:] == columns
        assert table.groupby(columns).ngroups == 3
        assert set(table.query("optimizer == 'soap'")["name"]) == {"other"}


def test_python_a_file_and_the_command_line_plan_the_same_runs(tmp_path):
    file = tmp_path / "copy.toml"
    file.write_text(
        "preset = 'copy'\n[grid]\narchitecture.heads = [[1], [2, 4]]\nrepeats = [true]\n"
        "learning_rate = [1e-3, 0.01]\nheld_out = ['none', ['red', 'copy: star']]"
    )
    python = {"learning_rate": np.array([0.001, 0.01]), "heads": [(1,), (2, 4)]}
    python |= {"suite": {"repeats": [True], "held_out": [[], ["red", "copy: star"]]}}
    options = ["recipe.learning_rate=1e-3, 1e-2", "heads=[1],[2,4]", "repeats=true"]
    options += ["held_out=none,[red, 'copy: star']"]
    runs = planned(file)
    assert runs == planned("copy", python) == planned("copy", parse_grid(options))
    assert len(runs) == 8
    last = runs["copy,heads=2+4,held_out=red+copy-star,learning_rate=0.01,repeats=true-fast-0"]
    assert (last.architecture.heads, last.recipe.learning_rate) == ((2, 4), 0.01)
    assert len(planned(file, {"heads": [[8]]})) == 4
    with pytest.raises(InputError, match="has a grid"):
        train(file)


def test_settings_change_the_recipe_that_the_grid_names():
    runs = planned("copy", {"length_scaling": [False], "recipe": ["quick", "fast"]})
    assert list(runs) == ["copy,length_scaling=false-quick-0", "copy,length_scaling=false-fast-0"]
    assert [config.recipe.optimizer for config in runs.values()] == ["soap", "adamw"]
    assert not any(config.built[1].length_scaling for config in runs.values())


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"learning_rat": [1]}, "Did you mean 'learning_rate'"),
        ({"recipe.d_model": [8]}, "no key of 'recipe'"),
        ({"d_model": 64}, "takes a list"),
        ({"d_model": []}, "no value"),
        ({"seed": [0, 1]}, "sweep's seeds"),
        ({"steps": [1], "recipe.steps": [2]}, "twice"),
        ({"recipe": ["paper"]}, "cannot set it too"),
        ({"d_model": [64], "heads": [[2], [3]]}, r"point d_model = 64, heads = \[3\]: 3 heads"),
        ({"encoding": ["rope"], "labels": ["random", "index"]}, "Two configurations are named"),
        ([{"d_model": 64}], "maps keys to lists"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_runs(tmp_path, grid, message):
    with pytest.raises(InputError, match=message):
        training.sweep("copy", [0], tmp_path / "out", grid=grid, recipe="fast")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "option", ["d_model", "=3", "heads=[1,4", "heads=1]", "a=1,,2", "a=[1][2]"]
)
def test_a_bad_option_is_refused(option):
    with pytest.raises(InputError, match="--grid takes a key and its values"):
        parse_grid([option])
