from contextlib import nullcontext

import pandas as pd
import plain
import pytest
import torch

import interp

MODES = ["teacher", "rollout", "free"]


def plain_table(model, batch, mode):
    return pd.DataFrame([plain.scores(model, plain.real(row), mode) for row in batch.tokens])


def assert_same(scores, expected):
    pd.testing.assert_frame_equal(scores[expected.columns], expected, check_names=False)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ablated", [False, True])
def test_scores_match_a_plain_loop(trained, mode, ablated):
    batch = trained.suite.sample(2, (3, 12), seed=5)
    with interp.ablate(trained, "L1H1") if ablated else nullcontext():
        assert_same(interp.evaluate(trained, batch, mode), plain_table(trained, batch, mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("suite", [None, interp.Suite(tasks=["copy"], task_tokens=False)])
def test_a_poor_models_scores_match_in_small_chunks(make_model, small_chunks, mode, suite):
    model = make_model(suite)
    with torch.no_grad():
        model.b_U[-2:] += 1.5  # so that some rows stop early and some run on
    batch = model.suite.sample(4, (1, 7), seed=0)
    assert_same(interp.evaluate(model, batch, mode), plain_table(model, batch, mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("raw", [False, True])
def test_a_users_hook_sees_whole_batches_in_order(model, batch, small_chunks, mode, raw):
    row = int(batch.lengths.argmax()) + 1
    pos, shapes = int(batch.lengths[row]) + 3, set()

    def edit(activation, row):
        shapes.add(activation.shape[:2])
        activation[row, pos:] *= -1

    intact = interp.evaluate(model, batch, mode)
    with model.hooks([("hook_embed", lambda activation, hook: edit(activation, 0))]):
        expected = plain.scores(model, plain.real(batch.tokens[row]), mode)
    shapes.clear()
    if raw:
        model.hook_embed.register_forward_hook(lambda _, __, activation: edit(activation, row))
    else:
        model.add_hook("hook_embed", lambda activation, hook: edit(activation, row))
    scores = interp.evaluate(model, batch, mode)

    assert shapes == {batch.tokens.shape}
    assert scores.loc[row, list(expected)].to_dict() == pytest.approx(expected)
    assert expected["item_accuracy"] != pytest.approx(intact["item_accuracy"][row])
    assert scores.pop("intervention")[0].startswith("your own hooks")
    assert intact.pop("intervention")[0] == "none"
    pd.testing.assert_frame_equal(scores.drop(row), intact.drop(row), atol=1e-4)


def test_positions_not_yet_generated_are_padding(model, batch):
    seen = []
    model.add_hook("hook_embed", lambda embed, hook: seen.append(embed.any(-1).sum(1)))
    interp.evaluate(model, batch, "rollout")
    half = torch.tensor(batch.lengths) + 2
    assert torch.equal(
        torch.stack(seen), torch.stack([(half + i).minimum(2 * half) for i in range(half.max())])
    )


@pytest.mark.parametrize("mode", MODES)
def test_token_scores_average_to_row_scores(model, batch, small_chunks, mode):
    tokens, rows = interp.evaluate_tokens(model, batch, mode), interp.evaluate(model, batch, mode)
    columns = ["item_accuracy", "label_accuracy", "color_accuracy"]
    pd.testing.assert_frame_equal(tokens.groupby("row")[columns].mean(), rows[columns])
    assert tokens["step"].tolist() == batch.meta["step"].dropna().tolist()


def test_token_scores_find_a_planted_error():
    model = interp.constructed_model()

    def spoil_step_2(z, hook):
        z[:, 7 + 2] *= -1

    with model.hooks([("blocks.1.attn.hook_z", spoil_step_2)]):
        tokens = interp.evaluate_tokens(model, model.suite.sample(3, 5))
    assert tokens.groupby("step")["label_accuracy"].mean().tolist() == [1, 1, 0, 1, 1]


@pytest.mark.parametrize("mode", MODES)
def test_nan_is_never_scored(model, batch, mode):
    model.add_hook("hook_embed", lambda embed, hook: embed * torch.nan)
    with pytest.raises(interp.InputError, match="NaN"):
        interp.evaluate(model, batch, mode)


def test_mistakes_are_named(model, batch):
    with pytest.raises(interp.InputError, match="Did you mean 'rollout'"):
        interp.evaluate(model, batch, "roll-out")
    with pytest.raises(interp.InputError, match="other labels"):
        interp.evaluate(model, interp.Suite(labels="index").sample(1, 3))


def test_the_papers_eos_measure_is_left_out_where_it_cannot_fail(make_model):
    model = make_model(interp.Suite(tasks="copy", task_tokens=False))
    assert "eos_accuracy_paper" not in interp.evaluate(model, model.suite.sample(2, 3))


@pytest.mark.parametrize("mode", MODES)
def test_the_predicted_values_are_those_of_a_plain_loop(make_model, other_suite, mode):
    model = make_model(other_suite)
    with torch.no_grad():
        model.b_U[-2:] += 1.5  # so that some rows stop early and some run on
    batch, vocab = model.suite.sample(4, (2, 5), seed=0), model.suite.vocab
    fields, expected = [*other_suite.feature_names, "label"], []
    for truth in map(plain.real, batch.tokens):
        fed = list(truth[: len(truth) // 2])
        for wanted in truth[len(fed) :]:
            logits = plain.fields(other_suite, plain.logits(model, fed)[-1])
            values = torch.stack([field.argmax() for field in logits])
            if mode != "free":
                values[-1] = vocab.decode(torch.tensor(wanted))[-1]
            is_item = values[-1] == vocab.item_kind and fed.count(vocab.eos) < 2
            if wanted >= vocab.first_item:
                expected.append(values[:-1].tolist() if is_item else [-1] * len(fields))
            fed.append(wanted if mode == "teacher" else int(vocab.encode(values)))

    tokens = interp.evaluate_tokens(model, batch, mode)
    predicted = tokens[[f"predicted_{field}" for field in fields]]
    assert predicted.fillna(-1).to_numpy().tolist() == expected
    assert predicted.isna().any(axis=None) == (mode == "free")
    assert tokens["wanted_size"].tolist() == batch.meta["next_size"].dropna().tolist()
    assert not interp.summarize(tokens)["metric"].str.startswith(("wanted", "predicted")).any()
