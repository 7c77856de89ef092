import numpy as np
import pandas as pd
import pytest
from scipy import stats

import interp


def interval(values, **options):
    table = pd.DataFrame({"sequence": range(len(values)), "x": values})
    return interp.summarize(table, **options).loc[0, ["low", "high"]].tolist()


def test_a_symmetric_sample_gets_students_interval_which_repeated_rows_do_not_shrink():
    values = 3 + stats.norm.ppf(np.linspace(0.01, 0.99, 50))
    table = pd.DataFrame({"sequence": np.repeat(range(50), 6), "x": np.repeat(values, 6)})
    line = interp.summarize(table, resamples=5000).iloc[0]
    theirs = stats.ttest_1samp(values, 0).confidence_interval()
    assert [line["low"], line["high"]] == pytest.approx(list(theirs), abs=0.015)
    assert (line["mean"], line["sequences"]) == (pytest.approx(3), 50)


def test_a_skewed_share_gets_the_plain_studentised_bootstrap():
    rng = np.random.default_rng(0)
    values = rng.beta(0.2, 6, size=40)
    drawn = rng.choice(values, (20_000, 40))
    pivots = (drawn.mean(1) - values.mean()) / stats.sem(drawn, axis=1)
    expected = values.mean() - np.quantile(pivots, 0.025) * stats.sem(values)
    assert interval(values, resamples=20_000)[1] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("right", [0, 7, 19, 20])
def test_right_or_wrong_gets_the_exact_binomial_interval(right):
    expected = stats.binomtest(right, 20).proportion_ci()
    assert interval((np.arange(20) < right).astype(float)) == pytest.approx(list(expected))


def test_one_small_slip_does_not_rule_out_a_large_one():
    """Of such sequences, 10% slip once and 2% go wholly wrong. Samples often hold one slip only."""
    assert interval([0.99] + [1.0] * 19)[0] < 1 - 0.1 * 0.01 - 0.02


def test_bounds_say_what_an_unseen_sequence_could_score():
    unseen = stats.binomtest(0, 20).proportion_ci().high
    assert interval(np.zeros(20), bounds={"x": (-1, 1)}) == pytest.approx([-unseen, unseen])
    assert interval(np.full(20, 3.0)) == [3, 3]
    with pytest.raises(interp.InputError, match="within the bounds"):
        interval([0.0, 3.0], bounds={"x": (0, 1)})


@pytest.mark.parametrize(("size", "least"), [(20, 0.85), (100, 0.9)])
def test_intervals_cover_the_mean_of_rare_and_skewed_errors(size, least):
    rng, count = np.random.default_rng(0), 200 * size
    table = pd.DataFrame({"sequence": range(count), "sample": np.arange(count) // size})
    table["log_prob"] = -rng.lognormal(0, 1.5, count)
    table["accuracy"] = 1 - (rng.random(count) < 0.03) * rng.random(count)
    summary = interp.summarize(table, "sample")
    truth = summary["metric"].map({"log_prob": -np.exp(1.5**2 / 2), "accuracy": 0.985})
    covers = (summary["low"] <= truth) & (truth <= summary["high"])
    assert covers.groupby(summary["metric"]).mean().min() >= least


def test_groups_nan_and_conditions():
    table = pd.DataFrame(
        {
            "sequence": [0, 1, 2, 0, 1],
            "length": [9, 9, 3, 9, 9],
            "mode": ["teacher"] * 3 + ["free"] * 2,
            "x": [1.0, np.nan, 4.0, 0.0, 1.0],
        }
    )
    summary = interp.summarize(table, "length")
    lines = summary[["length", "mode", "mean", "sequences"]].to_numpy().tolist()
    assert lines == [[3, "teacher", 4.0, 1], [9, "teacher", 1.0, 1], [9, "free", 0.5, 2]]
    assert summary["low"].isna().tolist() == [True, True, False]
    with pytest.raises(interp.InputError, match="Did you mean 'length'"):
        interp.summarize(table, "lenght")
