"""TransformerLens's tools on models whose stream is a plain sum, and a real HookedTransformer.

`make test-tl39` runs this under 3.9, which alone has that class.
"""

from functools import partial
from importlib.metadata import version

import pandas as pd
import pytest
import torch
import transformer_lens
from transformer_lens import SVDInterpreter
from transformer_lens.tools import analysis

import interp
from interp.model.hook_points import editing
from interp.model.sites import components

close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-3)
IS_4 = not version("transformer-lens").startswith("3.")
needs_4 = pytest.mark.skipif(not IS_4, reason="a tool of TransformerLens 4")
needs_3 = pytest.mark.skipif(IS_4, reason="TransformerLens 4 has no HookedTransformer")

ADDITIVE = {
    "pre": {"norm": "pre"},
    "fourier": {"norm": "pre", "output_projection": True, "label_basis": "fourier"},
    "rope": {"norm": "pre", "output_projection": True, "encoding": "rope", "d_mlp": 0},
    "alibi": {"norm": "none", "encoding": "alibi"},
}


@pytest.fixture(params=ADDITIVE)
def model(request, make_model):
    return make_model(heads=(2, 2), **ADDITIVE[request.param])


@pytest.fixture
def pairs(model):
    """They differ in an item's color and in no label, which some tools would not see."""
    return model.suite.pairs(model.suite.sample(1, 2, task="copy"), "color")


def metric(logits):
    return 10 * logits[:, -2, 5].mean()


def assert_same_effect(patched, expected, unpatched):
    """An effect is far smaller than the metric, whose own tolerance would hide it."""
    assert abs(expected - unpatched) > 3e-4
    close(patched - unpatched, expected - unpatched)


def hooked_transformer(model):
    """A real one with this model's weights. A token's row of its W_E includes the label's part."""
    architecture, vocab = model.architecture, model.suite.vocab
    positions = {"rope": "rotary", "alibi": "alibi"}.get(architecture.encoding, "standard")
    settings = {
        **{"n_layers": 2, "d_model": 24, "d_head": 12, "d_mlp": 8, "n_ctx": 32, "act_fn": "relu"},
        **{"d_vocab": vocab.size, "d_vocab_out": vocab.n_units, "device": "cpu"},
        "attn_only": architecture.d_mlp == 0,
        "normalization_type": "LN" if architecture.norm == "pre" else None,
        "positional_embedding_type": positions,
    }
    with torch.random.fork_rng():
        theirs = transformer_lens.HookedTransformer(settings).eval()
    embeddings = vocab.multi_hot(torch.arange(vocab.size)) @ model.unit_embeddings
    for name, weight in theirs.named_parameters():
        if name in ("embed.W_E", "pos_embed.W_pos"):
            weight.data.copy_(embeddings if name == "embed.W_E" else 0)
        else:
            owner, _, key = name.rpartition(".")
            weight.data.copy_(getattr(model.get_submodule(owner), key))
    return theirs


@needs_3
@pytest.mark.parametrize("switch", [None, "use_attn_in", "use_split_qkv_input"])
def test_a_hooked_transformer_with_the_same_weights_has_the_same_activations(model, switch):
    theirs, tokens = hooked_transformer(model), model.suite.sample(1, 6).tokens
    for either in (model, theirs):
        either.cfg.use_hook_mlp_in = not model.cfg.attn_only
        either.cfg.use_attn_result = True
        if switch:
            setattr(either.cfg, switch, True)
    (logits, cache), (their_logits, their_cache) = (
        either.run_with_cache(tokens) for either in (model, theirs)
    )
    close(logits, their_logits)
    for name in their_cache.keys() - {
        "hook_embed",
        "hook_pos_embed",
        "unembed.hook_in",
        "unembed.hook_out",
    }:
        if not (switch and ".ln1." in name):
            close(cache[name], their_cache[name], msg=name)


@needs_3
def test_weights_and_stacks_agree_with_a_processed_hooked_transformer(model):
    theirs, tokens = hooked_transformer(model), model.suite.sample(1, 3).tokens
    if not model.cfg.attn_only:
        close(model.accumulated_bias(1), theirs.accumulated_bias(1))
    if model.cfg.norm == "pre":
        theirs.process_weights_(center_unembed=False)
    for mode in "V" if model.architecture.encoding == "rope" else "QKV":
        close(model.all_composition_scores(mode), theirs.all_composition_scores(mode))
    if model.architecture.encoding == "rope":
        return  # 3.9's process_weights_ changes the logits of its own model in this case

    def read_out(either):
        cache = either.run_with_cache(tokens)[1]
        lens = either.unembed(cache.accumulated_resid(apply_ln=True))
        stack = cache.decompose_resid(apply_ln=True, pos_slice=-2, incl_embeds=False)
        return lens, stack @ either.W_U

    close(read_out(model), read_out(theirs))


