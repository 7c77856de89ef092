import numpy as np
import pandas as pd
import pytest

import interp
from interp.report.replication import Outcome, Replication, Size, outcome

CLAIM = interp.Claim(1, "So.", ["a > 0.5", "b > 0.5"], "", "")
NONE = [np.nan] * 3


@pytest.mark.parametrize(
    ("subject", "a", "b", "verdict", "count"),
    [
        ("the mean", [1, 1, 0], [1, 1, 1], "replicated", "2 of 3 seeds"),
        ("the mean", [1, 1, 1], [0, 0, 0], "partly replicated", "0 of 3 seeds"),
        ("the mean", [1, 0, 0], [1, 0, 0], "partly replicated", "1 of 3 seeds"),
        ("the mean", [1, 0, 0], [0, 1, 0], "not reproduced here", "0 of 3 seeds"),
        ("the mean", [1, 1, 1], NONE, "too few runs", "3 of 3 seeds that took only some tests"),
        ("the mean", [0, 0, 0], NONE, "too few runs", "0 of 3 seeds that took only some tests"),
        ("the mean", NONE, NONE, "too few runs", "no runs"),
        # The one seed that passes has not taken the test that the others fail too.
        (
            "the mean",
            [1, 0, 0],
            [np.nan, 0, 0],
            "not reproduced here",
            "0 of 2 seeds, and 1 of 1 seed that took only some tests",
        ),
        ("the best model", [0, 0, 1], [0, 0, 1], "replicated", "1 of 3 seeds"),
        ("the best model", [1, 1, 0], [1, 1, 0], "partly replicated", "2 of 3 seeds"),
        ("every seed", [1, 1, 1], [1, 1, 1], "replicated", "3 of 3 seeds"),
        ("every seed", [1, 1, 0], [1, 1, 0], "partly replicated", "2 of 3 seeds"),
        ("every seed", [1, 1, 1], NONE, "too few runs", "3 of 3 seeds that took only some tests"),
    ],
)
def test_a_claim_is_judged_as_its_source_reports_it(subject, a, b, verdict, count):
    seeds = pd.DataFrame({"a": a, "b": b}, dtype=float)
    judged = outcome(CLAIM, subject, seeds, best=seeds.iloc[-1])
    assert (judged.verdict, judged.count) == (verdict, count)


@pytest.mark.parametrize(
    ("passes", "size", "verdict", "weakness"),
    [
        (1, Size("", 0.11, 0.1, 0.2), "replicated", ""),
        (1, Size("", 0.11, np.nan), "replicated", ""),
        (1, Size("", 0.09, 0.01, 0.2), "partly replicated", "under half of the paper's"),
        (1, Size("", 0.11, 0.12, 0.2), "partly replicated", "within our uncertainty"),
        (0, Size("", 0.01, 0.0, 0.2), "partly replicated", "under half of the paper's"),
        (0, Size("", -0.01, 0.1, 0.2), "not reproduced here", "absent or reversed"),
    ],
)
def test_the_size_of_an_effect_counts(passes, size, verdict, weakness):
    seeds = pd.DataFrame({"a": [passes], "b": [passes]}, dtype=float)
    assert outcome(CLAIM, "the mean", seeds, seeds.mean(), [size]).verdict == verdict
    assert size.weakness == weakness


@pytest.mark.parametrize(
    ("subject", "failed"),
    [("the mean", ("a > 0.5",)), ("the best model", ()), ("every seed", ("a > 0.5", "b > 0.5"))],
)
def test_the_failed_tests_are_the_subjects(subject, failed):
    seeds = pd.DataFrame({"a": [0, 0, 1], "b": [0, 1, 1]}, dtype=float)
    assert outcome(CLAIM, subject, seeds, best=seeds.iloc[-1]).failed == failed


@pytest.mark.parametrize(
    ("paper", "authors", "verdict"),
    [
        ("replicated", "replicated", "replicated"),
        ("replicated", "too few runs", "replicated"),
        ("not reproduced here", "replicated", "depends on the recipe"),
        ("too few runs", "too few runs", "too few runs"),
    ],
)
def test_only_the_deciding_recipes_count(paper, authors, verdict):
    deciding = {"paper": Outcome(paper), "authors": Outcome(authors)}
    others = {"fast": Outcome("partly replicated")}
    nothing = pd.DataFrame()
    judged = Replication(CLAIM, nothing, "the mean", deciding, others, nothing)
    assert judged.verdict == verdict
    assert judged.summary["authors_verdict"] == authors
