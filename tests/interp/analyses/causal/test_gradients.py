"""Gradient estimates of patching, against finite differences and against the exact effects."""

from contextlib import nullcontext

import changed
import numpy as np
import pandas as pd
import pytest
import torch
from variants import MIXTURES, VARIANTS

import interp
from interp import InputError

LOG_PROBS = ["base_log_prob", "source_log_prob", "log_prob_diff"]
ARCHITECTURES = {"post-norm": {}} | {name: VARIANTS[name] for name in MIXTURES}
variants = pytest.mark.parametrize("variant", ARCHITECTURES.values(), ids=ARCHITECTURES)


def pairs_for(model, change="task"):
    batch = model.suite.sample(3, (3, 6), task=model.suite.task_names[-1], seed=2)
    return model.suite.pairs(batch, change)


def rises(model, pairs, *sites, **options):
    effects = interp.patching_effects(model, pairs, *sites, at="every", **options)
    return effects.pivot(index="component", columns="metric", values="mean")[LOG_PROBS]


def scores(model, pairs):
    return interp.evaluate_pairs(model, pairs, at="every")[LOG_PROBS].mean().to_numpy()


def slope(score_at, at=0.0, step=3e-3):
    return (score_at(at + step) - score_at(at - step)) / (2 * step)


@variants
@pytest.mark.parametrize(
    ("site", "hook", "head"),
    [
        ("L0H0", "blocks.0.attn.hook_z", 0),
        ("L1H0.k", "blocks.1.attn.hook_k", 0),
        ("blocks.0.hook_resid_post", "blocks.0.hook_resid_post", slice(None)),
    ],
)
def test_a_nodes_gradient_is_the_finite_difference(make_model, variant, site, hook, head):
    model = make_model(**variant).double()
    pairs = pairs_for(model)
    source, mask = model.run_with_cache(pairs.source)[1][hook], pairs.base.mask("output")

    def score_at(amount):
        def move(activation, hook):
            activation[:, :, head][mask] += amount * (source - activation)[:, :, head][mask]

        with model.hooks([(hook, move)]):
            return scores(model, pairs)

    # Beside other sites, which must make no difference.
    estimates = rises(model, pairs, ["L0H0", "L1H0", site], role="output", method="gradient")
    assert estimates.loc[site].to_numpy() == pytest.approx(slope(score_at), rel=0.01, abs=1e-3)
    assert estimates.loc[site].abs().max() > 5e-3


def test_a_paths_gradient_passes_through_the_norms(model):
    model, pairs = model.double(), pairs_for(model)
    base, source = (model.run_with_cache(batch)[1] for batch in (pairs.base, pairs.source))
    first, split = model.blocks[0], model.copy()
    split.set_use_split_qkv_input(True)

    def slope_if_received(received):
        def score_at(amount):
            def receive(queries, hook):
                queries[:, :, 1] = received(amount * (source["attn_out", 0] - base["attn_out", 0]))

            with split.hooks([("blocks.1.hook_q_input", receive)]):
                return scores(split, pairs)

        return slope(score_at)

    def through_the_norms(change):
        middle = first.ln1(base["resid_pre", 0] + base["attn_out", 0] + change)
        return first.ln2(middle + base["mlp_out", 0])

    estimate = rises(model, pairs, to="L1H1.q", method="gradient").loc["L0H0"].to_numpy()
    assert estimate == pytest.approx(slope_if_received(through_the_norms), rel=0.01, abs=2e-4)
    as_a_plain_sum = slope_if_received(lambda change: base["resid_pre", 1] + change)
    assert estimate != pytest.approx(as_a_plain_sum, rel=0.1)


@pytest.mark.parametrize(
    ("architecture", "to"),
    [
        ("post-norm", None),
        ("post-norm", ["L1H0.q", "L1H3", "L1MLP"]),
        ("pre rope", "L2H1"),
        ("pre fourier", "logits"),
    ],
)
def test_the_integral_tends_to_the_exact_effect(make_model, architecture, to):
    model = make_model(**ARCHITECTURES[architecture])
    pairs = pairs_for(model)
    exact = rises(model, pairs, "L0H0", to=to)
    errors = [
        (rises(model, pairs, "L0H0", to=to, **options) - exact).abs().max(axis=None)
        for options in [{"method": "gradient"}]
        + [{"method": "integrated", "steps": steps} for steps in (1, 16)]
    ]
    assert errors[2] < min(errors[:2]) / 4
    assert errors[2] < 0.01 * exact.abs().max(axis=None)


