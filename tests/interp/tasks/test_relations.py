import numpy as np
import plain
import pytest

import interp
from interp.tasks.relations import RELATIONS

GROUPED_BY = {"group_shape": 0, "sort_shape": 0, "group_color": 1, "sort_color": 1}


def expected_keys(suite, row, task, query):
    """The key positions of each relation, from the definitions in the docs."""
    half, column = len(row) // 2, GROUPED_BY.get(task)
    answer = [row.index(token) for token in row[half + 1 : -1]]

    def group(pos):
        is_item = row[pos] >= plain.n_special(suite)
        return plain.unpack(suite, row[pos])[column] if is_item and column is not None else None

    left = answer[query - half :] if query >= half else []
    same = [key for key in answer if group(query) is not None and group(key) == group(query)]
    keys = {
        "task_token": [0, half],
        "eos": [half - 1, len(row) - 1],
        "self": [query],
        "next_item": left[:1],
        "same_group": same,
        "not_yet_output": left,
        "rest_of_group": [key for key in left if key in same],
        "next_group_first": [key for key in left if group(key) != group(query)][:1],
    }
    return {name: sorted(key for key in each if key <= query) for name, each in keys.items()}


def test_built_in_relations_match_their_definitions():
    suite = interp.Suite()
    batch = suite.sample(4, (2, 12), seed=0)
    masks = {name: relation.mask(batch.layout) for name, relation in RELATIONS.items()}
    for index, task in enumerate(batch.rows["task"]):
        row = plain.real(batch.tokens[index])
        assert not any(mask[index, len(row) :].any() for mask in masks.values())
        for query in range(len(row)):
            for name, keys in expected_keys(suite, row, task, query).items():
                assert np.flatnonzero(masks[name][index, query]).tolist() == keys, (
                    name,
                    task,
                    query,
                )


def test_relations_that_read_the_answer_are_detected():
    marked = {name for name, each in RELATIONS.items() if each.uses_answer(interp.Suite())}
    assert marked == {"next_item", "not_yet_output", "rest_of_group", "next_group_first"}


def test_a_user_adds_a_relation(model, batch):
    try:

        @interp.register_relation
        def shares_next_color(query, key):
            return key.has_role("input") & (key["color"] == query["next_color"])

        scores = interp.score_heads(model, batch).query("relation == 'shares_next_color'")
    finally:
        del RELATIONS["shares_next_color"]
    assert len(scores) == 6 * 5
    assert scores["uses_answer"].all()
    shares = []
    for row in map(plain.real, batch.tokens[batch.task == 0]):
        half, colors = len(row) // 2, [plain.unpack(model.suite, token)[1] for token in row]
        queries = range(half, len(row) - 2)
        shares.append(
            np.mean([colors[1 : half - 1].count(colors[q + 1]) / (q + 1) for q in queries])
        )
    uniform = scores.query("task == 'copy'")["uniform"]
    assert uniform.tolist() == pytest.approx([np.mean(shares)] * 5, abs=1e-6)


def test_a_built_in_relation_cannot_be_replaced():
    def eos(query, key):
        return key["pos"] == 0

    with pytest.raises(interp.InputError, match="built in"):
        interp.register_relation(eos)


def test_a_relation_sees_text_columns_as_meta_has_them(batch):
    def by_name(query, key):
        return (key["role"] == "input") & (query["task"] == "copy") & (key["segment"] == "prompt")

    expected = RELATIONS["input_items"].mask(batch.layout)
    expected[batch.rows["task"] != "copy"] = False
    assert expected.any()
    np.testing.assert_array_equal(interp.Relation("own", by_name).mask(batch.layout), expected)


def test_one_name_never_stands_for_two_rules(model):
    twins = [interp.Relation("twin", RELATIONS[name].test) for name in ("eos", "self")]
    with pytest.raises(interp.InputError, match="Two relations are named 'twin'"):
        interp.knock_out(model, "L0H0", twins)
    for register in (interp.register_relation, interp.register_task):
        with pytest.raises(interp.InputError, match="with def"):
            register(lambda *_: None)


def test_relations_work_beside_a_task_that_is_not_registered():
    suite = interp.Suite(tasks=["copy", interp.Task(name="absent", keys=None)])
    assert RELATIONS["next_item"].uses_answer(suite)
