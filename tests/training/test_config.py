import codecs

import pytest

import interp
import training
from interp import InputError
from training.api import resolve_config

TOML = """\
preset = "sort"
seed = 3

[architecture]
d_model = 32

[recipe]
name = "paper"
steps = 7
"""


def test_every_row_of_tables_s2_and_s3_has_a_preset():
    configs = [training.preset(name) for name in training.PRESETS]
    single = {
        (*each.suite.task_names, each.architecture.heads, each.architecture.encoding)
        for each in configs
        if not each.suite.task_tokens
    }
    assert single == {
        *[(task, (1,), "label") for task in ("copy", "reverse", "sort_shape")],
        *[("sort_shape", (1, 1), each) for each in ("label", "sinusoidal", "learnable")],
        *[("sort_shape", (2,), "label"), ("group_shape", (1, 1), "label")],
    }
    six = [
        each.architecture.heads
        for each in configs
        if each.suite == interp.Suite() and each.recipe.name == "fast"
    ]
    assert [f"{a}{b}" for a, b in sorted(six)] == [
        *("11", "12", "13", "14", "16", "21", "22", "31", "33", "41", "44", "61", "66")
    ]


@pytest.mark.parametrize(
    ("name", "steps", "rate"), [("six-task", 38_000, 5e-4), ("sort", 32_000, 1e-4)]
)
def test_the_paper_recipe_is_table_s1(name, steps, rate):
    recipe = training.preset(name).replace(recipe="paper").recipe
    assert (recipe.steps, recipe.learning_rate, recipe.batch_size) == (steps, rate, 128)
    assert {recipe.rate_factor(step) for step in (0, steps // 2, steps - 1)} == {1}


@pytest.mark.parametrize(
    "content",
    [
        TOML.encode(),
        codecs.BOM_UTF8 + TOML.replace("\n", "\r\n").encode(),
    ],
)
def test_a_file_changes_a_preset_however_it_was_saved(tmp_path, content):
    path = tmp_path / "mon café.toml"
    path.write_bytes(content)
    config = training.read_config(path)
    assert (config.name, config.seed, config.suite.task_names) == ("mon café", 3, ["sort_shape"])
    assert config.architecture == interp.Architecture(heads=(1, 1), d_model=32)
    assert (config.recipe.steps, config.recipe.learning_rate) == (7, 1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets nothing"),
        ("seed = ", "line 1|end of document"),
        ("seed = true", "seed: Expected a number"),
        ("[recipe]\nsteps = 8.000", "steps: 8.000 is ambiguous"),
        ("test_rows = 12.500", "test_rows: .* fractional part"),
        ("[recipe]\nlengths = [5.000, 9]", "5.000 is ambiguous"),
        ("sead = 1", "Did you mean 'seed'"),
        ("steps = 20", "'steps' belongs under 'recipe'"),
        ("[recipe]\ntest_rows = 24", "'test_rows' belongs at the top"),
        ('preset = "srot"', "Did you mean 'sort'"),
        ("[recipe]\nlearning_rat = 1", "Did you mean 'learning_rate'"),
        ("[recipe]\nlearning_rate = nan", "learning_rate"),
        ("[recipe]\nlengths = [5, 60]", "needs more labels"),
        ('[recipe]\nname = "paper"\ncrowded_fraction = 0.5', "needs fresh sequences"),
        ("longer_lengths = [20, 30]", "must start above"),
        ("[architecture]\nheads = [1, 5]", "5 heads do not divide d_model=192"),
        ("[architecture]\nd_model = 1000000", "d_model"),
        ('[suite]\ntasks = ["cpy"]', "Did you mean 'copy'"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, message):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=message) as raised:
        training.read_config(path)
    assert "bad.toml" in str(raised.value)


def test_only_the_exact_recipe_changes_the_model_or_the_data():
    for name in ("fast", "paper", "exact"):
        config = training.Config(recipe=name)
        changes = [config.built[1].length_scaling, config.recipe.crowded_fraction > 0]
        assert [*changes, config.recipe.lengths != (5, 25)] == [name == "exact"] * 3


def test_another_recipe_never_discards_a_files_settings(tmp_path):
    (path := tmp_path / "mine.toml").write_text(TOML)
    assert resolve_config(str(path), "paper").recipe.steps == 7
    with pytest.raises(InputError, match="would discard this configuration's own steps\\."):
        resolve_config(path, "fast")
    path.write_text('preset = "sort"')
    assert resolve_config(path, "paper").recipe.steps == 32_000


def test_a_point_that_cannot_separate_thousands_is_a_decimal_point(tmp_path):
    (path := tmp_path / "mine.toml").write_text("[recipe]\nsteps = 8000.0\nclip_norm = 1.250")
    recipe = training.read_config(path).recipe
    assert (recipe.steps, recipe.clip_norm) == (8000, 1.25)


def test_a_file_in_another_encoding_is_told_so(tmp_path):
    (tmp_path / "wide.toml").write_text(TOML, encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        training.read_config(tmp_path / "wide.toml")
