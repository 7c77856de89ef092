"""Which tokens `view_tokens` shows, and with what. test_pages.py opens its page."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

import interp
from interp import InputError

NEURONS = "blocks.0.mlp.hook_post"


@pytest.fixture
def acts(model, batch):
    return interp.collect(model, batch, NEURONS, role=["output", "task"])


@pytest.fixture
def words():
    """Three prompts of one topic, in shuffled lines. Dimension 1 is 10 * prompt + pos."""
    meta = pd.DataFrame({"prompt": [0, 0, 1, 1, 2, 2], "pos": [0, 1, 0, 1, 1, 4], "topic": "a"})
    meta = meta.assign(word=list("abcdef")).iloc[[3, 0, 5, 1, 2, 4]]
    values = np.stack([np.zeros(6), 10 * meta["prompt"] + meta["pos"]], axis=1)
    return interp.Activations.from_arrays(values, meta, "topic", item="word")


def test_a_neuron_paints_its_own_tokens_within_the_whole_row(model, batch, acts):
    _, cache = model.run_with_cache(batch.tokens)
    wanted = cache[NEURONS][..., 5].masked_fill(~batch.mask(["output", "task"]), 0)
    row = int(wanted.abs().amax(1).argmax())
    view = pickle.loads(pickle.dumps(interp.view_tokens(acts, [2, 5], top=2)))
    painting = view.paintings[1]
    assert (painting.name, painting.texts[0].title.split(",")[0]) == ("neuron 5", f"row {row}")
    assert painting.texts[0].tokens == model.to_str_tokens(batch[row].tokens[0])
    painted = painting.values[0]
    np.testing.assert_allclose(np.nan_to_num(painted), wanted[row, : len(painted)], atol=1e-5)
    assert np.isnan(painted[1])


def test_saved_activations_name_the_same_tokens(acts, tmp_path):
    loaded = interp.Activations.load(acts.save(tmp_path / "acts.safetensors"))
    pd.testing.assert_frame_equal(*(interp.view_tokens(side, 0).table for side in (acts, loaded)))


def test_arrays_are_put_in_order_and_gaps_are_marked(words):
    (painting,) = interp.view_tokens(words, 1, top=2).props
    assert painting["texts"] == [
        {"title": "prompt 2", "tokens": list("…e…f"), "values": [None, 21, None, 24]},
        {"title": "prompt 1", "tokens": list("cd"), "values": [10, 11]},
    ]


def test_every_way_to_give_values_paints_alike(words):
    column = words.values[:, 1]
    series = pd.Series(column, words.meta.index).iloc[::-1]
    tensor = torch.tensor(column, dtype=torch.bfloat16, requires_grad=True)
    words = words.map(lambda values, meta: (values, meta.assign(mine=values[:, 1])))
    ways = [
        np.int64(1),
        torch.tensor(1),
        column,
        column.tolist(),
        tensor,
        series,
        series.to_frame(),
    ]
    table = interp.view_tokens(words, dict(enumerate([*ways, "mine"]))).table
    by_token = table.pivot(index="name", columns="token", values="value")
    assert by_token.to_numpy().tolist() == [[0, 1, 10, 11, 21, 24]] * 8


def test_a_prompt_that_is_there_twice_is_shown_twice():
    meta = pd.DataFrame({"prompt": 0, "pos": [0, 1, 0, 1], "token": ["a", " b"] * 2, "text": "a b"})
    view = interp.view_tokens(interp.Activations.from_arrays(np.eye(4), meta, "prompt"), 3)
    assert [text["values"] for text in view.props[0]["texts"]] == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("estimator", "kind"), [(None, "probability"), (RidgeClassifier(), "score")]
)
def test_a_probes_classes_light_up_on_their_own_items(model, estimator, kind):
    acts = interp.collect(model, model.suite.sample(30, 6, task="copy"), "hook_embed", role="input")
    probe = interp.fit_probe(acts, "color", estimator=estimator, baselines=[])
    table = interp.view_tokens(acts, probe, top=None).table
    best = table.loc[table.groupby("line")["value"].idxmax()]
    assert list(best["name"]) == [f"{kind} of color = {name.split()[1]}" for name in best["token"]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (2, "no dimension 2"),
        (-1, "no dimension -1"),
        (np.zeros(5), r"Pass 6 values.*not shape \(5,\)"),
        (np.full(6, np.inf), "infinity"),
        ("word", "painted by numbers"),
        ("wrod", "Did you mean 'word'"),
        (pd.Series(np.zeros(6)), "by label or by place"),
        ({}, "painted by numbers"),
        (np.zeros((6, 40_000)), "Lower top="),
    ],
)
def test_values_that_do_not_fit_are_refused(words, values, message):
    with pytest.raises(InputError, match=message):
        interp.view_tokens(words, values)


def test_what_cannot_be_told_is_asked_for():
    acts = interp.Activations.from_arrays(np.eye(2), pd.DataFrame({"piece": ["a", "b"]}))
    with pytest.raises(InputError, match="could be dimensions"):
        interp.view_tokens(acts, [1, 0], token="piece")
    with pytest.raises(InputError, match="token="):
        interp.view_tokens(acts, 0)
    assert list(interp.view_tokens(acts, 0, token="piece").table["token"]) == ["a", "b"]
