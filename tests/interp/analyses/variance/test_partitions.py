import numpy as np
import pandas as pd
import pytest
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm

import interp
from interp import InputError
from interp.analyses.variance.fit import coefficients

FACTORS = ["shape", "color", "texture", "label"]


@pytest.fixture
def unbalanced():
    """Factors that go together, so that their order matters."""
    rng = np.random.default_rng(0)
    a = rng.integers(3, size=300)
    b = (a + rng.integers(2, size=300) * rng.integers(3, size=300)) % 4
    factors = pd.DataFrame({"a": a, "b": b, "c": rng.choice(list("xyz"), 300)})
    effects = rng.normal(size=(3, 5))[a] + rng.normal(size=(4, 5))[b]
    return 7 + effects + rng.normal(size=(300, 5)), factors


@pytest.fixture
def acts(model):
    return interp.collect(model, model.suite.sample(30, 10), "blocks.0.hook_resid_post", "output")


def anova(column, factors, kind=1):
    """Sums of squares by factor, then the residual's."""
    formula = "y ~ " + " + ".join(f"C({name})" for name in factors)
    fit = ols(formula, factors.astype(object).assign(y=column)).fit()
    return anova_lm(fit, typ=kind)["sum_sq"].to_numpy()


def test_each_dimension_matches_statsmodels(unbalanced):
    values, factors = unbalanced
    left, singular, _ = np.linalg.svd(values - values.mean(0), full_matrices=False)
    weights = singular**2 / (singular**2).sum()
    sequential, unique = (
        np.array(
            [weight * anova(u, factors, kind) for u, weight in zip(left.T, weights, strict=True)]
        )
        for kind in (1, 2)
    )
    parts = interp.partition_variance(values, factors)
    by_dimension = parts.dimensions.pivot_table("share", "dimension", "factor", sort=False)
    np.testing.assert_allclose(by_dimension, sequential, atol=1e-10)
    np.testing.assert_allclose(parts.total, sequential.sum(0), atol=1e-10)
    np.testing.assert_allclose(
        parts.shares["unique"], [*unique.sum(0), 1 - unique.sum()], atol=1e-10
    )
    assert parts.total.index.tolist() == ["a", "b", "c", "residual"]


def test_planted_variances_come_back():
    factors = pd.MultiIndex.from_product([range(2)] * 3, names=list("abc")).to_frame(index=False)
    signs = 2 * factors.to_numpy() - 1
    planted = np.column_stack([signs, signs.prod(1)]) * np.sqrt([0.5, 0.3, 0.05, 0.15])
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(9, 4)))[0]
    total = interp.partition_variance(planted @ rotation.T, factors).total
    np.testing.assert_allclose(total, [0.5, 0.3, 0.05, 0.15])


def test_a_factor_that_repeats_another_has_no_unique_share(unbalanced):
    values, factors = unbalanced
    shares = interp.partition_variance(values, factors[["a"]].assign(b=factors["a"])).shares
    shares = shares.set_index("factor")
    assert shares.loc[["a", "b"], "unique"].tolist() == pytest.approx([0, 0], abs=1e-9)
    assert shares.loc["shared", "unique"] == pytest.approx(shares.loc["a", "sequential"])


def test_chance_is_what_an_unrelated_factor_gets_when_rows_repeat():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(400), 6)
    values, factor = rng.normal(size=(400, 100))[units], rng.integers(10, size=400)[units]
    line = interp.partition_variance(values, pd.DataFrame({"a": factor}), units=units).shares.loc[0]
    assert line["chance"] == pytest.approx(9 / 399, rel=0.1)
    assert line["sequential"] == pytest.approx(line["chance"], rel=0.15)


def test_input_embeddings_split_by_their_weights(model):
    parts = [*model.embed.W_item.detach().split(5), model.W_pos.detach()]
    variances = np.array([part.var(0, correction=0).sum() for part in parts])
    embeddings = interp.input_embeddings(model)
    assert len(embeddings) == 6_250
    np.testing.assert_allclose(
        interp.partition_variance(embeddings).total, [*variances / variances.sum(), 0], atol=1e-5
    )


