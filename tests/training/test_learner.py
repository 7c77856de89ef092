import pytest
import torch
from torch.testing import assert_close

import interp
from training import Recipe
from training.learner import Learner, choose_precision, training_loss

SINGLE = interp.Suite(tasks=["sort_shape"], task_tokens=False)
CASES = [
    {},
    {"d_model": 96},  # wider than the units, so layer 0 attends to them directly
    {"heads": (2, 2), "d_model": 96},  # two heads share their keys, in each layer
    {"heads": (3, 1, 2), "length_scaling": True},
    {"heads": (1, 1), "d_model": 96, "length_scaling": True},
    {"heads": (2,), "encoding": "sinusoidal", "suite": SINGLE},
    {"heads": (1,), "d_model": 96, "encoding": "learnable", "suite": SINGLE},
]


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("filler", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_tuned_path_gives_the_plain_hooked_loss_and_gradients(make_model, case, filler):
    model = make_model(**case).double()
    batch = model.suite.sample(5, (1, 9), seed=2)
    with model.hooks([(lambda name: True, lambda activation, hook: activation)]):
        plain = model(batch.tokens, return_type="loss")
    with torch.autocast("cpu", enabled=filler):  # which leaves float64 as it is
        tuned = training_loss(model, batch)
    assert tuned.item() == pytest.approx(plain.item(), rel=1e-6)
    assert_close(gradients(model, tuned), gradients(model, plain), atol=1e-6, rtol=1e-4)


def test_with_a_hook_the_loss_takes_the_batch_as_it_is(model, batch):
    seen, expected = [], model.run_with_cache(batch.tokens)[1]["resid_post", 1]
    with model.hooks([("blocks.1.hook_resid_post", lambda resid, hook: seen.append(resid))]):
        loss = training_loss(model, batch)
    assert_close(seen, [expected], atol=1e-5, rtol=1e-4)
    assert_close(loss, training_loss(model, batch))


def test_the_special_weight_scales_the_task_and_eos_terms(model, batch):
    by_token = model(batch.tokens, return_type="loss", loss_per_token=True)
    special = by_token[batch.mask(["task", "eos"])[:, 1:]].sum() / len(batch)
    assert_close(training_loss(model, batch) - training_loss(model, batch, 0.25), 0.75 * special)


def test_bfloat16_products_keep_their_shapes_when_a_length_changes(model):
    def shapes(length):
        batch = model.suite.sample(1, length, task="copy")
        learner = Learner(model, Recipe(steps=1, learning_rate=1e-3), "bfloat16")
        with torch.profiler.profile(record_shapes=True) as profile:
            learner.backward(batch)
        return [each.input_shapes for each in profile.events() if each.name == "aten::mm"]

    assert shapes(5) == shapes(9) != shapes(40)


@pytest.mark.parametrize("length", [(1, 9), 4])  # few rows of each length, and many
def test_bfloat16_gradients_point_the_same_way(model, length):
    flat, batch = [], model.suite.sample(6, length)
    for precision in ("float32", "bfloat16"):
        Learner(model, Recipe(steps=1, learning_rate=1e-3), precision).backward(batch)
        flat.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert not torch.equal(*flat)
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


@pytest.mark.parametrize(("native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_bfloat16_is_chosen_only_where_it_is_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert choose_precision("auto", torch.device("cpu")) == expected


def test_the_defaults_are_plain_adam(model, batch):
    copied = model.copy()
    adam = torch.optim.Adam(copied.parameters(), 1e-3)
    learner = Learner(model, Recipe(steps=3, learning_rate=1e-3), "float32")
    for step in range(3):
        learner.backward(batch)
        learner.update(step)
        adam.zero_grad()
        copied(batch.tokens, return_type="loss").backward()
        adam.step()
    assert_close(model(batch), copied(batch), atol=1e-3, rtol=1e-3)


def test_the_schedule_rises_holds_and_falls():
    recipe = Recipe(steps=10, learning_rate=1, warmup_steps=2, cooldown_fraction=0.4)
    assert list(map(recipe.rate_factor, range(10))) == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
