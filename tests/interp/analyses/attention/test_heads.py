import numpy as np
import plain
import pytest

import interp
from interp.tasks.relations import RELATIONS


def test_scores_match_a_plain_loop(model, batch, small_chunks):
    scores = interp.score_heads(model, batch).set_index(["task", "head", "relation"])
    attention, uniform = [], []
    for tokens in batch.tokens[batch.task == 4]:
        row = plain.real(tokens)
        pattern = model.run_with_cache(tokens)[1]["pattern", 1][0, 3]
        queries = range(len(row) // 2, len(row) - 2)
        attention.append(np.mean([pattern[q, row.index(row[q + 1])] for q in queries]))
        uniform.append(np.mean([1 / (q + 1) for q in queries]))
    line = scores.loc["sort_shape", "L1H3", "next_item"]
    assert [line["mean"], line["uniform"]] == pytest.approx(
        [np.mean(attention), np.mean(uniform)], abs=1e-6
    )
    assert line["uses_answer"]
    assert ("copy", "L1H3", "same_group") not in scores.index


def test_a_head_that_attends_evenly_scores_the_uniform_baseline(model, batch):
    model.blocks[1].attn.W_Q.data[2] = 0
    scores = interp.score_heads(model, batch).query("head == 'L1H2'")
    np.testing.assert_allclose(scores["mean"], scores["uniform"], atol=1e-6)
    assert set(scores["relation"]) == set(RELATIONS)


def test_a_users_relation_is_scored(model, batch):
    previous = interp.Relation("previous", lambda query, key: key["pos"] == query["pos"] - 1)
    model.add_hook(
        "blocks.0.attn.hook_pattern",
        lambda p, hook: p.new_ones(p.shape[-1] - 1).diag(-1).expand_as(p),
    )
    scores = interp.score_heads(model, batch, previous).query("head == 'L0H0'")
    assert scores["mean"].tolist() == [1] * 6
    assert not scores["uses_answer"].any()


def test_in_output_order_the_next_item_is_a_diagonal():
    model = interp.constructed_model()
    maps = interp.attention_maps(model, model.suite.sample(2, 6, task="reverse"), 1, heads="L1H1")
    np.testing.assert_allclose(maps.patterns[0, 8:14, 1:7], np.eye(6), atol=1e-4)
    assert maps.tokens[1:7] == maps.tokens[9:15]


def test_maps_mark_where_groups_start(model):
    typed = "blue star solid, red circle solid, blue circle empty"
    maps = interp.attention_maps(model, model.suite.parse(typed, task="group_color"))
    assert maps.group_starts == {1: "red", 2: "blue", 6: "red", 7: "blue"}
    assert maps.positions[:5].tolist() == [0, 2, 1, 3, 4]


def test_attention_to_sums_the_pattern_over_a_relations_keys(model, batch):
    table = interp.attention_to(model, batch, "eos", role="output")
    pattern = model.run_with_cache(batch.tokens)[1]["pattern", 1][:, 2]
    expected = [pattern[line.row, line.pos, line.length + 1].item() for line in table.itertuples()]
    assert len(table) == batch.lengths.sum()
    assert table["L1H2"].tolist() == pytest.approx(expected, abs=1e-5)


def test_attention_by_token_averages_to_the_heads_score(model):
    batch = model.suite.sample(6, 10, task="sort_shape")
    by_row = interp.attention_to(model, batch, "rest_of_group").groupby("row")["L1H0"].mean()
    score = interp.score_heads(model, batch, "rest_of_group").query("head == 'L1H0'")
    assert by_row.mean() == pytest.approx(score["mean"].item(), abs=1e-6)


def test_head_scores_weight_rows_alike_and_attention_to_gives_their_tokens(model):
    batch = model.suite.sample(6, (2, 30), task="copy")
    score = interp.score_heads(model, batch, "next_item").set_index("head").loc["L1H1", "mean"]
    tokens = interp.attention_to(model, batch, "next_item")
    assert tokens.groupby("row")["L1H1"].mean().mean() == pytest.approx(score, abs=1e-6)
    assert tokens["L1H1"].mean() != pytest.approx(score, abs=1e-3)
