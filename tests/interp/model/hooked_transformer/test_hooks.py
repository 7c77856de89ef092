"""Compatibility with TransformerLens. `make test-tl39` runs this folder under 3.9 as well."""

import pytest
import torch
import transformer_lens
from torch.testing import assert_close

import interp
from interp.model.hook_points import is_hooked


@pytest.fixture
def switched_on(model):
    model.set_use_attn_result(True)
    model.set_use_split_qkv_input(True)
    return model


def test_hooks_have_the_documented_names_and_shapes(switched_on, batch):
    _, cache = switched_on.run_with_cache(batch.tokens)
    b, p = batch.tokens.shape
    expected = {"hook_embed": (b, p, 24), "hook_pos_embed": (b, p, 24)}
    for layer, heads in enumerate((1, 4)):
        table = {
            "hook_resid_pre hook_attn_out hook_resid_mid hook_mlp_out hook_resid_post": (b, p, 24),
            "ln1.hook_normalized ln2.hook_normalized": (b, p, 24),
            "hook_q_input hook_k_input hook_v_input attn.hook_result": (b, p, heads, 24),
            "attn.hook_q attn.hook_k attn.hook_v attn.hook_z": (b, p, heads, 24 // heads),
            "attn.hook_attn_scores attn.hook_pattern": (b, heads, p, p),
            "mlp.hook_pre mlp.hook_post": (b, p, 8),
            "ln1.hook_scale ln2.hook_scale": (b, p, 1),
        }
        for names, shape in table.items():
            expected |= {f"blocks.{layer}.{name}": shape for name in names.split()}
    assert {name: tuple(each.shape) for name, each in cache.items()} == expected
    assert isinstance(cache, transformer_lens.ActivationCache)


def test_names_and_shapes_match_a_real_hooked_transformer(make_model):
    if "HookedTransformer" not in vars(transformer_lens):
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    ours = make_model(heads=(4, 4))
    sizes = ("d_model", "d_head", "n_heads", "n_layers", "d_mlp", "n_ctx", "d_vocab", "d_vocab_out")
    with torch.random.fork_rng():
        config = {name: getattr(ours.cfg, name) for name in sizes}
        theirs = transformer_lens.HookedTransformer(config | {"act_fn": "relu", "device": "cpu"})
    tokens = ours.suite.sample(1, 5).tokens

    def shapes(model):
        cache = model.run_with_cache(tokens)[1]
        return {n: each.shape for n, each in cache.items() if n.startswith(("blocks", "hook"))}

    assert shapes(ours) == shapes(theirs)
    for model in (ours, theirs):
        model.set_use_attn_result(True)
        model.set_use_split_qkv_input(True)
    # Their ln1 comes before attention, so splitting the inputs gives it a head axis.
    assert {n for n, shape in shapes(ours).items() if shapes(theirs)[n] != shape} == {
        name for name in ours.hook_dict if ".ln1." in name
    }
    for name in [
        "W_Q",
        "W_K",
        "W_V",
        "W_O",
        "W_in",
        "b_in",
        "W_out",
        "b_out",
        "W_E",
        "W_U",
        "QK",
        "OV",
    ]:
        assert getattr(ours, name).shape == getattr(theirs, name).shape, name
    their_weights = theirs.blocks.state_dict()
    for name, weight in ours.blocks.state_dict().items():
        assert weight.shape == their_weights[name].shape


def test_every_hook_fires_once_and_an_edit_there_changes_the_logits(switched_on, batch):
    clean, fired = switched_on(batch.tokens), []

    def shake(activation, hook):
        fired.append(hook.name)
        activation *= torch.linspace(0.5, 1.5, activation.numel()).view(activation.shape)

    with torch.no_grad():
        for name in switched_on.hook_dict:
            logits = switched_on.run_with_hooks(batch.tokens, fwd_hooks=[(name, shake)])
            assert (logits - clean)[batch.mask()].abs().max() > 1e-2, name
    assert fired == list(switched_on.hook_dict)


def test_switches_change_no_logit(model, batch):
    before = model(batch.tokens)
    model.set_use_attn_result(True)
    model.set_use_split_qkv_input(True)
    assert_close(model(batch.tokens), before, atol=1e-5, rtol=1e-4)


def test_an_edit_of_one_heads_input_reaches_that_alone(switched_on, batch):
    def zero(activation, hook):
        activation[:, :, 2] = 0

    _, clean = switched_on.run_with_cache(batch.tokens)
    with switched_on.hooks([("blocks.1.hook_k_input", zero)]):
        _, edited = switched_on.run_with_cache(batch.tokens)
    assert (clean["k", 1] != edited["k", 1]).any((0, 1, 3)).tolist() == [False, False, True, False]
    assert torch.equal(clean["q", 1], edited["q", 1])


def test_backward_hooks_see_the_gradient(model, batch):
    resid = model(batch.tokens, stop_at_layer=1).detach().requires_grad_()
    model(resid, "loss", start_at_layer=1, tokens=batch.tokens).backward()
    _, cache = model.run_with_cache(batch.tokens, return_type="loss", incl_bwd=True)
    assert_close(cache["blocks.1.hook_resid_pre_grad"], resid.grad, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, b: m(b.tokens),
        lambda m, b: m.run_with_cache(b.tokens),
        lambda m, b: interp.evaluate(m, b, "rollout"),
        lambda m, b: interp.collect(m, b, "L1H0"),
    ],
)
def test_a_hook_that_raises_leaves_nothing_attached(model, batch, run):
    def fail(activation, hook):
        raise KeyError("mine")

    hooks = [("blocks.0.hook_mlp_out", fail)]
    with pytest.raises(KeyError, match="mine"), interp.ablate(model, "L0H0"), model.hooks(hooks):
        run(model, batch)
    assert not is_hooked(model)
    assert model.intervention == "none"
    assert model.current_pass.tokens is None


