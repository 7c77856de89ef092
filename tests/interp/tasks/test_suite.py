import numpy as np
import pandas as pd
import plain
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy import stats

import interp
from interp import Feature, InputError, Suite, Task

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)


@pytest.mark.parametrize("task", plain.RULES)
@pytest.mark.parametrize("task_tokens", [True, False])
def test_rows_follow_the_papers_rules(task, task_tokens):
    suite = Suite() if task_tokens else Suite(tasks=[task], task_tokens=False)
    lead = [1 + suite.task_names.index(task)] * task_tokens
    eos = plain.n_special(suite) - 1
    for row in map(plain.real, suite.sample(30, (1, 50), seed=2, task=task).tokens):
        inputs = row[len(lead) : row.index(eos)]
        items = [plain.unpack(suite, token) for token in inputs]
        answer = [plain.pack(suite, item) for item in plain.RULES[task](items)]
        assert row == [*lead, *inputs, eos, *lead, *answer, eos]
        assert len({item[:3] for item in items}) == len(items)
        assert [item[3] for item in items] == sorted({item[3] for item in items})


@seeded
@given(st.data())
def test_any_suite_sorts_as_python_does(data):
    sizes = data.draw(st.lists(st.integers(2, 5), min_size=1, max_size=4))
    features = [
        Feature(name=f"f{i}", values=[f"v{i}{j}" for j in range(n)]) for i, n in enumerate(sizes)
    ]
    columns = data.draw(st.lists(st.integers(0, len(sizes)), unique=True, max_size=3))
    signs = [data.draw(st.sampled_from([1, -1])) for _ in columns]
    names = [*(feature.name for feature in features), "position"]
    keys = ["-" * (sign < 0) + names[column] for column, sign in zip(columns, signs, strict=True)]
    suite = Suite(
        features=features, tasks=[Task(name="t", keys=keys)], n_labels=data.draw(st.integers(1, 20))
    )
    batch = suite.sample(3, (1, suite.max_length), seed=data.draw(st.integers(0, 99)))

    for row in map(plain.real, batch.tokens):
        half = len(row) // 2
        items = [plain.unpack(suite, token) for token in row[1 : half - 1]]
        # Labels ascend, so they order items as positions do.
        items.sort(key=lambda item: [s * item[c] for c, s in zip(columns, signs, strict=True)])
        assert row[half + 1 : -1] == [plain.pack(suite, item) for item in items]
    ids = torch.arange(suite.vocab.size)
    assert torch.equal(suite.vocab.encode(suite.vocab.decode(ids)), ids)


def test_lengths_items_and_labels_are_uniform():
    inputs = Suite().sample(4000, (5, 25), seed=0, task="copy").meta.query("role == 'input'")
    first = inputs[inputs["pos"] == 1]
    for values, n in [(first["length"], 21), (first["item"], 125), (inputs["label"], 50)]:
        assert values.nunique() == n
        assert stats.chisquare(values.value_counts().to_numpy(dtype=float)).pvalue > 0.001


def test_a_sample_follows_its_seed_and_purpose_and_not_its_tasks():
    suite = Suite()
    tokens = suite.sample(5, 8, seed=3).tokens
    assert torch.equal(tokens[1::6], suite.sample(5, 8, seed=3, task="reverse").tokens)
    assert not torch.equal(tokens, suite.sample(5, 8, seed=4).tokens)
    assert not torch.equal(tokens, suite.sample(5, 8, seed=3, purpose="test").tokens)


def test_position_baselines_label_items_by_input_index():
    meta = Suite(labels="index").sample(1, 4, task="reverse").meta
    assert meta["label"].dropna().tolist() == [0, 1, 2, 3, 3, 2, 1, 0]


def test_meta_of_a_known_row():
    text = "square red solid 3, circle blue empty 7"
    meta = Suite().parse(text, task="group_shape").meta
    assert meta["role"].tolist() == [
        "task",
        "input",
        "input",
        "eos",
        "task",
        "output",
        "output",
        "eos",
    ]
    assert meta["segment"].tolist() == ["prompt"] * 4 + ["answer"] * 4
    expected = {
        "shape": [-1, 1, 0, -1, -1, 0, 1, -1],
        "label": [-1, 3, 7, -1, -1, 7, 3, -1],
        "next_color": [-1, -1, -1, -1, 4, 1, -1, -1],
        "next_label": [-1, -1, -1, -1, 7, 3, -1, -1],
        "rank": [-1, 1, 0, -1, -1, 0, 1, -1],
        "step": [-1, -1, -1, -1, 0, 1, -1, -1],
    }
    assert meta[list(expected)].fillna(-1).to_dict("list") == expected


