"""Each architecture of the table, against a plain forward pass."""

from functools import partial

import plain
import pytest
import torch
import torch.nn.functional as F
from variants import MIXTURES, VARIANTS

import interp
from interp import InputError, limits
from interp.model.loss import is_scored
from interp.model.running.routes import Route, answer_logits, choose_route
from interp.model.sites import components

close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)


@pytest.fixture(params=VARIANTS)
def variant(request, make_model):
    return make_model(**VARIANTS[request.param])


@pytest.fixture
def rows(variant):
    return variant.suite.sample(3, (2, 6), task=["reverse", "sort_color"], seed=1)


def test_logits_match_the_plain_pass_in_copies_and_with_every_switch_on(variant, rows):
    switched = variant.copy()
    switched.set_use_attn_result(True)
    switched.set_use_split_qkv_input(True)
    switched.set_use_attn_in(variant.cfg.is_additive)
    switched.set_use_hook_mlp_in(variant.cfg.is_additive and not variant.cfg.attn_only)
    uniform = variant.with_uniform_heads()
    assert variant.changes() == uniform.changes() == []
    expected = [plain.logits(variant, plain.real(row)) for row in rows.tokens[::2]]
    for model in (variant, switched, uniform):
        logits, cache = model.run_with_cache(rows.tokens[::2])
        assert set(cache) == set(model.select_hooks(None))
        for row_logits, plain_logits in zip(logits, expected, strict=True):
            close(row_logits[: len(plain_logits)], plain_logits)
    end = len(variant.blocks)
    close(variant(variant(rows, stop_at_layer=end), start_at_layer=end), variant(rows))


def test_the_packed_pass_is_taken_and_has_the_plain_logits_and_gradients(variant, rows):
    assert choose_route(variant, "score").packed
    tokens = rows.tokens[rows.lengths.argsort()]
    packed = answer_logits(variant, Route(packed=True), tokens)
    expected = variant(tokens)[:, :-1][is_scored(variant.suite.vocab, tokens)]
    close(packed, expected)
    weights = list(variant.parameters())
    close(*(torch.autograd.grad(logits.square().mean(), weights) for logits in (packed, expected)))
    with torch.autocast("cpu", torch.bfloat16):
        narrow = answer_logits(variant, Route(packed=True), tokens)
    assert (narrow - expected).abs().mean() < 0.05 * expected.abs().mean()


def test_masked_tokens_are_as_good_as_absent(variant):
    tokens = variant.suite.sample(1, 3, task="copy").tokens
    padded, mask = F.pad(tokens, (3, 0)), F.pad(torch.ones_like(tokens), (3, 0))
    mask[:, 5] = 0
    without = plain.logits(variant, tokens[0, :2].tolist() + tokens[0, 3:].tolist())
    close(variant(padded, attention_mask=mask)[0, 6:], without[2:])


def test_saving_keeps_the_variant(variant, rows, tmp_path):
    loaded = interp.load(interp.save(variant, tmp_path / "run"))
    assert loaded.architecture == variant.architecture
    assert torch.equal(loaded(rows), variant(rows))


def test_the_size_limit_counts_the_parameters(variant, monkeypatch):
    monkeypatch.setattr(limits, "PARAMETERS", variant.n_params_total - 1)
    with pytest.raises(InputError, match=f"would be {variant.n_params_total:,},"):
        variant.architecture.check_size(interp.Suite())


