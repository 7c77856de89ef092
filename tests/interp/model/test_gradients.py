"""Gradients through interventions and hooks, against finite differences in float64."""

from contextlib import ExitStack

import pytest
import torch
from torch.testing import assert_close

import interp
from interp import InputError

SITE = "blocks.0.hook_resid_post"


@pytest.fixture
def model(make_model):
    return make_model().double()


@pytest.fixture
def pairs(model):
    return model.suite.pairs(model.suite.sample(1, 3, task=["copy", "reverse"]), "color")


def assert_right_gradient(loss_at, start):
    assert loss_at(start + 0.1 * start.flip(0)) != loss_at(start)
    point, direction = start.clone().requires_grad_(), start.cos()
    (gradient,) = torch.autograd.grad(loss_at(point), point)
    slope = (loss_at(start + 1e-6 * direction) - loss_at(start - 1e-6 * direction)) / 2e-6
    assert_close((gradient * direction).sum(), slope, atol=1e-7, rtol=1e-4)


def halve_in_place(activation, hook):
    activation[:, 0] *= 0.5


def passes_it_on(gradient, hook):
    return gradient * 1


def test_any_point_takes_an_edit_a_hook_in_place_and_a_backward_hook_at_once(model, pairs):
    model.set_use_attn_result(True)
    model.set_use_split_qkv_input(True)
    for name in model.select_hooks(lambda name: name.startswith("blocks.1")):
        is_map = name.endswith(("pattern", "scores"))

        def loss_at(vector, name=name, is_map=is_map):
            with ExitStack() as stack:
                if not is_map:
                    stack.enter_context(interp.edit(model, name, torch.sigmoid))
                forward = [(SITE, lambda x, hook: x + vector), (name, halve_in_place)]
                stack.enter_context(model.hooks(forward, [(name, passes_it_on)]))
                return model(pairs.base, "loss")

        assert_right_gradient(loss_at, torch.linspace(-1, 2, 24).double())


@pytest.mark.parametrize(
    "intervene",
    [
        lambda model, pairs: interp.ablate(model, "L1H1"),
        lambda model, pairs: interp.knock_out(model, "L1H1", "next_item"),
        lambda model, pairs: interp.patch(model, pairs, "L1H1"),
        lambda model, pairs: interp.patch_path(model, pairs, "embed", "L1H1"),
    ],
)
def test_gradients_reach_an_edit_through_other_interventions(model, pairs, intervene):
    def loss_at(vector):
        with (
            interp.edit(model, "hook_embed", lambda x: x + vector),
            intervene(model, pairs),
            model.hooks(bwd_hooks=[(lambda name: True, passes_it_on)]),
        ):
            return model(pairs.base, "loss")

    assert_right_gradient(loss_at, torch.linspace(-1, 2, 24).double())


@pytest.mark.parametrize("shape", [(24,), (24, 3)])
@pytest.mark.parametrize("patches", [True, False])
def test_gradients_reach_a_subspace(model, pairs, shape, patches):
    def loss_at(free):
        subspace = free if free.ndim == 1 else torch.linalg.qr(free).Q
        with (
            interp.patch(model, pairs, SITE, subspace=subspace)
            if patches
            else interp.project_out(model, SITE, subspace, centre=free.flatten()[:24])
        ):
            return model(pairs.base, "loss")

    rng = torch.Generator().manual_seed(0)
    assert_right_gradient(loss_at, torch.randn(shape, generator=rng, dtype=torch.float64))


def test_a_learned_subspace_is_read_at_every_pass(model, pairs):
    basis = torch.eye(24)[:, :2].clone().requires_grad_()
    with interp.project_out(model, SITE, torch.eye(24)[:, 2:4]):
        expected = model(pairs.base)
    with interp.project_out(model, SITE, basis):
        basis.data.copy_(torch.eye(24)[:, 2:4])
        assert_close(model(pairs.base), expected)
        basis.data.mul_(2)
        with pytest.raises(InputError, match="orthonormal"):
            model(pairs.base)


def test_a_backward_hook_that_works_in_place_cuts_only_its_own_branch(model, pairs):
    def gradient(**hooks):
        with model.hooks(**hooks):
            return torch.autograd.grad(model(pairs.base, "loss"), model.embed.W_item)

    name = "blocks.1.hook_mlp_out"
    cut = gradient(bwd_hooks=[(name, lambda gradient, hook: gradient.zero_())])
    assert_close(cut, gradient(fwd_hooks=[(name, lambda out, hook: out.detach())]))


def test_a_query_with_no_key_left_attends_to_nothing(model, pairs):
    def hide_first_key(scores, hook):
        scores[..., 0] = -torch.inf

    with model.hooks([("blocks.0.attn.hook_attn_scores", hide_first_key)]):
        loss, cache = model.run_with_cache(pairs.base, "loss")
    totals = cache["pattern", 0].sum(-1)
    assert (totals[..., 0] == 0).all()
    assert_close(totals[..., 1:], torch.ones_like(totals[..., 1:]))
    assert torch.autograd.grad(loss, model.embed.W_item)[0].isfinite().all()
