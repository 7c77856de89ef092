"""The search for learning rates, the sections on planted runs, and the measurements they read."""

import math
import shutil

import pandas as pd
import pytest

import training
from experiments import measurements
from experiments.paper.sections import NOT_RUN
from experiments.variants import EXPERIMENTS, sections, tuning
from tests.experiments.planted import line, planted_runs
from training.presets import VARIANTS


@pytest.mark.parametrize(
    ("peak", "tried"),
    [
        (5e-3, [2.5e-3, 5e-3, 1e-2]),
        (2e-2, [2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2]),
        (2.5e-3, [1.25e-3, 2.5e-3, 5e-3, 1e-2]),
        (1.0, [2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2, 8e-2]),
    ],
)
def test_the_search_goes_one_rate_past_the_best(peak, tried):
    assert list(tuning.search(lambda rate: -abs(math.log(rate / peak)))) == tried


def test_every_variant_has_the_rate_that_the_search_found_and_it_is_at_no_edge():
    stored = tuning.full_runs()
    assert list(stored["name"].unique()) == list(VARIANTS)
    for name, lines in stored.groupby("name"):
        scores = dict(zip(lines["learning_rate"], lines["item_accuracy"], strict=True))
        rate = training.preset(name).recipe.learning_rate
        assert scores[rate] == max(scores.values())
        assert min(scores) < rate < max(scores)


def quick_runs(longer):
    """Two seeds of each name, a point either side of its score. Other recipes must be ignored."""
    metrics, scores = [], []
    for name, score in longer.items():
        for seed, value in enumerate([score - 0.01, score + 0.01]):
            run = {"recipe": "quick", "seed": seed}
            metrics += [
                line(name, value, **run, task=task, label_accuracy=value / 2)
                for task in ("all", "copy")
            ]
            metrics += [line(name, 1.0, **run, lengths="training")]
            metrics += [line(name, 0.25, **run, mode="rollout"), line(name, 0.0, seed=seed)]
            scores += [line(name, value, **run, by="length", at=at) for at in (20, 30)]
    return planted_runs(metrics, scores)


def table_of(results):
    (table,) = [value for name, value in results.items() if name.startswith("Scores")]
    return table.set_index("Model")


def test_positions_are_compared_on_items():
    results = sections.positions(
        quick_runs(dict(zip(sections.POSITIONS, [0.9, 0.3, 0.7, 0.5], strict=True)))
    )
    assert results["finding"].endswith(
        "90.0% with labels, against 30.0% with no positions, 70.0% with RoPE and 50.0% with ALiBi."
    )
    assert table_of(results).loc["RoPE"].tolist() == [
        "100.00 ± 0.00",
        "70.00 ± 1.41",
        "25.00 ± 0.00",
    ]


def test_shuffled_labels_are_set_against_ascending_ones():
    results = sections.shuffled_labels(quick_runs({"sorts-ascending": 0.9, "sorts-shuffled": 0.6}))
    assert "shuffled labels give 60.00% of items and 30.00% of labels" in results["finding"]
    assert results["finding"].endswith("ascending ones give 90.00% and 45.00%.")


def test_the_carry_is_counted_by_architecture(monkeypatch, tmp_path):
    kept = {"six-task": (0, 1), "six-task-prenorm": (0.3, 0.7), "six-task-attention-only": (0, 0)}
    stored = pd.DataFrame(
        {"name": name, "seed": seed, "task": "group_shape", "ablated": ablated}
        | {"heads": "L1H0", "decided_by": key, "right": kept[name][ablated != key]}
        for name in kept
        for seed in (0, 1)
        for ablated in ("shape", "position")
        for key in ("shape", "position")
    )
    shutil.copy(measurements.FOLDER / "rates.csv", tmp_path)
    monkeypatch.setattr(measurements, "FOLDER", tmp_path)
    stored.to_csv(tmp_path / "carry.csv", index_label="subject")
    table = table_of(sections.carry_in_variants(quick_runs(dict.fromkeys(kept, 0.9))))
    assert table["Divided"].tolist() == ["2 of 2", "2 of 2", "0 of 2"]
    assert table["Clean"].tolist() == ["2 of 2", "0 of 2", "0 of 2"]


@pytest.mark.parametrize("section", EXPERIMENTS, ids=lambda section: section.name)
def test_a_sweep_without_the_variants_gets_no_finding(section):
    assert section(quick_runs({"six-task": 0.9})) == {"finding": NOT_RUN}
