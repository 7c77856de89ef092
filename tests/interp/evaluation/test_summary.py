import numpy as np
import pandas as pd
import pytest
from scipy import stats

import interp


def test_intervals_match_scipy_and_do_not_shrink_when_rows_repeat():
    values = np.random.default_rng(0).exponential(size=200)
    table = pd.DataFrame({"sequence": np.repeat(range(200), 6), "x": np.repeat(values, 6)})
    line = interp.summarize(table, resamples=5000).iloc[0]
    theirs = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert line["mean"] == pytest.approx(values.mean())
    assert [line["low"], line["high"]] == pytest.approx(list(theirs), abs=0.01)
    assert line["sequences"] == 200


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
