from contextlib import nullcontext
from functools import partial

import pandas as pd
import plain
import pytest
import torch
from variants import VARIANTS

import interp
from interp import InputError
from interp.model.layers import MLP

close = partial(torch.testing.assert_close, atol=3e-4, rtol=1e-3)


@pytest.fixture
def pairs(model):
    return model.suite.pairs(model.suite.sample(1, 4, task=["copy", "sort_color"]), "color")


def plain_logits(model, pairs, weights):
    rows = zip(pairs.base.tokens.tolist(), pairs.source.tokens.tolist(), strict=True)
    by_row = [
        plain.edge_pass(model, base, plain.edge_pass(model, source)[1], weights)[0]
        for base, source in rows
    ]
    return torch.stack(by_row)


def assert_matches_a_plain_pass(model, pairs):
    """In the logits and in their gradients, under a random weight for each edge."""
    weights = torch.rand(len(model.edges), generator=torch.Generator().manual_seed(0))
    weights.requires_grad_()
    expected = plain_logits(model, pairs, dict(zip(model.edges, weights, strict=True)))
    with interp.patch_edges(model, pairs, weights):
        logits = model(pairs.base)
    close(logits, expected)
    close(*(torch.autograd.grad(side.square().mean(), weights) for side in (logits, expected)))


def test_the_papers_model_has_56_edges(trained):
    edges = trained.edges
    assert (len(edges), edges[0], edges[-1]) == (56, "embed->L0H0.q", "L1MLP->logits")


@pytest.mark.parametrize("variant", [{}, *VARIANTS.values()], ids=["post", *VARIANTS])
def test_weights_and_their_gradients_match_a_plain_pass(make_model, variant):
    model = make_model(**variant)
    pairs = model.suite.pairs(model.suite.sample(1, 4, task="sort_color"), "color")
    assert_matches_a_plain_pass(model, pairs)


class GatedMLP(MLP):
    """Its gate reads the stream, and does not pass `hook_pre`."""

    def forward(self, x):
        return super().forward(x) * x.sigmoid()

    def plainly(self, x):
        return ((x @ self.W_in + self.b_in).relu() @ self.W_out + self.b_out) * x.sigmoid()


class HooklessMLP(torch.nn.Tanh):
    plainly = staticmethod(torch.tanh)


@pytest.mark.parametrize("norm", ["post", "pre", "none"])
def test_an_mlp_with_its_own_code_gets_its_whole_input_from_its_edges(make_model, norm):
    model = make_model(norm=norm)
    model.blocks[0].mlp.__class__ = GatedMLP
    model.blocks[1].mlp = HooklessMLP()
    pairs = model.suite.pairs(model.suite.sample(1, 4, task="sort_color"), "color")
    assert_matches_a_plain_pass(model, pairs)

    edges = ["embed->L0MLP", "L0MLP->L1MLP"]
    table = interp.patching_effects(model, pairs, edges).query("metric == 'source_log_prob'")
    intact = pairs.log_probs(model(pairs.base))[1]
    for edge, mean in zip(edges, table["mean"], strict=True):
        rise = pairs.log_probs(plain_logits(model, pairs, {edge: 1}))[1] - intact
        assert mean == pytest.approx(rise.item(), abs=1e-4)


def test_a_set_of_edges_in_every_spelling(model, pairs):
    edges = ["L0H0->L1H0.q", "L0MLP->L1H1.k", "embed->L0MLP", "L1H1->logits"]
    expected = plain_logits(model, pairs, dict.fromkeys(edges, 1))
    assert not torch.allclose(expected, model(pairs.base), atol=1e-2)
    is_chosen = [edge in edges for edge in model.edges]
    shuffled = pd.Series(is_chosen, model.edges).sort_index()
    typed = [edge.replace("->", " -> ") for edge in edges]
    names = set()
    for given in (edges, set(edges), typed, is_chosen, torch.tensor(is_chosen), shuffled):
        with interp.patch_edges(model, pairs, given):
            close(model(pairs.base), expected)
            names.add(model.intervention)
    assert len(names) == 1


def test_no_edge_gives_the_base_and_all_give_the_source(model, pairs):
    for edges, batch in (([], pairs.base), (model.edges, pairs.source)):
        with interp.patch_edges(model, pairs, edges):
            logits = model(pairs.base)
        close(logits, model(batch))


def test_padding_heads_have_no_edges(model, pairs):
    uniform = model.with_uniform_heads()
    assert uniform.edges == model.edges
    with interp.patch_edges(uniform, pairs, ["L0H0->L1H2"]):
        logits = uniform(pairs.base)
    close(logits, plain_logits(model, pairs, {f"L0H0->L1H2.{part}": 1 for part in "qkv"}))


def test_each_receivers_stream_is_under_the_other_hooks_and_is_not_recorded(model, pairs):
    shifted = model.copy()
    shifted.blocks[0].ln1.b.data += 1
    expected = plain_logits(shifted, pairs, {"L0H0->L1H0.v": 1})
    site = "blocks.0.hook_resid_mid"
    stream = shifted.run_with_cache(pairs.base)[1][site]
    for other in (
        interp.edit(model, site, lambda x: x + 1),
        model.hooks([(site, lambda x, hook: x + 1)]),
    ):
        with interp.patch_edges(model, pairs, ["L0H0->L1H0.v"]), other:
            logits, cache = model.run_with_cache(pairs.base)
        close(logits, expected)
        close(cache[site], stream)


