"""A model that cannot see labels is not scored on them."""

import numpy as np
import pytest
import torch

import interp


@pytest.fixture
def model(make_model):
    """Two items, which may repeat, so that even a random model gets some answers right."""
    features = [interp.Feature(name="bit", values=["off", "on"])]
    suite = interp.Suite(features=features, tasks=["copy", "reverse"], repeats=True, n_labels=9)
    model = make_model(suite, encoding="rope", norm="pre", d_mlp=0).requires_grad_(False)
    model.b_U[1] += 1.0
    return model


@pytest.fixture
def batch(model):
    return model.suite.sample(12, (1, 3), seed=0)


@pytest.mark.parametrize("mode", ["teacher", "rollout"])
def test_exact_needs_the_items_alone(model, batch, mode):
    scores, tokens = interp.evaluate(model, batch, mode), interp.evaluate_tokens(model, batch, mode)
    assert scores["label_accuracy"].isna().all() and tokens["label_accuracy"].isna().all()
    assert "predicted_label" not in tokens
    is_right = (tokens["predicted_bit"] == tokens["wanted_bit"]).groupby(tokens["row"]).all()
    assert scores["exact"].tolist() == is_right.tolist()
    assert 0 < is_right.mean() < 1


def test_log_prob_has_no_term_for_a_label(model, batch):
    tokens = interp.evaluate_tokens(model, batch)
    log_probs = model(batch)[batch.mask("predicting")][:, :2].log_softmax(1)
    expected = log_probs[np.arange(len(tokens)), torch.tensor(tokens["wanted_bit"].tolist())]
    assert tokens["log_prob"].to_numpy() == pytest.approx(expected.numpy(), abs=1e-5)


def test_a_palindromes_two_answers_do_not_differ(model):
    batch = model.suite.parse(["on, off, on", "on, off, off"], task="copy")
    scores = interp.evaluate_pairs(model, model.suite.pairs(batch, "task"))
    assert scores["log_prob_diff"].isna().tolist() == [True, False]


def test_ablation_and_explain_leave_the_label_out(model, batch):
    effects = interp.ablation_effects(model, batch, "L0H0")
    assert effects["mean"].isna().equals(effects["metric"] == "label_accuracy")
    explanation = interp.explain(model, batch, row=3, step=0)
    assert explanation.fields["field"].tolist() == ["bit", "kind"]
    assert "#" not in str(explanation)


def test_a_repair_holds_whatever_labels_were_generated(model):
    model.b_U[1] += 100.0  # it always says "on"
    batch = model.suite.parse("on, on, off", task="copy")
    explanation = interp.explain(model, batch, step=2)
    prefix = batch.tokens[:, :8].clone()
    prefix[0, 7] = prefix[0, 6]  # the same item, with the first one's label
    with explanation.repaired(model, "L1H0", "silence"):
        repaired = model(prefix)[0, -1]
        assert torch.allclose(repaired, model(batch.tokens)[0, 7], atol=1e-4)
    assert not torch.allclose(repaired, model(prefix)[0, -1], atol=1e-4)
