import pandas as pd
import plain
import pytest
import torch

import interp

PATTERN = "blocks.1.attn.hook_pattern"


def next_item_mask(batch):
    """Where the key is the input item that the query should predict."""
    mask = torch.zeros(len(batch), *[batch.tokens.shape[1]] * 2, dtype=torch.bool)
    for index, row in enumerate(map(plain.real, batch.tokens)):
        for query in range(len(row) // 2, len(row) - 2):
            mask[index, query, row.index(row[query + 1])] = True
    return mask


@pytest.mark.parametrize("keep", [False, True])
def test_weights_are_zeroed_and_the_rest_are_not_renormalised(model, batch, keep):
    expected = model.run_with_cache(batch)[1][PATTERN]
    expected[:, 1] *= next_item_mask(batch) == keep
    with (interp.keep_only if keep else interp.knock_out)(model, "L1H1", "next_item"):
        torch.testing.assert_close(model.run_with_cache(batch)[1][PATTERN], expected)


def test_several_relations_join_and_a_role_chooses_the_queries(model):
    batch = model.suite.sample(1, 3)  # task, 3 items, EOS, task, 3 items, EOS
    expected = model.run_with_cache(batch)[1][PATTERN]
    expected[:, 0, 6:9, [0, 4, 5]] = 0
    with interp.knock_out(model, "L1H0", ["task_token", "eos"], role="output"):
        torch.testing.assert_close(model.run_with_cache(batch)[1][PATTERN], expected)


def test_under_rollout_a_mask_follows_the_true_answer(trained):
    batch, heads = trained.suite.sample(3, (4, 9)), ["L1H0", "L1H1"]
    mask = next_item_mask(batch)

    def knock_out(pattern, hook):
        pattern[:, :2] *= ~mask[:, None]

    with trained.hooks([(PATTERN, knock_out)]):
        expected = interp.evaluate(trained, batch, "rollout")
    with interp.knock_out(trained, heads, "next_item"):
        scores = interp.evaluate(trained, batch, "rollout")
    pd.testing.assert_frame_equal(
        *(each.drop(columns="intervention") for each in (scores, expected))
    )
    assert not scores["exact"].all()


def test_results_mark_the_relations_that_use_the_answer(model, batch):
    with interp.keep_only(model, "L0H0", ["next_item", "eos"]):
        note = interp.evaluate(model, batch)["intervention"][0]
    assert note == "keep only next_item (uses the true answer), eos in L0H0"


def test_an_intervention_that_can_select_nothing_is_refused(make_model):
    model = make_model(interp.Suite(tasks="copy", task_tokens=False))
    with pytest.raises(interp.InputError, match="no task tokens"):
        interp.ablate(model, "L0H0", role="task")
    for relation, role in [("task_token", None), ("same_group", None), ("next_item", "input")]:
        with pytest.raises(interp.InputError, match=f"has a key in {relation}"):
            interp.knock_out(model, "L0H0", relation, role=role)