@pytest.mark.parametrize(
    "condition",
    [
        lambda model, pairs: interp.ablate(model, ["L1H0", "L0H0"], "mean", role="output"),
        lambda model, pairs: interp.patch_path(model, pairs, "L0MLP", "L1H1"),
        lambda model, pairs: nullcontext(changed.wrapped_mlp(model)),
    ],
)
def test_it_does_so_under_other_conditions(make_model, other_suite, condition):
    model = make_model(other_suite)
    pairs, sites = pairs_for(model), ["L0H0", "blocks.1.attn.hook_attn_scores"]
    with condition(model, pairs):
        exact = rises(model, pairs, sites)
        estimate = rises(model, pairs, sites, method="integrated", steps=24)
    pd.testing.assert_frame_equal(estimate, exact, atol=0.05 * exact.abs().max(axis=None))
    assert exact.abs().max(axis=None) > 1e-2


def test_chunks_change_nothing(model, request):
    pairs = pairs_for(model)
    whole = rises(model, pairs, to="L1H1", method="gradient")
    request.getfixturevalue("small_chunks")
    pd.testing.assert_frame_equal(rises(model, pairs, to="L1H1", method="gradient"), whole)


def test_along_the_input_is_the_mean_slope_between_the_two_embeddings(model):
    model, pairs = model.double(), pairs_for(model)
    base, source = (model.run_with_cache(batch)[1] for batch in (pairs.base, pairs.source))

    def moving(name, amount):
        return name, lambda activation, hook: activation + amount * (source[name] - base[name])

    def slope_at(share):
        def score_at(amount):
            moves = [moving("blocks.0.hook_resid_pre", share), moving(mlp, amount)]
            with model.hooks(moves):
                return scores(model, pairs)

        return slope(score_at)

    mlp = "blocks.0.hook_mlp_out"
    estimate = rises(model, pairs, method="integrated", along="input", steps=2).loc["L0MLP"]
    expected = (slope_at(0.25) + slope_at(0.75)) / 2
    assert estimate.to_numpy() == pytest.approx(expected, rel=0.01, abs=1e-3)


@pytest.mark.parametrize(
    "options", [{"method": "gradient"}, {"method": "integrated", "along": "input", "steps": 2}]
)
def test_a_senders_paths_to_everything_add_up_to_its_node(model, options):
    pairs, everything = pairs_for(model), [*model.all_head_labels(), "L0MLP", "L1MLP", "logits"]
    paths = rises(model, pairs, ["embed", "L0H0"], to=everything, **options)
    nodes = rises(model, pairs, ["blocks.0.hook_resid_pre", "L0H0"], **options)
    assert paths.to_numpy() == pytest.approx(nodes.to_numpy(), abs=1e-4)
    assert nodes.abs().max(axis=1).min() > 1e-2


def test_an_estimate_never_passes_for_an_exact_effect(model):
    pairs = pairs_for(model)
    methods = ["exact", "gradient", "integrated"]
    tables = [interp.patching_effects(model, pairs, "L0H0", method=name) for name in methods]
    assert [table["method"][0] for table in tables] == methods
    assert [table["effect"][0] for table in tables] == ["rise", *["estimated rise"] * 2]
    assert len({table["intervention"][0] for table in tables}) == 3
    assert tables[1]["metric"].tolist() == LOG_PROBS
    assert tables[1]["baseline"].tolist() == tables[0]["baseline"].tolist()[2:]


def test_rows_whose_answers_agree_are_left_out(model):
    pairs = model.suite.pairs(model.suite.sample(6, (1, 3), task="copy"), "task", to="reverse")
    effects = interp.patching_effects(model, pairs, "L0H0", method="gradient")
    assert set(effects["sequences"]) == {np.count_nonzero(pairs.base.lengths > 1)} != {6}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_needs_no_grad_mode_and_leaves_no_gradients(model, mode):
    pairs = pairs_for(model)
    expected = rises(model, pairs, to="logits", method="gradient")
    assert all(weight.grad is None for weight in model.parameters())
    with mode():
        estimate = rises(model.requires_grad_(False), pairs, to="logits", method="gradient")
    pd.testing.assert_frame_equal(estimate, expected)


def test_mistakes_are_named(model):
    pairs = pairs_for(model)
    for options, message in [
        ({"method": "gradients"}, "Did you mean 'gradient'"),
        ({"steps": 4}, "takes no steps"),
        ({"method": "integrated", "steps": 0}, "at least 1"),
        ({"method": "integrated", "along": "inputs"}, "Did you mean 'input'"),
    ]:
        with pytest.raises(InputError, match=message):
            interp.patching_effects(model, pairs, **options)
    model.add_hook("blocks.1.hook_resid_pre", lambda stream, hook: stream.detach())
    with pytest.raises(InputError, match="No finite gradient reaches L0H0"):
        interp.patching_effects(model, pairs, method="gradient")