def test_cached_decoding_matches_the_plain_loop(variant, rows):
    generated = variant.generate(rows)
    scores = interp.evaluate(variant, rows, "rollout")
    for index in (0, 3, 5):
        row = plain.real(rows.tokens[index])
        assert (
            plain.real(generated[index])[len(row) // 2 :] == plain.decode(variant, row, "free")[0]
        )
        expected = plain.scores(variant, row, "rollout")["item_accuracy"]
        assert scores["item_accuracy"][index] == pytest.approx(expected)


def centred_shape_logit(model, batch):
    mask = batch.mask("predicting")
    logits = model.suite.split_logits(model(batch).detach()[mask])["shape"]
    truth = torch.from_numpy(batch.layout["next_shape"])[mask]
    return float((logits.gather(1, truth[:, None])[:, 0] - logits.mean(1)).mean())


def test_attribution_sums_to_the_logit(variant):
    batch = variant.suite.sample(2, 4, task="reverse")
    table = interp.logit_attribution(variant, batch)
    embeddings = {"embed", "pos_embed"} if variant.architecture.has_labels else {"embed"}
    assert set(table["component"]) == {*components(variant), *embeddings, "bias"}
    assert ("label" in set(table["field"])) == variant.architecture.has_labels
    total = table.query("field == 'shape'")["mean"].sum()
    assert total == pytest.approx(centred_shape_logit(variant, batch), abs=1e-4)


def test_a_heads_attribution_is_what_silencing_it_takes_away_with_scales_held(variant):
    batch, head = variant.suite.sample(2, 4, task="reverse"), variant.all_head_labels()[-1]
    table = interp.logit_attribution(variant, batch).set_index(["component", "field"])
    cache = variant.run_with_cache(batch)[1]
    held = [name for name in cache if name.endswith(("hook_scale", "hook_mlp_out"))]
    hooks = [(name, lambda _, hook: cache[hook.name]) for name in held]
    with variant.hooks(hooks), interp.ablate(variant, head):
        silenced = centred_shape_logit(variant, batch)
    lost = centred_shape_logit(variant, batch) - silenced
    assert table.loc[(head, "shape"), "mean"] == pytest.approx(lost, abs=1e-4)
    assert abs(lost) > 1e-3


def test_the_lens_is_the_model_with_later_parts_zeroed(variant):
    batch = variant.suite.sample(2, 4, task="reverse")
    later = [name for name in components(variant) if not name.startswith("L0")]
    with interp.ablate(variant, later):
        expected = variant(batch)
    stack, labels = variant.run_with_cache(batch)[1].accumulated_resid(
        incl_mid=True, apply_ln=True, return_labels=True
    )
    close(variant.unembed(stack[labels.index("1_pre")]), expected)
    close(variant.unembed(stack[-1]), variant(batch))

    mask = batch.mask("predicting")
    log_probs = variant.suite.split_logits(expected[mask])["color"].log_softmax(1).detach()
    truth = torch.from_numpy(batch.layout["next_color"])[mask]
    table = interp.logit_lens(variant, batch).set_index(["site", "field", "metric"])
    measured = table.loc[("blocks.0.hook_resid_post", "color", "log_prob"), "mean"]
    assert measured == pytest.approx(float(log_probs.gather(1, truth[:, None]).mean()), abs=1e-4)


def test_stacks_sum_to_the_stream_and_to_a_tokens_logit(variant, rows):
    logits, cache = variant.run_with_cache(rows)
    for decompose in (cache.decompose_resid, cache.get_full_resid_decomposition):
        stack, labels = decompose(layer=1, return_labels=True)
        assert "edits" not in labels
        close(stack.sum(0), cache["resid_pre", 1])
        assert "edits" not in decompose(return_labels=True)[1]

    token, bias = rows.tokens[0, 1], variant.b_U
    if variant.cfg.norm == "pre":
        bias = variant.unembed(variant.ln_final.b)
    stack = cache.decompose_resid(pos_slice=3)
    parts = cache.logit_attrs(stack, token, pos_slice=3, batch_slice=(1, 4))
    close(parts.sum(0), (logits[1:4, 3] - bias) @ variant.suite.vocab.multi_hot(token))


def test_a_path_patch_matches_the_plain_pass(variant):
    pairs = variant.suite.pairs(variant.suite.sample(1, 4, task="sort_color"), "color")
    base, source = (variant.run_with_cache(batch)[1] for batch in (pairs.base, pairs.source))
    block, is_post = variant.blocks[0], variant.cfg.norm == "post"
    change = (source["z", 0] - base["z", 0])[0, :, 0] @ block.attn.W_O[0]
    stream = (base["resid_pre", 0] + base["attn_out", 0])[0] + change
    stream = plain.norm(stream, block.ln1) if is_post else stream
    if variant.architecture.d_mlp:
        stream = stream + base["mlp_out", 0][0]
        stream = plain.norm(stream, block.ln2) if is_post else stream

    expected = plain.logits(variant, pairs.base.tokens[0].tolist(), {1: {0: stream}})
    assert (expected - variant(pairs.base)[0]).abs().max() > 1e-2
    with interp.patch_path(variant, pairs, "L0H0", "L1H0.q"):
        close(variant(pairs.base)[0], expected)


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("pre rope", "ln_final.hook_normalized"),
        ("pre rope", "blocks.2.attn.hook_rot_k"),
        ("pre fourier", "blocks.1.ln1.hook_normalized"),
        ("pre fourier", "blocks.1.hook_attn_in"),
        ("pre fourier", "blocks.0.hook_mlp_in"),
    ],
)
def test_a_variants_own_sites_can_be_edited_and_collected(make_model, name, site):
    model = make_model(**VARIANTS[name])
    if model.cfg.switch_needed(site):
        setattr(model.cfg, model.cfg.switch_needed(site), True)
    batch = model.suite.sample(3, (3, 6), task="reverse")
    cache, intact = model.run_with_cache(batch)[1], model(batch)
    expected = cache[site][batch.mask("input")].flatten(1)
    close(torch.from_numpy(interp.collect(model, batch, site, "input").values), expected)
    close(model.run_with_cache(batch, pos_slice=[2])[1][site], cache[site][:, 2:3])

    with interp.edit(model, site, lambda x: x.flip(-1), role=["eos", "output"]):
        assert not torch.allclose(model(batch), intact, atol=1e-2)
        assert torch.equal(model.generate(batch), model.generate(batch, use_past_kv_cache=False))
        one = batch[0]
        total = interp.logit_attribution(model, one).query("field == 'shape'")["mean"].sum()
        assert total == pytest.approx(centred_shape_logit(model, one), abs=1e-4)


