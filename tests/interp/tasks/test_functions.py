"""Tasks and relations that users write as functions."""

import numpy as np
import pytest
from small_runs import tiny, train

import interp
from interp.tasks.rules import rule_checksums


def task_of(key):
    def mine(items):
        return key(items)

    return interp.register_task(mine)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (lambda items: items["color"] != "red", "'color' holds integers. Write 1 in place of"),
        (lambda items: np.isin(items["shape"], ["star"]), "Write 3 in place of 'star'"),
        (lambda items: items["color"] + 1 == "red", "Write a number"),
        (lambda items: items["colour"], "Did you mean 'color'"),
        (lambda items: abs(items["color"] - items["color"].mean()), "alone than in a batch"),
        (lambda items: np.random.default_rng().random(items["color"].shape), "nothing at random"),
    ],
)
def test_a_task_that_would_silently_be_another_is_refused(make_model, key, message):
    model = make_model(interp.Suite(tasks=[task_of(key)]))
    with pytest.raises(interp.InputError, match=message):
        interp.evaluate(model, model.suite.sample(4, 6))


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (lambda query, key: key["color"] == "red", "Write 1 in place of 'red'"),
        (lambda query, key: query["next_shape"] != "cross", "Write 4 in place of 'cross'"),
        (lambda query, key: key["role"] == "inputs", "Did you mean 'input'"),
        (lambda query, key: key["task"] == 0, "Unknown task 0"),
    ],
)
def test_a_relation_that_would_silently_be_constant_is_refused(model, batch, test, message):
    relation = interp.Relation("mine", test)
    with pytest.raises(interp.InputError, match=message), interp.knock_out(model, "L0H0", relation):
        interp.evaluate(model, batch)


def test_comparisons_with_integers_work():
    task = task_of(lambda items: (items["color"] != 1, np.isin(items["shape"], [0, 1])))
    meta = interp.Suite(tasks=[task]).sample(1, 30).meta
    inputs, outputs = (meta[meta["role"] == role] for role in ("input", "output"))
    expected = sorted(inputs.itertuples(), key=lambda item: (item.color != 1, item.shape < 2))
    assert outputs["item"].tolist() == [each.item for each in expected]


def test_a_run_refuses_another_function_of_the_same_name(tmp_path):
    suite = interp.Suite(tasks=[task_of(lambda items: items["color"])], n_labels=8)
    config = tiny().replace(suite=suite)
    trained = train(config, out=tmp_path)

    task_of(lambda items: -items["color"])
    loaded = interp.load(tmp_path)
    for use in (
        lambda: interp.evaluate(trained, suite.sample(2, 4)),
        lambda: loaded.copy()(suite.sample(2, 4)),
        lambda: train(config, out=tmp_path, resume=True),
    ):
        with pytest.raises(interp.InputError, match="'mine' now gives other answers"):
            use()

    task_of(lambda items: 2 * items["color"])  # other code, and the same answers
    assert len(interp.evaluate(loaded, suite.sample(2, 4))) == 2


def test_stored_checksums_stay_valid():
    suite = interp.Suite(tasks=[task_of(lambda items: items["color"])])
    assert rule_checksums(suite) == {"mine": "2899413d0db51d55"}
