import itertools

import numpy as np
import pytest

import interp
from experiments.beyond import lengths, selecting, stress, ten_times
from experiments.beyond.steering import _swap
from experiments.one_model.accuracy import accuracy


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


def test_the_scores_by_gap_are_those_that_a_head_without_dot_products_gives(make_model):
    model = make_model(label_gaps=True)
    model.blocks[1].attn.W_Q.data.zero_()
    batch = model.suite.parse("copy: red star solid 20, blue star solid 27")
    table = ten_times.scores_by_gap(model, batch).set_index(["head", "gap"])["score"]
    site = "blocks.1.attn.hook_gap_weights"
    with interp.ablate(model, site, "mean", role="output", reference=batch):
        scores = model.run_with_cache(batch)[1]["attn_scores", 1][0, 2].detach()
    # From the answer's two items, to the prompt's two.
    expected = [[table["L1H2", gap] for gap in gaps] for gaps in ((0, 7), (-7, 0))]
    np.testing.assert_allclose(scores[5:7, 1:3], expected, atol=1e-5)


def test_swapping_everything_steers_the_order_and_swapping_nothing_does_not(trained):
    model = trained.copy()
    model.set_use_split_qkv_input(True)
    pairs = model.suite.pairs(model.suite.sample(40, 8, task="group_shape"), "shape")
    tables = _swap(model, pairs, [("none", np.empty((192, 0))), ("everything", np.eye(192))])
    assert [each["follows_the_swap"].mean() for each in tables] == pytest.approx([0, 1], abs=0.15)


def test_a_report_on_one_model_goes_as_far_as_the_model_can():
    small = interp.Architecture(d_model=8, d_mlp=8, heads=[1])
    model = interp.Transformer(interp.Suite(tasks=["copy"], n_labels=58), small)
    results = accuracy.function(model, 0)
    lengths_tested = results["accuracy by length"][1]["length"]
    assert set(lengths_tested) == {*range(5, 51), 52, 54, 56, 58}
    at_58 = interp.evaluate(model, model.suite.sample(12, 58))["item_accuracy"].mean()
    assert f"At length 58 it gets {at_58:.1%}" in results["finding"]


def test_pairs_part_at_a_dropped_item_after_the_first_step():
    model = interp.load("six-select")
    pairs = selecting._parting_between_items(model, "reds", 8, 12, seed=0)
    steps = interp.evaluate_pairs(model, pairs, by_step=True)["step"].to_numpy()
    assert len(steps) == 8 and (steps > 0).all() and (steps < pairs.base.answer_lengths).all()


def test_feeding_the_true_answer_gives_the_models_own_stops():
    model = interp.load("six-select").copy()
    model.blocks[1].attn.W_Q.data *= 0.3  # so that it stops only sometimes
    batch = model.suite.sample(30, 12, task="top_3")
    stopped = dict(selecting._stopping(model, batch))["feed", selecting.TRUE, "after 3"]
    assert stopped.tolist() == interp.evaluate(model, batch)["eos_accuracy"].tolist()
    assert 0 < stopped.sum() < len(batch)


def test_the_second_search_moves_lists_whose_answers_are_empty():
    model = interp.load("six-select")
    start, end = (stress.second_search(model, "reds", 8, 0, 2, rounds) for rounds in (0, 10))
    is_empty = start.answer_lengths == 0
    before, after = (stress._log_probs_with_eos(model, lists)[is_empty] for lists in (start, end))
    assert after.sum() < before.sum()
