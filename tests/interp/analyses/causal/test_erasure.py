"""Erasure, against planted features and a probe that is not ours."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import interp
from interp import InputError
from interp.analyses.causal.leace import concepts_of
from interp.testbed.constructed import written_model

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
        table = interp.erasure_effects(model, batch, SITE, feature, role="output", controls=3)
        return table.iloc[0]

    used, unused = line("shape"), line("color")
    for each in (used, unused):
        assert (each["read_before"], each["rank"]) == (1, 4)
        assert each["read_after"] < 0.36
    # Five steps of six lose one feature of three, but for the fifth that chance gets.
    assert used["drop"] == pytest.approx(5 / 6 / 3 * 4 / 5, abs=0.03)
    assert used["random_high"] < used["low"]
    assert unused["drop"] == pytest.approx(0, abs=0.005)


def test_no_probe_reads_what_is_erased_under_any_task_and_other_roles_are_left(model):
    def collected(seed, role="input"):
        batch = model.suite.sample(600, 8, seed=seed, task=["copy", "reverse"])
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
        classifier = LogisticRegression(max_iter=500).fit(values[:3200], target[:3200])
        return classifier.score(values[3200:], target[3200:])

    for task in ("copy", "reverse"):
        assert accuracy(fitted_on.where(task=task), "shape") > 0.8
        assert accuracy(erased.where(task=task), "shape") < 0.3
        assert accuracy(erased.where(task=task), "color") > 0.6


@pytest.mark.parametrize(("count", "cause"), [(50, "takes at least 120"), (300, "still reads it")])
def test_an_eraser_fitted_on_too_little_is_refused(trained, monkeypatch, count, cause):
    monkeypatch.setattr("interp.analyses.causal.leace._HELD_OUT_SHARE", 0.8)
    batch = trained.suite.sample(count, 12, task="sort_shape")
    with pytest.raises(InputError, match=f"{cause}.*sample more"):
        interp.erase(trained, interp.collect(trained, batch, SITE, "input"), "shape")
    with pytest.raises(InputError, match=cause):
        interp.erasure_effects(trained, batch, SITE, "shape")


def test_another_models_activations_are_refused(make_model, batch):
    acts = interp.collect(make_model(seed=1), batch, SITE, "input")
    with pytest.raises(InputError, match="own activations"):
        interp.erase(make_model(), acts, "shape")


def test_erasure_where_equal_tokens_have_equal_activations():
    model = interp.constructed_model(seed=1)
    batch = model.suite.sample(1_200, 8, task="copy")
    line = interp.erasure_effects(model, batch, "L1H1.k", "shape", controls=1).iloc[0]
    assert line["read_before"] > 0.9
    assert line["read_after"] < 0.3
    assert line["drop"] == pytest.approx(0, abs=0.005)  # copy orders by the label alone
    assert line["sequences"] == 400


def test_the_control_calls_a_written_models_key_used_and_nothing_else():
    model = written_model(interp.Suite(tasks=["group_shape", "sort_color"], n_labels=12), 0)
    batch = model.suite.sample(600, 6, task="group_shape")
    coins = np.random.default_rng(0).random(125) < 0.5

    def line(target, controls):
        return interp.erasure_effects(model, batch, SITE, target, controls=controls).iloc[-1]

    key, other = line("shape", 3), line("color", 3)
    assert key["low"] > key["random_high"] > other["high"]
    coin = line(lambda meta: coins[meta["item"].to_numpy(int)], 9)
    assert coin["low"] > 0.1  # a meaningless target is far from harmless
    assert coin["random_low"] < coin["drop"] < coin["random_high"]


def test_a_control_shuffles_the_column_that_the_target_follows(acts):
    def high_label(meta):
        return meta["label"] > 24

    (concept,) = concepts_of(acts, high_label, 0).values()
    assert concept.control_column() == "label"
    control = concept.control_target("label", np.random.default_rng(0)).to_numpy(float)[:, 0]
    by_label = acts.meta.assign(control=control).groupby("label")["control"].mean()
    assert sorted(by_label) == [0] * 25 + [1] * 25
    assert 5 < by_label[:25].sum() < 20


@pytest.fixture
def acts(model):
    return interp.collect(model, model.suite.sample(600, 8, task="copy"), SITE, "input")


def test_a_refusal_says_how_many_sequences_the_check_takes(model):
    def erase(count):
        acts = interp.collect(model, model.suite.sample(count, 2, task="copy"), SITE, "input")
        return interp.erase(model, acts, lambda meta: meta["pos"] == 1)

    needed = 18 * model.cfg.d_model // 2
    with pytest.raises(InputError, match=f"takes at least {needed}"):
        erase(needed - 3)
    erase(needed)


def test_each_length_is_erased_and_checked_by_itself(model):
    def collected(count, lengths, seed=0):
        batch = model.suite.sample(count, lengths, task="copy", seed=seed)
        return interp.collect(model, batch, SITE, "input")

    with pytest.raises(InputError, match=r"of length \d+ are too few"):
        interp.erase(model, collected(600, (5, 25)), "shape")
    with interp.erase(model, collected(1_200, (7, 8)), "shape"):
        for length in (7, 8):
            assert interp.probe(collected(200, length, 1), "shape")["accuracy"].item() < 0.3
        with pytest.raises(InputError, match="not fitted on copy at length 9"):
            collected(1, 9)


def test_a_rare_class_that_is_left_is_seen(acts):
    (concept,) = concepts_of(acts, lambda meta: meta["item"] < 5, 0).values()
    held_out, eraser = concept.values[concept.is_held_out], concept.fit(concept.target)
    # Too faint to beat the commonest class in accuracy.
    trace = concept.target.to_numpy(float)[concept.is_held_out]
    trace += np.random.default_rng(0).normal(size=trace.shape)
    assert concept.failure(eraser, held_out) is None
    assert "AUC" in concept.failure(eraser, held_out + 0.1 * trace * np.eye(held_out.shape[1])[0])


def test_an_eraser_does_not_magnify_small_changes(trained):
    batch = trained.suite.sample(500, 12, task="group_shape")
    (concept,) = concepts_of(interp.collect(trained, batch, "L0H0", "output"), "shape", 0).values()
    assert torch.linalg.matrix_norm(concept.checked_eraser().P, ord=2) < 100


def test_an_eraser_runs_only_where_it_was_checked(model, acts):
    eraser, few = interp.erase(model, acts, "shape"), acts.batch[:4]
    stream = "blocks.0.hook_resid_pre"

    def double(x, hook=None):
        return 2 * x

    def shuffle(x):
        return x.roll(1, dims=-1)

    with pytest.raises(InputError, match="entered under"), interp.ablate(model, "L0MLP"), eraser:
        pass
    with pytest.raises(InputError, match="entered under"), eraser, eraser:
        pass
    inside = {
        "still reads it": interp.edit(model, stream, shuffle),
        "hook on blocks.0.hook_resid_pre": model.hooks([(stream, double)]),
    }
    for cause, intervention in inside.items():
        with pytest.raises(InputError, match=cause), eraser, intervention:
            interp.evaluate(model, few)
    pairs = model.suite.pairs(few, "task")
    with pytest.raises(InputError, match="patch"), eraser, interp.patch(model, pairs, "L0H0"):
        interp.evaluate_pairs(model, pairs)

    with eraser:
        expected = interp.collect(model, few, SITE).values
        with interp.ablate(model, "L1H0"), model.hooks([("blocks.1.attn.hook_z", double)]):
            cache = model.run_with_cache(few)[1]
        with interp.edit(model, stream, lambda x: x + 1e-5):  # it passes the check again
            nudged = interp.collect(model, few, SITE).values
    np.testing.assert_allclose(cache[SITE].detach().flatten(0, 1), expected, atol=1e-4)
    np.testing.assert_allclose(nudged, expected, atol=1e-3)


def test_changed_weights_and_removed_hooks_are_refused(make_model):
    model = make_model()
    batch = model.suite.sample(600, 8, task="copy")
    model.add_hook("hook_embed", lambda x, hook: 2 * x)
    with interp.erase(model, interp.collect(model, batch, SITE, "input"), "shape"):
        model(batch[:2])
        model.reset_hooks()
        with pytest.raises(InputError, match="removed"):
            model(batch[:2])
        model.blocks[0].attn.W_Q.data *= 2
        with pytest.raises(InputError, match="weights have changed"):
            model(batch[:2])


def test_only_the_positions_that_were_collected_are_erased(model, acts):
    with interp.erase(model, acts.where(pos=[2, 3, 4]), "shape"):
        erased = interp.collect(model, acts.batch[:4], SITE, "input")
    is_changed = ~np.isclose(erased.values, acts.values[:32], atol=1e-5).all(axis=1)
    assert is_changed.tolist() == erased.meta["pos"].isin([2, 3, 4]).tolist()
    with pytest.raises(InputError, match="whole rows or whole positions"):
        interp.erase(model, acts.where(color=0), "shape")
    with pytest.raises(InputError, match="within each task"):
        interp.erase(model, acts, "task")


def test_a_hook_sees_the_rows_of_the_batch(model, acts):
    def hide_the_task(value, hook):
        value[acts.batch.mask("task")] = 0

    with model.hooks([("blocks.0.attn.hook_v", hide_the_task)]):
        table = interp.erasure_effects(model, acts.batch, SITE, "shape", controls=1)
        expected = interp.evaluate(model, acts.batch)["item_accuracy"].mean()
    assert table["baseline"][0] == pytest.approx(expected, abs=0.02)
