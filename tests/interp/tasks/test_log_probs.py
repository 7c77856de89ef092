import numpy as np
import plain
import pytest
import torch

import interp


@pytest.mark.parametrize("variant", [{}, {"encoding": "rope"}])
def test_log_probs_agree_with_evaluate(make_model, variant):
    model = make_model(**variant)
    batch = model.suite.sample(3, (1, 7))
    log_probs = batch.log_probs(model(batch))
    assert log_probs.requires_grad
    assert torch.equal(log_probs != 0, batch.mask("predicting"))
    expected = interp.evaluate_tokens(model, batch)["log_prob"]
    np.testing.assert_allclose(log_probs[batch.mask("predicting")].detach(), expected, atol=1e-4)


def test_those_of_pairs_agree_with_evaluate_pairs_and_leave_gradients_finite(model):
    pairs = model.suite.pairs(model.suite.sample(6, (1, 6)), "task")
    base, source = pairs.log_probs(model(pairs.base))
    expected = interp.evaluate_pairs(model, pairs)
    assert 0 < expected["base_log_prob"].isna().sum() < len(expected)
    np.testing.assert_allclose(base.detach(), expected["base_log_prob"], atol=1e-4)
    np.testing.assert_allclose(source.detach(), expected["source_log_prob"], atol=1e-4)
    (gradient,) = torch.autograd.grad((source - base).nanmean(), model.W_U)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_kl_divergence_is_the_sum_of_torchs_over_the_fields(model, make_model, batch):
    logits, reference = model(batch), make_model(seed=1)(batch).detach()
    reference[..., 0] = -torch.inf
    fields = zip(*(plain.fields(model.suite, side) for side in (reference, logits)), strict=True)
    distribution = torch.distributions.Categorical
    expected = sum(
        torch.distributions.kl_divergence(distribution(logits=p), distribution(logits=q))
        for p, q in fields
    )
    divergence = model.suite.kl_divergence(logits, reference)
    torch.testing.assert_close(divergence, expected, atol=1e-4, rtol=1e-4)


def test_logits_of_other_rows_are_refused(model, batch):
    with pytest.raises(interp.InputError, match="logits of this batch's tokens"):
        batch.log_probs(model(batch)[:, :-1])
    with pytest.raises(interp.InputError, match="one shape"):
        model.suite.kl_divergence(model(batch), model(batch)[:1])
