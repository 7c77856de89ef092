"""Decoding with the answer as a draft gives the plain loop's scores."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp.model.running import decoding
from interp.model.running.routes import Route, choose_route

SITE = "blocks.0.hook_resid_post"
AXES = np.eye(192)[:, :130]

INTERVENTIONS = {
    "none": lambda model, pairs: nullcontext(),
    "zero": lambda model, pairs: interp.ablate(model, "L1H2"),
    "mean": lambda model, pairs: interp.ablate(model, "L1H2", "mean", reference=pairs.source),
    "resample": lambda model, pairs: interp.ablate(model, "L1H2", "resample", role="output"),
    "knock out": lambda model, pairs: interp.knock_out(model, "L1H0", "next_item"),
    "keep only": lambda model, pairs: interp.keep_only(model, "L1H1", "same_group"),
    "patch": lambda model, pairs: interp.patch(model, pairs, "L1H1.k"),
    "patch a map": lambda model, pairs: interp.patch(model, pairs, "blocks.1.attn.hook_pattern"),
    "path": lambda model, pairs: interp.patch_path(model, pairs, "embed", "L1H1.k"),
    "project": lambda model, pairs: interp.project_out(model, SITE, AXES, role="output"),
    "edit": lambda model, pairs: interp.edit(model, SITE, lambda x: x.relu(), role="output"),
}


def by_the_plain_loop(model, batch, mode):
    with model.hooks([("hook_embed", lambda embed, hook: None)]):
        return interp.evaluate_tokens(model, batch, mode).drop(columns="intervention")


@pytest.mark.parametrize("mode", ["rollout", "free"])
@pytest.mark.parametrize("name", INTERVENTIONS)
def test_scores_are_the_plain_loops(trained, name, mode):
    # Very short sequences are new to this model, so it errs on some.
    batch = trained.suite.sample(
        4, (2, 8), seed=1, task=["reverse", "sort_shape"], even_lengths=True
    )
    with INTERVENTIONS[name](trained, trained.suite.pairs(batch, "shape")):
        assert choose_route(trained, "rollout").drafted
        scores = interp.evaluate_tokens(trained, batch, mode).drop(columns="intervention")
        pd.testing.assert_frame_equal(scores, by_the_plain_loop(trained, batch, mode))
    assert 0 < scores["label_accuracy"].mean() < 1 or name == "none"


def test_mistakes_late_in_long_answers_are_followed_up(trained):
    batch = trained.suite.sample(6, (44, 50), task=["group_shape", "sort_color"])
    scores = interp.evaluate(trained, batch, "free")
    generated = trained.generate(batch)
    assert scores["exact"].tolist() == (generated == batch.tokens).all(1).tolist()
    assert 0 < scores["exact"].mean() < 1
    answers = batch.mask("output")
    labels = [trained.suite.vocab.decode(each)[..., -2] for each in (generated, batch.tokens)]
    expected = ((labels[0] == labels[1]) & answers).sum(1) / answers.sum(1)
    assert scores["label_accuracy"].tolist() == pytest.approx(expected.tolist())


def test_right_answers_are_not_decoded_and_a_poor_model_is_drafted_once(
    model, small_chunks, monkeypatch
):
    calls = []
    for name in ("_verify", "_decode"):
        method = getattr(decoding.AnswerDecoder, name)
        spy = lambda *args, name=name, method=method: calls.append(name) or method(*args)  # noqa: E731
        monkeypatch.setattr(decoding.AnswerDecoder, name, spy)
    perfect = interp.constructed_model()
    assert interp.evaluate(perfect, perfect.suite.sample(4, 6), "free")["exact"].all()
    assert set(calls) == {"_verify"}
    calls.clear()
    interp.evaluate(model, model.suite.sample(4, 6), "rollout")
    assert calls.count("_verify") == 1


def test_a_users_relation_is_never_shown_the_answer(model, batch):
    shown = []

    def looks_ahead(query, key):
        shown.append((key.has_role("output") & (key["pos"] > query["pos"].max())).any())
        return key.has_role("input")

    with interp.knock_out(model, "L1H0", interp.Relation("looks_ahead", looks_ahead)):
        assert choose_route(model, "rollout") == Route(chunked=True)
        shown.clear()
        interp.evaluate(model, batch[0], "rollout")
    assert shown and not any(shown)


def test_noise_is_not_drafted(model):
    rng = torch.Generator().manual_seed(0)
    with interp.edit(model, SITE, lambda x: x + torch.randn(x.shape, generator=rng)):
        assert choose_route(model, "rollout") == Route(chunked=True)
