from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier

import interp
from interp import InputError

SITE = "blocks.0.hook_resid_post"


@pytest.fixture
def acts(model):
    batch = model.suite.sample(80, 10, task=["group_shape", "group_color"])
    return interp.collect(model, batch, SITE, "output")


def planted(acts, values):
    noise = np.random.default_rng(0).normal(0, 0.01, values.shape)
    return replace(acts, values=values + noise)


def one_hot(column):
    return np.eye(column.max() + 1)[column.to_numpy(dtype=int)]


def test_a_planted_shared_code_transfers_and_nothing_else_does(acts):
    acts = planted(acts, one_hot(acts.meta["group"]))
    matrix = interp.cross_decoding_matrix(acts, ["shape", "color"], baselines=["chance"])
    assert len(matrix) == 16
    own = matrix[matrix["train_task"] == "group_" + matrix["train_target"]]
    is_key = own["task"] == "group_" + own["target"]
    assert own["accuracy"][is_key].tolist() == [1.0] * 4
    assert own["accuracy"][~is_key].between(0.1, 0.3).all()
    assert matrix["chance"].between(0.1, 0.3).all()


def test_no_test_sequence_is_seen_in_training_under_any_task(acts):
    seen = {}

    class Spy(ClassifierMixin, BaseEstimator):
        def fit(self, values, target):
            seen["train"] = set(values[:, 0])
            return self

        def predict(self, values):
            seen["test"] = set(values[:, 0])
            return np.zeros(len(values))

    acts = replace(acts, values=acts.meta[["sequence"]].to_numpy(dtype=float))
    questions = ("group_shape", "shape"), [("group_color", "color")]
    interp.cross_decode(acts, *questions, estimator=Spy(), baselines=())
    assert (len(seen["train"]), len(seen["test"])) == (60, 20)
    assert not seen["train"] & seen["test"]


def test_the_control_task_exposes_a_probe_that_memorises_items(acts):
    options = {"estimator": KNeighborsClassifier(1), "baselines": ["control"]}
    memorised = interp.probe(planted(acts, one_hot(acts.meta["item"])), "shape", **options).loc[0]
    read = interp.probe(planted(acts, one_hot(acts.meta["shape"])), "shape", **options).loc[0]
    assert min(memorised["accuracy"], memorised["control"], read["accuracy"]) > 0.95
    assert read["control"] < 0.4


def test_baselines_are_the_same_probe_on_other_activations(model, acts):
    def accuracy(model, site):
        other = interp.collect(model, acts.batch, site, "output").where(task="group_color")
        return interp.probe(other, "next_color", baselines=())["accuracy"][0]

    line = interp.probe(acts.where(task="group_color"), "next_color").loc[0]
    assert line["embedding"] == accuracy(model, "blocks.0.hook_resid_pre")
    assert line["untrained"] == accuracy(interp.Transformer(None, model.architecture), SITE)
    assert line["low"] < line["accuracy"] < line["high"]


def test_a_function_of_meta_with_floats_is_regressed(acts):
    def lateness(meta):
        return (meta["rank"] / meta["length"]).astype(float).sort_values()

    signal = acts.meta["rank"].to_numpy(dtype=float)
    noisy = signal + np.random.default_rng(1).normal(0, signal.std(), len(signal))
    line = interp.probe(replace(acts, values=noisy[:, None]), lateness).loc[0]
    assert line["target"] == "lateness"
    assert line["low"] < 0.5 < line["high"] < line["low"] + 0.25
    assert line["chance"] == pytest.approx(0, abs=0.01)


def test_a_random_estimator_takes_the_seed(acts):
    def accuracy(seed):
        forest = RandomForestClassifier(3)
        return interp.probe(acts, "color", estimator=forest, baselines=(), seed=seed)["accuracy"][0]

    assert accuracy(0) == accuracy(0) != accuracy(1)

    # The seed also moves the split, which alone would change the accuracy.
    options = {"estimator": RandomForestClassifier(1), "baselines": ()}
    forests = [interp.fit_probe(acts, "color", seed=seed, **options).estimator for seed in (0, 1)]
    assert [forest.random_state for forest in forests] == [0, 1]


def test_a_sweep_is_its_single_probes(model, acts):
    sweep = interp.sweep_probes(
        model,
        acts.batch,
        [SITE, "L1H0"],
        ["shape", "texture"],
        roles=["input", "output"],
        baselines=(),
    ).set_index(["site", "role", "task", "target"])
    single = interp.probe(acts, "texture", task="group_color", baselines=())
    assert len(sweep) == 16
    assert sweep["accuracy"][SITE, "output", "group_color", "texture"] == single["accuracy"][0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda acts: interp.probe(acts, "colour"), "Did you mean 'color'"),
        (lambda acts: interp.probe(acts, "length"), "1 level"),
        (lambda acts: interp.probe(acts, "shape", task="copy"), "Unknown task"),
        (lambda acts: interp.probe(acts, lambda meta: [1, 2]), "one value per line"),
        (lambda acts: interp.probe(acts, "shape", estimator=KNeighborsClassifier), "object"),
        (lambda acts: interp.probe(acts, "shape", test_fraction=1), "leaves none"),
        (lambda acts: interp.probe(acts.values, "shape"), r"interp\.collect"),
        (lambda acts: interp.probe(replace(acts, values=acts.values * np.nan), "shape"), "NaN"),
    ],
)
def test_mistakes_are_named(acts, call, message):
    with pytest.raises(InputError, match=message):
        call(acts)


def test_special_tokens_can_be_probed_but_have_no_control(trained):
    acts = interp.collect(trained, trained.suite.sample(12, 5), SITE, role="eos")
    (line,) = interp.probe(acts, "task").itertuples()
    assert line.accuracy > 0.9
    assert np.isnan(line.control)
