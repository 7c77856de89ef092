"""A target that is a coin toss for each thing that the model saw can be decoded only by a leak."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import interp
from interp import Activations, InputError

FIXTURES = Path(__file__).parents[3] / "fixtures"


def things(count, copies, **columns):
    """Random vectors, each with a coin toss, and each in several rows."""
    rng, thing = np.random.default_rng(0), np.arange(count).repeat(copies)
    meta = pd.DataFrame({"thing": thing, "coin": rng.integers(2, size=count)[thing] == 1})
    return rng.normal(size=(count, 128))[thing], meta.assign(row=range(len(meta)), **columns)


def accuracy(acts):
    return interp.probe(acts, "coin", baselines=[])["accuracy"].item()


def test_equal_texts_stay_together_whatever_the_group(tmp_path):
    values, meta = things(100, 6)
    assert accuracy(Activations.from_arrays(values, meta, group="row")) > 0.9
    acts = Activations.from_arrays(values, meta.assign(text=meta["thing"].map(str)), group="row")
    renamed = acts.map(lambda values, meta: (2 * values, meta.drop(columns="text")))
    for same in (acts, renamed, Activations.load(renamed.save(tmp_path / "acts"))):
        assert accuracy(same) < 0.7


def test_rows_that_map_makes_from_two_groups_are_on_one_side_with_both():
    values, meta = things(120, 1)
    first, second = np.triu_indices(120, k=1)

    def differences(values, meta):
        made = meta.iloc[first].reset_index(drop=True).assign(other=second)
        return values[first] - values[second], made

    acts = Activations.from_arrays(values, meta, group="thing").map(differences)
    split, sources = acts.split(0.25, seed=0), acts.meta[["thing", "other"]].to_numpy()
    assert split.is_test.sum() > 100
    assert not np.intersect1d(sources[split.is_train], sources[split.is_test]).size


def test_new_rows_with_activations_from_outside_the_map_cannot_be_split():
    others, meta = things(40, 5)
    first, second = np.random.default_rng(1).integers(200, size=(2, 500))

    def with_a_partner(values, meta):
        made = meta.iloc[first].assign(coin=meta["coin"].to_numpy()[second])
        return np.hstack([values[first], others[second]]), made.reset_index(drop=True)

    with pytest.raises(InputError, match="other activations"):
        accuracy(Activations.from_arrays(others, meta, group="thing").map(with_a_partner))


def test_centring_on_the_mean_of_all_rows_leaves_the_split_alone():
    acts = Activations.from_arrays(*things(60, 3), group="thing")
    centred = acts.map(lambda values, meta: (values - values.mean(0), meta))
    np.testing.assert_array_equal(centred.split(0.25, 0).is_test, acts.split(0.25, 0).is_test)


def test_no_tested_token_follows_a_prefix_that_training_had(model):
    batch = model.suite.sample(400, 2, task="copy")
    acts = interp.collect(model, batch, "blocks.0.hook_resid_post", role=["task", "input"])
    rows = zip(acts.meta["row"], acts.meta["pos"], strict=True)
    prefixes = np.array([str(batch.tokens[row, : pos + 1].tolist()) for row, pos in rows])
    split = acts.split(0.25, seed=0)
    assert split.is_test.sum() > 150
    assert not set(prefixes[split.is_test]) & set(prefixes[split.is_train])


def test_rows_that_the_model_all_saw_alike_cannot_be_split(model):
    acts = interp.collect(model, model.suite.sample(40, 3, task="copy"), "hook_embed", role="task")
    with pytest.raises(InputError, match="count as one"):
        acts.where(pos=0).split(0.25, seed=0)


def test_a_batchs_split_keeps_equal_sequences_together():
    suite = interp.Suite(features=[interp.Feature(name="x", values=["a", "b", "c"])], tasks="copy")
    sides = suite.replace(n_labels=3).sample(100, 2).split(0.3)
    first, second = ({str(row) for row in side.tokens.tolist()} for side in sides)
    assert first
    assert second
    assert not first & second


@pytest.mark.parametrize("version", [1, 2])
def test_activations_of_every_format_open_whole(version):
    model = interp.load(FIXTURES / "format-2")
    batch = model.suite.sample(8, 3, task=model.suite.task_names[0])
    fresh = interp.collect(model, batch, "blocks.0.hook_resid_post", role="input")
    stored = Activations.load(FIXTURES / f"activations-{version}.safetensors")
    np.testing.assert_allclose(stored.values, fresh.values, atol=1e-5)
    pd.testing.assert_frame_equal(stored.meta, fresh.meta)
    assert stored.baselines.keys() == fresh.baselines.keys()
    np.testing.assert_array_equal(stored.split(0.25, 0).is_train, fresh.split(0.25, 0).is_train)
