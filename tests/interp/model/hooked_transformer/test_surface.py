"""HookedTransformer's names and arguments: each works, or says why it does not apply."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformer_lens
from torch.testing import assert_close

import interp
from interp import InputError


def test_every_name_and_argument_of_a_hooked_transformer_is_answered(model):
    if "HookedTransformer" not in vars(transformer_lens):
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    sizes = {"d_model": 8, "d_head": 4, "n_layers": 1, "n_ctx": 4, "d_vocab": 5, "act_fn": "relu"}
    with torch.random.fork_rng():
        theirs = transformer_lens.HookedTransformer(sizes | {"device": "cpu"})
    for name in (name for name in dir(theirs) if not name.startswith("_")):
        try:
            ours = getattr(model, name)
        except AttributeError as error:
            assert "does not apply" in str(error)
            continue
        if inspect.ismethod(ours) and name != "to":
            parameters = inspect.signature(getattr(theirs, name)).parameters.values()
            named = {each.name for each in parameters if each.kind != each.VAR_KEYWORD}
            assert named <= set(inspect.signature(ours).parameters), name


def test_what_does_not_apply_says_why(model):
    with pytest.raises(NotImplementedError, match=r"from_pretrained .* interp\.load"):
        interp.Transformer.from_pretrained("gpt2")
    with pytest.raises(NotImplementedError, match="get_full_resid_decomposition"):
        model.accumulated_bias(1)
    with pytest.raises(AttributeError, match="no final norm"):
        model.ln_final  # noqa: B018


def test_no_switch_is_accepted_and_ignored(model):
    honoured = {"use_attn_result", "use_split_qkv_input"}
    switches = {name: not value for name, value in vars(model.cfg).items() if type(value) is bool}
    switches |= {"act_fn": "gelu", "attention_dir": "bidirectional", "normalization_type": None}
    switches |= {"eps": 0.1, "attn_scale": 2.0, "use_hook_tokens": True, "use_attn_scale": False}
    switches |= {"use_atn_result": True}
    for name in switches.keys() - honoured:
        with pytest.raises(InputError, match=f"no cfg.{name}"):
            setattr(model.cfg, name, switches[name])
    with pytest.raises(InputError, match="patch_edges"):
        model.set_use_hook_mlp_in(True)
    model.set_use_attn_in(False)


def test_the_usual_formulas_hold_with_the_zero_biases(make_model, batch):
    model = make_model(heads=(2, 2))
    cache = model.run_with_cache(batch)[1]
    q = torch.einsum("bpm,hmd->bphd", cache["resid_pre", 1], model.W_Q[1]) + model.b_Q[1]
    out = torch.einsum("bphd,hdm->bpm", cache["z", 1], model.W_O[1]) + model.blocks[1].attn.b_O
    assert_close([q, out], [cache["q", 1], cache["attn_out", 1]])
    assert model.b_K.shape == model.b_V.shape == (2, 2, 12)


@pytest.mark.parametrize("name", ["W_E", "W_pos", "W_Q", "W_O", "W_in", "b_Q", "b_O", "b_in"])
def test_a_write_to_a_weight_that_is_built_on_demand_raises(make_model, name):
    model = make_model(heads=(2, 2))
    for write in (
        lambda weight: weight.zero_(),
        lambda weight: weight.data[0].mul_(2),
        lambda weight: weight.detach().flatten().__setitem__(0, 1),
        lambda weight: torch.add(weight, 1, out=weight),
        torch.nn.init.ones_,
    ):
        with torch.no_grad(), pytest.raises(interp.InputError, match="would change nothing"):
            write(getattr(model, name))
    weight = getattr(model, name).detach()
    for own in (
        weight.clone(),
        weight + 0,
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
    ):
        assert torch.equal(own, weight)
        assert type(own.zero_()) is torch.Tensor


def test_token_helpers_agree_with_each_other(model):
    row = model.suite.sample(1, 3, task="copy").tokens[0]
    name, token = model.to_str_tokens(row)[2], int(row[2])
    assert model.to_single_token(name) == token
    for given in (token, row[2], row[2:3], [token], np.array([token])):
        assert model.to_string(given) == name
        assert model.to_str_tokens(given) == [name]
    assert model.to_single_str_token(token) == name
    assert model.get_token_position(name, row) == 2
    assert model.get_token_position("<eos>", row[None], mode="last") == 9
    assert_close(
        model.W_E_pos[token] + model.W_pos[(token - 8) % 50], model(row, stop_at_layer=0)[0, 2]
    )
    assert_close(
        model(model.input_to_embed(row)[0], start_at_layer=0), model(row, prepend_bos=False)
    )


@pytest.mark.parametrize("length_scaling", [False, True])
@pytest.mark.parametrize("filler", [0, 7])  # padding, and EOS as TransformerLens pads
def test_masked_tokens_are_as_good_as_absent(make_model, length_scaling, filler):
    model = make_model(length_scaling=length_scaling)
    tokens = model.suite.sample(2, 3).tokens
    padded, mask = F.pad(tokens, (3, 0), value=filler), F.pad(torch.ones_like(tokens), (3, 0))
    logits, loss = model(padded, "both", attention_mask=mask)
    assert_close([logits[:, 3:], loss], list(model(tokens, "both")), atol=1e-5, rtol=1e-4)
    assert_close(model.loss_fn(logits, padded, attention_mask=mask), loss)

    mask[:, 5] = 0
    without = model(torch.cat([tokens[:, :2], tokens[:, 3:]], 1))
    assert_close(model(padded, attention_mask=mask)[:, 6:], without[:, 2:], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("mode", "QKV")
def test_composition_scores_take_the_norms_into_account(model, mode):
    first, second = model.blocks
    centring = torch.eye(24) - 1 / 24
    written = first.attn.OV.AB[0] @ (centring * first.ln1.w) @ (centring * first.ln2.w)
    reading = {"Q": second.attn.QK.AB, "K": second.attn.QK.AB.mT, "V": second.attn.OV.AB}[mode]
    expected = torch.zeros(2, 4, 2, 4)
    expected[0, 0, 1] = (written @ reading).norm(dim=(1, 2)) / reading.norm(dim=(1, 2))
    assert_close(model.all_composition_scores(mode), expected / written.norm())


@pytest.mark.parametrize("uniform", [False, True])
def test_a_state_dict_brings_back_the_weights_that_it_was_taken_from(model, batch, uniform):
    model = model.with_uniform_heads() if uniform else model

    def now():
        return model(batch), {name: each.clone() for name, each in model.state_dict().items()}

    stock = now()
    model.blocks[0].attn.W_O[0] = 0
    edited = now()
    assert edited[1].keys() - stock[1].keys() == {"blocks.0.attn.W_O"}
    model.load_state_dict({"unembed.b_U": model.b_U}, strict=False)
    assert torch.equal(model(batch), edited[0])
    for logits, state in (stock, edited, stock):
        model.load_state_dict(state)
        assert torch.equal(model(batch), logits)


def test_hooks_that_a_folder_cannot_hold_are_named_on_saving_and_loading(model, tmp_path):
    with interp.ablate(model, "L0H0"):
        interp.save(model, tmp_path / "first")
    interp.save(interp.load(tmp_path / "first", bare_weights=True).copy(), tmp_path / "second")
    for name in ("first", "second"):
        with pytest.raises(interp.InputError, match="zero ablation of L0H0"):
            interp.load(tmp_path / name)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, t: m("copy: red circle solid", prepend_bos=True), "no BOS"),
        (lambda m, t: m.to_tokens("copy: red circle solid", padding_side="left"), "on the right"),
        (lambda m, t: m(t, past_kv_cache=object()), "past_kv_cache"),
        (lambda m, t: m(t, attention_mask=t), "a 0 or a 1"),
        (lambda m, t: m(t.flip(1), attention_mask=t >= 0), "follows padding"),
        (lambda m, t: m.loss_fn(m(t), t, True), "attention_mask needs"),
        (lambda m, t: m.generate(t, freq_penalty=1.0), "does not apply"),
        (lambda m, t: m.generate(t, do_sample=True, top_p=0, seed=0), "top_p"),
        (lambda m, t: m.get_token_position("<reverse>", t[0]), "not among"),
        (lambda m, t: m.to_single_token("red circle solid"), "needs a label"),
    ],
)
def test_mistakes_are_named(model, batch, mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(model, batch.tokens)
