"""A target that is a coin toss for each thing that the model saw can be decoded only by a leak."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import interp
from interp import Activations, InputError
from interp.analyses.activations.splits import Splitter

FIXTURES = Path(__file__).parents[3] / "fixtures"


def things(count, copies, **columns):
    """Random vectors, each with a coin toss, and each in several rows."""
    rng, thing = np.random.default_rng(0), np.arange(count).repeat(copies)
    meta = pd.DataFrame({"thing": thing, "coin": rng.integers(2, size=count)[thing] == 1})
    return rng.normal(size=(count, 128))[thing], meta.assign(row=range(len(meta)), **columns)


def split_of(acts):
    return Splitter(acts, 0.25, seed=0).train_and_test()


def accuracy(acts):
    return interp.probe(acts, "coin", baselines=[])["accuracy"].item()


def test_equal_texts_stay_together_whatever_the_group(tmp_path):
    values, meta = things(100, 6)
    assert accuracy(Activations.from_arrays(values, meta, group="row")) > 0.9
    acts = Activations.from_arrays(values, meta.assign(text=meta["thing"].map(str)), group="row")
    renamed = acts.map(lambda values, meta: (2 * values, meta.drop(columns="text")))
    for same in (acts, renamed, Activations.load(renamed.save(tmp_path / "acts"))):
        assert accuracy(same) < 0.7


def with_a_partner(values, meta, weight=1.0):
    own, partner = np.random.default_rng(1).integers(len(meta), size=(2, 6 * len(meta)))
    lines = meta.iloc[own].assign(coin=meta["coin"].to_numpy()[partner])
    return np.hstack([values[own], weight * values[partner]]), lines


def doubled(values, meta):
    return 2 * values, meta


@pytest.fixture
def acts():
    values, meta = things(80, 3)
    return Activations.from_arrays(values[:, :8], meta, "thing", baselines={"other": values[:, 8:]})


@pytest.mark.parametrize("weight", [1, 1e-7])
def test_a_partners_coin_cannot_be_read_however_faint_the_partner(weight, tmp_path):
    values, meta = things(100, 1)
    acts = Activations.from_arrays(values, meta, "thing", baselines={"other": -values})
    pairs = acts.map(lambda values, meta: with_a_partner(values, meta, weight))
    assert accuracy(Activations.from_arrays(pairs.values, pairs.meta, "thing")) > 0.9
    fitted = interp.fit_probe(pairs, "coin")
    assert fitted.scores[["accuracy", "other"]].max(axis=None) < 0.7
    assert np.isnan(fitted.scores["low"].item())
    assert not fitted.is_test.any()

    loaded = Activations.load(pairs.save(tmp_path / "pairs"))
    np.testing.assert_array_equal(loaded.values, pairs.values)
    for same in (loaded, loaded.map(doubled), Activations.load(loaded.save(tmp_path / "again"))):
        with pytest.raises(InputError, match="Save before map"):
            accuracy(same)


def test_no_fit_is_scored_on_a_group_that_it_was_shown():
    """In the test, in the estimator's own folds and in the blocks of a code length."""
    overlaps = []

    class Spy(ClassifierMixin, BaseEstimator):
        def __init__(self, unused=0):
            self.unused = unused

        def fit(self, values, target):
            self.shown_, self.classes_ = set(values.ravel()), np.unique(target)
            return self

        def predict_proba(self, values):
            overlaps.append(len(self.shown_ & set(values.ravel())))
            return np.full((len(values), len(self.classes_)), 1 / len(self.classes_))

        def predict(self, values):
            return self.classes_[self.predict_proba(values).argmax(1)]

    meta = things(80, 2)[1]
    names = meta[["thing"]].to_numpy(float)
    acts = Activations.from_arrays(names, meta, "thing", baselines={"other": names + 100})
    pairs = acts.map(doubled).map(with_a_partner).where(thing=range(70))
    tuned = GridSearchCV(Spy(), {"unused": [0, 1]}, cv=3)
    line = interp.probe(pairs, "coin", estimator=tuned, scoring=["accuracy", "code_length"])
    assert line[["code_length", "code_length_other"]].notna().all(axis=None)
    assert len(overlaps) > 50
    assert not any(overlaps)


@pytest.mark.parametrize(
    "then",
    [
        lambda acts: acts,
        lambda acts: acts[acts.meta["row"] % 3 > 0],
        lambda acts: acts.where(thing=range(10, 80)),
        lambda acts: replace(acts, meta=acts.meta.assign(coin=acts.meta["row"] % 2)),
        lambda acts: pickle.loads(pickle.dumps(acts)),
        lambda acts: acts.by_row(),
    ],
)
def test_a_map_of_each_row_by_itself_changes_no_result(acts, then):
    flatten = FunctionTransformer(lambda values: values.reshape(len(values), -1))
    estimator = make_pipeline(flatten, RidgeClassifier())
    mapped, plain = (
        interp.fit_probe(then(each), "coin", estimator=estimator)
        for each in (acts.map(lambda values, meta: (values, meta.reset_index())), acts)
    )
    pd.testing.assert_frame_equal(*(each.scores.drop(columns="site") for each in (mapped, plain)))
    np.testing.assert_array_equal(mapped.is_test, plain.is_test)


