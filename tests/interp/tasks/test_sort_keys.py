import itertools

import numpy as np
import pytest

import interp
from interp import InputError, Relation, Suite, Task
from interp.tasks.relations import RELATIONS

TASKS = [
    *("copy", "reverse", "group_color", "sort_shape"),
    Task(name="mixed", keys=["-texture", "shape", "-position", "color"]),
]
SUITES = {
    "plain": Suite(tasks=TASKS),
    "repeats": Suite(tasks=TASKS, repeats=True),
    "shuffled labels": Suite(tasks=["sort_color"], labels="shuffled"),
}


@pytest.fixture(params=SUITES)
def batch(request):
    return SUITES[request.param].sample(6, (1, 30), seed=0)


def first_difference(task, one, other):
    keys = [key.removeprefix("-") for key in (*task.keys, "position")]
    return next(key for key in keys if one[key] != other[key])


def answers(batch):
    """Each row's task, and its answer as dicts that also hold both of an item's positions."""
    for row, tokens in batch.meta.groupby("row"):
        inputs = tokens.query("role == 'input'").set_index("label")["pos"]
        outputs = tokens.query("role == 'output'")
        answer = outputs.assign(position=outputs["label"].map(inputs)).to_dict("records")
        yield row, batch.suite.tasks[batch.task[row]], answer


def test_a_later_item_stands_in_the_relation_of_the_first_key_that_differs(batch):
    masks = {each.name: each.mask(batch.layout) for each in Relation.from_sort_keys(batch.suite)}
    expected = {name: np.zeros_like(mask) for name, mask in masks.items()}
    for row, task, answer in answers(batch):
        expected["first_step"][row, answer[0]["pos"] - 1, [x["position"] for x in answer]] = True
        for current, later in itertools.combinations(answer, 2):
            name = f"later_{first_difference(task, current, later)}"
            expected[name][row, current["pos"], later["position"]] = True
    for name, mask in masks.items():
        np.testing.assert_array_equal(mask, expected[name], name)


def test_a_step_is_decided_by_the_first_key_on_which_the_next_item_differs(batch):
    expected = [
        key
        for _, task, answer in answers(batch)
        for key in ["first", *(first_difference(task, *x) for x in itertools.pairwise(answer))]
    ]
    assert batch.deciding_keys()["decided_by"].tolist() == expected


def test_candidates_and_gaps_are_counted():
    text = "red circle solid, red star solid, blue cross solid, blue circle empty"
    steps = Suite().parse(text, task="sort_shape").deciding_keys().fillna(-1)
    assert steps[["decided_by", "candidates", "gap"]].to_numpy().tolist() == [
        ["first", -1, -1],
        ["color", 1, 3],
        ["shape", 2, 3],
        ["shape", 1, 1],
    ]


def test_they_read_no_answer_and_stay_out_of_the_defaults(other_suite, make_model):
    relations = Relation.from_sort_keys(other_suite)
    names = [relation.name for relation in relations]
    assert names == ["first_step", "later_size", "later_position"]
    assert not any(each.uses_answer(other_suite) or each.name in RELATIONS for each in relations)
    model, batch = make_model(other_suite), other_suite.sample(3, 6)
    scores = interp.score_heads(model, batch, names)
    assert scores.equals(interp.score_heads(model, batch, relations))
    with pytest.raises(InputError, match="Did you mean 'size'"):
        interp.score_heads(model, batch, "later_sise")


def test_a_task_that_is_a_function_has_no_keys():
    @interp.register_task
    def evens_first(items):
        return items["position"] % 2

    suite = Suite(tasks=["copy", evens_first])
    batch = suite.sample(1, 4)
    holds = Relation.from_sort_keys(suite)[1].mask(batch.layout).any(axis=(1, 2))
    assert holds.tolist() == [True, False]
    with pytest.raises(InputError, match="'evens_first' is a function"):
        batch.deciding_keys()


def test_a_slices_scores_merge_with_no_other_rows_keys(model):
    whole = model.suite.sample(6, length=8, task=["sort_shape", "sort_color"])
    part = whole[whole.rows["task"] == "sort_color"]
    scores = interp.evaluate_tokens(model, part)
    assert len(scores.merge(part.deciding_keys())) == 6 * 8
    assert scores.merge(whole.deciding_keys()).empty
    with pytest.raises(InputError, match="by number or mask"):
        whole["sort_color"]
