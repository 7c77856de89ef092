"""The cache, and the measurements that are shipped in it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import experiments.report  # noqa: F401  # its sections define the measurements
import interp
import training
from experiments import measurements
from experiments.beyond import stress
from experiments.measurements import MEASUREMENTS
from experiments.mechanism import division, forming
from experiments.mechanism.steps import Steps
from experiments.presenting import pick
from experiments.variants import tuning


@pytest.fixture
def cached(monkeypatch, tmp_path, model):
    """A measurement of two models, and the seeds that it has been called with."""
    monkeypatch.setattr(measurements, "FOLDER", tmp_path)
    other, calls = model.copy(), []
    other.blocks[0].attn.W_Q.data *= 2

    def size(model, seed=0, power=2):
        calls.append(seed)
        return pd.DataFrame({"size": [(model.blocks[0].attn.W_Q.double() ** power).sum().item()]})

    subjects = {"first": {"model": model}, "second": {"model": other}}
    return measurements.Measurement("size", size, lambda: subjects), calls


def test_lines_are_read_only_for_the_arguments_that_they_were_made_from(cached, model, tmp_path):
    measurement, calls = cached
    measurement.update(tmp_path, only=["first"])
    pd.testing.assert_frame_equal(
        measurement.read(model.copy(), 0, power=2), measurement.measure(model)
    )
    assert measurement.read(measurement.subjects()["second"]["model"]) is None
    assert measurement.read(model, seed=1) is None
    assert measurement.read(model, power=4) is None

    calls.clear()
    assert "sortlens measure size" in measurement.read_or_measure(model, afresh=False)[1]
    assert measurement.read_or_measure(model, afresh=True)[1] == measurements.RECOMPUTED
    assert measurement.read_or_measure(model, 7, afresh=False)[1] == measurements.RECOMPUTED
    assert calls == [0, 7]


def test_a_subject_is_added_without_measuring_the_others(cached, tmp_path):
    measurement, calls = cached
    measurement.update(tmp_path, only=["second"])
    before = measurement.table()
    assert measurement.stale() == ["first"]
    measurement.update(tmp_path, only=["first"])
    assert len(calls) == 2 and measurement.stale() == []
    assert measurement.table().loc[["second"]].equals(before)

    del measurement.subjects()["second"]
    measurement.update(tmp_path)
    assert list(measurement.table().index) == ["first"]


def test_changed_weights_and_changed_defaults_make_lines_stale(cached, tmp_path):
    measurement, _ = cached
    measurement.update(tmp_path)
    measurement.subjects()["second"]["model"].blocks[0].attn.W_K.data[0, 0, 0] += 1e-3
    assert measurement.stale() == ["second"]
    measurement.measure.__defaults__ = (0, 4)
    assert measurement.stale() == ["first", "second"]


def test_the_same_weights_in_another_architecture_are_another_model(cached, model, tmp_path):
    measurement, _ = cached
    measurement.update(tmp_path)
    scaled = interp.Transformer(model.suite, model.architecture.replace(length_scaling=True))
    scaled.load_state_dict(model.state_dict())
    assert measurement.read(scaled) is None


def test_a_training_is_described_by_its_recipe_model_and_seed():
    config = training.preset("six-task")
    changes = [{}, {"seed": 1}, {"recipe": {"weight_decay": 0}}, {"architecture": {"d_mlp": 8}}]
    assert len({str(measurements.describe(config.replace(**each))) for each in changes}) == 4


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_the_shipped_lines_were_made_from_todays_weights_and_settings(name):
    measurement = MEASUREMENTS[name]
    options = [f"--only {subject!r}" for subject in measurement.stale()]
    assert not options, f"Run: sortlens measure {name} {' '.join(options)}"
    assert set(measurement.table().index) == set(measurement.subjects())


def test_no_file_is_left_of_a_measurement_that_is_gone():
    assert {file.stem for file in measurements.FOLDER.iterdir()} == set(MEASUREMENTS)


def test_the_readme_has_the_stored_shares_of_right_answers():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    rows = re.findall(r"^\| `(six-[\w-]*)`[^|]*\| ([\d.]+)% \| ([\d.]+)% \|", readme, re.M)
    assert len(rows) >= 5
    totals = stress.wrong_answers.table().groupby(["subject", "kind"])[["wrong", "lists"]].sum()
    right = 100 * (1 - totals["wrong"] / totals["lists"])
    for name, *cells in rows:
        for kind, cell in zip((stress.RANDOM, stress.SEARCHED), cells, strict=True):
            decimals = len(cell.partition(".")[2])
            assert f"{right[name, kind]:.{decimals}f}" == cell, (name, kind)


def called_with(**narrowed):
    """The measurement's own function, on less than all."""
    return lambda measurement, arguments, _: measurement.measure(**arguments | narrowed)


def first_steps_of_forming(_, arguments, folder):
    """Warm-up comes first, so a short run begins as the whole one.

    The whole run's weights are not kept. In seed 1, the shipped model's heads serve the same keys.
    """
    config = arguments["config"].replace(test_rows=1, decoded_rows=1)
    config = config.replace(recipe={"steps": 32, "cooldown_fraction": 0, "evaluations": 1})
    early, final = training.train(config, threads=1), interp.load(config.run_name)
    steps = Steps.sample(final.suite, "sort_shape", 40, division.LENGTHS, 0, "forming")
    serving = division.serving_heads(final, division.choosing_steps(final, "sort_shape", 0))
    return forming.parts(early, steps, serving).assign(step=32)


