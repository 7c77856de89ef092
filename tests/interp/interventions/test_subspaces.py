import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from torch.testing import assert_close

import interp
from interp import InputError

EMBEDDING, SITE = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"


@pytest.fixture
def embedded(model):
    return interp.collect(model, model.suite.sample(60, 9, task="copy"), EMBEDDING, role="input")


def test_a_features_subspace_is_the_span_of_its_embeddings(model, embedded):
    colors = model.embed.W_item[5:10].detach().numpy()
    found = interp.feature_subspace(embedded, "color")
    assert found.shape == (24, 4)
    assert subspace_angles(found, (colors[1:] - colors[0]).T).max() < 1e-3


def test_a_matched_subspace_holds_more_variance_than_an_even_one(embedded):
    values = embedded.values * np.r_[[30] * 4, [1] * 20]
    planted = interp.Activations(values, embedded.meta, "", model=embedded.model, batch=None)
    even, matched = (interp.random_subspace(planted, 4, matched=each) for each in (False, True))
    assert (values @ even).var(0).sum() < 0.4 * values.var(0).sum()
    assert (values @ matched).var(0).sum() > 0.9 * values.var(0).sum()


def test_projecting_out_fixes_the_subspace_and_leaves_the_rest(model, batch, embedded):
    basis, centre = interp.random_subspace(embedded, 3), np.arange(24.0)
    before = interp.collect(model, batch, SITE)
    with interp.project_out(model, SITE, basis, centre, role="input"):
        after = interp.collect(model, batch, SITE)
    is_input = (before.meta["role"] == "input").to_numpy()[:, None]
    expected = before.values + is_input * ((centre - before.values) @ basis @ basis.T)
    np.testing.assert_allclose(after.values, expected, atol=1e-4)


def test_a_direction_of_any_length_is_a_subspace(model, batch):
    before = interp.collect(model, batch, SITE).values
    with interp.project_out(model, SITE, 5 * np.eye(24)[3]):
        after = interp.collect(model, batch, SITE).values
    np.testing.assert_allclose(after, before * (np.arange(24) != 3), atol=1e-5)
    with pytest.raises(InputError, match="one direction"):
        interp.project_out(model, SITE, np.zeros(24))


def test_swapping_a_features_subspace_in_the_embedding_swaps_that_feature(model, batch, embedded):
    pairs = model.suite.pairs(batch[batch.task == 0], "color")
    with interp.patch(model, pairs, EMBEDDING, subspace=interp.feature_subspace(embedded, "color")):
        patched = model(pairs.base)
    assert_close(patched, model(pairs.source), atol=1e-3, rtol=1e-3)
    with interp.patch(model, pairs, EMBEDDING, subspace=interp.feature_subspace(embedded, "shape")):
        assert not torch.allclose(model(pairs.base), patched, atol=0.05)


def test_a_subspace_patch_is_transformer_lens_interchange(model, embedded):
    tools = pytest.importorskip("transformer_lens.tools.analysis.interchange")
    pairs = model.suite.pairs(model.suite.sample(3, 5), "shape")
    basis = torch.tensor(interp.random_subspace(embedded, 6), dtype=torch.float32)
    inputs = torch.arange(1, 6).expand(len(pairs.base), -1)

    def logits(tokens):
        return model(tokens)[:, 7]

    source = tools.collect_activations(model, SITE, pairs.source.tokens, logits, positions=inputs)
    swap = tools.SubspaceInterchange(basis)
    theirs = tools.intervened_logits(
        model, SITE, swap, pairs.base.tokens, source, logits, positions=inputs
    )
    with interp.patch(model, pairs, SITE, role="input", subspace=basis):
        assert_close(logits(pairs.base.tokens), theirs, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits(pairs.base.tokens), theirs, atol=1e-3)


def test_mistakes_are_named(model, batch):
    with pytest.raises(InputError, match="orthonormal"):
        interp.project_out(model, SITE, np.ones((24, 2)))
    with (
        interp.project_out(model, "L1H0", np.eye(24)),
        pytest.raises(InputError, match="24 dimensions"),
    ):
        model(batch)


def test_a_factor_with_no_effect_has_no_subspace(model, embedded):
    labels_alone = interp.collect(model, embedded.batch, "hook_pos_embed", role="input")
    with pytest.raises(InputError, match="'shape' has no effect"):
        interp.feature_subspace(labels_alone, "shape")


def test_two_subspaces_of_one_rank_have_different_names(model, embedded):
    names = set()
    for feature in ("shape", "color", "shape"):
        with interp.project_out(model, SITE, interp.feature_subspace(embedded, feature)):
            names.add(model.intervention)
    assert len(names) == 2
