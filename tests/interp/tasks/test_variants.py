"""Repeated items, shuffled labels, held-out items and batches from arrays."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats

import interp
from interp import Feature, InputError, Suite, Task

SORTS = ["sort_shape", "sort_color"]
FEW = [Feature(name="size", values=["s", "m", "l"]), Feature(name="tone", values=["dark", "pale"])]
BY_SIZE = Task(name="by_size", keys=["-size"])
BY_BOTH = Task(name="by_both", keys=["-size", "tone"])
HELD = ["red circle", "Reverse : color=blue"]


def halves(batch):
    """Each row's task, input and answer, the last two as lists of dicts."""
    columns = [*batch.suite.feature_names, "label"]
    for _, row in batch.meta.groupby("row"):
        sides = [row.loc[row["role"] == role, columns] for role in ("input", "output")]
        yield row["task"].iloc[0], *(side.to_dict("records") for side in sides)


def is_held(meta):
    """`HELD`, by hand."""
    red_circle = (meta["color"] == 1) & (meta["shape"] == 0)
    return red_circle | ((meta["color"] == 4) & (meta["task"] == "reverse"))


def test_repeats_are_independent_draws_and_ties_keep_their_input_order():
    suite = Suite(features=FEW, tasks=[BY_BOTH], n_labels=30, repeats=True)
    assert suite.max_length == 30
    for _, given, answer in halves(suite.sample(10, (1, 30))):
        assert answer == sorted(given, key=lambda item: (-item["size"], item["tone"]))
    items = suite.sample(3_000, 2).sequences.items
    assert stats.chisquare(np.bincount(6 * items[:, 0] + items[:, 1], minlength=36)).pvalue > 1e-3
    assert suite.parse("s dark, s dark").meta["item"].dropna().tolist() == [0] * 4


def test_shuffled_labels_say_nothing_of_the_order():
    suite = Suite(features=FEW, tasks=[BY_BOTH], n_labels=9, labels="shuffled")
    orders = suite.sample(1_200, 3).sequences.labels.argsort(axis=1)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 1e-3
    for _, given, answer in halves(suite.sample(5, (2, 6))):
        assert answer == sorted(given, key=lambda item: (-item["size"], item["tone"]))
    assert suite.parse("s dark 7, l pale 2").meta["label"].dropna().tolist() == [7, 2, 2, 7]


def test_shuffled_labels_allow_just_the_keys_whose_answer_ignores_the_input_order():
    names = ["size", "-tone", "position", "-position"]
    reorderings = [list(np.roll(np.arange(6), shift)) for shift in range(6)]
    for keys in (keys for n in range(4) for keys in itertools.permutations(names, n)):
        suite = Suite(features=FEW, tasks=[Task(name="mine", keys=keys)])
        tokens = suite.batch(reorderings).layout["item"]
        if len(np.unique(tokens[:, 8:], axis=0)) == 1:
            suite.replace(labels="shuffled")
        else:
            with pytest.raises(InputError, match="mine depend on the order of the input"):
                suite.replace(labels="shuffled")


def test_a_function_under_shuffled_labels_is_checked_on_every_answer():
    @interp.register_task
    def leaves_ties(items):
        return items["size"]

    @interp.register_task
    def reads_position_rarely(items):
        key = 2 * items["size"] + items["tone"]
        return items["position"] if key.shape[1] == 3 else key

    with pytest.raises(InputError, match="leaves_ties depend on the order"):
        Suite(features=FEW, tasks=[BY_BOTH, leaves_ties], labels="shuffled")
    suite = Suite(features=FEW, tasks=[reads_position_rarely], labels="shuffled")
    assert len(suite.sample(9, (4, 6)).tokens) == 9
    with pytest.raises(InputError, match="reads_position_rarely depend on the order"):
        _ = suite.sample(9, (3, 6)).tokens


