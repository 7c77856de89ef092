"""`where=` and `units=`, against plain hooks."""

from functools import partial

import pandas as pd
import pytest
import torch
from torch import nn
from transformer_lens.hook_points import HookPoint

import interp
from interp import InputError

close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
NEURONS, Z = "blocks.0.mlp.hook_post", "blocks.1.attn.hook_z"


def is_red_input(token):
    return token.has_role("input") & (token["color"] == 0)


def red_inputs(batch):
    lines = batch.meta.query("role == 'input' and color == 0")
    mask = torch.zeros_like(batch.tokens, dtype=torch.bool)
    mask[lines["row"].tolist(), lines["pos"].tolist()] = True
    return mask


INTERVENTIONS = {
    "ablate": lambda m, p, **chosen: interp.ablate(m, "L0MLP", **chosen),
    "resample": lambda m, p, **chosen: interp.ablate(m, "L0MLP", "resample", **chosen),
    "edit": lambda m, p, **chosen: interp.edit(m, "L0MLP", torch.neg, **chosen),
    "patch": lambda m, p, **chosen: interp.patch(m, p, "L0MLP", **chosen),
    "edges": lambda m, p, **chosen: interp.patch_edges(m, p, ["embed->L1H1"], **chosen),
    "path": lambda m, p, **chosen: interp.patch_path(m, p, "embed", "L1H1", **chosen),
    "project": lambda m, p, **chosen: interp.project_out(m, "L0MLP", torch.eye(24)[0], **chosen),
    "knock_out": lambda m, p, **chosen: interp.knock_out(m, "L0H0", "self", **chosen),
    "keep_only": lambda m, p, **chosen: interp.keep_only(m, "L0H0", "self", **chosen),
}


@pytest.mark.parametrize("name", INTERVENTIONS)
def test_a_test_and_booleans_choose_what_a_role_does(model, batch, name):
    intervention = partial(INTERVENTIONS[name], model, model.suite.pairs(batch, "color"))
    with intervention(role="output"):
        expected = model(batch)
    assert not torch.allclose(expected, model(batch), atol=1e-3)
    for where in (lambda token: token["role"] == "output", batch.mask("output")):
        with intervention(where=where):
            close(model(batch), expected)


@pytest.mark.parametrize("mode", ["teacher", "rollout", "free"])
def test_every_mode_and_chunk_matches_a_plain_hook(trained, small_chunks, mode):
    batch = trained.suite.sample(3, (3, 8), seed=2)
    mask = red_inputs(batch)

    def silence(value, hook):
        value[mask] = 0

    with trained.hooks([("blocks.0.hook_mlp_out", silence)]):
        expected = interp.evaluate(trained, batch, mode).drop(columns="intervention")
    assert not expected.equals(interp.evaluate(trained, batch, mode).drop(columns="intervention"))
    for where in (is_red_input, mask, mask.numpy()):
        with interp.ablate(trained, "L0MLP", where=where):
            scores = interp.evaluate(trained, batch, mode).drop(columns="intervention")
            generated = trained.generate(batch)
        pd.testing.assert_frame_equal(scores, expected, atol=1e-3)
    with trained.hooks([("blocks.0.hook_mlp_out", silence)]):
        assert torch.equal(trained.generate(batch, padded=True), generated)


def test_a_mean_is_over_the_references_tokens_that_pass_the_test(model, batch):
    reference = model.suite.sample(6, 8, seed=5)
    mean = model.run_with_cache(reference)[1][NEURONS][red_inputs(reference)].mean(0)
    with interp.ablate(model, NEURONS, "mean", where=is_red_input, reference=reference):
        neurons = model.run_with_cache(batch)[1][NEURONS][red_inputs(batch)]
    close(neurons, mean.expand_as(neurons))


def test_tests_have_names_of_their_own_and_are_marked_if_they_read_the_answer(model):
    def name(test):
        with interp.ablate(model, "L0H0", where=test):
            return model.intervention

    names = [name(lambda token, step=step: token["step"] == step) for step in (40, 41, 41)]
    assert names[0] != names[1] == names[2]
    assert "true answer" not in name(is_red_input)
    assert "uses the true answer" in name(lambda token: token["rank"] == 0)


def test_booleans_for_another_batch_are_refused(model, batch):
    with interp.ablate(model, "L0H0", where=batch.mask("input")):
        for run in (partial(interp.evaluate, model), model.generate, model):
            with pytest.raises(InputError, match="booleans of shape"):
                run(batch[1:])


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"where": "step == 3"}, "takes a test"),
        ({"where": torch.ones(4, 9)}, "float32"),
        ({"where": lambda token: token["step"]}, "must return a boolean"),
        ({"where": lambda token: token["colour"] == 0}, "Did you mean 'color'"),
        ({"units": [3, 8]}, "has no unit 8"),
        ({"units": [-1]}, "has no unit -1"),
        ({"units": [True, False]}, "numbers of coordinates"),
        ({"units": []}, "numbers of coordinates"),
    ],
)
def test_mistakes_are_named(model, chosen, message):
    with pytest.raises(InputError, match=message):
        interp.ablate(model, NEURONS, **chosen)