@needs_3
@pytest.mark.parametrize("part", "qkv")
@pytest.mark.parametrize("model", ["pre", "rope"], indirect=True)
def test_the_direct_path_of_3_9_is_the_true_one_with_the_norms_scale_held(model, pairs, part):
    model.process_weights_()
    source, base = (model.run_with_cache(batch)[1] for batch in (pairs.source, pairs.base))
    theirs = analysis.get_act_patch_direct_path(
        model, pairs.base.tokens, source, base, metric, 0, 1, part, verbose=False
    )
    held = {"blocks.1.ln1.hook_scale": lambda scale, _: base["scale", 1, "ln1"]}
    with editing(model, held), interp.patch_path(model, pairs, "L0H1", f"L1H0.{part}"):
        expected = metric(model(pairs.base))
    assert_same_effect(theirs[1, 0], expected, metric(model(pairs.base)))


@needs_4
@pytest.mark.parametrize("part", "qkv")
def test_direct_path_patching_agrees_with_ours(model, pairs, part):
    caches = [model.run_with_cache(batch)[1] for batch in (pairs.source, pairs.base)]
    theirs = transformer_lens.patching.get_act_patch_direct_path(
        model, pairs.base.tokens, *caches, metric, 0, 1, part, verbose=False
    )
    with interp.patch_path(model, pairs, "L0H1", f"L1H0.{part}"):
        expected = metric(model(pairs.base))
    assert_same_effect(theirs[1, 0], expected, metric(model(pairs.base)))


@needs_4
def test_the_logit_lens_is_the_model_with_later_parts_zeroed(model, pairs):
    tokens = pairs.base.tokens
    cache = model.run_with_cache(tokens)[1]
    for theirs in (lambda: analysis.logit_lens(model, tokens), cache.logit_lens):
        with pytest.raises((interp.InputError, NotImplementedError), match=r"interp\.logit_lens"):
            theirs()
    lens = model.unembed(cache.accumulated_resid(apply_ln=True))
    with interp.ablate(model, [name for name in components(model) if name.startswith("L1")]):
        close(lens[1], model(tokens))
    close(lens[-1], model(tokens))


def test_direct_logit_attribution_sums_to_the_logit_by_every_unit(model, pairs):
    tokens = pairs.base.tokens
    bias = model.unembed(model.ln_final.b) if model.cfg.norm == "pre" else model.b_U
    expected = (model(tokens)[0, 4] - bias) @ model.suite.vocab.multi_hot(tokens[0, 5])
    attribute = partial(analysis.direct_logit_attribution, model, tokens, int(tokens[0, 5]), pos=4)
    for unit in ("component", "head"):
        close(attribute(unit=unit).attribution.sum(), expected)
    close(attribute(unit="layer").attribution[-1, 0], expected)


@needs_4
@pytest.mark.parametrize("model", ["pre", "alibi"], indirect=True)
def test_edge_attribution_is_the_first_order_effect_of_a_path(model, pairs):
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig

    source, base = pairs.source.tokens, pairs.base.tokens
    config = EdgeAttributionConfig(granularity="edge")
    scores = analysis.attribution_patch(model, source, base, metric, config).edge_scores
    theirs = sum(
        score
        for (writer, reader), score in scores.items()
        if (writer.layer, writer.head, reader.kind, reader.layer) == (0, 1, "mlp_in", 1)
    )
    z = [model.run_with_cache(tokens)[1]["z", 0][:, :, 1] for tokens in (source, base)]
    step = torch.zeros((), requires_grad=True)
    change = step * (z[0] - z[1]) @ model.blocks[0].attn.W_O[1]
    mlp_reader = model.blocks[1].ln2 if model.cfg.norm == "pre" else model.blocks[1].mlp
    with mlp_reader.register_forward_pre_hook(lambda _, inputs: inputs[0] + change):
        metric(model(base)).backward()
    assert abs(theirs) > 1e-4
    assert theirs == pytest.approx(step.grad.item(), rel=1e-2)


