"""The table of TransformerLens's tools in docs/hooks.md. `make test-tl39` runs this under 3.9."""

from functools import partial
from importlib.metadata import version

import pytest
import torch
from transformer_lens import SVDInterpreter, patching
from transformer_lens.head_detector import detect_head
from transformer_lens.tools import analysis

import interp
from interp import InputError

close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-3)
IS_4 = not version("transformer-lens").startswith("3.")
needs_4 = pytest.mark.skipif(not IS_4, reason="a tool of TransformerLens 4")


@pytest.fixture
def pairs(model):
    return model.suite.pairs(model.suite.sample(1, 1, task="copy"), "task")


def metric(logits):
    return logits[:, -2, 0].mean()


@pytest.mark.parametrize(("tool", "part"), [("out", ""), ("q", ".q"), ("k", ".k"), ("v", ".v")])
def test_head_patching_agrees_with_ours(model, pairs, tool, part):
    patch_heads = getattr(patching, f"get_act_patch_attn_head_{tool}_all_pos")
    uniform = model.with_uniform_heads()
    theirs = patch_heads(
        uniform, pairs.base.tokens, uniform.run_with_cache(pairs.source)[1], metric
    )
    expected = metric(model(pairs.base)).detach().repeat(2, 4)
    for name in model.all_head_labels():
        with interp.patch(model, pairs, name + part):
            expected[int(name[1]), int(name[3])] = metric(model(pairs.base)).item()
    close(theirs, expected)
    assert (expected - metric(model(pairs.base))).abs().max() > 1e-2
    with pytest.raises(InputError, match="with_uniform_heads"):
        patch_heads(model, pairs.base.tokens, model.run_with_cache(pairs.source)[1], metric)


@pytest.mark.parametrize("kind", ["resid_pre", "resid_mid", "attn_out", "mlp_out"])
def test_patching_by_position_agrees_with_ours(model, pairs, kind):
    source = model.run_with_cache(pairs.source)[1]
    theirs = getattr(patching, f"get_act_patch_{kind}")(model, pairs.base.tokens, source, metric)
    for layer in (0, 1):
        with interp.patch(model, pairs, f"blocks.{layer}.hook_{kind}", role="output"):
            close(theirs[layer, 4], metric(model(pairs.base)))
    assert abs(theirs[1, 4] - metric(model(pairs.base))) > 1e-2


def test_detect_head_runs_on_uniform_heads(model):
    text = model.to_string(model.suite.sample(1, 4).tokens[0])
    scores = detect_head(model.with_uniform_heads(), text, "previous_token_head")
    pattern = model.run_with_cache(text)[1]["pattern", 1][0, 3]
    close(scores[1, 3], pattern.diagonal(-1).sum() / pattern.sum())


def test_direct_logit_attribution_is_right_by_component_head_and_layer(model, pairs):
    tokens = pairs.base.tokens
    units, logits = model.suite.vocab.multi_hot(tokens[0, 4]), model(tokens)[0, 3]
    attribute = partial(analysis.direct_logit_attribution, model, tokens, int(tokens[0, 4]), pos=3)
    for unit in ("component", "head"):
        close(attribute(unit=unit).attribution.sum(), (logits - model.b_U) @ units)
    lens = model.run_with_cache(tokens)[1].accumulated_resid(incl_mid=True, apply_ln=True)
    by_layer = attribute(unit="layer").attribution.flatten()
    close(by_layer, lens[:, 0, 3] @ model.W_U @ units)


def test_node_attribution_is_the_first_order_effect(model, pairs):
    def scores(pairs):
        result = analysis.attribution_patch(model, pairs.source.tokens, pairs.base.tokens, metric)
        return result.node_scores

    name, source = "blocks.1.attn.hook_z", model.run_with_cache(pairs.source)[1]
    step = torch.zeros(4, 1, requires_grad=True)
    toward_source = [(name, lambda z, hook: z + step * (source[name] - z))]
    metric(model.run_with_hooks(pairs.base, fwd_hooks=toward_source)).backward()
    theirs = torch.zeros(4, 1)
    for node, score in scores(pairs).items():
        if node.layer == 1 and node.head is not None:
            theirs[node.head] += score
    close(theirs, step.grad)
    assert step.grad.abs().max() > 1e-2

    relabelled, name = model.suite.pairs(pairs.base, "label"), "blocks.0.hook_resid_pre"
    source, step = model.run_with_cache(relabelled.source)[1], torch.zeros((), requires_grad=True)
    toward_source = [(name, lambda stream, hook: stream + step * (source[name] - stream))]
    metric(model.run_with_hooks(pairs.base, fwd_hooks=toward_source)).backward()
    theirs = sum(score for node, score in scores(relabelled).items() if node.kind == "embed")
    assert theirs == pytest.approx(step.grad.item(), abs=1e-4)
    assert step.grad.abs() > 1e-2


@needs_4
def test_tools_that_take_the_stream_for_a_sum_are_refused(model, pairs):
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig

    source, base = pairs.source.tokens, pairs.base.tokens
    caches = [model.run_with_cache(tokens)[1] for tokens in (source, base)]
    edges = EdgeAttributionConfig(granularity="edge")
    for tool in (
        lambda: analysis.attribution_patch(model, source, base, metric, edges),
        lambda: analysis.faithfulness(model, source, base, metric, []),
        lambda: analysis.get_act_patch_direct_path(model, base, *caches, metric, 0, 0),
    ):
        with pytest.raises(InputError, match=r"interp\.patch_edges"):
            tool()
    with pytest.raises(InputError, match=r"interp\.logit_lens"):
        analysis.logit_lens(model, base)
    assert (model.intervention, model.cfg.use_split_qkv_input) == ("none", False)


@pytest.mark.skipif(IS_4, reason="TransformerLens 4's is refused")
def test_the_direct_path_of_3_9_is_refused(model, pairs):
    caches = [model.run_with_cache(batch)[1] for batch in (pairs.source, pairs.base)]
    with pytest.raises(InputError, match=r"interp\.patch_path"):
        analysis.get_act_patch_direct_path(model, pairs.base.tokens, *caches, metric, 0, 0)


def test_the_svd_interpreter_does_not_run(model):
    with pytest.raises(KeyError, match="W_O"):
        SVDInterpreter(model).get_singular_vectors("OV", 1, head_index=0)
