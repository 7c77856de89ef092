"""Change one setting, and one thing changes."""

import json

import pytest

import interp
import training
from interp import InputError
from training import Config


def flat(config):
    dump = config.model_dump(mode="json")
    tables = {name: dump.pop(name) for name in ("suite", "architecture", "recipe")}
    return dump | {f"{name}.{key}": tables[name][key] for name in tables for key in tables[name]}


@pytest.mark.parametrize("recipe", ["fast", "quick", "paper", "exact"])
@pytest.mark.parametrize(
    ("table", "key", "value"),
    [("recipe", "steps", 7000), ("architecture", "d_mlp", 8), ("suite", "n_labels", 60)],
)
def test_replace_changes_only_what_it_names(recipe, table, key, value):
    config = training.preset("sort").replace(recipe=recipe).replace(recipe={"learning_rate": 0.1})
    assert flat(config.replace(**{table: {key: value}})) == flat(config) | {f"{table}.{key}": value}


@pytest.mark.parametrize("recipe", ["fast", "quick", "paper", "exact"])
@pytest.mark.parametrize("scaling", [False, True])
def test_a_dump_reloads_as_itself(recipe, scaling):
    config = Config(recipe=recipe, architecture={"length_scaling": scaling})
    config = config.replace(recipe={"crowded_fraction": 0, "optimizer": "adamw"})
    assert Config(**json.loads(config.model_dump_json())) == config
    assert config.built[1].length_scaling == scaling


def test_length_scaling_in_an_older_files_recipe_goes_to_the_architecture(tmp_path):
    for recipe, scaling in [("fast", True), ("quick", False)]:
        file = tmp_path / "old.toml"
        file.write_text(f'[recipe]\nname = "{recipe}"\nlength_scaling = {str(scaling).lower()}\n')
        expected = Config(name="old", recipe=recipe, architecture={"length_scaling": scaling})
        assert training.read_config(file) == expected


@pytest.mark.parametrize("key", ["recipe.length_scaling", '"recipe.length_scaling"'])
def test_length_scaling_in_an_older_files_grid_goes_to_the_architecture(tmp_path, key):
    file = tmp_path / "old.toml"
    file.write_text(f"[grid]\n{key} = [false, true]\n")
    runs = training.grids.plan(file, [0], None, {})
    assert [run.config.architecture.length_scaling for run in runs.values()] == [False, True]
    with pytest.raises(InputError, match="belongs under 'architecture'"):
        Config(recipe={"length_scaling": True})


def test_a_set_has_no_order_to_number_tasks_by():
    with pytest.raises(InputError, match="order"):
        interp.Suite(tasks={"copy", "reverse"})


def test_a_list_is_typed_one_way_everywhere(model):
    expected = model.suite.parse("red circle solid, blue square dotted", task="copy").prompts
    for text in ("copy: red circle solid, blue square dotted", model.to_string(expected[0])):
        assert model.suite.parse(text).prompts.equal(expected)
        assert model.to_tokens(text).equal(expected[:, :4])


def test_what_cannot_fit_is_refused_before_it_is_made(model, tmp_path):
    grid = {"recipe.steps": range(1, 10**5), "recipe.batch_size": range(1, 10**4)}
    for too_much in (
        lambda: training.sweep("sort", range(10**12), tmp_path),
        lambda: training.sweep("sort", [0], tmp_path, grid=grid),
        lambda: model.generate(model.suite.sample(1, 3)[:1], 10**8),
    ):
        with pytest.raises(InputError, match=r"limit|more than|at most"):
            too_much()
