from functools import partial

import plain
import pytest
import torch
from scipy import stats

import interp


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("length_scaling", [False, True])
def test_generate_matches_a_plain_loop(make_model, small_chunks, cached, length_scaling):
    model = make_model(length_scaling=length_scaling)
    with torch.no_grad():
        model.b_U[-2:] += 1.5  # so that some rows stop early and some run on
    batch = model.suite.sample(3, (1, 8), seed=0)
    generated = model.generate(batch.prompts, use_past_kv_cache=cached)
    assert generated.shape == batch.tokens.shape
    assert set((generated == model.suite.vocab.eos).sum(1).tolist()) == {1, 2}
    for own, row in zip(map(plain.real, generated), map(plain.real, batch.tokens), strict=True):
        assert own == row[: len(row) // 2] + plain.decode(model, row, "free")[0]


def test_text_gives_text():
    text = interp.constructed_model().generate("reverse: red circle solid 1, blue star empty 5")
    assert text.endswith("<eos>, <reverse>, star blue empty #5, circle red solid #1, <eos>")


def test_max_new_tokens_and_stop_at_eos():
    model = interp.constructed_model()
    batch = model.suite.sample(1, 3)
    assert torch.equal(model.generate(batch, 2), batch.tokens[:, :7])
    assert model.generate(batch, 8).count_nonzero(1).tolist() == [10, 10]
    assert model.generate(batch, 8, stop_at_eos=False).count_nonzero(1).tolist() == [13, 13]


def test_sampling_follows_the_softmax_and_the_seed(model):
    prompts = model.to_tokens("copy: red circle solid").expand(2000, -1)
    drawn = model.generate(prompts, 1, do_sample=True, temperature=3.0, seed=1)
    kinds = model.suite.split_logits(model(prompts[0])[0, -1].detach().double())["kind"]
    counts = torch.bincount(drawn[:, -1].clamp(max=8) - 1, minlength=8)
    assert stats.chisquare(counts, (kinds / 3).softmax(0) * 2000).pvalue > 0.001
    again, other = (
        model.generate(prompts[:50], 1, do_sample=True, temperature=3.0, seed=s) for s in (1, 2)
    )
    assert torch.equal(again, drawn[:50])
    assert not torch.equal(other, drawn[:50])


def wipe_newest(stream, hook):
    stream[:, -1] = 0


def test_a_hook_acts_as_in_a_plain_loop(model):
    looped = prompts = model.suite.sample(2, 3).tokens[:, :5]
    with model.hooks([("blocks.0.hook_resid_post", wipe_newest)]):
        for _ in range(4):
            looped = torch.cat([looped, model.suite.best_tokens(model(looped)[:, -1:])], 1)
        assert torch.equal(model.generate(prompts, 4, stop_at_eos=False), looped)
        with pytest.raises(interp.InputError, match="only padding"):
            model.generate(model.suite.sample(2, (2, 3), even_lengths=True))
    assert not torch.equal(model.generate(prompts, 4, stop_at_eos=False), looped)


@pytest.mark.parametrize(
    "run",
    [
        partial(interp.Transformer.generate, padded=True),
        partial(interp.evaluate, mode="free"),
        interp.evaluate,
        partial(interp.collect, site="blocks.1.hook_resid_post"),
    ],
)
def test_a_hook_that_edits_only_padding_is_refused(model, batch, run):
    def wipe_newest_query(pattern, hook):
        pattern[:, :, -1] = 0

    def wipe_an_item(stream, hook):
        stream[:, 2] = 0

    for name, hook in [
        ("blocks.0.hook_resid_post", wipe_newest),
        ("blocks.1.attn.hook_pattern", wipe_newest_query),
    ]:
        with model.hooks([(name, hook)]), pytest.raises(interp.InputError, match=name):
            run(model, batch)
    with model.hooks(
        [("blocks.1.hook_resid_mid", wipe_an_item), ("hook_embed", lambda x, hook: x)]
    ):
        run(model, batch)
    assert model.intervention == "none"


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.7}, {"top_k": 4, "top_p": 0.7}])
def test_top_k_and_top_p_keep_the_likeliest_values(model, options):
    prompts = model.to_tokens("copy: red circle solid").expand(1500, -1)
    drawn = model.generate(prompts, 1, do_sample=True, temperature=3.0, seed=1, **options)
    kinds = model.suite.split_logits(model(prompts[0])[0, -1].detach().double())["kind"]
    ranked, order = (kinds / 3).softmax(0).topk(options.get("top_k", 8))
    kept = 1
    while kept < len(ranked) and ranked[:kept].sum() / ranked.sum() < options.get("top_p", 1):
        kept += 1
    counts = torch.bincount(drawn[:, -1].clamp(max=8) - 1, minlength=8)[order[:kept]]
    assert 1 < kept < 8 and counts.sum() == 1500
    assert stats.chisquare(counts, ranked[:kept] / ranked[:kept].sum() * 1500).pvalue > 0.001


@pytest.mark.parametrize("options", [{"temperature": 5}, {"top_k": 2}, {"top_p": 0.99}])
def test_an_option_of_sampling_takes_effect(model, batch, options):
    generate = partial(model.generate, batch, 6, stop_at_eos=False)
    assert torch.equal(generate(seed=1, **options), generate(seed=1, do_sample=True, **options))
    assert not torch.equal(generate(seed=1, **options), generate())
    with torch.random.fork_rng():
        assert not torch.equal(generate(**options), generate(**options))
    with pytest.raises(interp.InputError, match="do nothing"):
        generate(do_sample=False, **options)


def test_other_stops_and_return_types():
    model, text = interp.constructed_model(), "reverse: red circle solid 1, blue star empty 5"
    star = model.to_single_token("blue star empty 5")
    tokens = model.generate(text, eos_token_id=[star], return_type="tokens")
    assert plain.real(tokens[0])[4:] == [model.to_single_token("<reverse>"), star]
    assert model.generate(model.to_tokens(text), return_type="str") == [model.generate(text)]


def test_without_a_seed_sampling_follows_torchs_own(model):
    prompts = model.suite.sample(20, 4).prompts

    def generate(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return model.generate(prompts, 2, do_sample=True, temperature=3.0)

    assert torch.equal(generate(1), generate(1))
    assert not torch.equal(generate(1), generate(2))
