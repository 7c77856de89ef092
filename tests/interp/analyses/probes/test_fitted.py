from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import interp
from interp import InputError

SITE = "blocks.0.hook_resid_post"
SCALES = np.logspace(-4, 2, 6)
PLANTED = np.array([[1, -2, 0, 0, 1, 0], [0, 1, 1, 0, 0, 3]]) / SCALES


@pytest.fixture
def acts():
    values = (5 + np.random.default_rng(0).normal(size=(600, 6))) * SCALES
    meta = pd.DataFrame(values @ PLANTED.T, columns=["x", "y"]).assign(prompt=np.arange(600) // 5)
    meta["third"] = pd.qcut(meta["x"], 3, labels=False).map({0: "low", 1: "mid", 2: "high"})
    meta["is_big"] = meta["y"] > 25
    return interp.Activations.from_arrays(values, meta, group="prompt")


def test_the_default_is_a_standardised_logistic_regression_at_any_scale(acts):
    fitted = interp.fit_probe(acts, "third")
    test, truth = fitted.is_test, acts.meta["third"].to_numpy()
    plain = make_pipeline(StandardScaler(), LogisticRegression())
    plain.fit(acts.values[~test], truth[~test])
    assert fitted.predict(acts).tolist() == plain.predict(acts.values).tolist()
    assert fitted.scores["accuracy"][0] == plain.score(acts.values[test], truth[test]) > 0.9
    shrunk = acts.map(lambda values, meta: (values / 4096, meta))
    assert interp.probe(shrunk, "third")["accuracy"][0] == fitted.scores["accuracy"][0]


@pytest.mark.parametrize(
    "estimator", [None, make_pipeline(PCA(4, whiten=True), LogisticRegression())]
)
@pytest.mark.parametrize(("target", "n_classes"), [("third", 3), ("is_big", 2)])
def test_weights_and_subspace_decide_the_predictions(acts, estimator, target, n_classes):
    fitted = interp.fit_probe(acts, target, estimator=estimator)
    best = (acts.values @ fitted.weights.T + fitted.bias).argmax(1)
    assert [fitted.classes[index] for index in best] == fitted.predict(acts).tolist()
    assert fitted.weights.shape == (n_classes, 6)
    assert fitted.subspace.shape == (6, n_classes - 1)
    assert subspace_angles(fitted.subspace, np.diff(fitted.weights, axis=0).T).max() < 1e-5


def test_several_numbers_give_back_their_planted_weights(acts):
    least_squares = make_pipeline(StandardScaler(), LinearRegression())
    fitted = interp.fit_probe(acts, ["x", "y"], estimator=least_squares)
    np.testing.assert_allclose(fitted.weights * SCALES, PLANTED * SCALES, atol=1e-6)

    def with_noise(meta):
        return np.column_stack([meta["x"], 100 * np.sin(meta.index)])

    noisy = interp.fit_probe(acts, with_noise)
    truth, predicted = with_noise(acts.meta)[noisy.is_test], noisy.predict(acts)[noisy.is_test]
    assert noisy.scores["r2"][0] == pytest.approx(r2_score(truth, predicted))


def test_several_classes_are_their_single_probes(acts):
    both = interp.fit_probe(acts, ["third", "is_big"])
    singles = [interp.fit_probe(acts, name) for name in ("third", "is_big")]
    mean = np.mean([single.scores["accuracy"][0] for single in singles])
    assert both.scores["accuracy"][0] == pytest.approx(mean)
    assert both.predict(acts).T.tolist() == [single.predict(acts).tolist() for single in singles]
    np.testing.assert_allclose(both.weights, np.vstack([single.weights for single in singles]))
    assert both.subspace.shape == (6, 3)


@pytest.mark.parametrize("labels", [None, ["c", "a", "b"], [0.5, 1.5, 2.5]])
def test_a_binned_target_is_a_set_of_classes(acts, labels):
    fitted = interp.fit_probe(acts, lambda meta: pd.qcut(meta["x"], 3, labels=labels))
    assert fitted.scores["accuracy"][0] == interp.probe(acts, "third")["accuracy"][0]
    truth = pd.qcut(acts.meta["x"], 3, labels=labels).to_numpy(dtype=object)
    assert (fitted.predict(acts) == truth)[fitted.is_test].mean() == fitted.scores["accuracy"][0]


def test_a_unit_that_varies_only_by_rounding_gets_no_weight(acts):
    jitter = 1 + 1e-7 * acts.meta[["is_big"]].to_numpy()
    padded = replace(acts, values=np.hstack([acts.values, jitter]))
    assert not interp.fit_probe(padded, "is_big").weights[:, -1].any()


def test_the_subspace_goes_into_the_interventions(model):
    batch = model.suite.sample(24, 6, task="copy")
    fitted = interp.fit_probe(interp.collect(model, batch, SITE, "input"), "shape", baselines=())
    pairs, basis = model.suite.pairs(batch, "shape"), torch.from_numpy(fitted.subspace)

    def read(batch):
        return fitted.predict(interp.collect(model, batch, SITE, "input"))

    with interp.patch(model, pairs, SITE, subspace=fitted.subspace):
        patched = read(pairs.base)
    assert patched.tolist() == read(pairs.source).tolist() != read(pairs.base).tolist()
    with interp.project_out(model, SITE, fitted.subspace):
        assert set(read(batch)) == {fitted.bias.argmax()}
    with interp.edit(model, SITE, lambda x: x @ basis @ basis.T):
        kept = read(batch)
    assert kept.tolist() == read(batch).tolist()


def test_with_common_classes_the_split_is_the_batchs_whatever_is_selected(model):
    batch = model.suite.sample(20, 20)
    acts = interp.collect(model, batch, SITE, "input").where(sequence=range(3, 20))
    fitted = interp.fit_probe(acts, "shape", baselines=(), seed=3)
    expected = acts.meta["sequence"].isin(batch.split(0.25, 3)[0].sequence)
    assert fitted.is_test.tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("target", "estimator"),
    [("third", KNeighborsClassifier()), ("is_big", SVC()), ("x", MLPRegressor(max_iter=5))],
)
def test_a_probe_that_is_not_linear_has_no_weights(acts, target, estimator):
    with pytest.raises(InputError, match="not linear"):
        _ = interp.fit_probe(acts, target, estimator=estimator).subspace


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda acts: interp.probe(acts, ["x", "third"]), "mixes floats with classes"),
        (lambda acts: interp.probe(acts, "x", estimator=SVC()), "holds fractions"),
        (lambda acts: interp.probe(acts, "third", estimator=LinearRegression()), "not numeric"),
        (lambda acts: interp.probe(acts, lambda meta: meta["x"] * np.inf), "infinity"),
        (lambda acts: interp.cross_decode(acts, ("all", "x"), ("all", ["x", "y"])), "1 output"),
        (
            lambda acts: interp.fit_probe(acts, "x").predict(acts.values[:, :2]),
            "reads 6 dimensions",
        ),
    ],
)
def test_mistakes_are_named(acts, call, message):
    with pytest.raises(InputError, match=message):
        call(acts)
