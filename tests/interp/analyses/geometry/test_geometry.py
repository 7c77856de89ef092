import itertools

import numpy as np
import pytest
import torch
from scipy import stats

import interp


def test_label_modes_are_scaled_singular_vectors(model):
    embeddings = model.W_pos.detach().double().numpy()
    left, singular, _ = np.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False)
    modes = interp.label_modes(model, 3).pivot_table("value", "label", "mode")
    np.testing.assert_allclose(modes.abs(), abs(left * singular)[:, :3], atol=1e-8)


def test_label_order_is_a_rank_correlation_that_finds_a_planted_line(model):
    pairs = list(itertools.combinations(range(50), 2))
    distances = [(model.W_pos[a] - model.W_pos[b]).norm().item() for a, b in pairs]
    random = interp.label_order(model).loc[0]
    expected = stats.spearmanr([b - a for a, b in pairs], distances).statistic
    assert random["order"] == pytest.approx(expected, abs=1e-4)
    assert -0.15 < random["chance_low"] < 0 < random["chance_high"] < 0.15

    model.pos_embed.W_pos.data[:, 0] = 100 * torch.arange(50)
    assert interp.label_order(model)["order"][0] > 0.999


def test_task_similarity_is_the_cosine_of_what_the_model_embeds(model):
    embedded = model.run_with_cache(model.suite.sample(1, 2))[1]["embed"][:, 0]
    expected = torch.cosine_similarity(embedded[:, None], embedded, dim=-1)
    np.testing.assert_allclose(interp.task_similarity(model)["cosine"], expected.ravel(), atol=1e-6)


def test_group_similarity_matches_a_plain_loop(model, small_chunks):
    batch, site = model.suite.sample(5, (8, 12), task="copy"), "blocks.0.hook_resid_post"
    acts, means = interp.collect(model, batch, site, "input"), []
    directions = acts.values / np.linalg.norm(acts.values, axis=1, keepdims=True)
    for _, row in acts.meta.groupby("row"):
        pairs = itertools.combinations(row.index, 2)
        same = [(a, b) for a, b in pairs if row["color"][a] == row["color"][b]]
        means.append(np.mean([directions[a] @ directions[b] for a, b in same]))
    similarity = interp.group_similarity(model, batch).set_index(["site", "shared"])
    assert similarity["mean"][site, "color"] == pytest.approx(np.mean(means), abs=1e-6)


def test_a_projection_recovers_a_planted_axis(model):
    model.embed.W_item.data[5:10, 0] = 100 * torch.arange(5)
    items = interp.project(interp.input_embeddings(model))
    assert len(items) == 125
    assert abs(items["pc1"].corr(items["color"].cat.codes)) > 0.999
    assert items["pc1_share"][0] > 0.99