@pytest.mark.parametrize("suite", [Suite(), Suite(tasks=["sort_color"], task_tokens=False)])
def test_meta_has_a_line_per_real_token_and_next_columns_before_outputs(suite):
    batch = suite.sample(5, (1, 9), seed=0)
    meta = batch.meta
    assert meta[["row", "pos"]].to_numpy().tolist() == batch.tokens.nonzero().tolist()
    before_output = (meta["role"].shift(-1) == "output").to_numpy()
    assert np.array_equal(batch.mask("predicting")[batch.mask()], before_output)
    for name in ["shape", "color", "texture", "label"]:
        following = meta[name].shift(-1).where(before_output)
        pd.testing.assert_series_equal(meta[f"next_{name}"], following, check_names=False)


def test_a_task_written_as_a_function():
    @interp.register_task
    def middle_first(items):
        return abs(items["position"] - items["position"].mean(axis=1, keepdims=True))

    batch = Suite(tasks=[middle_first], labels="index").sample(2, (4, 5), even_lengths=True)
    assert batch.meta.query("role == 'output'")["label"].tolist() == [1, 2, 0, 3, 2, 1, 3, 0, 4]


def test_typed_sequences_ignore_case_spacing_and_word_order(other_suite):
    suite = Suite()
    tidy = suite.parse("red circle solid, blue square dotted").tokens
    assert torch.equal(tidy, suite.parse("  SOLID Red\tcircle,square  dotted BLUE, ").tokens)
    assert [plain.unpack(suite, t)[:3] for t in tidy[0, 1:3].tolist()] == [(0, 1, 1), (1, 4, 2)]
    assert other_suite.parse("É very  large").meta.loc[1, ["size", "$cost$ <b>"]].tolist() == [1, 2]


@pytest.mark.parametrize("change", ["task", "color", "label"])
def test_pairs_differ_in_exactly_one_thing(change):
    suite = Suite()
    pairs = suite.pairs(suite.sample(20, (1, 30), seed=0), change)
    columns = ["shape", "color", "texture", "label"]
    base, source = (b.meta.query("role == 'input'") for b in (pairs.base, pairs.source))
    changed = (base[columns] != source[columns]).groupby(base["row"]).sum()
    assert (changed == [name == change for name in columns]).all(axis=None)
    assert ((pairs.base.task != pairs.source.task) == (change == "task")).all()
    assert not source.duplicated(["row", "item"]).any()
    assert (source.groupby("row")["label"].diff().dropna() > 0).all()


TWO = [Feature(name="a", values=["x", "y"])]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Suite().sample(1, 5, task="revers"), "Did you mean 'reverse'"),
        (lambda: Suite(tasks=["copy"]).sample(1, 5, task="reverse"), "Choose from: copy"),
        (lambda: Suite().sample(0, 5), "at least 1, not 0"),
        (lambda: Suite().sample(1, 51), "more labels"),
        (lambda: Suite(features=TWO, tasks=["copy"]).sample(1, 3), "more distinct items"),
        (lambda: Suite().sample(1, (9, 5)), "is empty"),
        (lambda: Suite().sample(10**9, 50), "the limit is"),
        (lambda: Suite().sample(1, 5, seed=-1), "seed must be"),
        (lambda: Suite().sample(1, 5).mask("outputs"), "Did you mean 'output'"),
        (lambda: Suite().sample(1, 5)[[]], "empty batch"),
        (lambda: Suite(features=TWO), "Pass tasks= too"),
        (lambda: Suite(features=TWO, tasks=["group_shape"]), "sort key of 'group_shape'"),
        (lambda: Suite(task_tokens=False), "one task"),
        (lambda: Suite(tasks=["copy", "copy"]), "appears twice"),
        (lambda: Suite(tasks=[Task(name="all", keys=[])]), "Rename task"),
        (lambda: Suite(n_label=3), "Did you mean 'n_labels'"),
        (lambda: Suite(tasks=[Task(name="lost", keys=None)]).sample(1, 3).tokens, "not registered"),
        (lambda: Suite().parse("red circle solid, solid red circle"), "appears twice"),
        (lambda: Suite().parse("red circel solid"), "Did you mean 'circle'"),
        (lambda: Suite().parse("red circle"), "has no texture"),
        (lambda: Suite().parse(" , "), "is empty"),
        (lambda: Suite().parse("red circle solid 4, red star solid 2"), "ascending"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_split_keeps_each_sequence_on_one_side():
    first, rest = interp.Suite().sample(8, 3).split(0.25, seed=1)
    assert (len(first), len(rest)) == (2 * 6, 6 * 6)
    assert sorted([*set(first.sequence), *set(rest.sequence)]) == list(range(8))
