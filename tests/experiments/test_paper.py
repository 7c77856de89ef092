"""The statistics behind the verdicts, on runs and tables whose answers are planted."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import interp
from experiments.paper import architectures, encodings, representations, six_task, sort_keys, tables
from experiments.paper.seeds import first_seeds, over_seeds
from training.presets import TABLE_S3

TASKS = interp.Suite().task_names
BEFORE, AFTER = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"


def recorded(**parts):
    runs = SimpleNamespace(**{name: pd.DataFrame(lines) for name, lines in parts.items()})
    runs.without = lambda recipe: runs
    return runs


def line(name, seed, item, label=None, **others):
    where = {"name": name, "recipe": "fast", "seed": seed, "task": "all", "lengths": "longer"}
    scores = {"item_accuracy": item, "label_accuracy": item if label is None else label}
    return where | {"mode": "teacher"} | scores | others


def test_labels_must_beat_the_better_baseline_in_the_same_seed():
    final = {"sort": [0.99, 0.99], "sort-sinusoidal": [0.5, 0.5], "sort-learnable": [0.7, 0.985]}
    metrics = [line(name, seed, each[seed]) for name, each in final.items() for seed in (0, 1)]
    metrics += [line("sort", 2, 0.99)]  # this seed has no baselines
    curves = [
        line(name, 0, height, step=step, lengths="training")
        for name, heights in zip(final, [(0.2, 1.0), (0.2, 0.6), (0.6, 0.8)], strict=True)
        for step, height in enumerate(heights)
    ]
    results = encodings.encodings(recorded(metrics=metrics, curves=curves))
    assert results["claim 1"].table["item_lead"].tolist() == pytest.approx([0.29, 0.005])
    assert results["claim 1"].basis == "fast: 1 of 2 seeds"
    assert results["claim 2"].verdict == "does not hold"


def test_head_placement_compares_mirrored_architectures():
    metrics = [
        line(name, 0, 0.5 + 0.01 * first + 0.05 * second, mode="rollout")
        for name, preset in TABLE_S3.items()
        for first, second in [preset["architecture"]["heads"]]
    ]
    verdict = architectures.head_placement(recorded(metrics=metrics))["claim 5"]
    extra_heads = np.mean([1, 2, 3, 5])
    assert verdict.table.loc[0, ["one_one", "second_lead", "both_lead"]].tolist() == pytest.approx(
        [0.56, 0.04 * extra_heads, 0.01 * extra_heads]
    )
    assert verdict.verdict == "does not hold"


def test_a_few_architectures_test_head_placement_in_part():
    scores = {"six-task-1-1": 0.4, "six-task": 0.9, "six-task-4-1": 0.6}
    metrics = [line(name, 0, score, mode="rollout") for name, score in scores.items()]
    verdict = architectures.head_placement(recorded(metrics=metrics))["claim 5"]
    assert verdict.table.loc[0, ["second_lead", "values_of_n"]].tolist() == pytest.approx([0.3, 1])
    assert verdict.verdict == "holds in part"


def test_the_sort_key_leads_and_comes_sooner():
    metrics, curves = [], []
    for task in TASKS:
        order = -1 if task.startswith("sort") else 1
        metrics.append(line("six-task", 0, *(0.97, 0.99)[::order], task=task))
        for step, heights in {0: (0.0, 0.0), 100: (0.9, 1.0), 200: (1.0, 1.0)}.items():
            curves.append(line("six-task", 0, *heights[::order], task=task, step=step))
    table = sort_keys.sort_keys(recorded(metrics=metrics, curves=curves))["claim 13"].table
    assert table.loc[0, "label_lead":"item_sooner"].tolist() == pytest.approx([0.02, 0.02, 55, 55])


def test_the_tables_put_our_mean_beside_the_papers():
    metrics = [line("six-task", seed, item, 0.5) for seed, item in enumerate([0.9, 0.92, 0.94])]
    table = tables.tables(recorded(metrics=metrics, table=[]))["Table S3, all tasks"]
    own = table.dropna(subset="fast_mean").set_index("measure")
    assert own.loc["item", "fast_mean":].tolist() == [92, 2, 3]
    assert own["reported_mean"].tolist() == [99.40, 99.21]


def test_heads_that_each_serve_one_task_are_not_shared():
    def gap(drop):
        lines = [
            {"mode": "teacher", "task": task, "component": head, "metric": metric}
            | {"mean": drop(index, head)}
            for index, task in enumerate(TASKS)
            for head in range(6)
            for metric in ("item_accuracy", "label_accuracy")
        ]
        return six_task._sharing(pd.DataFrame(lines))["task_gap"]

    assert gap(lambda task, head: float(task == head)) == 1
    assert gap(lambda task, head: 0.1 * head) == 0


def test_reweighting_is_judged_by_its_weakest_task():
    keys = {task: task.partition("_")[2] or "label" for task in TASKS}
    gains = dict.fromkeys(TASKS, 0.3) | {"sort_color": 0.1}
    shares = pd.DataFrame(
        {"site": site, "task": task, "factor": factor}
        | {"sequential": 0.25 if site == BEFORE else 0.2 + gains[task] * (factor == keys[task])}
        for site in (BEFORE, AFTER)
        for task in TASKS
        for factor in ("shape", "color", "label")
    )
    assert representations._reweighting(shares).tolist() == pytest.approx([0.1, 0.05])


def test_the_error_is_over_seeds_and_pictures_take_the_first():
    table = pd.DataFrame({"recipe": "fast", "seed": [0, 0, 0, 1], "score": [1.0, 2.0, 3.0, 4.0]})
    summary = over_seeds(table, [], ["score"])
    assert summary.loc[0, ["mean", "low", "high", "seeds"]].tolist() == [3, 2, 4, 2]
    models = {("sort", "fast", 2): "later", ("sort", "fast", 1): "first"}
    assert first_seeds(models) == {"sort, fast recipe, seed 1": "first"}