@pytest.mark.parametrize("weighting", ["centred", "paper"])
def test_tasks_share_one_svd(acts, weighting):
    acts = acts.where(task=["copy", "sort_color"])
    values, own = acts.values.astype(float), (acts.meta["task"] == "copy").to_numpy()
    left, singular, _ = np.linalg.svd(values - values.mean(0), full_matrices=False)
    scores = (left * singular)[own]
    sums = np.array([anova(column, acts.meta[own][FACTORS[:2]]) for column in scores.T])
    uncentred = (scores**2).sum(0)
    if weighting == "paper":
        expected = uncentred @ (sums / sums.sum(1, keepdims=True))
    else:
        expected = np.array([uncentred.sum() - sums.sum(), *sums.sum(0)])
    total = interp.partition_by_task(acts, FACTORS[:2], weighting=weighting).total
    np.testing.assert_allclose(total.loc["copy"], expected / uncentred.sum(), atol=1e-6)


def test_the_copying_head_holds_the_next_item_and_the_embedding_the_current():
    model = interp.constructed_model()
    batch = model.suite.sample(600, 2)
    for site, holds, lacks in [("L1H1", "next", "current"), ("hook_embed", "current", "next")]:
        parts = interp.partition_current_and_next(interp.collect(model, batch, site, "output"))
        assert (parts[holds].total["residual"] < 0.001).all()
        assert (parts[lacks].total["residual"] > 0.8).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda v, f: (np.where(v > 10, np.nan, v), f), "NaN"),
        (lambda v, f: (np.ones_like(v), f), "constant"),
        (lambda v, f: (v, f.assign(a=1)), "'a' has one level"),
        (lambda v, f: (v, f.assign(a=v[:, 0])), "a level per row"),
        (lambda v, f: (v, f.assign(a=f["a"].where(f["b"] > 0))), "'a' is NA"),
        (lambda v, f: (v[1:], f), "299 lines"),
    ],
)
def test_mistakes_are_named(unbalanced, spoil, message):
    with pytest.raises(InputError, match=message):
        interp.partition_variance(*spoil(*unbalanced))


def test_a_table_of_factors_is_matched_by_its_index(acts):
    names, reordered = FACTORS[:3], acts.meta.sort_values("label")
    for analysis in (interp.partition_variance, interp.partition_by_task):
        expected = analysis(acts, names).shares
        pd.testing.assert_frame_equal(analysis(acts, reordered[names]).shares, expected)
    np.testing.assert_array_equal(
        interp.feature_subspace(acts, "shape", reordered[names]),
        interp.feature_subspace(acts, "shape", names),
    )
    with pytest.raises(interp.InputError, match="index is out of order"):
        interp.partition_variance(acts.values, reordered[names])


def test_the_same_filter_of_the_earlier_table_is_taken_and_another_is_not(acts):
    copying, by_task = acts.where(task="copy"), dict(list(acts.meta.groupby("task")))
    pd.testing.assert_series_equal(
        interp.partition_variance(copying, by_task["copy"][FACTORS]).total,
        interp.partition_variance(copying, FACTORS).total,
    )
    with pytest.raises(InputError, match="another index"):
        interp.partition_variance(copying, by_task["reverse"][FACTORS])


def test_overlapping_factors_get_the_smallest_least_squares_solution():
    rng = np.random.default_rng(0)
    fine, values = rng.permutation(400) % 40, rng.normal(size=(400, 3))
    codes = [fine // 10, fine, rng.integers(3, size=400)]
    design = np.hstack([np.eye(factor.max() + 1)[factor] for factor in codes])
    expected = np.linalg.lstsq(design, values)[0]
    np.testing.assert_allclose(coefficients(codes, design.T @ values), expected, atol=1e-10)


def test_a_factor_with_many_levels_enters_no_decomposition(monkeypatch):
    sizes, eigh, rng = [], np.linalg.eigh, np.random.default_rng(0)
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: sizes.append(len(matrix)) or eigh(matrix))
    factors = pd.DataFrame({"word": np.arange(9_000) // 3, "a": rng.integers(5, size=9_000)})
    values = pd.Series(rng.normal(size=9_000))
    total = interp.partition_variance(values.to_frame(), factors).total
    means = values.groupby(factors["word"]).transform("mean")
    assert total["word"] == pytest.approx(means.var() / values.var())
    assert max(sizes) == 5


def test_default_factors_are_those_that_vary_among_the_rows(model):
    acts = interp.collect(model, model.suite.sample(4, 3), "blocks.0.hook_resid_post", role="task")
    expected = interp.feature_subspace(acts, "task", ["task"])
    np.testing.assert_array_equal(interp.feature_subspace(acts, "task"), expected)
    assert interp.partition_variance(acts).total.index.tolist() == ["task", "residual"]
