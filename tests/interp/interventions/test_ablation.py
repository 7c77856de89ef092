import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp import InputError
from interp.interventions.source_runs import SourceRunner
from interp.model.hook_points import is_hooked

Z, MLP = "blocks.1.attn.hook_z", "blocks.0.hook_mlp_out"


def cached(model, batch, name):
    return model.run_with_cache(batch.tokens, names_filter=name)[1][name]


def test_zero_ablation_is_the_papers_zeroed_attention(model, batch):
    def zero(pattern, hook):
        pattern[:, [0, 2]] = 0

    expected = model.run_with_hooks(batch.tokens, fwd_hooks=[("blocks.1.attn.hook_pattern", zero)])
    with interp.ablate(model, ["L1H0", "L1H2"]):
        torch.testing.assert_close(model(batch.tokens), expected)
    assert not torch.allclose(model(batch.tokens), expected)


def test_zero_ablation_of_an_mlp_is_an_mlp_with_no_output(model, batch):
    emptied = model.copy().requires_grad_(False)
    emptied.blocks[0].mlp.W_out.zero_()
    emptied.blocks[0].mlp.b_out.zero_()
    with interp.ablate(model, "L0MLP"):
        torch.testing.assert_close(model(batch), emptied(batch))


@pytest.mark.parametrize("role", ["input", "predicting", ["task", "eos"]])
def test_a_role_limits_the_edit_to_its_positions(model, batch, role):
    expected = cached(model, batch, Z)
    expected[:, :, 3][batch.mask(role)] = 0
    with interp.ablate(model, "L1H3", role=role):
        torch.testing.assert_close(cached(model, batch, Z), expected)


@pytest.mark.parametrize("role", [None, "output"])
def test_the_mean_is_over_the_references_real_tokens(model, batch, small_chunks, role):
    reference = model.suite.sample(3, (2, 12), seed=9)
    alone = [cached(model, reference[i], MLP)[reference[i].mask(role)] for i in range(18)]
    with interp.ablate(model, "L0MLP", "mean", role=role, reference=reference):
        edited = cached(model, batch, MLP)[batch.mask(role)]
        note = interp.evaluate(model, batch)["intervention"][0]
    torch.testing.assert_close(edited, torch.cat(alone).mean(0).expand_as(edited))
    assert "mean ablation of L0MLP" in note
    assert "3 sequences of length 2-12, seed 9" in note


def test_resampling_takes_all_positions_from_one_other_sequence(model):
    batch = model.suite.sample(5, 6)
    clean = cached(model, batch, MLP)
    with interp.ablate(model, "L0MLP", "resample", reference=batch):
        edited = cached(model, batch, MLP)
    distance, donors = torch.cdist(edited.flatten(1).double(), clean.flatten(1).double()).min(1)
    assert distance.max() < 1e-4
    assert (batch.sequence[donors] != batch.sequence).all()
    assert len(set(donors.tolist())) > 10


@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
@pytest.mark.parametrize("mode", ["teacher", "rollout", "free"])
def test_chunks_row_order_and_the_key_value_cache_change_nothing(trained, method, mode):
    batch = trained.suite.sample(3, (4, 7), seed=2)
    with interp.ablate(trained, ["L1H0", "L0MLP"], method, role="output"):
        fast = interp.evaluate(trained, batch, mode)
        with trained.hooks([("hook_embed", lambda embed, hook: None)]):
            whole = interp.evaluate(trained, batch[::-1], mode)[::-1].set_axis(fast.index)
    del fast["intervention"], whole["intervention"]
    pd.testing.assert_frame_equal(fast, whole, atol=1e-3)
    assert fast["item_accuracy"].mean() < 0.99


def test_interventions_nest_and_leave_a_users_hooks_alone(model, batch):
    seen = []
    model.add_hook(Z, lambda z, hook: seen.append(z.abs().amax((0, 1, 3)).gt(0).tolist()))
    with interp.ablate(model, "L1H0"):
        with interp.ablate(model, "L1H2"):
            model(batch)
            assert model.intervention.startswith(
                "zero ablation of L1H0; zero ablation of L1H2; your own hooks"
            )
        model(batch)
    model(batch)
    assert np.array_equal(seen, [[0, 1, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1]])


def test_reset_hooks_does_not_end_an_intervention(model, batch):
    with interp.ablate(model, "L1H0"):
        before = model(batch)
        model.reset_hooks(including_permanent=True)
        assert torch.equal(model(batch), before)
    assert not torch.allclose(model(batch), before, atol=1e-2)


def test_an_error_leaves_nothing_attached(model):
    with pytest.raises(ZeroDivisionError), interp.ablate(model, "L1H0", "mean"):
        raise ZeroDivisionError
    assert not is_hooked(model)
    assert model.intervention == "none"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"components": "blocks.0.attn.hook_pattern"}, "interp.knock_out"),
        ({"components": "L0H1"}, "Unknown site 'L0H1'"),
        ({"components": []}, "at least one"),
        ({"components": "L0H0", "method": "zeros"}, "Did you mean 'zero'"),
        ({"components": "L0H0", "role": "outputs"}, "Did you mean 'output'"),
        ({"components": "L0H0", "reference": interp.Suite().sample(1, 3)}, "takes no reference"),
    ],
)
def test_mistakes_are_named(model, arguments, message):
    with pytest.raises(InputError, match=message):
        interp.ablate(model, **arguments)


def test_resampling_runs_only_the_donors_that_it_needs(model, monkeypatch):
    batch, reference = model.suite.sample(1, 6), model.suite.sample(200, 6, seed=1)
    candidates, rows_run, capture = cached(model, reference, MLP), [], SourceRunner.capture

    def counting(runner, tokens, *arguments):
        rows_run.append(len(tokens))
        return capture(runner, tokens, *arguments)

    monkeypatch.setattr(SourceRunner, "capture", counting)
    with interp.ablate(model, "L0MLP", "resample", reference=reference):
        with torch.inference_mode():
            model(batch[:2])
        edited = cached(model, batch, MLP)
    assert 0 < sum(rows_run) <= len(batch)
    distances = torch.cdist(edited.flatten(1).double(), candidates.flatten(1).double())
    assert distances.min(1).values.max() < 1e-4


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_scores_under_two_references_are_not_pooled(model, method):
    batch = model.suite.sample(4, 5)
    pairs = model.suite.pairs(batch, "shape")
    halves = model.suite.sample(8, 5, seed=1).split(0.5)
    tables = []
    for reference in (pairs.base, pairs.source, *halves, batch[:]):
        with interp.ablate(model, "L0MLP", method, reference=reference):
            tables.append(interp.evaluate(model, batch))
    # The last reference is the first again.
    assert len(interp.summarize(pd.concat(tables), metrics="item_accuracy")) == 4
