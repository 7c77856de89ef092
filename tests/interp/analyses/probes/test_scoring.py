from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier, RidgeClassifierCV
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import interp
from interp import Activations, InputError


def noisy(groups=60, seed=0):
    """Three classes and a quantity, each in a dimension of its own, and five rows a group."""
    rng, count = np.random.default_rng(seed), 5 * groups
    meta = pd.DataFrame({"sequence": np.arange(count) // 5, "kind": rng.integers(3, size=count)})
    meta = meta.assign(amount=rng.normal(size=count), task="one", is_last=meta["kind"] == 2)
    values = rng.normal(size=(count, 4))
    values[:, :2] += meta[["kind", "amount"]]
    return Activations.from_arrays(values, meta, baselines={"noise": rng.normal(size=(count, 2))})


@pytest.mark.parametrize(
    ("target", "scoring"),
    [
        ("kind", "roc_auc_ovr"),
        ("kind", "neg_log_loss"),
        ("is_last", "average_precision"),
        ("amount", "neg_mean_absolute_error"),
        ("kind", "r2"),
    ],
)
def test_a_named_score_is_scikit_learns(target, scoring):
    acts = noisy()
    fitted = interp.fit_probe(acts, target, scoring=scoring)
    line, test = fitted.scores.iloc[0], acts[fitted.is_test]
    expected = metrics.get_scorer(scoring)(fitted.estimator, test.values, test.meta[target])
    assert line[scoring] == pytest.approx(expected)
    assert line["low"] < expected < line["high"]
    assert max(line["chance"], line["noise"]) < expected


def test_a_list_of_scores_is_each_alone_from_one_fit(monkeypatch):
    scorers = ["accuracy", "kappa", metrics.make_scorer(metrics.f1_score, average="macro")]
    alone = [interp.probe(noisy(), "kind", scoring=scorer).iloc[0] for scorer in scorers]
    fits, fit = [], LogisticRegression.fit
    monkeypatch.setattr(LogisticRegression, "fit", lambda *a, **k: fits.append(1) or fit(*a, **k))
    table = interp.probe(noisy(), "kind", scoring=scorers)
    assert len(fits) == 2  # the probe, and the one on noise
    figure = interp.plot_probes(table)
    plt.close(figure)
    for name, line, axes in zip(["accuracy", "kappa", "f1_score"], alone, figure.axes, strict=True):
        ends = ["low", "high", "chance", "noise"]
        assert table[[name, *(f"{name}_{end}" for end in ends)]].iloc[0].tolist() == [
            line[column] for column in [name, *ends]
        ]
        drawn = {float(y) for each in axes.lines for y in np.ravel(each.get_ydata())}
        assert {line[name], line["chance"], line["noise"]} <= drawn


@pytest.mark.slow
def test_the_jackknifes_interval_covers_the_true_auc():
    huge, covered = noisy(4000, seed=999), []
    for seed in range(60):
        fitted = interp.fit_probe(noisy(80, seed), "is_last", scoring="roc_auc", baselines=[])
        truth = metrics.get_scorer("roc_auc")(fitted.estimator, huge.values, huge.meta["is_last"])
        covered.append(fitted.scores["low"].item() < truth < fitted.scores["high"].item())
    assert np.mean(covered) >= 0.88


def test_a_code_length_worked_out_by_hand():
    # Six groups train. Each holds a, a, a, b, and the blocks end after 1, 2, 3 and 6 of them.
    meta = pd.DataFrame({"sequence": np.arange(32) // 4, "letter": list("aaab") * 8})
    acts = Activations.from_arrays(np.arange(32.0)[:, None], meta)

    def bits(rows_known):
        a, b = ((rows_known * prior + 1 / 2) / (rows_known + 1) for prior in (3 / 4, 1 / 4))
        return -(3 * np.log2(a) + np.log2(b))

    line = interp.probe(acts, "letter", scoring="code_length", estimator=DummyClassifier()).iloc[0]
    assert line["code_length"] == pytest.approx((4 + bits(4) + bits(8) + 3 * bits(12)) / 24)


def test_what_can_be_read_has_the_shorter_code():
    line = interp.probe(noisy(200), "kind", scoring="code_length").iloc[0]
    assert line["code_length"] < line["high"] < np.log2(3) < line["noise"]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("kind", {"scoring": "roc_auk"}, "Did you mean 'roc_auc'"),
        ("kind", {"scoring": "f1"}, "multiclass"),
        ("kind", {"scoring": metrics.f1_score}, "make_scorer"),
        ("kind", {"scoring": ["f1_macro", "f1_macro"]}, "different names"),
        ("kind", {"scoring": [lambda *_: 0, lambda *_: 1]}, "'lambda', 'lambda'.*in a dict"),
        ("kind", {"estimator": object()}, "derive from ClassifierMixin"),
        ("sequence", {}, "none of the test's classes"),
        ("kind", {"scoring": {"noise": "accuracy"}}, "another column"),
        ("amount", {"scoring": "accuracy"}, "regresses its target"),
        ("kind", {"scoring": "code_length", "estimator": RidgeClassifier()}, "predict_proba"),
    ],
)
def test_a_score_that_does_not_apply_is_refused(target, options, message):
    with pytest.raises(InputError, match=message):
        interp.probe(noisy(), target, **options)


def test_probabilities_are_matched_to_classes_by_name():
    acts, train = noisy(), ("one", "kind")
    for scoring in ("roc_auc_ovr", "neg_log_loss"):
        with pytest.raises(InputError, match="a class that training lacks"):
            interp.cross_decode(
                acts, train, ("one", lambda meta: meta["kind"] + 1), scoring=scoring
            )

    fewer = ("one", lambda meta: meta["kind"].clip(lower=1))
    scores = interp.cross_decode(acts, train, fewer, scoring="neg_log_loss")
    fitted = interp.fit_probe(acts, "kind")
    test = acts[fitted.is_test]
    probabilities = fitted.estimator.predict_proba(test.values)
    expected = metrics.log_loss(fewer[1](test.meta), probabilities, labels=[0, 1, 2])
    assert scores["neg_log_loss"].item() == pytest.approx(-expected)


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_gets_its_share_of_the_test(seed):
    meta = pd.DataFrame({"sequence": range(200), "rare": np.arange(200) < 8})
    acts = Activations.from_arrays(np.random.default_rng(0).normal(size=(200, 2)), meta)
    is_test = interp.fit_probe(acts, "rare", seed=seed, baselines=[]).is_test
    assert (is_test.sum(), is_test[:8].sum()) == (50, 2)


@pytest.mark.parametrize("cv", [3, GroupKFold(3), KFold(3, shuffle=True, random_state=0), None])
def test_an_estimators_own_folds_keep_groups_whole(cv):
    acts, tuned = noisy(), GridSearchCV(RidgeClassifier(), {"alpha": [1, 2]}, cv=cv)
    for estimator in (tuned, make_pipeline(StandardScaler(), RidgeClassifierCV(cv=cv))):
        fitted = interp.fit_probe(acts, "kind", estimator=estimator, baselines=[])
        groups = acts.meta["sequence"].to_numpy()[~fitted.is_test]
        folds = fitted.estimator.cv if estimator is tuned else fitted.estimator[-1].cv
        assert len(folds) > 2
        assert not any(set(groups[train]) & set(groups[test]) for train, test in folds)


def test_rows_of_mixed_lengths_are_padded_in_order(model):
    batch = model.suite.sample(30, (2, 5), task=["copy", "reverse"])
    acts = interp.collect(model, batch, "hook_embed", role="input")
    rows = acts.by_row(most=("shape", "max"))
    assert rows.values.shape == rows.baselines["untrained"].shape == (60, 5, 24)
    for number, line in rows.meta.iterrows():
        own = acts.where(row=line["row"])
        np.testing.assert_array_equal(
            rows.values[number], np.pad(own.values, [(0, 5 - len(own)), (0, 0)])
        )
        shapes = own.meta["shape"].tolist()
        assert line[["first_shape", "last_shape", "most"]].tolist() == [
            shapes[0],
            shapes[-1],
            max(shapes),
        ]

    first_token = make_pipeline(FunctionTransformer(lambda x: x[:, 0]), RidgeClassifier(1e-6))
    fitted = interp.fit_probe(rows, "first_shape", estimator=first_token)
    assert fitted.scores["accuracy"].item() == 1
    assert rows.meta.assign(side=fitted.is_test).groupby("sequence")["side"].nunique().max() == 1


def test_a_score_never_chooses_the_estimator():
    for scoring in ("r2", {"r2": metrics.get_scorer("r2")}):
        assert interp.probe(noisy(), "kind", scoring=scoring)["estimator"][0].startswith("logistic")
    with pytest.raises(InputError, match="Make it floats"):
        interp.probe(noisy(), lambda meta: pd.cut(meta["amount"], 3), scoring="r2")


@pytest.mark.parametrize(
    ("scorer", "name", "sign"),
    [
        (metrics.get_scorer("neg_mean_absolute_error"), "neg_mean_absolute_error", -1),
        (metrics.make_scorer(lambda truth, said: abs(truth - said).mean()), "lambda", 1),
        (metrics.make_scorer(partial(metrics.mean_absolute_error)), "mean_absolute_error", 1),
    ],
)
def test_a_scorer_keeps_its_sign_and_its_name_says_so(scorer, name, sign):
    acts = noisy()
    fitted = interp.fit_probe(acts, "amount", scoring=scorer)
    errors = abs(fitted.predict(acts) - acts.meta["amount"])[fitted.is_test]
    assert fitted.scores[name].item() == pytest.approx(sign * errors.mean())


def test_a_scorer_can_read_the_estimator():
    options = {"scoring": lambda one, x, y: one[-1].coef_[1], "baselines": []}
    fitted = interp.fit_probe(noisy(), "amount", **options)
    assert fitted.scores["lambda"].item() == fitted.estimator[-1].coef_[1]


def test_an_undefined_score_is_not_a_number():
    acts = noisy()
    line = interp.probe(acts, "is_last", scoring="precision").iloc[0]  # chance never says True
    assert line["precision"] > 0.5
    assert np.isnan(line["chance"])
    assert "chance: a score is undefined" in line["left_out"]
    perfect = Activations.from_arrays(acts.meta[["is_last"]].astype(float), acts.meta)
    table = interp.probe(perfect, "is_last", scoring="positive_likelihood_ratio")
    assert table[["positive_likelihood_ratio", "low", "high"]].isna().all(axis=None)

    both = interp.probe(perfect, "is_last", scoring=["accuracy", "positive_likelihood_ratio"])
    figure = interp.plot_probes(both)
    plt.close(figure)
    drawn = [[y for line in axes.lines for y in np.ravel(line.get_ydata())] for axes in figure.axes]
    assert both["accuracy_chance"].item() in drawn[0]
    assert pd.isna(drawn[1]).all()
