"""On a tiny random GPT-2 that is built here, so that nothing is downloaded."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformer_lens
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformer_lens.model_bridge import TransformerBridge

import interp
from interp import InputError

SITE = "blocks.1.hook_resid_post"
PROMPTS = pd.DataFrame(
    {"text": ["a cat", "the <b>dog</b>", "é", "a cow", "a cat"], "at": [1, 4, 0, 2, 3]},
    index=[9, 4, 7, 1, 2],
)


@pytest.fixture(scope="module", params=["TransformerBridge", "HookedTransformer"])
def language_model(request, tmp_path_factory):
    if request.param == "HookedTransformer":
        try:
            from transformer_lens import HookedTransformer  # noqa: F401
        except ImportError:
            pytest.skip("TransformerLens 4 has no HookedTransformer")
    folder, words = (
        tmp_path_factory.mktemp("gpt2"),
        ["<|endoftext|>", *sorted(ByteLevel.alphabet())],
    )
    tokenizer = transformers.GPT2Tokenizer({word: at for at, word in enumerate(words)}, [])
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=257,
            n_positions=24,
            n_embd=8,
            n_layer=3,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        )
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        bridge = TransformerBridge.boot_transformers(str(folder), device="cpu")
        if request.param == "TransformerBridge":
            return bridge
        sizes = {"n_layers": 3, "d_model": 8, "n_ctx": 24, "d_head": 4, "d_vocab": 257}
        return transformer_lens.HookedTransformer(sizes | {"act_fn": "gelu"}, bridge.tokenizer)


@pytest.mark.parametrize("position", [-1, [1, -1], "at", None])
@pytest.mark.parametrize("site", [SITE, "blocks.2.attn.hook_z", "hook_pos_embed"])
def test_each_line_is_its_prompt_run_alone(language_model, site, position):
    acts = interp.collect_text(language_model, PROMPTS, site, position, batch_size=2)
    expected, embeddings, words = [], [], []
    for text, at in PROMPTS.to_numpy():
        cache, tokens = language_model.run_with_cache(text)[1], language_model.to_str_tokens(text)
        places = (
            range(len(tokens))
            if position is None
            else np.ravel(at if position == "at" else position)
        )
        for place in dict.fromkeys(place % len(tokens) for place in places):
            expected.append(cache[site][0, place].detach().flatten())
            embeddings.append(cache["blocks.0.hook_resid_pre"][0, place].detach())
            words.append(tokens[place])
    np.testing.assert_allclose(acts.values, np.stack(expected), atol=1e-5)
    np.testing.assert_allclose(acts.baselines["embedding"], np.stack(embeddings), atol=1e-5)
    assert acts.meta["token"].str.replace(r"#\d+$", "", regex=True).tolist() == words


def test_equal_texts_share_a_group_and_hooks_are_kept_and_named(language_model):
    acts = interp.collect_text(language_model, PROMPTS, SITE)
    assert acts.meta["prompt"].to_dict() == {9: 0, 4: 2, 7: 3, 1: 1, 2: 0}
    assert acts.intervention == "none"
    with language_model.hooks([(SITE, lambda stream, hook: stream + 1)]):
        hooked = interp.collect_text(language_model, PROMPTS, SITE, batch_size=1)
    np.testing.assert_allclose(hooked.values, acts.values + 1, atol=1e-5)
    assert hooked.intervention.startswith("your own hooks (")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"site": "blocks.1.resid_post"}, "Did you mean"),
        ({"site": "blocks.0.attn.hook_pattern"}, "no fixed width"),
        ({"position": 4}, "'é' has . tokens"),
        ({"position": 0.5}, "whole number"),
        ({"prompts": ["a cat"]}, "DataFrame"),
        ({"prompts": PROMPTS.assign(text=None)}, "some text"),
        ({"prompts": PROMPTS.assign(text="a" * 30)}, "the model reads 24"),
        ({"prompts": PROMPTS.assign(pos=1)}, "Rename"),
        ({"model": torch.nn.Identity()}, "TransformerLens model"),
    ],
)
def test_mistakes_are_named(language_model, change, message):
    with pytest.raises(InputError, match=message):
        interp.collect_text(**{"model": language_model, "prompts": PROMPTS, "site": SITE} | change)


def test_dropout_is_off_and_the_models_mode_is_kept(language_model):
    expected = interp.collect_text(language_model, PROMPTS, SITE).values
    try:
        acts = interp.collect_text(language_model.train(), PROMPTS, SITE)
        assert language_model.training
    finally:
        language_model.eval()
    np.testing.assert_array_equal(acts.values, expected)


def test_a_hook_is_named_and_leaves_the_baseline_alone(language_model):
    plain = interp.collect_text(language_model, PROMPTS, SITE)
    with language_model.hook_dict["hook_embed"].register_forward_hook(lambda *call: 2 * call[2]):
        hooked = interp.collect_text(language_model, PROMPTS, SITE)
    assert (plain.intervention, hooked.intervention[:14]) == ("none", "your own hooks")
    assert not np.allclose(hooked.values, plain.values)
    np.testing.assert_array_equal(hooked.baselines["embedding"], plain.baselines["embedding"])


def test_bytes_that_print_alike_are_different_tokens(language_model):
    acts = interp.collect_text(language_model, pd.DataFrame({"text": ["éü"]}), SITE, position=None)
    assert acts.meta["token"].nunique() == language_model.to_tokens("éü").unique().numel()


def test_prompts_that_are_equal_up_to_the_token_read_stay_on_one_side(language_model):
    texts = [f"{first}{second} {end}" for first in "abcdef" for second in "ghij" for end in "xyz"]
    acts = interp.collect_text(language_model, pd.DataFrame({"text": texts}), SITE, position=-3)
    split, beginnings = acts.split(0.25, seed=0), np.array([text[:2] for text in texts])
    assert split.is_test.sum() == 18
    assert not set(beginnings[split.is_test]) & set(beginnings[split.is_train])


def test_a_slice_of_positions_and_no_special_tokens(language_model):
    prompts = pd.DataFrame({"text": ["a cat", "b<|endoftext|>cd", "a cat"]})
    every = interp.collect_text(language_model, prompts, SITE, None)
    for options, kept in [
        ({"position": slice(2, None)}, every.meta["pos"] >= 2),
        ({"position": None, "special_tokens": False}, every.meta["token"] != "<|endoftext|>"),
    ]:
        acts = interp.collect_text(language_model, prompts, SITE, **options)
        np.testing.assert_array_equal(acts.values, every[kept].values)
        assert len(acts.by_row()) == 3
    with pytest.raises(InputError, match="No token of the prompt"):
        interp.collect_text(language_model, prompts, SITE, slice(20, None))
