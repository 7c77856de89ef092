"""Erasure, against planted features and a probe that is not ours."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import interp
from interp import InputError
from interp.testbed.cases import make_case

SITE = "blocks.0.hook_resid_post"


def test_a_planted_feature_that_is_used_and_one_that_is_only_readable(make_model):
    model = make_model(interp.Suite(tasks="copy"), heads=(1,), d_mlp=0, norm="none")
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        # Shape and color are written to the stream, beside noise. Only shape is read out.
        model.embed.W_item[:10, :10] = torch.eye(10)
        model.pos_embed.W_pos[:, 10:] = torch.randn(50, 14, generator=torch.Generator())
        model.W_U[:5, :5] = torch.eye(5)
    # Items of one shape, so that the current item's shape is the next one's.
    rng = np.random.default_rng(0)
    items = [25 * rng.integers(5) + rng.permutation(25)[:6] for _ in range(900)]
    batch = model.suite.batch(items, [np.sort(rng.permutation(50)[:6]) for _ in items])

    def line(feature):
        return interp.erasure_effects(model, batch, SITE, feature, role="output").iloc[0]

    used, unused = line("shape"), line("color")
    for each in (used, unused):
        assert (each["read_before"], each["rank"]) == (1, 4)
        assert each["read_after"] < 0.36
    # Five steps of six lose one feature of three, but for the fifth that chance gets.
    assert used["drop"] == pytest.approx(5 / 6 / 3 * 4 / 5, abs=0.03)
    assert used["random_drop"] < used["low"]
    assert unused["drop"] == pytest.approx(0, abs=0.005)


def test_no_probe_reads_what_is_erased_under_any_task_and_other_roles_are_left(model):
    def collected(seed, role="input"):
        batch = model.suite.sample(300, 8, seed=seed, task=["copy", "reverse"])
        return interp.collect(model, batch, SITE, role)

    fitted_on, outputs = collected(0), collected(1, "output")
    with interp.erase(model, fitted_on, "shape"):
        erased = collected(1)
        np.testing.assert_array_equal(collected(1, "output").values, outputs.values)
        with pytest.raises(InputError, match="not fitted on sort_shape"):
            model(model.suite.sample(1, 3, task="sort_shape"))
    assert "erasure of shape" in erased.intervention

    def accuracy(acts, feature):
        values, target = acts.values, acts.meta[feature].to_numpy(int)
        classifier = LogisticRegression(max_iter=500).fit(values[:1600], target[:1600])
        return classifier.score(values[1600:], target[1600:])

    for task in ("copy", "reverse"):
        assert accuracy(fitted_on.where(task=task), "shape") > 0.8
        assert accuracy(erased.where(task=task), "shape") < 0.3
        assert accuracy(erased.where(task=task), "color") > 0.6


@pytest.mark.parametrize(("count", "cause"), [(50, "too few rows"), (300, "still reads it")])
def test_an_eraser_fitted_on_too_little_is_refused(trained, monkeypatch, count, cause):
    monkeypatch.setattr("interp.analyses.causal.erasure._CHECKED_SHARE", 0.8)
    batch = trained.suite.sample(count, 12, task="sort_shape")
    with pytest.raises(InputError, match=f"{cause}.*Try about"):
        interp.erase(trained, interp.collect(trained, batch, SITE, "input"), "shape")
    with pytest.raises(InputError, match=cause):
        interp.erasure_effects(trained, batch, SITE, "shape")


def test_another_models_activations_are_refused(make_model, batch):
    acts = interp.collect(make_model(seed=1), batch, SITE, "input")
    with pytest.raises(InputError, match="own activations"):
        interp.erase(make_model(), acts, "shape")


def test_erasure_where_equal_tokens_have_equal_activations():
    case = make_case("trained 0")
    batch = case.model.suite.sample(1_200, 8, task="copy")
    line = interp.erasure_effects(case.model, batch, case.site, "shape", controls=1).iloc[0]
    assert line["read_before"] > 0.9
    assert line["read_after"] < 0.3
    assert line["drop"] == pytest.approx(0, abs=0.005)  # copy orders by the label alone
    assert line["sequences"] == 400
