"""Whatever `model(tokens)` computes is what is scored, trained, copied and saved."""

import types

import changed
import pandas as pd
import plain
import pytest
import torch
from small_runs import tiny, train
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from transformer_lens.hook_points import HookPoint

import interp
from interp import InputError
from interp.model import layers
from interp.model.running.routes import Route, choose_route
from training.learner import training_loss


@pytest.fixture
def batch(model):
    return model.suite.sample(2, (3, 7), seed=3, task=["copy", "sort_shape"], even_lengths=True)


@pytest.fixture(params=changed.CHANGES, ids=lambda change: change.__name__)
def changed_model(request, model, batch):
    before = model(batch)
    request.param(model)
    assert not torch.allclose(model(batch), before, atol=1e-2)
    return model


def assert_scored_as_forward(model, batch):
    rows = [plain.real(row) for row in batch.tokens]
    for mode in ("teacher", "rollout"):
        expected = pd.DataFrame([plain.scores(model, row, mode) for row in rows])
        scores = interp.evaluate(model, batch, mode)[expected.columns]
        pd.testing.assert_frame_equal(scores, expected, check_names=False)
    for generated, row in zip(model.generate(batch), rows, strict=True):
        assert plain.real(generated) == row[: len(row) // 2] + plain.decode(model, row, "free")[0]


def test_it_is_scored_and_decoded_as_it_is(changed_model, batch, small_chunks):
    assert_scored_as_forward(changed_model, batch)


def test_a_patch_to_a_class_is_honoured(model, batch, monkeypatch):
    changed.patch_the_class(monkeypatch)
    assert_scored_as_forward(model, batch)


def test_a_patch_that_no_module_shows_is_caught_by_comparison(model, batch, monkeypatch):
    monkeypatch.setattr(layers, "_softmax_or_zeros", torch.sigmoid)
    assert model.changes() == []
    assert choose_route(model, "score") == Route(chunked=True, drafted=True)
    assert_scored_as_forward(model, batch)


def test_a_change_that_reads_later_positions_decodes_as_a_plain_loop(model, batch):
    def centred(mlp, x):
        return 3 * (x - x.mean(1, keepdim=True))

    model.blocks[0].mlp.forward = types.MethodType(centred, model.blocks[0].mlp)
    for generated, row in zip(model.generate(batch), map(plain.real, batch.tokens), strict=True):
        assert plain.real(generated)[len(row) // 2 :] == plain.decode(model, row, "free")[0]


def test_a_hook_on_the_whole_model_is_honoured(model, batch):
    model.register_forward_hook(lambda module, inputs, logits: -logits)
    assert_scored_as_forward(model, batch)


def test_its_loss_and_gradients_are_those_of_forward(changed_model, batch):
    weights = list(changed_model.parameters())
    truth = changed_model.loss_fn(changed_model(batch.tokens), batch.tokens)
    loss = training_loss(changed_model, batch)
    assert_close(loss, truth)
    gradients = [torch.autograd.grad(each, weights, allow_unused=True) for each in (loss, truth)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_collect_reads_what_forward_computes(changed_model, batch, small_chunks):
    site, seen = "blocks.0.hook_resid_post", []
    with changed_model.hooks([(site, lambda resid, hook: seen.append(resid.detach()))]):
        changed_model(batch)
    acts = interp.collect(changed_model, batch, site)
    assert_close(torch.from_numpy(acts.values), seen[0][batch.mask()], atol=1e-4, rtol=1e-4)


def test_a_copy_is_the_same_function_with_its_own_weights_and_no_hooks(changed_model, batch):
    expected = changed_model(batch)
    changed_model.blocks[0].ln2.requires_grad_(False)
    changed_model.add_hook("hook_embed", lambda embed, hook: 0 * embed)
    with interp.ablate(changed_model, "L0H0"):
        copied = changed_model.copy()
    for weight in changed_model.parameters():
        weight.data.zero_()
    assert torch.equal(copied(batch), expected)
    assert (copied.intervention, copied.blocks[0].ln2.w.requires_grad) == ("none", False)


def test_save_refuses_it_and_writes_nothing(changed_model, tmp_path):
    with pytest.raises(InputError, match="could not rebuild"):
        interp.save(changed_model, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_patch_that_closes_over_the_original_is_not_copied(model, batch):
    stock_forward = model.blocks[0].forward
    model.blocks[0].forward = lambda resid, memory=None: 2 * stock_forward(resid, memory)
    assert_scored_as_forward(model, batch)
    with pytest.raises(InputError, match=r"original's blocks\.0\.attn\.W_Q"):
        model.copy()

    model.blocks[0].forward = stock_forward
    assert choose_route(model, "score").packed


def test_a_subclass_that_only_adds_is_stock(tmp_path):
    class Mine(interp.Transformer):
        def size(self):
            return self.n_params_total

    model = Mine()
    assert choose_route(model, "score").packed
    assert isinstance(model.copy(), Mine)
    assert torch.equal(interp.load(interp.save(model, tmp_path)).W_U, model.W_U)


@pytest.mark.parametrize("name", ["six-task", "sort", "six-task-exact", "six-task-long"])
def test_the_shipped_models_take_the_fastest_route(name):
    assert choose_route(interp.load(name), "rollout").packed


def test_an_intervention_that_forward_never_reaches_is_refused(model, batch):
    changed.patched_blocks(model)
    for run in (model, model.generate, lambda batch: interp.evaluate(model, batch)):
        with interp.ablate(model, "L0MLP"), pytest.raises(InputError, match="never reaches"):
            run(batch)
    with pytest.raises(InputError, match=r"never reaches blocks\.0\.hook_resid_mid"):
        interp.collect(model, batch, "blocks.0.hook_resid_mid")


def test_patching_follows_the_rows_of_a_changed_model(model, batch):
    changed.wrapped_mlp(model)
    pairs = model.suite.pairs(batch, "task")
    with interp.patch(model, pairs, "L0H0"):
        rows = [plain.real(row) for row in model.generate(pairs.base)]
    assert rows != [plain.real(row) for row in model.generate(pairs.base)]
    for index, row in enumerate(rows):
        alone = interp.Pairs(pairs.base[index], pairs.source[index], "task")
        with interp.patch(model, alone, "L0H0"):
            assert plain.real(model.generate(alone.base)[0]) == row


def test_hooks_follow_modules_that_are_replaced_wrapped_or_new(model, make_model, batch):
    model.blocks[1].mlp = make_model(seed=1).blocks[1].mlp
    model.blocks[0].mlp = nn.Sequential(model.blocks[0].mlp, HookPoint())
    cache = model.run_with_cache(batch)[1]
    assert {"blocks.0.mlp.hook_post", "blocks.1.mlp.hook_post"} <= cache.keys()
    with interp.edit(model, "blocks.0.mlp.1", torch.zeros_like):
        edited = model(batch)
    with interp.ablate(model, "L0MLP"):
        assert torch.equal(model(batch), edited)


@pytest.mark.parametrize(
    "analysis",
    [
        interp.logit_lens,
        interp.logit_attribution,
        lambda model, batch: interp.attention_tables(model),
        lambda model, batch: model.all_composition_scores("Q"),
        lambda model, batch: model.run_with_cache(batch)[1].decompose_resid(),
        lambda model, batch: model.run_with_cache(batch)[1].stack_head_results(),
    ],
)
def test_what_assumes_the_stock_blocks_refuses_others(model, batch, analysis):
    changed.wrapped_mlp(model)
    analysis(model, batch)
    changed.patched_blocks(model)
    with pytest.raises(InputError, match=r"blocks\.0 has its own forward"):
        analysis(model, batch)


def test_training_moves_every_new_weight_even_one_that_changes_nothing_yet(tmp_path):
    config = tiny(weight_decay=0)
    model = interp.Transformer(*config.built)
    changed.wrapped_mlp(model)
    model.blocks[0].mlp.gate.data.zero_()
    identity = model.blocks[1].attn.W_O.clone()
    model.blocks[1].attn.W_O = nn.Parameter(identity.clone())
    with pytest.raises(InputError, match="without out="):
        train(config, model=model, out=tmp_path / "run")
    train(config, model=model)
    assert model.blocks[0].mlp.gate != 0
    assert not torch.equal(model.blocks[1].attn.W_O, identity)
    assert not list(tmp_path.iterdir())


def test_a_W_O_made_trainable_gets_the_gradient_of_forward(model, batch):
    W_O = model.blocks[1].attn.W_O.requires_grad_()
    (gradient,) = torch.autograd.grad(training_loss(model, batch), W_O)
    _, cache = model.run_with_cache(batch, return_type="loss", incl_bwd=True)
    expected = torch.einsum("bphd,bpm->hdm", cache["z", 1], cache["blocks.1.hook_attn_out_grad"])
    assert_close(gradient, expected, atol=1e-5, rtol=1e-3)


def test_dropout_is_on_for_steps_and_off_for_scores():
    modes, config = set(), tiny()
    model = interp.Transformer(*config.built).eval()
    model.register_forward_hook(lambda m, *_: modes.add((m.training, torch.is_grad_enabled())))
    train(config, model=model)
    assert modes == {(True, True), (False, False)}


def test_a_loss_of_the_users_is_what_is_trained():
    class Silent(interp.Transformer):
        def loss_fn(self, logits, tokens, per_token=False):
            return logits.square().mean()

    config = tiny(steps=40, special_token_weight=1)
    model, batch = Silent(*config.built), config.suite.sample(4, 3)
    before = model(batch).abs().mean()
    with pytest.raises(InputError, match="special_token_weight"):
        train(tiny(), model=model)
    assert train(config, model=model)(batch).abs().mean() < before / 3


def test_a_pruned_model_is_still_pruned_in_its_copy(model, batch):
    prune.l1_unstructured(model.blocks[0].mlp, "W_in", 0.7)
    copied = model.copy()
    for each in (model, copied):
        each(batch, "loss").backward()
    assert torch.equal(copied.blocks[0].mlp.W_in_orig.grad, model.blocks[0].mlp.W_in_orig.grad)


def test_what_would_be_ignored_is_refused(model, batch):
    with pytest.raises(InputError, match="b_O"):
        model.blocks[0].attn.b_O = nn.Parameter(torch.ones(24))
    model.cfg.n_layers = 1
    for run in (model, model.generate):
        with pytest.raises(InputError, match="delete it"):
            run(batch)


@pytest.mark.parametrize("analysis", [interp.logit_attribution, interp.logit_lens])
def test_what_assumes_the_stock_wiring_refuses_a_forward_of_the_users(model, batch, analysis):
    changed.subclassed_model(model)
    with pytest.raises(InputError, match="only for the stock layers"):
        analysis(model, batch)


def test_an_option_that_the_packed_pass_does_not_know_keeps_a_model_off_it():
    class Capped(interp.Architecture):
        score_cap: float = 0.0

    for cap, is_packed in {0.0: True, 30.0: False}.items():
        model = interp.Transformer(architecture=Capped(score_cap=cap))
        assert choose_route(model, "score").packed == is_packed