@pytest.mark.parametrize("name", ["pre", *MIXTURES[:2]])
def test_processed_weights_keep_the_logits(make_model, name):
    model = make_model(**VARIANTS[name])
    batch = model.suite.sample(1, 4)
    expected = model(batch)
    model.process_weights_()
    logits, cache = model.run_with_cache(batch)
    close(logits, expected)
    assert all((weight == 1).all() for key, weight in model.named_parameters() if key[-2:] == ".w")
    assert cache.get_full_resid_decomposition().mean(-1).abs().max() < 1e-5


def test_a_cache_keeps_the_fourier_readout_that_it_was_made_with(make_model):
    model = make_model(label_basis="fourier")
    cache = model.run_with_cache(model.suite.sample(1, 3))[1]
    before = cache.logit_attrs(cache.decompose_resid(), 100)
    model.unembed.W_read.data.zero_()
    assert torch.equal(cache.logit_attrs(cache.decompose_resid(), 100), before)


def test_a_state_dict_without_a_learned_projection_is_not_filled_in(make_model):
    with pytest.raises(RuntimeError, match=r"Missing key.*W_O"):
        make_model(output_projection=True).load_state_dict(make_model().state_dict())


def split(model):
    model.set_use_split_qkv_input(True)
    return model


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, c: interp.ablate(m, "L0MLP"), "Unknown site"),
        (lambda m, c: m.add_hook("blocks.0.hook_resid_mid", print), "no MLPs"),
        (lambda m, c: m.set_use_hook_mlp_in(True), "no MLPs"),
        (lambda m, c: m.W_in, "no MLPs"),
        (lambda m, c: c.stack_neuron_results(1), "no MLPs"),
        (lambda m, c: c.get_neuron_results(0), "no MLPs"),
        (lambda m, c: c.decompose_resid(0, mlp_input=True), "no MLPs"),
        (lambda m, c: m.W_pos, "no label or position embedding"),
        (lambda m, c: interp.label_order(m), "no label or position embedding"),
        (lambda m, c: m.all_composition_scores("K"), "each distance"),
        (lambda m, c: c.apply_ln_to_stack(c.decompose_resid(pos_slice=2)), "pos_slice"),
        (lambda m, c: m.add_hook("blocks.0.hook_attn_in", print), r"set_use_attn_in\(True"),
        (lambda m, c: split(m).add_hook("blocks.0.ln1.hook_scale", print), r"qkv_input\(False"),
        (lambda m, c: setattr(m.cfg, "norm", "post"), "no cfg.norm"),
        (lambda m, c: interp.Architecture(encoding="rope", d_model=12), "pairs of dimensions"),
        (lambda m, c: interp.Architecture(encoding="alibi", label_basis="fourier"), "Drop label"),
    ],
)
def test_what_a_variant_lacks_is_refused(make_model, mistake, message):
    model = make_model(**VARIANTS["pre rope"])
    with pytest.raises(InputError, match=message):
        mistake(model, model.run_with_cache(model.suite.sample(2, 3))[1])
