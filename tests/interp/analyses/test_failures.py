import numpy as np
import plain
import pytest
import torch

import interp
from interp import InputError, Suite
from interp.analyses.failures import least_margins
from interp.tasks.sampling import mutate

SORTS = ["sort_shape", "sort_color"]
SUITES = {
    "paper": Suite(),
    "full pool": Suite(n_labels=6),
    "repeats": Suite(repeats=True),
    "shuffled": Suite(tasks=SORTS, labels="shuffled"),
    "index": Suite(labels="index"),
    "none": Suite(tasks=SORTS, labels="none"),
    "held out": Suite(held_out=["red", "reverse: star", "copy: solid"]),
    "one task": Suite(tasks=["group_shape"], task_tokens=False),
}


def is_wrong(model, texts):
    """By plain generation, which the search does not use."""
    batch = model.suite.parse(texts)
    said = model.generate(batch)
    return [plain.real(a) != plain.real(b) for a, b in zip(said, batch.tokens, strict=True)]


@pytest.fixture
def rarely_wrong():
    """Its logit of blue falls with each red star that is dotted, and fails at three of a kind."""
    model = interp.constructed_model(suite=Suite(tasks=["copy"], n_labels=12, repeats=True))
    vocab, unembed = model.suite.vocab, model.unembed

    def weaken(module, inputs, logits):
        values = vocab.decode(model.current_pass.tokens)[:, 1:9, :3]
        is_input = torch.from_numpy(model.current_pass.layout.mask("input"))[:, 1:9]
        matches = ((values == torch.tensor([3, 1, 2])).sum(-1) * is_input).topk(
            min(3, values.shape[1])
        )
        logits[..., 0] += (matches.values.sum(1) * 20 / 8.5)[:, None]
        return logits

    unembed.register_forward_hook(weaken)
    return model


def test_a_planted_rare_fault_is_found_and_shrunk_to_its_cause(rarely_wrong):
    sample = rarely_wrong.suite.sample(500, 5)
    assert interp.evaluate(rarely_wrong, sample)["exact"].all()
    found = interp.find_failures(rarely_wrong, 5, climbs=12, rounds=150)
    assert found.broken >= 3
    for text in found.texts:
        assert text.count("star red dotted") == text.count(",") + 1 == 3


@pytest.mark.parametrize("name", SUITES)
def test_changes_keep_to_the_rules_and_reach_every_item_and_label(name):
    suite, rng = SUITES[name], np.random.default_rng(0)
    start = batch = suite.sample(20, (1, 6))
    for _ in range(40):
        batch = mutate(batch, rng)
    assert torch.equal(suite.parse(batch.texts).tokens, batch.tokens)  # which checks the rules
    assert np.array_equal(batch.lengths, start.lengths)
    if suite.held_out:
        assert not batch.meta["held_out"].any()
    before, after = (side.meta.query("role == 'input'") for side in (start, batch))
    assert (before["item"] != after["item"]).mean() > 0.8
    if name in ("paper", "shuffled"):
        assert (before["label"] != after["label"]).mean() > 0.8
        assert after.groupby("row")["label"].is_monotonic_increasing.all() == (name == "paper")


@pytest.mark.parametrize("name", SUITES)
def test_failures_are_wrong_distinct_and_minimal_in_any_suite(name):
    suite = SUITES[name]
    model = interp.constructed_model(suite=suite)
    head = next(part for part, role in model.roles.items() if role == "key 2")
    model.blocks[1].attn.W_O.data[int(head[3:])] = 0
    found = interp.find_failures(model, 5, climbs=12, rounds=4)
    assert 0 < len(found) <= found.broken <= found.climbs == 12
    assert len(set(found.texts)) == len(found)
    assert found.lengths.tolist() == sorted(found.lengths)
    assert all(is_wrong(model, found.texts))
    smaller = []
    for text in found.texts:
        task, _, items = text.partition(": ")
        items = [item.split(" #")[0] if name == "index" else item for item in items.split(", ")]
        smaller += [f"{task}: {', '.join(items[:i] + items[i + 1 :])}" for i in range(len(items))]
    assert not any(is_wrong(model, smaller))


def test_the_margin_is_the_least_over_steps_and_fields(model, batch):
    expected = []
    for row in map(plain.real, batch.tokens):
        logits, margins = model(torch.tensor([row]))[0], []
        for pos in range(len(row) // 2 - 1, len(row) - 1):
            *fields, kinds = plain.fields(model.suite, logits[pos])
            token = row[pos + 1]
            wanted = [(kinds, min(token, 8) - 1)]
            wanted += (
                zip(fields, plain.unpack(model.suite, token), strict=True) if token > 7 else []
            )
            for scores, value in wanted:
                margins.append(scores[value] - max(np.delete(scores.tolist(), value)))
        expected.append(min(margins).item())
    assert least_margins(model, batch) == pytest.approx(expected, abs=1e-4)


def test_it_asks_which_lists_need_a_head():
    model = interp.constructed_model(suite=Suite(tasks=["copy", "sort_shape"], n_labels=12))
    texture_head = next(part for part, role in model.roles.items() if role == "key 3")
    with interp.ablate(model, texture_head):
        found = interp.find_failures(model, 12, climbs=24, rounds=15)
    assert set(found.rows["task"]) == {"sort_shape"} and set(found.lengths) == {2}
    inputs = found.meta.query("role == 'input'").groupby("row")
    assert (inputs[["shape", "color"]].nunique() == 1).all(axis=None)


def test_finding_none_is_a_result():
    model = interp.constructed_model()
    found = interp.find_failures(model, climbs=4, rounds=2)
    assert (len(found), found.broken, found.climbs, found.texts) == (0, 0, 4, [])
    other = model.suite.sample(1, 3)
    assert (found + other).texts == (other + found).texts == other.texts
    with pytest.raises(InputError, match="empty: it holds the failures from 0 of 4 climbs"):
        interp.evaluate(model, found)


def test_a_seed_decides_it(model):
    first, again, other = (
        interp.find_failures(model, seed=seed, climbs=6, rounds=2).texts for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 51}, "at most 50"),
        ({"task": "sort"}, "Unknown task"),
        ({"climbs": 0}, "climbs must be"),
        ({"rounds": 1.5}, "rounds must be"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(InputError, match=message):
        interp.find_failures(model, **options)


def test_shrinking_stops_at_the_shortest_length():
    model = interp.constructed_model()
    with interp.ablate(model, "L1H1"):  # which breaks every list
        found = interp.find_failures(model, (5, 9), climbs=6, rounds=5, shortest=5)
        assert found.lengths.tolist() == [5] * 6
    with pytest.raises(InputError, match="Raise length"):
        interp.find_failures(model, (4, 9), shortest=5)
