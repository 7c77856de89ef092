import math

import plain
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import interp
from interp import InputError

SINGLE = interp.Suite(tasks=["sort_shape"], task_tokens=False)
CASES = [
    {},
    {"heads": (3, 1, 2), "length_scaling": True},
    {"heads": (2,), "encoding": "sinusoidal", "suite": SINGLE},
    {"heads": (1, 1), "encoding": "learnable", "suite": SINGLE},
]


@pytest.mark.parametrize("case", CASES)
def test_logits_match_a_plain_implementation_whatever_the_padding(make_model, case):
    model = make_model(**case)
    tokens = model.suite.sample(3, (2, 9), seed=0).tokens
    for row, logits in zip(map(plain.real, tokens), model(tokens), strict=True):
        assert_close(logits[: len(row)], plain.logits(model, row), atol=2e-5, rtol=1e-4)


def test_loss_matches_the_method(model, batch):
    suite, losses = model.suite, []
    for row in map(plain.real, batch.tokens):
        logits, items, total = plain.logits(model, row), [], 0
        for pos in range(len(row) // 2, len(row)):
            *features, label, kind = plain.fields(suite, logits[pos - 1])
            if row[pos] < plain.n_special(suite):
                total += cross_entropy(kind, torch.tensor(row[pos] - 1))
                continue
            true = torch.tensor([*plain.unpack(suite, row[pos]), len(kind) - 1])
            *each, label, kind = map(cross_entropy, [*features, label, kind], true)
            items.append(sum(each) / 3 + label + kind)
        losses.append(total + sum(items) / len(items))
    assert_close(model(batch.tokens, return_type="loss"), sum(losses) / len(losses))


def test_the_papers_model_has_its_size_and_linear_layers_start():
    model = interp.Transformer()
    embeddings = (15 + 1 + 50 + 1 + 7 + 1) * 192
    block = 3 * 192**2 + 2 * 192 * 64 + 64 + 192 + 4 * 192
    assert sum(weight.numel() for weight in model.parameters()) == embeddings + 2 * block + 193 * 73
    for weight, fan_in in [
        (model.embed.W_item, 15),
        (model.W_out, 64),
        (model.blocks[1].attn.W_K, 192),
    ]:
        assert weight.abs().max().item() == pytest.approx(fan_in**-0.5, rel=0.01)
    assert torch.equal(model.W_U, interp.Transformer(seed=0).W_U)
    assert not torch.equal(model.W_U, interp.Transformer(seed=1).W_U)


def test_sinusoids_are_the_fixed_table(make_model):
    model = make_model(encoding="sinusoidal")
    angle = 7 / 10_000 ** (4 / 24)
    assert model.W_pos[7, 4:6].tolist() == pytest.approx(
        [math.sin(angle), math.cos(angle)], abs=1e-6
    )
    assert not model.W_pos.requires_grad


def test_a_pass_can_stop_and_start_at_a_layer(model, batch):
    logits, cache = model.run_with_cache(batch.tokens)
    for layer in (0, 1, -1):
        resid = model(batch.tokens, stop_at_layer=layer)
        assert_close(resid, cache["resid_pre", layer], atol=1e-5, rtol=1e-4)
        assert_close(model(resid, start_at_layer=layer), logits, atol=1e-5, rtol=1e-4)


def test_weights_explain_the_activations(model, batch):
    _, cache = model.run_with_cache(batch.tokens)
    assert_close(model.W_E[batch.tokens], cache["hook_embed"])
    assert_close(cache["hook_embed"] + cache["hook_pos_embed"], cache["resid_pre", 0])
    assert not cache["hook_pos_embed"][batch.mask(["task", "eos"])].any()
    for layer, head in [(0, 0), (1, 2)]:
        x, pattern = cache["resid_pre", layer][0], cache["pattern", layer][0, head]
        scores = x @ model.QK[layer, head].AB @ x.T / model.blocks[layer].attn.attn_scale
        assert_close(
            scores.tril(), cache["attn_scores", layer][0, head].tril(), atol=1e-4, rtol=1e-4
        )
        written = model.blocks[layer].attn.results(cache["z", layer])[0, :, head]
        assert_close(pattern @ x @ model.OV[layer, head].AB, written, atol=1e-4, rtol=1e-4)


def test_uniform_heads_and_copies_are_the_same_function(make_model):
    model = make_model(heads=(2, 1, 3))
    tokens = model.suite.sample(2, 5).tokens
    uniform = model.with_uniform_heads()
    assert uniform.padding_heads == ["L0H2", "L1H1", "L1H2"]
    for copied in (uniform, uniform.copy(), model.copy()):
        assert_close(copied(tokens), model(tokens), atol=1e-5, rtol=1e-4)
        assert copied.W_U.data_ptr() != model.W_U.data_ptr()


def test_text_goes_to_tokens_and_back(model, batch):
    assert torch.equal(model.to_tokens(model.to_string(batch.tokens)), batch.tokens)
    names = model.to_str_tokens("Reverse: red circle solid 3")
    assert names == ["<reverse>", "circle red solid #3", "<eos>"]


def test_cfg_follows_the_dtype(model, batch):
    assert model.double()(batch.tokens).dtype == model.cfg.dtype == torch.float64


def test_the_best_tokens_of_a_trained_model_are_the_answer(trained):
    batch = trained.suite.sample(2, 8, task="reverse")
    assert torch.equal(trained.suite.best_tokens(trained(batch))[:, 9:-1], batch.tokens[:, 10:])


def edited(batch):
    batch.tokens[0, 1] += 1
    return batch


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, b: m(torch.tensor([[1, 10**6]])), "outside this suite's range"),
        (lambda m, b: m(torch.tensor([[-1]])), "outside this suite's range"),
        (lambda m, b: m(b.tokens.float()), "integer token ids"),
        (lambda m, b: m(b.tokens[:0]), "are empty"),
        (lambda m, b: m(b.tokens.flip(1)), "Pad on the right"),
        (lambda m, b: m(b.prompts, return_type="loss"), "needs an answer"),
        (lambda m, b: m(b.tokens, stop_at_layer=3), "Unknown layer"),
        (lambda m, b: m(b.tokens, start_at_layer=1), "residual stream"),
        (lambda m, b: m(SINGLE.sample(1, 3)), "suite with other tasks"),
        (lambda m, b: interp.evaluate(m, edited(b)), "edited in place"),
        (lambda m, b: m.add_hook("hook_embed", print) or m.with_uniform_heads(), "would lose"),
        (lambda m, b: interp.Architecture(heads=4), "heads: Expected a list"),
        (lambda m, b: interp.Task("x", ["shape"]), r"Task\(name=..., keys=...\)"),
        (lambda m, b: interp.Suite(tasks=[len]), "with @interp.register_task"),
        (lambda m, b: interp.Architecture(heads=[1, 5]), "5 heads do not divide"),
        (lambda m, b: interp.Architecture(heads=[1] * 60, d_model=8000), "the limit is"),
    ],
)
def test_mistakes_are_named(model, batch, mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(model, batch)


@pytest.mark.parametrize("mode", ["teacher", "rollout"])
def test_a_default_dtype_of_float64_is_followed(batch, mode):
    torch.set_default_dtype(torch.float64)
    try:
        model = interp.Transformer(architecture=interp.Architecture(d_model=24))
        scores = interp.evaluate(model, batch, mode)["item_accuracy"]
    finally:
        torch.set_default_dtype(torch.float32)
    assert model.cfg.dtype == torch.float64
    assert scores.equals(interp.evaluate(model.float(), batch, mode)["item_accuracy"])