@pytest.mark.parametrize("repeats", [False, True])
def test_each_split_draws_its_own_items(repeats):
    suite = Suite(tasks=["copy", "reverse", "sort_shape"], held_out=HELD, repeats=repeats)
    seen, held_out, shared = (
        suite.sample(80, (1, 40), split=split) for split in ("seen", "held_out", "shared")
    )
    items = seen.meta.query("role == 'input'")
    assert not is_held(items).any()
    sizes = items.groupby("task")["item"].nunique().to_dict()
    assert sizes == {"copy": 120, "reverse": 95, "sort_shape": 120}
    assert seen.rows.groupby("task")["sequence"].agg(tuple).nunique() == 2
    assert shared.meta["item"].nunique() == 95
    assert shared.rows["sequence"].nunique() == 80

    meta = held_out.meta
    items = meta.query("role == 'input'")
    assert is_held(items).groupby(items["row"]).any().all()
    assert items["held_out"].tolist() == is_held(items).astype(int).tolist()
    assert items.duplicated(["row", "item"]).any() == repeats
    wanted = meta["next_held_out"].dropna().tolist()
    assert wanted == meta.query("role == 'output'")["held_out"].tolist()


def test_tasks_may_hold_out_every_item_between_them(make_model):
    suite = Suite(
        features=FEW, tasks=["copy", BY_SIZE], held_out=["copy: dark", "by_size: pale"], n_labels=9
    )
    assert suite.max_length == 3
    model = make_model(suite)
    with interp.ablate(model, "L0H0", "mean"):
        assert len(interp.evaluate(model, suite.sample(2, 3, split="held_out"))) == 4
    assert len(interp.evaluate(model, suite.replace(held_out=[]).sample(2, 6))) == 4
    with pytest.raises(InputError, match="hold out all but 0 items"):
        suite.sample(2, 3, split="shared")


@pytest.mark.parametrize("change", ["color", "label"])
@pytest.mark.parametrize(
    "suite",
    [
        Suite(repeats=True),
        Suite(tasks=SORTS, labels="shuffled"),
        Suite(tasks=["copy", "reverse"], held_out=HELD),
    ],
)
def test_a_pair_differs_in_one_value_and_stays_in_its_suite(suite, change):
    pairs = suite.pairs(suite.sample(60, (1, 12)), change)
    base, source = (side.meta.query("role == 'input'") for side in (pairs.base, pairs.source))
    columns = [*suite.feature_names, "label"]
    differences = (base[columns] != source[columns]).groupby(base["row"]).sum()
    assert (differences[change] == 1).all()
    assert (differences.sum(axis=1) == 1).all()
    assert not (suite.held_out and is_held(source).any())
    rows = source.groupby("row")
    suite.batch(rows["item"].agg(list).tolist(), rows["label"].agg(list).tolist())  # is accepted


def test_a_pair_of_tasks_needs_items_that_both_are_trained_on():
    suite = Suite(tasks=["copy", "reverse"], held_out=HELD)
    with pytest.raises(InputError, match="split='shared'"):
        suite.pairs(suite.sample(5, 20), "task")
    assert not is_held(suite.pairs(suite.sample(5, 20, split="shared"), "task").source.meta).any()


def test_analyses_count_copies_of_an_item_apart(make_model):
    suite = Suite(features=FEW, tasks=[BY_SIZE], repeats=True)
    model, batch = make_model(suite), suite.batch([[0, 0, 5], [3, 2, 3]])
    acts = interp.collect(model, batch, "blocks.0.hook_resid_post", ["input", "output"])
    assert np.bincount(acts.units).tolist() == [2] * 6

    inputs = acts.where(role="input").values.reshape(2, 3, -1)
    directions = inputs / np.linalg.norm(inputs, axis=-1, keepdims=True)
    expected = (directions[0, 0] @ directions[0, 1] + directions[1, 0] @ directions[1, 2]) / 2
    table = interp.group_similarity(model, batch, acts.site).set_index("shared")
    assert table.loc["tone", "mean"] == pytest.approx(expected, abs=1e-5)

    maps = interp.attention_maps(model, batch, 1)
    assert maps.meta.query("role == 'input'")["pos"].tolist() == [1, 2, 3]
    (relation,) = interp.tasks.relations.find_relations("next_item")
    assert np.nonzero(relation.mask(batch.layout)[0])[1].tolist() == [3, 1, 2]


