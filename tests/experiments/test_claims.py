"""Each claim's statistic and rule, on a planted case that passes and on one that fails.

A case takes `holds`, and returns one seed's runs with the numbers that were planted in them.
"""

import itertools

import pandas as pd
import pytest

import interp
from experiments.paper import (
    architectures,
    encodings,
    shared_code,
    single_task,
    six_task,
    sort_keys,
    variance,
)
from experiments.paper.claims import PaperClaim
from experiments.paper.variance import AFTER, BEFORE
from tests.experiments.planted import line, one_seed
from training.presets import TABLE_S3

TASKS = interp.Suite().task_names
KEY_OF = {task: task.partition("_")[2] or "label" for task in TASKS}
CASES = {}


def case(claim):
    def register(plant):
        CASES[claim.label] = (claim, plant)

    return register


def partition(shares):
    """From {task: {factor: share}}."""
    lines = [
        {"task": task, "factor": factor, "sequential": share}
        for task, factors in shares.items()
        for factor, share in factors.items()
    ]
    return interp.Partition(pd.DataFrame(lines), pd.DataFrame())


@case(encodings.labels_generalise)
def _(holds):
    learned = 0.7 if holds else 0.985
    metrics = [
        line("sort", 0.99),
        line("sort", 0.1, lengths="training"),
        line("sort", 0.1, mode="rollout"),
        line("sort-sinusoidal", 0.5),
        line("sort-learnable", 0.6, label_accuracy=learned),
    ]
    planted = {"labels_item": 0.99, "learnable_item": 0.6, "learnable_label": learned}
    return one_seed(metrics=metrics), planted


@case(encodings.labels_learn_faster)
def _(holds):
    heights = {"sort": (0.2, 1.0), "sort-sinusoidal": (0.2, 0.6)}
    heights["sort-learnable"] = (0.2, 0.8) if holds else (0.6, 0.8)
    curves = [
        line(name, height, step=step, lengths="training")
        for name in heights
        for step, height in enumerate(heights[name])
    ]
    planted = {"labels": 0.6, "sinusoidal": 0.4, "learnable": 0.5 if holds else 0.7}
    return one_seed(curves=[*curves, line("sort", 0.0, step=0)]), planted


@case(encodings.labels_are_ordered)
def _(holds):
    order = 0.15 if holds else 0.3
    measured = {
        (encodings.order_of_labels, "six-task"): {"order": 0.8, "chance_high": 0.05},
        (encodings.order_of_labels, "sort"): {"order": order, "chance_high": 0.07},
    }
    return one_seed(measured), {"six_task": 0.8, "sort": order, "chance": 0.07}


@case(architectures.sorting_needs_two_layers)
def _(holds):
    middle = 0.6 if holds else 0.97
    final = {"copy": 0.99, "reverse": 0.995, "sort": 1.0, "sort-1": 0.7, "sort-2": 0.9}
    by_step = [1.0] + [0.0] * 9 + [middle] * 10 + [0.0]
    scores = [line("sort-1", score, by="step", at=step) for step, score in enumerate(by_step)]
    scores += [line("sort-1", 0.0, by="length", at=10), line("sort", 0.0, by="step", at=10)]
    runs = one_seed(metrics=[line(*pair) for pair in final.items()], scores=scores)
    return runs, {"copy": 0.99, "sort_1_1": 1, "sort_2": 0.9, "first": 1, "middle": middle}


@case(architectures.heads_belong_in_layer_1)
def _(holds):
    gain = 0.005 if holds else 0.01
    metrics = [
        line(name, 0.5 + gain * first + 0.05 * second, mode="rollout")
        for name, preset in TABLE_S3.items()
        for first, second in [preset["architecture"]["heads"]]
    ]
    extra = (1 + 2 + 3 + 5) / 4
    planted = {"one_one": 0.55 + gain, "second_lead": (0.05 - gain) * extra}
    return one_seed(metrics=metrics), planted | {"both_lead": gain * extra, "both_lead_count": 4}


@case(architectures.errors_are_mild)
def _(holds):
    longest = 0.95 if holds else 0.8
    scores = [
        line(name, 0.0, items_95=share * (length > 40), by="length", at=length)
        for name, share in {"six-task": longest, "sort": 0.99}.items()
        for length in range(26, 51)
    ]
    return one_seed(scores=scores), {"six_task": longest, "sort": 0.99}


@case(single_task.group_then_item)
def _(holds):
    rest = 1 if holds else 4
    found = {"sort": (5, 0.9), "group": (4, 0.8), "sort-1": (4, 0.2), "sort-2": (rest, 0.7)}
    measured = {
        (single_task.best_heads, name): dict(zip(["rest", "next"], pair, strict=True))
        for name, pair in found.items()
    }
    return one_seed(measured), {"sort_rest": 5, "group_next": 0.8, "sort_2_rest": rest}


