import numpy as np
import pytest
import torch

import interp
from interp import InputError, limits
from interp.model.hook_points import is_hooked
from interp.model.running.capture import capture


@pytest.mark.parametrize("role", [None, "input", "predicting"])
@pytest.mark.parametrize("site", ["blocks.0.hook_resid_post", "blocks.1.attn.hook_v", "L1H2"])
def test_each_line_is_its_token_run_alone(model, batch, small_chunks, site, role):
    acts = interp.collect(model, batch, site, role)
    caches = [model.run_with_cache(batch[row])[1] for row in range(len(batch))]
    expected = [
        caches[row]["z", 1][0, pos, 2] if site == "L1H2" else caches[row][site][0, pos].flatten()
        for row, pos in acts.meta[["row", "pos"]].to_numpy()
    ]
    np.testing.assert_allclose(acts.values, np.stack(expected), atol=1e-5)
    assert len(acts) == batch.mask(role).sum()


def test_only_what_was_asked_for_is_kept_and_it_holds_no_graph(model, batch):
    captured = capture(model, batch.tokens, ["blocks.0.hook_mlp_out"])
    assert list(captured) == ["blocks.0.hook_mlp_out"]
    assert not captured["blocks.0.hook_mlp_out"].requires_grad
    assert not is_hooked(model)


def test_collected_values_follow_every_edit(model, batch):
    with (
        model.hooks([("blocks.1.attn.hook_z", lambda z, hook: z + 2)]),
        interp.ablate(model, "L1H0"),
    ):
        acts = interp.collect(model, batch, "L1H0")
    assert (acts.values == 2).all()
    assert acts.intervention.startswith("zero ablation of L1H0; your own hooks (")


def test_a_selection_keeps_values_and_meta_together(model, batch):
    acts = interp.collect(model, batch, "hook_pos_embed").where(task="copy", shape=[0, 1])
    labels = acts.meta["label"].to_numpy(dtype=int)
    np.testing.assert_allclose(acts.values, model.W_pos.detach()[labels], atol=1e-6)
    assert set(acts.meta["shape"]) == {0, 1}


def test_mistakes_are_named(model, batch):
    with pytest.raises(InputError, match=r"Did you mean 'blocks\.0\.hook_resid_post'"):
        interp.collect(model, batch, "blocks.0.resid_post")
    with pytest.raises(InputError, match="no fixed width"):
        interp.collect(model, batch, "blocks.0.attn.hook_pattern")
    with pytest.raises(InputError, match="not a Tensor"):
        interp.collect(model, batch.tokens, "L0H0")


def test_a_mask_from_a_sorted_table_selects_the_same_rows(model, batch):
    acts = interp.collect(model, batch, "hook_embed", role="input")
    assert set(acts[acts.meta.sort_values("label")["shape"] == 0].meta["shape"]) == {0}
    assert set(batch[batch.rows.sort_values("task")["task"] == "copy"].rows["task"]) == {"copy"}


def test_the_limit_is_checked_before_the_batch_is_built(model, monkeypatch):
    batch = model.suite.sample(9, (3, 9))
    size = 24 * int(batch.lengths.sum())
    monkeypatch.setattr(limits, "STORED_VALUES", size - 1)
    with pytest.raises(InputError, match=f"would be {size:,},"):
        interp.collect(model, batch, "hook_embed", "predicting")
    assert not {"tokens", "layout", "meta"} & vars(batch).keys()


def test_a_changed_model_has_no_stock_baseline(model):
    model.blocks[0].ln1 = torch.nn.Identity()
    acts = interp.collect(model, model.suite.sample(8, 5), "L0MLP", "output")
    line = interp.probe(acts, "shape").loc[0]
    assert np.isnan(line["untrained"])
    assert line["left_out"].startswith("untrained: a stock model is not this one")
    assert list(acts.baselines) == ["embedding"]


def test_a_model_that_cannot_be_copied_is_collected_without_baselines(model):
    batch = model.suite.sample(8, 5)
    expected = 2 * interp.collect(model, batch, "L0MLP", "output").values
    forward = model.blocks[0].mlp.forward
    model.blocks[0].mlp.forward = lambda *args: 2 * forward(*args)
    acts = interp.collect(model, batch, "L0MLP", "output")
    np.testing.assert_allclose(acts.values, expected, atol=1e-5)
    assert "embedding: the model cannot be copied" in interp.probe(acts, "shape")["left_out"][0]
    assert len(interp.partition_by_task(acts, ["shape"]).total) == 6


def test_baselines_are_of_the_model_as_it_was_when_collected(model, batch):
    model = model.to(torch.bfloat16)
    expected = interp.collect(model, batch, "blocks.0.hook_resid_pre", "output").where(shape=0)
    acts = interp.collect(model, batch, "L0MLP", "output")
    model.embed.W_item.data.zero_()
    np.testing.assert_array_equal(acts.where(shape=0).baselines["embedding"], expected.values)
