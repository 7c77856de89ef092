import itertools

import numpy as np
import pytest

import interp
from experiments.beyond import lengths
from experiments.beyond.steering import _swap


def test_no_two_rows_share_a_sequence_and_each_task_gets_every_length():
    rows = lengths.a_sequence_per_row(interp.Suite(), 8, (3, 6), seed=0).rows
    assert rows["sequence"].is_unique
    assert rows.groupby(["task", "length"]).size().tolist() == [2] * 24


def test_steps_are_counted_by_their_kind(model):
    batch = model.suite.sample(7, (2, 9), task="group_shape")
    outputs = batch.meta.query("role == 'output'").groupby("row")["shape"]
    changes = [a != b for _, shapes in outputs for a, b in itertools.pairwise(shapes)]
    assert lengths._mistakes(model, batch).groupby("kind_of_step")["steps"].sum().to_dict() == {
        "first": 7,
        "to a new group": sum(changes),
        "within a group": len(changes) - sum(changes),
    }


def test_swapping_everything_steers_the_order_and_swapping_nothing_does_not(trained):
    model = trained.copy()
    model.set_use_split_qkv_input(True)
    pairs = model.suite.pairs(model.suite.sample(40, 8, task="group_shape"), "shape")
    tables = _swap(model, pairs, [("none", np.empty((192, 0))), ("everything", np.eye(192))])
    assert [each["follows_the_swap"].mean() for each in tables] == pytest.approx([0, 1], abs=0.15)