@pytest.mark.parametrize(
    ("site", "hook", "units", "index"),
    [
        (NEURONS, NEURONS, [5, 1], (..., [1, 5])),
        ("L1H2", Z, torch.tensor([0, 4]), (..., 2, [0, 4])),
        (Z, Z, range(7, 9), (..., 1, [1, 2])),  # as collect numbers them
    ],
)
def test_units_match_a_plain_hook(model, batch, site, hook, units, index):
    pairs = model.suite.pairs(batch, "task")
    source = model.run_with_cache(pairs.source)[1][hook]
    for intervention, change in (
        (interp.ablate(model, site, units=units), lambda x: 0),
        (interp.edit(model, site, lambda x: x.flip(-1), units=units), lambda x: x.flip(-1)),
        (interp.patch(model, pairs, site, units=units), lambda x: source[index]),
    ):

        def plain_hook(value, hook, change=change):
            value[index] = change(value[index])

        expected = model.run_with_hooks(batch, fwd_hooks=[(hook, plain_hook)])
        with intervention:
            close(model(batch)[batch.mask()], expected[batch.mask()])


class Planted(nn.Module):
    """An identity with latents, of which only number 2 is read."""

    def __init__(self):
        super().__init__()
        self.hook_latents = HookPoint()

    def forward(self, x):
        latents = self.hook_latents(x[..., :4].clone())
        return torch.cat([x[..., :2], latents[..., 2:3], x[..., 3:]], dim=-1)


def test_the_latents_of_a_spliced_module_are_ranked(model, batch):
    model.blocks[0].mlp = nn.Sequential(model.blocks[0].mlp, Planted())
    site, pairs = "blocks.0.mlp.1.hook_latents", model.suite.pairs(batch, "task")
    for table in (
        interp.ablation_effects(model, batch, site, by_unit=True),
        interp.ablation_effects(model, batch, site, by_unit=True, method="mean"),
        interp.patching_effects(model, pairs, site, by_unit=True),
        interp.patching_effects(model, pairs, site, by_unit=True, method="gradient"),
    ):
        largest = table["mean"].abs().groupby(table["unit"]).max()
        assert (largest > 1e-5).to_dict() == {0: False, 1: False, 2: True, 3: False}


def test_a_module_that_a_hook_calls_is_ablated_rightly_or_refused(model, batch):
    inside, model.planted = model.copy(), Planted()
    inside.blocks[0].mlp = nn.Sequential(inside.blocks[0].mlp, Planted())
    site, pairs = "planted.hook_latents", model.suite.pairs(batch, "task")
    with interp.ablate(inside, "blocks.0.mlp.1.hook_latents", role="input"):
        expected = inside(batch)
    with model.hooks([("blocks.0.hook_mlp_out", lambda x, hook: model.planted(x))]):
        with interp.ablate(model, site, role="input"):
            close(model(batch), expected)
        for intervene in (
            lambda: interp.ablate(model, site, units=[2]),
            lambda: interp.ablate(model, site, "mean"),
            lambda: interp.patch(model, pairs, site),
        ):
            with pytest.raises(InputError, match="a part of the model"), intervene():
                interp.evaluate(model, batch)


@pytest.mark.parametrize("edit_first", [True, False])
def test_a_module_that_an_edit_calls_takes_no_intervention(model, batch, edit_first):
    model.planted, site = Planted(), "planted.hook_latents"
    for intervene in (
        lambda: interp.ablate(model, site, role="input"),
        lambda: interp.ablate(model, site, "mean"),
        lambda: interp.patch(model, model.suite.pairs(batch, "task"), site),
    ):
        both = [lambda: interp.edit(model, "L0MLP", model.planted), intervene]
        outer, inner = both if edit_first else both[::-1]
        with pytest.raises(InputError, match="a part of the model"), outer(), inner():
            interp.evaluate(model, batch)


def test_the_gradients_of_units_sum_to_that_of_their_site(model, batch):
    pairs = model.suite.pairs(batch, "task")
    whole, by_unit = (
        interp.patching_effects(model, pairs, "L1H1", method="gradient", by_unit=by_unit)
        .groupby(["task", "metric"])["mean"]
        .sum()
        for by_unit in (False, True)
    )
    pd.testing.assert_series_equal(whole, by_unit, atol=1e-4)


ANALYSES = {
    "collect": lambda m, b, **chosen: pd.DataFrame(interp.collect(m, b, "L1H0", **chosen).values),
    "score_heads": lambda m, b, **chosen: interp.score_heads(m, b, "eos", **chosen),
    "attention_to": lambda m, b, **chosen: interp.attention_to(m, b, "eos", **chosen),
    "attention_tables": interp.attention_tables,
    "group_similarity": interp.group_similarity,
}


@pytest.mark.parametrize("name", ANALYSES)
def test_analyses_choose_by_where_as_by_role(model, small_chunks, name):
    batch = model.suite.sample(8, (3, 6), task=["copy", "sort_color"])
    expected = ANALYSES[name](model, batch, role="output")
    for where in (lambda token: token["role"] == "output", batch.mask("output")):
        table = ANALYSES[name](model, batch, role=None, where=where)
        pd.testing.assert_frame_equal(table, expected)
    with pytest.raises(InputError, match="booleans of shape"):
        ANALYSES[name](model, batch[1:], where=batch.mask("output"))
