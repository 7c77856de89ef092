"""Training the variants of the architecture."""

import pytest
import torch
from pytorch_optimizer import SOAP
from small_runs import tiny, train
from torch.testing import assert_close
from variants import MIXTURES, VARIANTS

import interp
import training
from training.learner import make_learner
from training.optimizers import Soap


def configured(variant, **recipe):
    config = tiny(**recipe)
    return config.replace(architecture={"d_model": 24, "d_mlp": 8} | VARIANTS[variant])


@pytest.mark.parametrize("recipe", ["quick", "authors"])
@pytest.mark.parametrize("variant", MIXTURES)
def test_a_recipe_moves_every_weight_and_lowers_the_loss(variant, recipe):
    config = configured(variant, name=recipe, learning_rate=0.01)
    model = interp.Transformer(*config.built)
    learner = make_learner(model, config.recipe, "float32", seed=0)
    batch, before = model.suite.sample(4, 3), model.copy()
    losses = []
    for step in range(8):
        losses.append(learner.backward(batch))
        learner.update(step)
    assert losses[-1] < 0.9 * losses[0]
    for (name, weight), first in zip(model.named_parameters(), before.parameters(), strict=True):
        assert not torch.equal(weight, first), name
    assert_close(list(model.buffers()), list(before.buffers()), atol=0, rtol=0)


def test_a_variant_is_read_from_toml_and_resumed_to_the_same_weights(tmp_path):
    file = tmp_path / "variant.toml"
    file.write_text('[architecture]\nd_model = 16\nnorm = "pre"\nlabel_basis = "fourier"\n')
    architecture = training.read_config(file).architecture
    config = tiny(name="quick", steps=3, evaluations=1).replace(architecture=architecture)
    with pytest.raises(training.Paused):
        train(config, out=tmp_path / "run", pause_after=0)
    with pytest.raises(interp.InputError, match="norm"):
        other = config.replace(architecture=architecture.replace(norm="post"))
        train(other, out=tmp_path / "run", resume=True)
    train(config, out=tmp_path / "run", resume=True)
    assert_close(interp.load(tmp_path / "run").state_dict(), train(config).state_dict())


def test_soap_takes_a_learned_projection_for_one_square_matrix():
    rng = torch.Generator().manual_seed(0)
    W_O = torch.nn.Parameter(torch.randn(3, 2, 6, generator=rng))
    matrix = torch.nn.Parameter(W_O.detach().flatten(0, 1).clone())
    recipe = training.Recipe(steps=1, learning_rate=0.01, betas=(0.9, 0.95), weight_decay=0.1)
    ours, theirs = Soap([W_O], recipe), SOAP([matrix], 0.01, (0.9, 0.95), weight_decay=0.1)
    for _ in range(25):
        W_O.grad = torch.randn(W_O.shape, generator=rng)
        matrix.grad = W_O.grad.flatten(0, 1).clone()
        ours.step()
        theirs.step()
    assert_close(W_O.flatten(0, 1), matrix, atol=1e-4, rtol=1e-3)