def carry_of_the_shipped_model(_, arguments, folder):
    return division.division_of_labor(interp.load(arguments["config"].run_name), ["sort_shape"])


def short_run(measurement, arguments, folder):
    line = measurement.table().loc[arguments["config"].name].iloc[-1:]
    rate, steps = line["learning_rate"].item(), line["steps"].item()
    accuracy = tuning.validation_accuracy(arguments["config"], folder, rate, steps)
    return line.assign(item_accuracy=accuracy)


ABLATIONS = ["task", "ablated", "decided_by"]
# A measurement, its subject, the part to repeat, the columns that name a line, and each number's
# tolerance. Another processor's rounding can turn a few answers, and sends a search or a training,
# in bfloat16 or not, down another path.
PARTS = [
    ("claims", "fast 3", called_with(), ["claim", "number"], {"value": 0.01}),
    (
        "division",
        "six-task, fast recipe, seed 1",
        called_with(tasks=["group_color"]),
        ABLATIONS,
        {"steps": 0, "right": 0.01},
    ),
    (
        "mistakes",
        "six-task, fast recipe, seed 0",
        lambda *given: pick(
            called_with(tasks=["sort_shape"])(*given),
            task="sort_shape",
            # The trees are fitted on all tasks at once.
            predictor=["the tables", "the model's own confidence"],
        ),
        ["task", "predictor"],
        {"steps": 0, "mistakes": 3, "auc": 0.005, "low": 0.005, "high": 0.005},
    ),
    (
        "circuits",
        "six-task",
        lambda *given: called_with(tasks=["reverse"])(*given).dropna(subset="mean"),
        ["task", "condition", "metric", "mode"],
        {"mean": 0.02},
    ),
    (
        "erasure",
        "six-task",
        called_with(tasks=["group_shape"], features=["shape"]),
        ["task", "target", "metric"],
        {"read_before": 0.01, "read_after": 0.02, "drop": 0.01, "random_drop": 0.01},
    ),
    (
        "steering",
        "six-task-paper",
        called_with(tasks=["group_shape"]),
        ["task", "subspace", "metric"],
        {"mean": 0.021},
    ),
    (
        "testbed",
        "parts of trained 0",
        called_with(methods=["resample", "gradient", "random", "weight_norm"], seeds=[1]),
        ["task", "method", "seed"],
        {"auroc": 0.03, "used": 0, "unused": 0, "passes": 0.1},
    ),
    (
        "testbed",
        "edges of written",
        called_with(methods=["integrated", "random"], seeds=[1]),
        ["task", "method", "seed"],
        {"auroc": 0.03, "used": 0, "unused": 0, "faithfulness_64": 0.05},
    ),
    (
        "stress",
        "six-task",
        called_with(sizes={stress.RANDOM: 6_000}),
        ["kind", "task"],
        {"lists": 0, "wrong": 1},
    ),
    (
        "stress",
        "six-task-exact",
        called_with(sizes={stress.SEARCHED: 1_200}, tasks=["group_shape"]),
        ["kind", "task"],
        {"lists": 0, "wrong": 10},
    ),
    (
        "ten-times",
        "six-task-250-quick-0",
        called_with(lengths=[50]),
        ["length", "task"],
        {"item_accuracy": 1e-3, "label_accuracy": 1e-3, "exact": 0.011},
    ),
    ("selecting", "six-select", called_with(), ["test", "condition", "at"], {"mean": 0.011}),
    (
        "ten-times",
        "six-task-10x-quick-0",
        called_with(lengths=[50]),
        ["length", "task"],
        {"item_accuracy": 1e-3, "label_accuracy": 1e-3, "exact": 0.011},
    ),
    (
        "forming",
        "six-task-fast-1",
        first_steps_of_forming,
        ["step", "task", "key"],
        dict.fromkeys(["right", "finds", "successor", "rests"], 0.01) | {"loudness": 0.02},
    ),
    (
        "carry",
        "six-task-prenorm-quick-0",
        carry_of_the_shipped_model,
        ABLATIONS,
        {"steps": 0, "right": 0.01},
    ),
    ("rates", "sorts-ascending", short_run, ["learning_rate", "steps"], {"item_accuracy": 0.02}),
]


def test_a_part_of_every_measurement_is_repeated():
    assert {part[0] for part in PARTS} == set(MEASUREMENTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "subject", "repeat", "keys", "tolerances"),
    PARTS,
    ids=[f"{name} of {subject}" for name, subject, *_ in PARTS],
)
def test_todays_code_gives_the_stored_lines(name, subject, repeat, keys, tolerances, tmp_path):
    measurement = MEASUREMENTS[name]
    repeated = repeat(measurement, measurement.subjects()[subject], tmp_path).set_index(keys)
    stored = measurement.table().loc[[subject]].set_index(keys).loc[repeated.index]
    assert len(stored) == len(repeated) > 0
    for column, tolerance in tolerances.items():
        assert repeated[column].notna().any()
        np.testing.assert_allclose(repeated[column], stored[column], atol=tolerance, err_msg=column)
