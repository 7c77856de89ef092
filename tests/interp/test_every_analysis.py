"""Every analysis of a model takes bfloat16 and each variant, and none makes a result of NaN."""

import numpy as np
import pandas as pd
import pytest
import torch
from variants import MIXTURES, VARIANTS

import interp

SITE = "blocks.0.hook_resid_post"


def pairs(model, batch):
    return model.suite.pairs(batch, "color")


def stream(model, batch):
    return model.run_with_cache(batch)[1][SITE][batch.mask("input")]


def shapes(batch):
    return batch.meta.query("role == 'input'")[["shape"]].reset_index(drop=True)


ANALYSES = {
    "evaluate": interp.evaluate,
    "rollout": lambda m, b: interp.evaluate_tokens(m, b, "rollout"),
    "ablation_effects": lambda m, b: interp.ablation_effects(m, b, "L1H0", method="resample"),
    "patching_effects": lambda m, b: interp.patching_effects(m, pairs(m, b), "embed", to="logits"),
    "estimated_effects": lambda m, b: interp.patching_effects(
        m, pairs(m, b), "L0H0", to="L1H0", method="gradient"
    ),
    "explain": lambda m, b: interp.explain(m, b, step=2).added,
    "score_heads": lambda m, b: interp.score_heads(m, b, "eos"),
    "attention_to": lambda m, b: interp.attention_to(m, b, "eos"),
    "attention_maps": lambda m, b: interp.attention_maps(m, b).table,
    "attention_tables": lambda m, b: interp.attention_tables(m),
    "logit_attribution": interp.logit_attribution,
    "logit_lens": interp.logit_lens,
    "group_similarity": interp.group_similarity,
    "task_similarity": lambda m, b: interp.task_similarity(m),
    "label_order": lambda m, b: interp.label_order(m, permutations=2),
    "collect": lambda m, b: pd.DataFrame(interp.collect(m, b, SITE).values),
    "input_embeddings": lambda m, b: interp.partition_variance(interp.input_embeddings(m)).shares,
    "partition": lambda m, b: interp.partition_variance(stream(m, b), shapes(b)).shares,
}

# What an analysis says of a variant that it does not apply to.
REFUSALS = {
    ("label_order", "pre rope"): "no label or position embedding",
    ("label_order", "bare alibi"): "no label or position embedding",
    ("attention_tables", "pre rope"): "RoPE",
    ("attention_tables", "pre fourier"): "pre-norm",
    ("attention_tables", "pre gaps"): "label_gaps",
}


@pytest.fixture
def batch(model):
    return model.suite.sample(6, 6, task=["copy", "sort_shape"])


@pytest.mark.parametrize("name", ANALYSES)
def test_bfloat16_gives_about_the_same(trained, batch, name):
    expected = ANALYSES[name](trained, batch)
    table = ANALYSES[name](trained.copy().to(torch.bfloat16), batch)
    assert table.shape == expected.shape
    columns = expected.select_dtypes("float").columns.difference(["low", "high"])
    assert expected[columns].abs().max(axis=None) > 0.1
    for column in columns:
        assert table[column].isna().equals(expected[column].isna()), column
        error = np.nan_to_num(table[column] - expected[column])
        assert abs(error).mean() < 0.03 * max(1, expected[column].abs().mean()), column


@pytest.mark.parametrize("variant", MIXTURES)
@pytest.mark.parametrize("name", ANALYSES)
def test_a_variant_gives_what_its_forward_gives_or_is_refused(make_model, name, variant):
    model = make_model(**VARIANTS[variant])
    batch = model.suite.sample(4, 4, task="sort_shape")
    if (name, variant) in REFUSALS:
        with pytest.raises(interp.InputError, match=REFUSALS[name, variant]):
            ANALYSES[name](model, batch)
        return
    table = ANALYSES[name](model, batch).select_dtypes("float")
    assert table.abs().max(axis=None) > 1e-2
    if name == "attention_tables":  # which reads the weights alone, and so refuses hooks
        return
    # A hook of the user's sends every pass through `forward`.
    with model.hooks([("hook_embed", lambda embed, hook: None)]):
        expected = ANALYSES[name](model, batch).select_dtypes("float")
    pd.testing.assert_frame_equal(table, expected, atol=1e-3)


@pytest.mark.parametrize("name", ANALYSES)
def test_answers_of_unequal_length_give_in_chunks_what_they_give_padded(
    selecting, name, small_chunks
):
    batch = selecting.suite.sample(4, 4)
    assert set(batch.answer_lengths) == {0, 1, 2, 3, 4}
    table = ANALYSES[name](selecting, batch).select_dtypes("float")
    assert table.abs().max(axis=None) > 1e-2
    if name != "attention_tables":
        with selecting.hooks([("hook_embed", lambda embed, hook: None)]):
            expected = ANALYSES[name](selecting, batch).select_dtypes("float")
        pd.testing.assert_frame_equal(table, expected, atol=1e-3)


@pytest.mark.parametrize("name", ANALYSES)
def test_nan_weights_are_refused(model, batch, name):
    with torch.no_grad():
        model.embed.b_task[0] = model.pos_embed.b_pos[0] = torch.nan
    with pytest.raises(interp.InputError, match="NaN"):
        ANALYSES[name](model, batch)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["evaluate", "rollout", "logit_attribution", "logit_lens"])
def test_one_bad_logit_is_refused(model, batch, name, value):
    with torch.no_grad():
        model.b_U[3] = value
    with pytest.raises(interp.InputError, match="NaN or infinity"):
        ANALYSES[name](model, batch)


@pytest.mark.parametrize("name", ["score_heads", "attention_to", "group_similarity", "collect"])
def test_nan_in_one_row_is_not_left_out_of_a_mean(model, batch, name):
    def spoil(embed, hook):
        embed[-1, 2] = torch.nan

    with model.hooks([("hook_embed", spoil)]), pytest.raises(interp.InputError, match="NaN"):
        ANALYSES[name](model, batch)