@pytest.mark.parametrize("how", ["run_with_cache", "add_caching_hooks"])
def test_caches_hold_detached_copies_of_what_was_asked_for(model, batch, how):
    name = "blocks.0.hook_resid_post"
    expected = model(batch.tokens, stop_at_layer=1)
    model.add_hook("blocks.1.hook_resid_pre", lambda activation, hook: activation.zero_())
    if how == "run_with_cache":
        _, cache = model.run_with_cache(batch.tokens, names_filter=name)
    else:
        cache = model.add_caching_hooks(name)
        model(batch.tokens)
    assert list(cache) == [name]
    assert not cache[name].requires_grad
    assert torch.equal(cache[name], expected)


@pytest.mark.parametrize("options", [{}, {"stop_at_layer": 1}, {"pos_slice": (2, 5)}])
def test_no_two_cache_entries_share_memory_with_each_other_or_the_output(model, batch, options):
    output, cache = model.run_with_cache(batch.tokens, **options)
    tensors = [*cache.values(), output.detach()]
    for number, tensor in enumerate(tensors):
        tensor.fill_(number)
    for number, tensor in enumerate(tensors):
        assert (tensor == number).all()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_caching_hooks_that_stay_attached_are_safe_from_later_hooks(model, batch):
    name, expected = "blocks.0.hook_resid_post", model(batch.tokens, stop_at_layer=1)
    _, cache = model.run_with_cache(batch.tokens, names_filter=name, reset_hooks_end=False)
    model.add_hook("blocks.1.hook_resid_pre", lambda activation, hook: activation.zero_())
    model(batch.tokens)
    assert torch.equal(cache[name], expected)


def test_pos_slice_cuts_positions_at_every_hook(switched_on):
    tokens = switched_on.suite.sample(1, 4, task="copy").tokens
    _, whole = switched_on.run_with_cache(tokens)
    _, cut = switched_on.run_with_cache(tokens, pos_slice=(2, 5), remove_batch_dim=True)
    for name, each in whole.items():
        is_map = name.endswith(("pattern", "scores"))
        assert torch.equal(cut[name], each[0, :, 2:5] if is_map else each[0, 2:5]), name


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("blocks.0.hook_resid_pos", "Did you mean 'blocks.0.hook_resid_post'"),
        (lambda name: False, "matches no hook"),
        ([], "No hook was selected"),
        ("blocks.0.attn.hook_result", r"set_use_attn_result\(True\)"),
        (lambda name: name.endswith("q_input"), "set_use_split_qkv_input"),
    ],
)
def test_a_selection_that_would_do_nothing_is_refused(model, batch, names, message):
    for attach in (
        lambda: model.run_with_cache(batch.tokens, names_filter=names),
        lambda: model.run_with_hooks(
            batch.tokens, fwd_hooks=[("hook_embed", print), (names, print)]
        ),
        lambda: model.add_hook(names, print),
    ):
        with pytest.raises(interp.InputError, match=message):
            attach()
        assert not is_hooked(model)


@pytest.mark.parametrize("attached", ["before", "during"])
def test_an_intervention_runs_before_a_hook_however_that_was_attached(model, batch, attached):
    def attach():
        model.add_hook("blocks.0.hook_mlp_out", lambda out, hook: out + 1, prepend=True)

    if attached == "before":
        attach()
    with interp.ablate(model, "L0MLP"):
        if attached == "during":
            attach()
        assert (model.run_with_cache(batch)[1]["mlp_out", 0] == 1).all()
