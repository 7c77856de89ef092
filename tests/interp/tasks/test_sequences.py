import hashlib

import numpy as np
import pytest

import interp
from interp.tasks.sampling import draw_distinct

FEATURES = [interp.Feature(name=name, values=[f"{name}{i}" for i in range(10)]) for name in "abcde"]


@pytest.mark.parametrize(
    ("suite", "released"),
    [
        (interp.Suite(), ["9b6fd1a8e301", "ecb6b5e82257"]),
        (
            interp.Suite(features=FEATURES, tasks=["copy"], n_labels=4096),
            ["25b316bb2fa4", "e84b97ecb41a"],
        ),
    ],
)
def test_a_seed_samples_what_it_did_in_the_first_release(suite, released):
    batch = suite.sample(40, (1, 50), seed=3)
    source = suite.pairs(batch, suite.feature_names[0]).source
    digests = [hashlib.sha256(part.tokens.numpy().tobytes()) for part in (batch, source)]
    assert [digest.hexdigest()[:12] for digest in digests] == released


@pytest.mark.parametrize("length", [1, 30, 2_500])
def test_a_weighted_draw_from_a_large_pool_is_that_of_a_full_sort(length):
    log_weights = np.random.default_rng(1).normal(size=(60, 3_000))
    log_weights[:, :400] = -np.inf
    arrivals = np.log(np.random.default_rng(0).standard_exponential((60, 3_000))) - log_weights
    drawn = draw_distinct(np.random.default_rng(0), np.full(60, length), 3_000, log_weights)
    assert np.array_equal(drawn, arrivals.argsort(axis=1)[:, :length])
