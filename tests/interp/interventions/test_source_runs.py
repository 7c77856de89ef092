"""A patch's source and an ablation's reference run under all that is done to the base."""

from contextlib import ExitStack

import pytest
import torch

import interp
from interp import InputError

Z, MLP = "blocks.1.attn.hook_z", "blocks.1.hook_mlp_out"
EARLY = "blocks.0.hook_attn_out"


@pytest.fixture
def pairs(model):
    return model.suite.pairs(model.suite.sample(3, 5), "color")


def doubled(model):
    """By the weights, so that no intervention is involved."""
    copy = model.copy()
    copy.blocks[0].attn.W_V.data *= 2
    return copy


def doubling(model, how):
    def in_place(activation, hook):
        activation *= 2

    return {
        "edit": lambda: interp.edit(model, EARLY, lambda activation: 2 * activation),
        "hook": lambda: model.hooks([(EARLY, lambda activation, hook: 2 * activation)]),
        "in place": lambda: model.hooks([(EARLY, in_place)]),
        "torch": lambda: model.blocks[0].attn.register_forward_hook(lambda _, __, out: 2 * out),
    }[how]()


BORROWERS = {
    "patch": lambda model, pairs: interp.patch(model, pairs, "L1H1"),
    "path": lambda model, pairs: interp.patch_path(model, pairs, "L0MLP", "L1H1.v"),
    "mean": lambda model, pairs: interp.ablate(model, "L1H1", "mean", reference=pairs.source),
    "resample": lambda model, pairs: interp.ablate(model, "L1H1", "resample"),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("how", ["edit", "hook", "in place", "torch"])
@pytest.mark.parametrize("borrower", BORROWERS)
def test_a_change_acts_as_the_same_change_to_the_weights(model, pairs, borrower, how, is_inside):
    changed = doubled(model)
    with BORROWERS[borrower](changed, pairs):
        expected = changed(pairs.base)
    both = [lambda: doubling(model, how), lambda: BORROWERS[borrower](model, pairs)]
    with ExitStack() as stack:
        for enter in both if is_inside else both[::-1]:
            stack.enter_context(enter())
        torch.testing.assert_close(model(pairs.base), expected, atol=1e-4, rtol=1e-4)


def test_the_source_follows_an_edit_that_comes_and_goes(model, pairs):
    with interp.patch(model, pairs, "blocks.1.hook_resid_post"):
        for _ in range(2):
            with doubling(model, "edit"):
                inside = model(pairs.base)
            outside = model(pairs.base)
    torch.testing.assert_close(inside, doubled(model)(pairs.source), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(outside, model(pairs.source), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("borrower", BORROWERS)
def test_the_source_follows_weights_that_are_edited_meanwhile(model, pairs, borrower):
    changed = doubled(model)
    with BORROWERS[borrower](changed, pairs), BORROWERS[borrower](model, pairs):
        model(pairs.base)
        model.blocks[0].attn.W_V.data *= 2
        torch.testing.assert_close(model(pairs.base), changed(pairs.base))


def test_a_patch_is_scored_only_against_its_own_source(model, pairs):
    other = model.suite.pairs(pairs.base, "color", seed=1)
    with interp.patch(model, pairs, "L1H1"):
        assert len(interp.patching_effects(model, other, "L1H0"))
        with pytest.raises(InputError, match="another source"):
            interp.evaluate_pairs(model, other)


def test_a_hook_that_only_records_sees_only_the_base(model, pairs):
    seen, expected = [], model.run_with_cache(pairs.base)[1][EARLY]
    recorder = [(EARLY, lambda activation, hook: seen.append(activation.clone()))]
    with model.hooks(recorder), interp.patch(model, pairs, "L1H1"):
        model(pairs.base)
    torch.testing.assert_close(seen, [expected])


def test_a_later_mean_is_taken_under_an_earlier_one(model, pairs):
    def mean_of(name, hooks):
        with model.hooks(hooks):
            mean = model.run_with_cache(pairs.source)[1][name].mean((0, 1))
        return name, lambda activation, hook: mean.expand_as(activation)

    early = mean_of("blocks.0.hook_mlp_out", [])
    expected = model.run_with_hooks(pairs.base, fwd_hooks=[early, mean_of(MLP, [early])])
    for order in (["L0MLP", "L1MLP"], ["L1MLP", "L0MLP"]):
        with ExitStack() as stack:
            for name in order:
                stack.enter_context(interp.ablate(model, name, "mean", reference=pairs.source))
            torch.testing.assert_close(model(pairs.base), expected, atol=1e-4, rtol=1e-4)


def test_a_hook_that_cannot_run_on_the_reference_is_refused(model, pairs):
    for_the_base = torch.ones(*pairs.base.tokens.shape, 1)
    hook = [(EARLY, lambda activation, hook: activation + for_the_base)]
    ablation = interp.ablate(model, "L1H1", "mean")
    with model.hooks(hook), ablation, pytest.raises(InputError, match="run under your hooks"):
        model(pairs.base)