def test_a_map_of_each_row_by_itself_keeps_its_code_length_and_can_be_saved(acts, tmp_path):
    mapped = acts.map(doubled)
    lines = [
        interp.probe(each, "coin", scoring="code_length")[["code_length", "low", "other"]]
        for each in (acts, mapped, Activations.load(mapped.save(tmp_path / "acts")))
    ]
    np.testing.assert_allclose(lines[1:], [lines[0]] * 2)


def test_each_side_is_centred_by_itself_and_keeps_its_rows(acts):
    split = split_of(acts.map(lambda values, meta: (values - values.mean(0), meta)))
    np.testing.assert_array_equal(split.is_test, split_of(acts).is_test)
    tested = acts.values[split.is_test]
    np.testing.assert_allclose(split.acts.values[split.is_test], tested - tested.mean(0))


def test_a_grouping_that_meta_has_is_split_before_the_map(acts):
    acts.meta["family"] = acts.meta["thing"] // 4
    is_test = split_of(acts.map(doubled, group="family")).is_test
    assert set(pd.Series(is_test).groupby(acts.meta["family"]).mean()) == {0, 1}


def in_a_loop(acts):
    first, _ = [acts.map(lambda v, m: (v[:, :k], m)) for k in (2, 4)]  # noqa: B023
    return first


def with_a_mask(acts):
    pairs = acts.map(with_a_partner)
    return pairs[pairs.meta["row"] > 5]


def with_a_column(acts):
    pairs = acts.map(with_a_partner)
    pairs.meta["coin"] = ~pairs.meta["coin"]
    return pairs


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a: a.map(lambda v, m: (v[:200], m.iloc[range(200)])), "any number of groups"),
        (lambda a: a.map(lambda v, m: (PCA(4).fit_transform(v), m)), "estimator's pipeline"),
        (lambda a: a.map(lambda v, m: (a.values[m.index], m)), "which other rows"),
        (lambda a: a.map(lambda v, m: (v, m.assign(n=m["row"] % 5)), group="n"), "before map"),
        (lambda a: replace(a.map(doubled), values=a.values), "only with map"),
        (in_a_loop, "bind a variable"),
        (with_a_mask, "a mask"),
        (with_a_column, "a column"),
    ],
)
def test_what_cannot_be_done_on_each_side_is_refused(acts, make, message):
    mapped = make(acts)
    with pytest.raises(InputError, match=message):
        accuracy(mapped)


def test_a_target_must_follow_the_lines_of_each_side(acts):
    pairs = acts.map(with_a_partner)
    with pytest.raises(InputError, match="meta that it is given"):
        interp.probe(pairs, lambda meta: pairs.meta["coin"])


def test_no_tested_token_follows_a_prefix_that_training_had(model):
    batch = model.suite.sample(400, 2, task="copy")
    acts = interp.collect(model, batch, "blocks.0.hook_resid_post", role=["task", "input"])
    rows = zip(acts.meta["row"], acts.meta["pos"], strict=True)
    prefixes = np.array([str(batch.tokens[row, : pos + 1].tolist()) for row, pos in rows])
    split = split_of(acts)
    assert split.is_test.sum() > 150
    assert not set(prefixes[split.is_test]) & set(prefixes[split.is_train])


def test_rows_that_the_model_all_saw_alike_cannot_be_split(model):
    acts = interp.collect(model, model.suite.sample(40, 3, task="copy"), "hook_embed", role="task")
    with pytest.raises(InputError, match="count as one"):
        split_of(acts.where(pos=0))


def test_a_batchs_split_keeps_equal_sequences_together():
    suite = interp.Suite(features=[interp.Feature(name="x", values=["a", "b", "c"])], tasks="copy")
    sides = suite.replace(n_labels=3).sample(100, 2).split(0.3)
    first, second = ({str(row) for row in side.tokens.tolist()} for side in sides)
    assert first
    assert second
    assert not first & second


@pytest.mark.parametrize("version", [1, 2, 3])
def test_activations_of_every_format_open_whole(version):
    model = interp.load(FIXTURES / "format-2")
    batch = model.suite.sample(8, 3, task=model.suite.task_names[0])
    fresh = interp.collect(model, batch, "blocks.0.hook_resid_post", role="input")
    stored = Activations.load(FIXTURES / f"activations-{version}.safetensors")
    np.testing.assert_allclose(stored.values, fresh.values, atol=1e-5)
    pd.testing.assert_frame_equal(stored.meta, fresh.meta)
    assert stored.baselines.keys() == fresh.baselines.keys()
    np.testing.assert_array_equal(split_of(stored).is_train, split_of(fresh).is_train)


@pytest.mark.parametrize("made", ["doubled", "pairs", "faint-pairs"])
def test_mapped_activations_of_format_2_open_and_are_split_only_if_their_lines_were_kept(made):
    stored = Activations.load(FIXTURES / f"activations-2-{made}.safetensors")
    values, meta = things(24, 1)
    if made == "doubled":
        np.testing.assert_array_equal(stored.values, 2 * values[:, :2])
        assert split_of(stored).is_test.sum() == 6
    else:
        expected = with_a_partner(values[:, :2], meta, 1 if made == "pairs" else 0.01)
        np.testing.assert_array_equal(stored.values, expected[0])
        with pytest.raises(InputError, match="Save before map"):
            split_of(stored)
