"""What ships is what its records say."""

import json

import pytest

import interp
import training
from interp.runs.folders import ARTIFACTS
from training.config import stored_config

RUNS = interp.Runs()


def test_every_run_finished_and_they_fit_in_53_mb():
    assert RUNS.unfinished == []
    assert sum(path.stat().st_size for path in ARTIFACTS.rglob("*") if path.is_file()) < 53e6


def test_every_run_has_the_configuration_that_its_name_stands_for():
    for (name, recipe, seed), record in RUNS.records.items():
        file = ARTIFACTS / "configs" / f"{name}.toml"
        named = training.read_config(file) if file.exists() else training.preset(name)
        changes = {} if named.recipe.name == recipe else {"recipe": recipe}
        expected, stored = named.replace(seed=seed, **changes), stored_config(record)
        assert (stored.built, stored.recipe) == (expected.built, expected.recipe), name


@pytest.mark.parametrize("name", list(json.loads((ARTIFACTS / "names.json").read_text())))
def test_the_weights_score_as_recorded_on_a_fresh_sample(name):
    model, listed = interp.load(name), interp.list_models().loc[name]
    (record,) = [
        RUNS.records[key] for key, path in RUNS.folders.items() if path.name == listed["run"]
    ]
    lengths = record["metrics"]["longer"]["lengths"]
    batch = model.suite.sample(600 // len(model.suite.tasks), lengths, even_lengths=True)
    for metric, mean in (
        interp.evaluate(model, batch)[["item_accuracy", "label_accuracy"]].mean().items()
    ):
        assert mean == pytest.approx(listed[metric], abs=0.005)


def test_second_stages_are_seeds_of_one_configuration_only_beside_their_own_starts(tmp_path):
    def link(*names):
        for name in names:
            (tmp_path / name).symlink_to(ARTIFACTS / "runs" / name)

    link("six-task-10x-quick-0", "six-task-10x-quick-1", "six-task-gaps-quick-0")
    with pytest.raises(interp.InputError, match="cannot be pooled"):
        interp.Runs(tmp_path)
    link("six-task-gaps-quick-1")
    assert interp.Runs(tmp_path).table["seed"].tolist() == [0, 1, 0, 1]
