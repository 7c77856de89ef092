"""On a tiny random GPT-2 that is built here, so that nothing is downloaded."""

from importlib.metadata import version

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
from interp.analyses.activations.splits import Splitter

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
        ({"site": []}, "No site was selected"),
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


def test_what_needs_a_sortlens_model_points_to_collect_text(language_model):
    for function in (interp.sweep_probes, interp.erasure_effects):
        with pytest.raises(InputError, match=r"use interp\.collect_text"):
            function(language_model, PROMPTS, SITE, "at")


def test_a_dict_of_sites_is_not_taken_for_one(language_model):
    with pytest.raises(InputError, match="one site's Activations"):
        interp.probe(interp.collect_text(language_model, PROMPTS, [SITE]), "at")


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
    split, beginnings = (
        Splitter(acts, 0.25, seed=0).train_and_test(),
        np.array([text[:2] for text in texts]),
    )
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


def test_a_list_of_sites_is_read_in_one_pass(language_model):
    sites = ["blocks.0.attn.hook_z", SITE]
    passes = []
    with language_model.hooks([("blocks.0.hook_resid_pre", lambda x, hook: passes.append(len(x)))]):
        together = interp.collect_text(language_model, PROMPTS, sites)
    assert sum(passes) == len(PROMPTS)
    cache = language_model.run_with_cache("a cow")[1]
    for site in sites:
        expected = cache[site][0, -1].detach().flatten()
        np.testing.assert_allclose(together[site].values[3], expected, atol=1e-5)


def test_a_later_hook_that_works_in_place_changes_nothing(language_model):
    expected = interp.collect_text(language_model, PROMPTS, "blocks.0.hook_resid_post").values
    with language_model.hooks([("blocks.1.hook_resid_pre", lambda stream, hook: stream.add_(1))]):
        acts = interp.collect_text(language_model, PROMPTS, ["blocks.0.hook_resid_post", SITE])
    np.testing.assert_array_equal(acts["blocks.0.hook_resid_post"].values, expected)


def bridged(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return TransformerBridge.boot_transformers(str(folder), device="cpu")


@pytest.mark.skipif(
    version("transformer-lens").startswith("3."),
    reason="its own forward pass of T5 fails under newer releases of transformers",
)
@torch.no_grad()
@torch.random.fork_rng()
def test_an_encoder_reads_the_tokenizers_own_tokens_and_reads_ahead(tmp_path):
    torch.manual_seed(0)
    words = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{letter}" for letter in "abcdefgh")]
    tokenizer = transformers.T5Tokenizer(vocab=[(word, -1.0) for word in words], extra_ids=0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(words), decoder_start_token_id=0, **sizes)
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    model, site = bridged(t5, tokenizer, tmp_path), "encoder_blocks.0.hook_out"
    prompts = pd.DataFrame({"text": [f"{a} {b}" for a in "abcd" for b in "efgh"]})
    acts = interp.collect_text(model, prompts[:1], site, None)
    expected = t5.encoder(torch.tensor([[4, 8, 1]]), output_hidden_states=True).hidden_states[1][0]
    np.testing.assert_allclose(acts.values, expected, atol=1e-4)

    # At the first token, the embedding has four values, and the first layer one for each prompt.
    first = interp.collect_text(model, prompts, ["encoder_blocks.0.hook_in", site], 0)
    for acts, is_shared in zip(first.values(), [False, True], strict=True):
        split, letters = Splitter(acts, 0.3, seed=0).train_and_test(), prompts["text"].str[0]
        assert bool(set(letters[split.is_test]) & set(letters[split.is_train])) == is_shared

    with pytest.raises(InputError, match="each token of a prompt"):
        interp.collect_text(model, prompts, "decoder_blocks.0.hook_out")
    with pytest.raises(InputError, match="Leave prepend_bos out"):
        interp.collect_text(model, prompts, site, prepend_bos=True)


@torch.no_grad()
@torch.random.fork_rng()
def test_a_router_whose_rows_are_lined_up(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = transformers.Qwen3MoeConfig(vocab_size=257, num_key_value_heads=1, **sizes, **experts)
    moe, words = transformers.Qwen3MoeForCausalLM(config), sorted(ByteLevel.alphabet())
    vocab = {word: at for at, word in enumerate(["<|endoftext|>", *words])}
    model = bridged(moe, transformers.GPT2Tokenizer(vocab, []), tmp_path)
    prompts = pd.DataFrame({"text": ["abcd", "wxyz"]})
    acts = interp.collect_text(model, prompts, "blocks.0.mlp.gate.hook_out", None)
    runs = [moe(model.to_tokens(text), output_router_logits=True) for text in prompts["text"]]
    expected = torch.cat([run.router_logits[0] for run in runs])
    np.testing.assert_allclose(acts.values, expected, atol=1e-5)
