import pytest
import torch
from torch.testing import assert_close

import interp
from interp import InputError

SITE, Z = "blocks.0.hook_resid_post", "blocks.1.attn.hook_z"


@pytest.mark.parametrize("role", [None, "output", ["task", "eos"]])
@pytest.mark.parametrize(("site", "hook", "head"), [(SITE, SITE, ...), (Z, Z, ...), ("L1H2", Z, 2)])
def test_an_edit_is_the_hook_that_does_the_same(model, batch, role, site, hook, head):
    def function(x):
        return x.mul_(3).tanh_().add_(torch.linspace(0, 1, x.shape[-1]))

    def by_hand(activation, hook):
        part = activation[:, :, head]
        part[batch.mask(role)] = function(part[batch.mask(role)])

    with torch.no_grad():
        expected = model.run_with_hooks(batch.tokens, fwd_hooks=[(hook, by_hand)])
        with interp.edit(model, site, function, role=role):
            assert_close(model(batch)[batch.mask()], expected[batch.mask()])
        assert not torch.allclose(model(batch), expected, atol=1e-2)


def test_a_module_that_is_spliced_in_can_be_trained(trained):
    frozen, batch = trained.copy().requires_grad_(False), trained.suite.sample(2, 5)
    steering = torch.full([192], 0.0)
    steering[::2] = 3.0
    optimizer = torch.optim.Adam([steering.requires_grad_()], 0.3)
    with interp.edit(frozen, SITE, lambda x: x + steering, role="output"):
        before, first_name = frozen(batch, "loss").item(), frozen.intervention
        for _ in range(15):
            optimizer.zero_grad()
            frozen(batch, "loss").backward()
            optimizer.step()
        assert frozen(batch, "loss") < before / 5
        assert frozen.intervention != first_name


def test_edits_share_a_name_only_if_they_do_the_same(model):
    names = []
    for size in (1.0, 2.0, 1.0):
        with interp.edit(model, SITE, lambda x, size=size: x + size):
            names.append(model.intervention)
    assert names[0] == names[2] != names[1]


@pytest.mark.parametrize(
    ("site", "function", "message"),
    [
        (SITE, lambda x: x - x.mean(0), "each token alike"),
        (SITE, lambda x: x.cumsum(0), "each token alike"),
        (SITE, lambda x: torch.cat([x[:-1], 0 * x[-1:]]), "each token alike"),
        (SITE, lambda x: x[..., :3], "must return a tensor of that shape"),
        (SITE, lambda x: None, "returned NoneType"),
        (SITE, torch.ones(24), "Pass a function"),
        ("blocks.0.attn.hook_pattern", torch.relu, "no fixed width"),
        (["L1H0", Z], torch.relu, "part of"),
    ],
)
def test_mistakes_are_named(model, site, function, message):
    with pytest.raises(InputError, match=message):
        interp.edit(model, site, function)
