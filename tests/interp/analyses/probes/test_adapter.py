"""Whatever the estimator, a score is the one that the probe's own predictions get."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from torch import nn

import interp
from interp import Activations, InputError

FAST = {"verbose": 0, "lr": 0.2, "train_split": None, "max_epochs": 8}


def classifier(module, **options):
    return NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, **FAST | options)


@pytest.fixture(autouse=True)
def seeded_modules():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def acts():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 4))  # float64
    is_rare = values[:, 0] + rng.normal(size=400) > 0.8
    meta = pd.DataFrame({"sequence": range(400), "kind": np.where(is_rare, 1, 2)})
    meta = meta.assign(x=2 * values[:, 1], y=values[:, 2], word=np.where(is_rare, "rare", "usual"))
    return Activations.from_arrays(values, meta)


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize(
    "make",
    [
        LogisticRegression,
        lambda: classifier(nn.Linear(4, 2)),
        lambda: classifier(nn.Linear(4, 2).double()),
        lambda: classifier(nn.Linear(4, 5)),
        lambda: make_pipeline(StandardScaler(), classifier(nn.Linear(4, 2))),
        lambda: NeuralNetBinaryClassifier(nn.Linear(4, 1), **FAST),
    ],
)
def test_recall_is_that_of_the_users_class_1(acts, make, kind):
    acts.meta["kind"] = acts.meta["kind"].astype(kind)
    options = {"estimator": make(), "scoring": ["recall", "roc_auc"], "baselines": []}
    fitted = interp.fit_probe(acts, "kind", **options)
    said = fitted.predict(acts)[fitted.is_test & (acts.meta["kind"] == 1)]
    assert fitted.scores["recall"].item() == pytest.approx((said == 1).mean())
    assert fitted.scores["roc_auc"].item() > 0.7
    assert fitted.classes == [1, 2]


def test_each_of_several_outputs_is_scored_in_its_own_classes(acts):
    acts.meta["other"] = 3 - acts.meta["kind"]
    fitted = interp.fit_probe(acts, ["kind", "other"], scoring="recall", baselines=[])
    test = acts[fitted.is_test]
    said, truth = fitted.estimator.predict(test.values).T, test.meta[["kind", "other"]].T.to_numpy()
    expected = np.mean(list(map(metrics.recall_score, truth, said)))
    assert fitted.scores["recall"].item() == pytest.approx(expected)


def test_a_module_that_knows_the_answer_pays_almost_no_bits():
    kind = np.random.default_rng(0).integers(30, size=300)
    meta = pd.DataFrame({"sequence": range(300), "kind": 10 * kind})
    oracle = nn.Linear(30, 30, bias=False)
    oracle.weight.data = 30 * torch.eye(30)
    options = {"estimator": classifier(oracle, max_epochs=1), "baselines": []}
    acts = Activations.from_arrays(np.eye(30)[kind], meta)
    assert interp.probe(acts, "kind", scoring="code_length", **options)["code_length"][0] < 0.2


@pytest.mark.parametrize(
    ("target", "layers"), [("x", [(4, 1)]), ("x", [(4, 1), "flat"]), (["x", "y"], [(4, 2)])]
)
def test_a_regressor_learns_whatever_the_shape_of_its_output(acts, target, layers):
    module = nn.Sequential(*(nn.Flatten(0) if one == "flat" else nn.Linear(*one) for one in layers))
    line = interp.probe(acts, target, estimator=NeuralNetRegressor(module, **FAST))
    assert line["r2"].item() > 0.99


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_module_of_the_wrong_size_is_refused(acts):
    for target, net, message in [
        ("x", NeuralNetRegressor(nn.Linear(4, 2), **FAST), "1 number"),
        (lambda m: m["sequence"] % 3, NeuralNetBinaryClassifier(nn.Linear(4, 1)), "3 classes"),
        (lambda m: m["sequence"] % 3, classifier(nn.Linear(4, 2)), "out of bounds"),
    ]:
        with pytest.raises(InputError, match=message):
            interp.probe(acts, target, estimator=net)


def test_a_module_is_seeded_and_takes_any_classes(acts):
    net = classifier(nn.Linear, module__in_features=4, module__out_features=2)
    with torch.no_grad():
        first, again = (
            interp.fit_probe(acts, "word", estimator=net, scoring="neg_log_loss") for _ in range(2)
        )
    pd.testing.assert_frame_equal(first.scores, again.scores)
    assert first.scores["neg_log_loss"].item() > first.scores["chance"].item()
    assert set(first.predict(acts)) == {"rare", "usual"}


class WithoutClasses(ClassifierMixin, BaseEstimator):
    def fit(self, values, target):
        self.inner_ = LogisticRegression().fit(values, target)
        return self

    def predict(self, values):
        return self.inner_.predict(values)

    def predict_proba(self, values):
        return self.inner_.predict_proba(values)


@pytest.mark.parametrize("scoring", ["neg_log_loss", "f1_macro"])
def test_a_classifier_that_does_not_name_its_classes_is_told_to(acts, scoring):
    with pytest.raises(InputError, match="WithoutClasses has no classes_"):
        interp.probe(acts, "kind", estimator=WithoutClasses(), scoring=scoring)
