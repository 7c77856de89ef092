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
