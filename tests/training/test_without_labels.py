"""A model that cannot see labels is neither trained nor scored on them."""

import numpy as np
import plain
import pytest
import torch
from small_runs import tiny, train

import interp
from interp import InputError
from interp.analyses.causal import circuits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = tiny(name="quick", steps=150, batch_size=32, lengths=(2, 3), keep="best")
    config = config.replace(
        recipe=config.recipe.replace(special_token_weight=1, precision="float32")
    )
    features = [interp.Feature(name=name, values=[f"{name}1", f"{name}2"]) for name in "ab"]
    architecture = {"heads": (2, 2), "d_model": 32, "encoding": "rope", "output_projection": True}
    suite = {"features": features, "tasks": ["reverse"], "n_labels": 4}
    out = tmp_path_factory.mktemp("runs") / "rope"
    train(config.replace(suite=suite, architecture=architecture), out=out)
    return out


def test_a_run_records_no_label_accuracy(folder):
    runs = interp.Runs(folder.parent)
    for table in (runs.curves, runs.scores, runs.metrics):
        assert table["label_accuracy"].isna().all() and table["item_accuracy"].notna().all()


@pytest.mark.parametrize("mode", ["teacher", "rollout", "free"])
def test_whole_answers_are_judged_by_their_items(folder, mode):
    model = interp.load(folder)
    batch = model.suite.sample(20, (2, 4))
    scores = interp.evaluate(model, batch, mode)
    expected = [plain.scores(model, plain.real(row), mode)["exact"] for row in batch.tokens]
    assert scores["exact"].tolist() == expected and 0.3 < np.mean(expected) < 1
    assert scores["label_accuracy"].isna().all()
    tokens = interp.evaluate_tokens(model, batch, mode)
    assert tokens["label_accuracy"].isna().all()


def test_text_and_circuits_do_without_labels(folder, monkeypatch):
    monkeypatch.setattr(circuits, "_check_beats_random", lambda scores: None)  # barely trained
    model = interp.load(folder)
    answer = model.generate("reverse: a1 b2, a2 b2")
    assert answer.endswith("<eos>, <reverse>, a2 b2, a1 b2, <eos>")
    assert model.to_string(model.to_tokens(answer)[0]) == answer
    circuit = interp.find_circuit(model, model.suite.sample(16, 3), keep=0.2, controls=1)
    assert set(circuit.scores["metric"]) == {"item_accuracy", "exact"}


def test_the_items_are_the_same_and_the_loss_has_no_term_for_a_label(make_model):
    model = make_model(encoding="alibi")
    batch = model.suite.sample(3, 5, seed=4)
    assert batch.meta["item"].equals(interp.Suite().sample(3, 5, seed=4).meta["item"])

    row = batch.tokens[0].tolist()  # task, 5 items, EOS, and the same again
    *features, _, kinds = (x.log_softmax(1) for x in plain.fields(model.suite, model(batch)[0]))
    expected = -kinds[6, row[7] - 1] - kinds[12, row[13] - 1]
    for pos in range(7, 12):
        values = zip(features, plain.unpack(model.suite, row[pos + 1]), strict=False)
        expected -= (sum(field[pos, value] for field, value in values) / 3 + kinds[pos, -1]) / 5
    torch.testing.assert_close(model(batch[0], "loss"), expected)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m: m.suite.pairs(m.suite.sample(1, 3), "label"),
        lambda m: m.suite.parse("red circle solid 3"),
        lambda m: m.suite.batch([4, 5], labels=[1, 2]),
        lambda m: interp.score_heads(m, m.suite.sample(1, 3), "later_position"),
        lambda m: tiny().replace(suite=m.suite),
    ],
)
def test_what_needs_labels_is_refused(make_model, mistake):
    with pytest.raises(InputError, match=r"no labels|[Ww]ithout labels"):
        mistake(make_model(encoding="none"))
