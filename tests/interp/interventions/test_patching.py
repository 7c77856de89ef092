import pandas as pd
import pytest
import torch
from variants import MIXTURES, VARIANTS

import interp
from interp import InputError


@pytest.fixture
def pairs(model, batch):
    return model.suite.pairs(batch, "color")


def assert_same_where_real(actual, expected, batch):
    torch.testing.assert_close(actual[batch.mask()], expected[batch.mask()], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("site", ["blocks.0.hook_resid_pre", "blocks.1.hook_resid_mid"])
def test_patching_the_whole_stream_gives_the_sources_logits(model, pairs, site):
    with interp.patch(model, pairs, site):
        patched = model(pairs.base)
    assert_same_where_real(patched, model(pairs.source), pairs.base)


@pytest.mark.parametrize(
    ("site", "hook", "head"),
    [
        ("L1H2", "blocks.1.attn.hook_z", 2),
        ("L1H2.k", "blocks.1.attn.hook_k", 2),
        ("L0MLP", "blocks.0.hook_mlp_out", slice(None)),
    ],
)
def test_patching_matches_a_plain_hook(model, pairs, site, hook, head):
    source, mask = model.run_with_cache(pairs.source)[1][hook], pairs.base.mask("output")

    def swap(activation, hook):
        activation[:, :, head][mask] = source[:, :, head][mask]

    expected = model.run_with_hooks(pairs.base.tokens, fwd_hooks=[(hook, swap)])
    with interp.patch(model, pairs, site, role="output"):
        torch.testing.assert_close(model(pairs.base), expected)
    assert not torch.allclose(model(pairs.base), expected)


def test_a_path_to_the_logits_freezes_everything_between(model, pairs):
    base, source = (model.run_with_cache(each)[1] for each in (pairs.base, pairs.source))
    x = base["resid_pre", 0]
    for layer, block in enumerate(model.blocks):
        x = block.ln1(x + (source if layer == 0 else base)["attn_out", layer])
        x = block.ln2(x + base["mlp_out", layer])
    with interp.patch_path(model, pairs, "L0H0", "logits"):
        assert_same_where_real(model(pairs.base), model.unembed(x), pairs.base)


def test_a_path_to_one_input_of_one_head_matches_split_inputs(model, pairs):
    base, source = (model.run_with_cache(each)[1] for each in (pairs.base, pairs.source))
    received = model.blocks[0].ln2(base["resid_mid", 0] + source["mlp_out", 0])

    def receive(keys, hook):
        keys[:, :, 1] = received

    split = model.copy()
    split.set_use_split_qkv_input(True)
    expected = split.run_with_hooks(pairs.base, fwd_hooks=[("blocks.1.hook_k_input", receive)])
    with interp.patch_path(model, pairs, "L0MLP", "L1H1.k"):
        assert_same_where_real(model(pairs.base), expected, pairs.base)
    assert not torch.allclose(model(pairs.base), expected, atol=1e-3)


@pytest.mark.parametrize("mode", ["teacher", "rollout", "free"])
@pytest.mark.parametrize(
    "patching",
    [
        lambda model, pairs: interp.patch(model, pairs, "L0H0"),
        lambda model, pairs: interp.patch(model, pairs, "blocks.1.attn.hook_pattern"),
        lambda model, pairs: interp.patch_path(model, pairs, "L0H0", ["L1H0.q", "L1H1", "L1H2"]),
    ],
)
def test_chunks_and_the_key_value_cache_change_nothing(trained, small_chunks, patching, mode):
    pairs = trained.suite.pairs(trained.suite.sample(2, (3, 6), seed=3), "task")
    with patching(trained, pairs):
        fast = interp.evaluate(trained, pairs.base, mode)
        with trained.hooks([("hook_embed", lambda embed, hook: None)]):
            whole = interp.evaluate(trained, pairs.base, mode)
    assert whole.pop("intervention")[0].startswith(fast.pop("intervention")[0] + "; your own hooks")
    pd.testing.assert_frame_equal(fast, whole, atol=1e-3)
    assert not fast["exact"].all()


def test_a_path_is_measured_under_the_other_interventions(model, pairs):
    silent = model.copy()
    silent.blocks[0].attn.W_V.data.zero_()
    source = silent.run_with_cache(pairs.source)[1]["z", 1]
    base = silent.run_with_cache(pairs.base)[1]
    z = base["z", 1].clone()
    z[:, :, 1] = source[:, :, 1]
    last = model.blocks[1]
    resid = last.ln2(last.ln1(base["resid_pre", 1] + z.flatten(2)) + base["mlp_out", 1])
    with interp.patch_path(model, pairs, "L1H1", "logits"), interp.ablate(model, "L0H0"):
        assert_same_where_real(model(pairs.base), model.unembed(resid), pairs.base)


def test_a_sender_that_is_already_replaced_sends_nothing_more(model, pairs):
    for other in (interp.patch(model, pairs, "L1H1"), interp.ablate(model, "L1H1")):
        with other:
            expected = model(pairs.base)
        with other, interp.patch_path(model, pairs, "L1H1", "logits"):
            assert_same_where_real(model(pairs.base), expected, pairs.base)


def test_sources_under_different_tasks_are_not_pooled(model):
    batch, tables = model.suite.sample(3, 5, task="copy"), []
    for task in ("reverse", "sort_shape"):
        with interp.patch(model, model.suite.pairs(batch, "task", to=task), "L0H0"):
            tables.append(interp.evaluate(model, batch))
    assert len(interp.summarize(pd.concat(tables), metrics="exact")) == 2


def test_mistakes_are_named(model, pairs):
    first, second = (interp.patch_path(model, pairs, each, "logits") for each in ("L0H0", "L1H0"))
    with first, second, pytest.raises(InputError, match="do not nest"):
        model(pairs.base)
    with pytest.raises(InputError, match="Pass pairs"):
        interp.patch(model, pairs.base, "L0H0")
    with interp.patch(model, pairs, "L0H0"), pytest.raises(InputError, match=r"on pairs\.base"):
        interp.evaluate(model, pairs.base[::-1])
    with pytest.raises(InputError, match="No path leads from L1H0 to L0MLP"):
        interp.patch_path(model, pairs, "L1H0", "L0MLP")
    with pytest.raises(InputError, match="switched off"):
        interp.patch(model, pairs, "blocks.1.attn.hook_result")


@pytest.mark.parametrize("name", [*MIXTURES, "attention only"])
def test_a_variants_path_to_the_logits_freezes_everything_between(make_model, name):
    model = make_model(**VARIANTS[name])
    pairs = model.suite.pairs(model.suite.sample(1, 4), "color")
    base, source = (model.run_with_cache(batch)[1] for batch in (pairs.base, pairs.source))

    def hold(activation, hook):
        held = base[hook.name].clone()
        if hook.name == "blocks.0.attn.hook_z":
            held[:, :, 0] = source[hook.name][:, :, 0]
        return held

    writers = [(hook, hold) for hook in base if hook.endswith(("hook_z", "hook_mlp_out"))]
    expected = model.run_with_hooks(pairs.base, fwd_hooks=writers)
    with interp.patch_path(model, pairs, "L0H0", "logits"):
        assert_same_where_real(model(pairs.base), expected, pairs.base)
    assert not torch.allclose(model(pairs.base), expected, atol=1e-3)


def test_a_pre_norm_path_to_a_key_passes_the_norm_and_the_rotation(make_model):
    model = make_model(**VARIANTS["pre rope"])
    pairs = model.suite.pairs(model.suite.sample(1, 4), "color")
    base, source = (model.run_with_cache(batch)[1] for batch in (pairs.base, pairs.source))
    change = (source["z", 0] - base["z", 0])[:, :, 1] @ model.blocks[0].attn.W_O[1]

    def receive(keys, hook):
        keys[:, :, 0] += change

    split = model.copy()
    split.set_use_split_qkv_input(True)
    expected = split.run_with_hooks(pairs.base, fwd_hooks=[("blocks.2.hook_k_input", receive)])
    with interp.patch_path(model, pairs, "L0H1", "L2H0.k"):
        assert_same_where_real(model(pairs.base), expected, pairs.base)
    assert not torch.allclose(model(pairs.base), expected, atol=1e-3)
    with pytest.raises(InputError, match="Unknown receiver 'L1MLP'"):
        interp.patch_path(model, pairs, "L0H1", "L1MLP")
