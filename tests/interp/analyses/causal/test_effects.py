import numpy as np
import plain
import pytest

import interp


def test_an_ablations_effect_is_the_drop_from_the_baseline(trained):
    batch = trained.suite.sample(10, 12, task="sort_color")
    effects = interp.ablation_effects(trained, batch, "L1H1", mode="rollout").set_index("metric")
    intact = interp.evaluate(trained, batch, "rollout")["label_accuracy"].mean()
    with interp.ablate(trained, "L1H1"):
        ablated = interp.evaluate(trained, batch, "rollout")["label_accuracy"].mean()
    line = effects.loc["label_accuracy"]
    assert line["effect"] == "drop"
    assert [line["baseline"], line["mean"]] == pytest.approx([intact, intact - ablated])
    assert 0 < ablated < intact - 0.1


def test_pairs_are_scored_where_their_answers_differ(model, batch, small_chunks):
    pairs, suite = model.suite.pairs(batch, "shape"), model.suite
    scores = interp.evaluate_pairs(model, pairs)
    for row in (0, 4, 23):
        base, source = (plain.real(each.tokens[row]) for each in (pairs.base, pairs.source))
        logits = plain.logits(model, base).detach()

        def log_prob(pos, token, logits=logits):
            fields = zip(
                plain.fields(suite, logits[pos - 1]), plain.unpack(suite, token), strict=False
            )
            return sum(field.log_softmax(0)[value].item() for field, value in fields)

        differing = [pos for pos in range(len(base) // 2, len(base)) if base[pos] != source[pos]]
        gains = [log_prob(pos, source[pos]) - log_prob(pos, base[pos]) for pos in differing]
        assert scores["log_prob_diff"][row] == pytest.approx(np.mean(gains), abs=1e-4)


@pytest.mark.parametrize("change", ["shape", "task"])
def test_pairs_by_step_name_the_steps_that_differ(model, batch, small_chunks, change):
    pairs = model.suite.pairs(batch, change)
    steps = interp.evaluate_pairs(model, pairs, by_step=True, at="every")

    base, source = (interp.evaluate_tokens(model, side) for side in (pairs.base, pairs.source))
    differing = base[(base.filter(like="wanted_") != source.filter(like="wanted_")).any(axis=1)]
    np.testing.assert_array_equal(steps[["row", "step"]], differing[["row", "step"]])
    np.testing.assert_allclose(steps["base_log_prob"], differing["log_prob"], atol=1e-4)
    for at, reduce in [("every", "mean"), ("first", "first")]:
        by_row = interp.evaluate_pairs(model, pairs, at=at)["log_prob_diff"].dropna()
        np.testing.assert_allclose(steps.groupby("row")["log_prob_diff"].agg(reduce), by_row)


def test_a_perfect_patch_of_the_prompt_scores_one(trained):
    pairs = trained.suite.pairs(trained.suite.sample(16, 8), "task")
    assert interp.evaluate_pairs(trained, pairs)["source_accuracy"].mean() == 0
    with interp.patch(trained, pairs, "blocks.0.hook_resid_pre", role="task"):
        assert interp.evaluate_pairs(trained, pairs)["source_accuracy"].mean() > 0.97
