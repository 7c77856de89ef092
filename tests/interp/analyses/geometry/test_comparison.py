import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from sklearn.metrics.pairwise import cosine_similarity, linear_kernel
from sklearn.preprocessing import KernelCenterer

import interp
from interp import Activations, InputError, compare_representations


@pytest.mark.parametrize("rows", [12, 80])
def test_both_methods_match_scikit_learn_and_scipy_in_any_row_order(rows):
    rng, meta = np.random.default_rng(0), pd.DataFrame({"word": range(rows)})
    first = 3 + rng.normal(size=(rows, 9))
    second = np.tanh(first - 3) @ rng.normal(size=(9, 20))
    order = rng.permutation(rows)
    both = (
        Activations.from_arrays(first, meta),
        Activations.from_arrays(second[order], meta.iloc[order]),
    )

    kernels = [KernelCenterer().fit_transform(linear_kernel(x)).ravel() for x in (first, second)]
    assert compare_representations(*both) == pytest.approx(cosine_similarity(kernels)[0, 1])
    expected = spearmanr(pdist(first, "correlation"), pdist(second, "correlation")).statistic
    assert compare_representations(*both, "rsa") == pytest.approx(expected)


def test_other_tokens_are_refused_and_the_same_ones_are_found(model):
    acts, other = (
        interp.collect(model, model.suite.sample(4, 5, seed=seed), "L0MLP") for seed in (0, 1)
    )
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(24, 24))).Q
    turned = acts.map(lambda values, meta: (7 * values[::-1] @ rotation, meta[::-1]))
    assert compare_representations(acts, turned) == pytest.approx(1)
    assert compare_representations(acts, other, on=["row", "pos"]) < 0.9
    for wrong in (other, acts.where(task="copy")):
        with pytest.raises(InputError, match="not the same tokens"):
            compare_representations(acts, wrong)