def test_a_batch_from_arrays_is_the_typed_one():
    suite = Suite()
    typed = suite.parse(["circle red solid 3, star blue empty 40", "cross orange dotted 0"])
    for items in ([[6, 95], [102]], [np.array([[0, 1, 1], [3, 4, 0]]), torch.tensor([[4, 0, 2]])]):
        assert torch.equal(suite.batch(items, [[3, 40], [0]]).tokens, typed.tokens)
    assert torch.equal(suite.batch([6, 95], [3, 40], "copy").tokens, typed[0].tokens)

    sampled = suite.sample(3, 7)
    items, labels = sampled.sequences.items.copy(), torch.tensor(sampled.sequences.labels)
    given = suite.batch(items, labels)
    items[:] = 0
    assert torch.equal(given.tokens, sampled.tokens)


def test_a_suite_stores_its_variants():
    suite = Suite(repeats=True, held_out="red")
    assert Suite(**suite.model_dump(mode="json")) == suite


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Suite(labels="shuffled"), "copy, reverse, group_shape, group_color depend"),
        (lambda: Suite(tasks=SORTS, labels="shuffled", repeats=True), "equal items keep"),
        (lambda: Suite(tasks=SORTS, labels="shuffled").batch([1, 2], [4, 4]), "all different"),
        (lambda: Suite(held_out=["rde"]), "Did you mean 'red'"),
        (lambda: Suite(held_out=["revers: red"]), "Did you mean 'reverse'"),
        (lambda: Suite(held_out=["red blue"]), "two values of color"),
        (lambda: Suite(held_out=["copy:"]), "Name a value"),
        (lambda: Suite(held_out=["red 3"]), "label cannot be held out"),
        (lambda: Suite(held_out=[{"color": "red"}]), "in words"),
        (lambda: Suite(features=FEW, tasks=["copy"], held_out=["dark", "pale"]), "0 item"),
        (lambda: Suite(held_out="red", n_labels=200).sample(1, 101), "not held out"),
        (lambda: Suite().sample(1, 3, split="held_out"), "holds nothing out"),
        (lambda: Suite().sample(1, 3, split="heldout"), "Did you mean 'held_out'"),
        (
            lambda: Suite(held_out="copy: red").sample(1, 3, task="reverse", split="held_out"),
            "'reverse' holds nothing out",
        ),
        (lambda: Suite().batch([[1, 1]]), "appears twice"),
        (lambda: Suite().batch([[1, 125]]), "0 to 124"),
        (lambda: Suite().batch([[1, -1]]), "without padding"),
        (lambda: Suite().batch([[[0, 5, 0]]]), "color 5 is outside"),
        (lambda: Suite().batch([[[0, 1]]]), "has shape"),
        (lambda: Suite().batch([1, [2, 3]]), "has shape"),
        (lambda: Suite().batch([[1.5, 2]]), "must be integers"),
        (lambda: Suite().batch("red circle solid"), "suite.parse"),
        (lambda: Suite().batch([]), "at least one"),
        (lambda: Suite().batch(3), "at least one"),
        (lambda: Suite().batch([[1], []]), "has no items"),
        (lambda: Suite().batch([range(51)]), "more labels"),
        (lambda: Suite().batch([[1, 2]], [[5, 4]]), "ascending"),
        (lambda: Suite().batch([[1, 2]], [[5, 50]]), "from 0 to 49"),
        (lambda: Suite().batch([[1, 2]], [[5]]), "one label for each"),
        (lambda: Suite(labels="index").batch([[1, 2]], [[1, 2]]), "by position"),
        (lambda: Suite().batch([[1], [2]], task=["copy", "copy"]), "name each once"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