@case(single_task.eos_attention_rises)
def _(holds):
    slope = 0.02 if holds else -0.02
    attention = pd.DataFrame(
        {"shape": shape, "items_left": left, "attention": base - slope * left}
        for shape, base in {"circle": 0.2, "star": 0.4}.items()
        for left in range(8)
    )
    planted = {"rise": 7 * slope, "end": 0.3, "correlation": -1 if holds else 1}
    return one_seed({(single_task.attention_to_eos, "sort"): attention}), planted


def drops(drop):
    return pd.DataFrame(
        {"task": task, "component": f"L1H{head}", "metric": metric, "mean": drop(index, head)}
        for index, task in enumerate(TASKS)
        for head in range(6)
        for metric in ("item_accuracy", "label_accuracy")
    )


@case(six_task.heads_are_shared)
def _(holds):
    table = drops(lambda task, head: float((task // 2 if holds else task) == head))
    planted = {"task_gap": 0 if holds else 1, "item_label_correlation": 1}
    return one_seed({(six_task.forced_drops, "six-task"): table}), planted


@case(six_task.one_head_shifts_group)
def _(holds):
    forced = 0.1 if holds else 0.3
    table = drops(lambda task, head: forced if head == 1 and task >= 2 else 0.9)
    found = pd.Series({"head": "L1H1", "attention": 0.6, "rollout_drop": 0.5})
    measured = {(six_task.forced_drops, "six-task"): table}
    measured[six_task.next_group_head, "six-task"] = found
    return one_seed(measured), {"attention": 0.6, "teacher_drop": forced, "rollout_drop": 0.5}


@case(six_task.related_tasks_are_similar)
def _(holds):
    kinds = KEY_OF if holds else {task: task.partition("_")[0] for task in TASKS}
    cosines = pd.DataFrame(
        {"task": task, "other": other, "cosine": float(kinds[task] == kinds[other])}
        for task, other in itertools.product(TASKS, repeat=2)
    )
    planted = {"related": 1, "others": 0} if holds else {"related": 0, "others": 2 / 12}
    return one_seed({(six_task.task_cosines, "six-task"): cosines}), planted


@case(six_task.task_then_item)
def _(holds):
    weakest = 0.3 if holds else 0.1
    lines = []
    for task in TASKS:
        on_item = weakest if task == "reverse" else 0.45
        heads = {"L0H0": (0.6, 0.9), "L1H0": (0.0, on_item), "L1H1": (0.0, on_item)}
        for head, means in heads.items():
            for relation, mean in zip(["task_token", "next_item"], means, strict=True):
                lines.append({"task": task, "head": head, "relation": relation, "mean": mean})
    runs = one_seed({(six_task.task_and_item_attention, "six-task"): pd.DataFrame(lines)})
    return runs, {"task_token": 0.6, "next_item": 2 * weakest}


@case(sort_keys.sort_keys_come_first)
def _(holds):
    metrics, curves, sign = [], [], 1 if holds else -1
    for task in TASKS:
        order = -sign if task.startswith("sort") else 1
        item, label = (0.97, 0.99)[::order]
        metrics.append(line("six-task", item, label_accuracy=label, task=task))
        for step, heights in {0: (0.0, 0.0), 100: (0.9, 1.0), 200: (1.0, 1.0)}.items():
            item, label = heights[::order]
            curves.append(line("six-task", item, label_accuracy=label, task=task, step=step))
    planted = {"label_lead": 0.02, "label_sooner": 55}
    planted |= {"item_lead": 0.02 * sign, "item_sooner": 55 * sign}
    return one_seed(metrics=metrics, curves=curves), planted


@case(variance.embeddings_favour_sort_keys)
def _(holds):
    shares = {"shape": 0.3, "color": 0.3, "texture": 0.1 if holds else 0.25, "label": 0.2}
    measured = {(variance.embedding_shares, "six-task"): shares | {"top_features": 0.0}}
    measured[variance.embedding_shares, "sort"] = {"top_features": 0.9}
    return one_seed(measured), shares | {"sort_top_features": 0.9}


@case(variance.layer_0_reweights)
def _(holds):
    gains = dict.fromkeys(TASKS, 0.3) | {"sort_color": 0.1 if holds else 0.02}
    factors = ("shape", "color", "label")
    before = {task: dict.fromkeys(factors, 0.25) for task in TASKS}
    after = {
        task: {factor: 0.2 + gains[task] * (factor == KEY_OF[task]) for factor in factors}
        for task in TASKS
    }
    partitions = {BEFORE: partition(before), AFTER: partition(after)}
    least = gains["sort_color"]
    runs = one_seed({(variance.layer_0_partitions, "six-task"): partitions})
    return runs, {"over_other_tasks": least, "over_embedding": least - 0.05}


def similarity(first, second):
    """Any two items gain 0.05."""
    lines = []
    for task, shared in itertools.product(TASKS, ["item", "shape", "color"]):
        rise = 0.05 if shared == "item" else first if shared == KEY_OF[task] else second
        for site, mean in {BEFORE: 0.3, AFTER: 0.3 + rise}.items():
            lines.append({"task": task, "shared": shared, "site": site, "mean": mean})
    return one_seed({(shared_code.group_cosines, "six-task"): pd.DataFrame(lines)})


@case(shared_code.first_key_grows_similar)
def _(holds):
    rise = 0.2 if holds else 0.04
    planted = {"first_key": rise - 0.05, "first_key_gross": rise, "first_over_second": rise + 0.1}
    return similarity(rise, -0.1), planted


@case(shared_code.second_key_grows_similar)
def _(holds):
    rise = 0.03 if holds else -0.1
    return similarity(0.2, rise), {"second_key": rise}


@case(shared_code.decoder_transfers)
def _(holds):
    accuracies = {
        ("sort_shape", "shape"): 0.99,
        ("sort_shape", "color"): 0.2,
        ("group_color", "shape"): 0.1,
        ("group_color", "color"): 0.6 if holds else 0.99,
        ("sort_color", "color"): 0.5,
    }
    scores = pd.Series(accuracies).rename_axis(["task", "target"]).reset_index(name="accuracy")
    planted = {f"{task}_{target}": value for (task, target), value in accuracies.items()}
    del planted["group_color_shape"]
    return one_seed({(shared_code.transfers, "six-task"): scores}), planted


@case(variance.next_item_dominates)
def _(holds):
    following = dict.fromkeys(TASKS, 0.7 if holds else 0.4) | {"copy": 0.1}
    partitions = {
        "next": partition({task: {"residual": 1 - following[task]} for task in TASKS}),
        "current": partition({task: {"residual": 0.6} for task in TASKS}),
    }
    found = variance.TwoItems(partitions, pd.DataFrame())
    planted = {"next": 0.6 if holds else 0.35, "current": 0.4, "tasks_ahead": 5 * holds}
    return one_seed({(variance.two_item_variance, "six-task"): found}), planted


@case(variance.two_items_are_harder)
def _(holds):
    others = 0.9 if holds else 0.97
    by_task = pd.Series(dict.fromkeys(TASKS, others) | {"copy": 1.0, "reverse": 0.98})
    runs = one_seed({(variance.two_item_accuracy, "six-task"): by_task})
    return runs, {"copy_and_reverse": 0.99, "group_and_sort": others}


@case(architectures.eos_is_predicted)
def _(holds):
    beyond_25 = {"teacher": 1.0, "rollout": 0.8 if holds else 1.0}
    scores = [
        line("six-task", score if at > 25 else 1, eos_accuracy=0.5, mode=mode, by="length", at=at)
        for mode, score in beyond_25.items()
        for at in range(5, 51)
    ]
    planted = {"teacher": 1, "teacher_strict": 0.5, "rollout_longest": beyond_25["rollout"]}
    planted["rollout"] = (21 + 25 * beyond_25["rollout"]) / 46
    return one_seed(scores=scores), planted


@pytest.mark.parametrize("holds", [True, False])
@pytest.mark.parametrize("label", CASES)
def test_a_planted_case_gives_its_numbers_and_its_verdict(label, holds):
    claim, plant = CASES[label]
    runs, planted = plant(holds)
    numbers = claim.numbers(runs)
    assert numbers[list(planted)].to_dict() == pytest.approx(planted)
    results = claim.results(numbers.to_frame().T).iloc[0]
    assert results.notna().all()
    assert results.all() == holds
    assert set(claim.shown) <= set(numbers.index)
    sizes = [numbers.to_frame().T.eval(effect.formula).item() for effect in claim.effects]
    assert not holds or min(sizes) > 0


@pytest.mark.parametrize(("both_lead", "passes"), [(-0.1, False), (-0.01, True), (0.1, False)])
def test_heads_in_both_layers_must_neither_gain_nor_lose(both_lead, passes):
    numbers = pd.DataFrame({"one_one": [0.5], "second_lead": 0.1, "both_lead": both_lead})
    assert architectures.heads_belong_in_layer_1.results(numbers).all(axis=None) == passes


def test_every_claim_has_a_case():
    modules = [architectures, encodings, shared_code, single_task, six_task, sort_keys, variance]
    values = [value for module in modules for value in vars(module).values()]
    assert {value.label for value in values if isinstance(value, PaperClaim)} == set(CASES)
    assert {claim.number for claim, _ in CASES.values()} == set(range(1, 21))
