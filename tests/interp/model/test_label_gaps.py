"""What is particular to label gaps. `test_variants.py` compares them with a plain forward pass."""

import pytest
import torch

import interp
from interp import InputError

GAP_WEIGHTS = "blocks.0.attn.hook_gap_weights"


@pytest.fixture
def model(make_model):
    return make_model(label_gaps=True)


def test_planted_weights_find_the_nearest_later_label(model):
    def nearest_later(weights, hook):
        return torch.tensor([60.0, 0, 0, -10, 0, 0, 0]).expand_as(weights)

    text = "copy: red star solid 3, red cross solid 4, blue star empty 20, blue cross empty 45"
    batch = model.suite.parse(text)
    with model.hooks(
        [(GAP_WEIGHTS, nearest_later), ("blocks.0.attn.hook_q", lambda q, hook: 0 * q)]
    ):
        _, cache = model.run_with_cache(batch)
    # From the answer's task token, and then from its first three items.
    assert cache["pattern", 0][0, 0, 6:10].argmax(-1).tolist() == [1, 2, 3, 4]


def test_a_key_that_is_no_item_gets_no_term(model):
    batch = model.suite.sample(2, 5)
    with model.hooks([("blocks.0.attn.hook_q", lambda q, hook: 0 * q)]):
        scores = model.run_with_cache(batch)[1]["attn_scores", 0][:, 0, -1]
    is_item = batch.mask(["input", "output"])
    assert (scores[~is_item] == 0).all()
    assert (scores[is_item] != 0).all()


def test_what_takes_a_score_for_a_dot_product_is_refused(model):
    for read in (
        lambda: model.QK,
        lambda: model.blocks[0].attn.QK,
        lambda: model.all_composition_scores("Q"),
        lambda: interp.attention_tables(model, model.suite.sample(8, 5), layer=1),
    ):
        with pytest.raises(InputError, match="label_gaps"):
            read()


def test_it_needs_ascending_labels_and_the_tokens(model):
    with pytest.raises(InputError, match="no labels"):
        interp.Architecture(label_gaps=True, encoding="rope")
    with pytest.raises(InputError, match="ascending"):
        interp.Transformer(
            interp.Suite(tasks=["sort_shape"], labels="shuffled"), model.architecture
        )
    batch = model.suite.sample(2, 5)
    stream = model(batch, stop_at_layer=1)
    with pytest.raises(InputError, match="pass tokens="):
        model(stream, start_at_layer=1)
    torch.testing.assert_close(model(stream, start_at_layer=1, tokens=batch.tokens), model(batch))


def test_one_heads_gap_weights_are_a_site_and_an_edit_cannot_take_half_a_query(make_model):
    model = make_model(label_gaps=True, heads=(2, 2))
    batch = model.suite.sample(2, 5)

    def silence(weights, hook):
        weights[:, :, 1] = 0

    expected = model.run_with_hooks(batch.tokens, fwd_hooks=[(GAP_WEIGHTS, silence)])
    assert not torch.allclose(expected, model(batch.tokens))
    for off in (interp.ablate(model, "L0H1.gap"), interp.edit(model, "L0H1.gap", torch.zeros_like)):
        with off:
            torch.testing.assert_close(model(batch.tokens), expected)
    with pytest.raises(interp.InputError, match="two parts"):
        interp.edit(model, "L0H1.q", torch.zeros_like)