@needs_4
@pytest.mark.parametrize("model", ["pre"], indirect=True)
def test_faithfulness_of_no_edges_is_zero(model):
    def recovered(change):
        pairs = model.suite.pairs(model.suite.sample(1, 1, task="copy"), change)
        tokens = pairs.base.tokens, pairs.source.tokens
        return analysis.faithfulness(model, *tokens, metric, []).recovered

    assert recovered("color") == pytest.approx(0, abs=1e-3)
    assert recovered("label") == pytest.approx(0, abs=1e-3)


@pytest.fixture(params=["random", pytest.param("six-task-prenorm-exact", marks=pytest.mark.slow)])
def prenorm(request, make_model):
    if request.param == "random":
        return make_model(heads=(2, 2), norm="pre", output_projection=True, length_scaling=True)
    return interp.load(request.param)


def our_name(edge):
    """TransformerLens has an edge at each position, where one of ours stands for them all."""
    ends = {"attn_head_out": "L{}H{}", "mlp_out": "L{}MLP", "mlp_in": "L{}MLP"}
    ends |= {f"{part}_input": f"L{{}}H{{}}.{part}" for part in "qkv"}
    return "->".join(ends.get(end.kind, end.kind).format(end.layer, end.head) for end in edge)


def one_pair(model, change):
    """With its log_prob_diff, and TransformerLens's attribution of that to its edges."""
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig

    batch = model.suite.sample(1, 3, task="sort_shape", seed=1)
    pairs = model.suite.pairs(batch, change, to="reverse" if change == "task" else None)

    def difference(logits):
        base, source = pairs.log_probs(logits)
        return (source - base).sum()

    tokens, config = (pairs.source.tokens, batch.tokens), EdgeAttributionConfig(granularity="edge")
    theirs = analysis.attribution_patch(model, *tokens, difference, config)
    return pairs, difference, theirs.edge_scores


@needs_4
@pytest.mark.parametrize("change", ["task", "shape", "label"])
def test_every_edges_attribution_is_transformer_lenss(prenorm, change):
    pairs, _, scores = one_pair(prenorm, change)
    theirs = pd.Series(scores.values()).groupby([our_name(edge) for edge in scores]).sum()
    effects = interp.patching_effects(prenorm, pairs, "edges", method="gradient")
    ours = effects.query("metric == 'log_prob_diff'").set_index("edge")["mean"]
    largest = theirs.abs().max()
    assert (theirs.abs() > 1e-3 * largest).sum() > 10
    assert ours.to_dict() == pytest.approx(theirs.to_dict(), abs=1e-4 * largest)


@needs_4
@pytest.mark.parametrize("change", ["task", "shape", "label"])
def test_exact_edge_effects_and_faithfulness_are_transformer_lenss(prenorm, change):
    pairs, difference, scores = one_pair(prenorm, change)
    clean, corrupt = (difference(prenorm(side)).item() for side in (pairs.base, pairs.source))

    def recovered_without(cut):
        kept = [edge for edge in scores if our_name(edge) not in cut]
        tokens = pairs.base.tokens, pairs.source.tokens
        return analysis.faithfulness(prenorm, *tokens, difference, kept).recovered

    effects = interp.patching_effects(prenorm, pairs, "edges").query("metric == 'log_prob_diff'")
    shares = effects.set_index("edge")["mean"] / (corrupt - clean)
    for edge in shares.abs().nlargest(3).index:
        assert abs(shares[edge]) > 0.02
        assert 1 - shares[edge] == pytest.approx(recovered_without({edge}), abs=1e-3)
    for cut in (prenorm.edges[::2], prenorm.edges[1::3]):
        with interp.patch_edges(prenorm, pairs, cut):
            ours = (difference(prenorm(pairs.base)).item() - corrupt) / (clean - corrupt)
        assert ours == pytest.approx(recovered_without(set(cut)), abs=1e-3)


@pytest.mark.parametrize("model", ["fourier", "rope"], indirect=True)
def test_the_svd_interpreter_does_not_run_with_a_learned_projection_either(model):
    with pytest.raises((KeyError, AssertionError), match=r"W_U|Vectors shape"):
        SVDInterpreter(model).get_singular_vectors("OV", 1, head_index=0)