def test_the_shortcut_for_a_plain_sum_is_not_taken_under_an_edit_or_a_hook(make_model):
    model, site = make_model(norm="none"), "blocks.0.hook_resid_mid"
    pairs = model.suite.pairs(model.suite.sample(2, 4, task="copy"), "color")

    def logits(other):
        with interp.patch_edges(model, pairs, ["L0H0->L1H0.v", "embed->logits"]), other:
            return model(pairs.base)

    unchanged = logits(model.hooks([(site, lambda x, hook: x)]))
    close(logits(nullcontext()), unchanged)
    doubled = logits(interp.edit(model, site, lambda x: 2 * x))
    close(doubled, logits(model.hooks([(site, lambda x, hook: 2 * x)])))
    assert not torch.allclose(doubled, unchanged, atol=1e-2)


def test_gradients_reach_the_models_weights_through_every_receiver(model, pairs):
    weights = list(model.parameters())
    expected = torch.autograd.grad(model(pairs.base).square().mean(), weights)
    with interp.patch_edges(model, pairs, torch.zeros(len(model.edges), requires_grad=True)):
        close(torch.autograd.grad(model(pairs.base).square().mean(), weights), expected)


def test_learned_weights_follow_the_optimizer(model, pairs):
    weights = torch.zeros(len(model.edges), requires_grad=True)
    with interp.patch_edges(model, pairs, weights):
        before = model.intervention
        weights.data += 1
        logits, after = model(pairs.base), model.intervention
    close(logits, model(pairs.source))
    assert before != after


def test_the_written_models_edges_are_the_ones_that_carry_the_task():
    model = interp.constructed_model()
    pairs = model.suite.pairs(model.suite.sample(8, 6), "task")
    effects = interp.patching_effects(model, pairs, "edges").query("metric == 'log_prob_diff'")
    size = effects.groupby("edge")["mean"].mean().abs()
    wiring = {"embed->L0H0.v", "L0H0->L0MLP", "L0MLP->L1H1.q", "L1H1->logits"}
    assert set(size[size > 0.01 * size.max()].index) == wiring


@pytest.mark.parametrize(
    ("method", "tolerance"), [({}, 1e-3), ({"method": "integrated", "steps": 16}, 2e-2)]
)
def test_the_table_of_edges_is_each_edge_patched_alone(model, pairs, method, tolerance):
    edges = ["embed->L0H0.v", "L0MLP->L1H3.k", "L1H0->L1MLP"]
    table = interp.patching_effects(model, pairs, edges, **method)
    means = table.query("metric == 'source_log_prob'").groupby("edge")["mean"].mean()
    intact = pairs.log_probs(model(pairs.base))[1]
    for edge in edges:
        rise = pairs.log_probs(plain_logits(model, pairs, {edge: 1}))[1] - intact
        assert means[edge] == pytest.approx(rise.nanmean().item(), abs=tolerance)


@pytest.mark.parametrize("norm", ["post", "pre"])
def test_a_sweep_that_shares_layers_is_each_patch_alone(make_model, small_chunks, norm):
    model = make_model(heads=(1, 2, 2), norm=norm)
    pairs = model.suite.pairs(model.suite.sample(3, (3, 5), task="sort_color"), "color")
    # Out of order, so that nothing of one patch may be left for the next.
    edges = ["L2H0->logits", "L1MLP->L2H1.q", "embed->L0MLP", "L1H0->L1MLP", "L0H0->L1H1.v"]
    sites, roles = ["L2MLP", "hook_pos_embed", "blocks.1.hook_resid_pre"], ["input", "predicting"]
    with (
        interp.edit(model, "blocks.1.hook_resid_pre", lambda x: 1.5 * x),
        interp.patch(model, pairs, "L0MLP", role="output"),
    ):
        intact = interp.evaluate_pairs(model, pairs)["log_prob_diff"]
        for names, patch in ((edges, interp.patch_edges), (sites, interp.patch)):
            table = interp.patching_effects(model, pairs, names, role=roles)
            lines = table.query("metric == 'log_prob_diff'").itertuples()
            for name, line in zip(names, lines, strict=True):
                with patch(model, pairs, name, role=roles):
                    alone = interp.evaluate_pairs(model, pairs)
                rise = (alone["log_prob_diff"] - intact).mean()
                assert line.mean == pytest.approx(rise, abs=1e-5)
                assert line.intervention == alone["intervention"][0]


def test_edge_attribution_is_the_plain_passs_gradient(model, pairs):
    weights = torch.zeros(len(model.edges), requires_grad=True)
    logits = plain_logits(model, pairs, dict(zip(model.edges, weights, strict=True)))
    base, source = pairs.log_probs(logits)
    (slopes,) = torch.autograd.grad((source - base).nanmean(), weights)
    table = interp.patching_effects(model, pairs, "edges", method="gradient")
    means = table.query("metric == 'log_prob_diff'").groupby("edge")["mean"].mean()
    close(torch.tensor(means[model.edges].to_numpy()).float(), slopes)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (["L1H0->L0MLP"], "no edge 'L1H0->L0MLP'. No path leads"),
        (["L1H0->L1H1.q"], "no edge 'L1H0->L1H1.q'"),
        (["L0H7->logits"], "Unknown sender 'L0H7'"),
        (["L0H0"], "Unknown edge 'L0H0'"),
        (torch.ones(3), r"each of the 56 model.edges, not weights of shape \(3,\)"),
        (["L0H0->logits", 1.0], "names of edges, or a number"),
    ],
)
def test_mistakes_are_named(model, pairs, edges, message):
    with pytest.raises(InputError, match=message):
        interp.patch_edges(model, pairs, edges)
