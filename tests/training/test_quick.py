"""The parts of the `quick` recipe."""

import einops
import numpy as np
import pytest
import torch
from pytorch_optimizer import SOAP
from scipy import stats
from small_runs import stored, tiny, train
from torch.testing import assert_close

import interp
import training
from training.data import training_batches
from training.optimizers import Soap


def test_soap_takes_the_steps_of_another_library_with_heads_side_by_side():
    rng = torch.Generator().manual_seed(0)
    heads = torch.nn.Parameter(torch.randn(3, 6, 2, generator=rng))
    matrix = torch.nn.Parameter(torch.cat(list(heads.detach()), dim=1))
    recipe = training.Recipe(steps=1, learning_rate=0.01, betas=(0.9, 0.95), weight_decay=0.1)
    ours, theirs = Soap([heads], recipe), SOAP([matrix], 0.01, (0.9, 0.95), weight_decay=0.1)
    start = heads.detach().clone()
    for _ in range(25):
        heads.grad = torch.randn(heads.shape, generator=rng)
        matrix.grad = torch.cat(list(heads.grad), dim=1)
        ours.step()
        theirs.step()
    assert_close(einops.rearrange(heads, "head m d -> m (head d)"), matrix, atol=1e-4, rtol=1e-3)
    assert (heads - start).abs().mean() > 0.01


def test_a_run_that_pauses_at_every_step_ends_with_the_same_weights(tmp_path):
    config = tiny(name="quick", steps=13)  # past the first change of basis
    train(config, out=tmp_path / "whole")
    for _ in range(12):
        with pytest.raises(training.Paused):
            train(config, out=tmp_path / "paused", resume=True, pause_after=0)
    train(config, out=tmp_path / "paused", resume=True)
    assert stored(tmp_path / "paused") == stored(tmp_path / "whole")


def test_soap_leaves_frozen_weights_alone():
    config = tiny(name="quick")
    model = interp.Transformer(*config.built)
    model.blocks[0].requires_grad_(False)
    before = model.copy()
    train(config, model=model)
    assert (model.W_Q != before.W_Q).flatten(1).any(1).tolist() == [False, True]


def test_lengths_are_drawn_in_proportion_to_a_power():
    config = tiny(length_power=2, lengths_per_batch=None, batch_size=2900)
    counts = np.bincount(training_batches(config, config.suite)(0).lengths)[2:]
    assert stats.chisquare(counts, [400, 900, 1600]).pvalue > 0.001


def test_the_recorded_seeds_reach_the_papers_accuracy():
    metrics = interp.Runs().metrics.query(
        "recipe == 'quick' and name == 'six-task' and mode == 'teacher' and task == 'all'"
    )
    assert sorted(set(metrics["seed"])) == [0, 1, 2, 3]
    means = metrics.groupby("lengths")[["item_accuracy", "label_accuracy"]].mean()
    assert (means.loc["longer"] >= [0.9940, 0.9921]).all()
    assert (means.loc["training"] >= 0.99).all()
