"""Every tool is right on answers that are shorter than their inputs, or refuses them."""

import numpy as np
import pandas as pd
import plain
import pytest
import torch

import interp
import training
from interp import InputError
from interp.runs.records import read_record

SITE = "blocks.0.hook_resid_post"
NO_REDS = "reds: star blue solid, circle green empty"
ONE_RED = "star blue solid, circle red empty, cross green solid"


@pytest.fixture
def batch(selecting):
    batch = selecting.suite.sample(4, (2, 6), seed=1)
    assert (batch.answer_lengths == 0).sum() > 2
    return batch


@pytest.fixture
def pairs(selecting, batch):
    pairs = selecting.suite.pairs(batch, "task")
    assert set(np.sign(pairs.base.answer_lengths - pairs.source.answer_lengths)) == {-1, 0, 1}
    return pairs


@torch.no_grad()
def lean_to(model, kind):
    model.b_U[model.suite.vocab.unit_names.index(("kind", kind))] += 50


@pytest.mark.parametrize("mode", ["teacher", "rollout", "free"])
def test_scores_are_the_plain_ones(selecting, batch, mode):
    lean_to(selecting, "item")
    scores = interp.evaluate(selecting, batch, mode)
    expected = pd.DataFrame(plain.scores(selecting, plain.real(row), mode) for row in batch.tokens)
    np.testing.assert_allclose(scores[list(expected)].astype(float), expected.astype(float))
    steps = interp.evaluate_tokens(selecting, batch, mode)
    assert steps["row"].tolist() == np.repeat(range(len(batch)), batch.answer_lengths).tolist()


@pytest.mark.parametrize("mode", ["teacher", "rollout", "free"])
@pytest.mark.parametrize("kind", ["eos", "item"])
def test_an_empty_answer_is_right_only_if_the_model_stops_at_once(make_model, mode, kind):
    reds = interp.Task(name="reds", keys=["position"], where={"color": "red"})
    model = make_model(interp.Suite(tasks=[reds], task_tokens=False))
    lean_to(model, kind)
    batch = model.suite.sample(20, 4)
    is_empty, scores = batch.answer_lengths == 0, interp.evaluate(model, batch, mode)
    assert scores["exact"].tolist() == (is_empty & (kind == "eos")).tolist()
    summary = interp.summarize(scores).set_index("metric")
    assert summary["left_out"]["item_accuracy"] == summary["left_out"]["items_95"] == is_empty.sum()
    assert summary["left_out"]["exact"] == 0 < is_empty.sum()


def test_changed_code_is_never_shown_padding(selecting, batch):
    class Strict(interp.Transformer):
        def forward(self, tokens):
            is_running = tokens[:, -1] != 0
            assert is_running.all()
            return super().forward(tokens)

    strict = Strict(selecting.suite, selecting.architecture)
    strict.load_state_dict(selecting.state_dict())
    scores = [interp.evaluate(m, batch, "rollout")["item_accuracy"] for m in (strict, selecting)]
    pd.testing.assert_series_equal(*scores)


def test_pairs_are_compared_where_they_part_eos_included(selecting, pairs):
    suite, expected, n_stops = selecting.suite, [], 0
    eos = suite.vocab.eos
    for base, source in zip(*(map(plain.real, b.tokens) for b in (pairs.base, pairs.source))):  # noqa: B905
        start = plain.prompt_size(suite, base) + 1
        differing = [
            at for at in range(start, len(base)) if base[at : at + 1] != source[at : at + 1]
        ]
        if not differing:
            expected.append([np.nan] * 3)
            continue
        at = differing[0]
        *fields, kinds = (
            f.log_softmax(0) for f in plain.fields(suite, plain.logits(selecting, base)[at - 1])
        )
        stops = eos in (base[at], source[at])
        n_stops += stops
        line = [at - start]
        for token in (base[at], source[at]):
            of_item = sum(
                f[value] for f, value in zip(fields, plain.unpack(suite, token), strict=True)
            )
            line.append((kinds[-2] if token == eos else of_item + stops * kinds[-1]).item())
        expected.append(line)
    expected = np.array(expected)
    assert 2 < n_stops < len(expected) - 2

    table = interp.evaluate_pairs(selecting, pairs)
    np.testing.assert_allclose(table[["base_log_prob", "source_log_prob"]], expected[:, 1:], 1e-4)
    with_graph = torch.stack(pairs.log_probs(selecting(pairs.base.tokens)), dim=1)
    np.testing.assert_allclose(with_graph.detach(), expected[:, 1:], 1e-4)
    by_step = interp.evaluate_pairs(selecting, pairs, by_step=True)
    assert by_step["step"].tolist() == expected[by_step["row"], 0].tolist()
    every = interp.evaluate_pairs(selecting, pairs, at="every", by_step=True)
    shorter = np.minimum(pairs.base.answer_lengths, pairs.source.answer_lengths)
    assert (every["step"] - shorter[every["row"]]).max() == 0


def test_stopping_is_the_right_answer_of_the_shorter_side(selecting):
    pairs = selecting.suite.pairs(selecting.suite.parse(NO_REDS), "task", to="copy")
    lean_to(selecting, "eos")
    line = interp.evaluate_pairs(selecting, pairs).iloc[0]
    assert (line["base_accuracy"], line["source_accuracy"]) == (1, 0)
    assert line["log_prob_diff"] < -40


@pytest.mark.parametrize("by_edges", [False, True])
def test_a_patch_lines_up_the_prompts_and_ends_with_the_source(selecting, pairs, by_edges):
    patch = interp.patch(selecting, pairs, "blocks.0.hook_resid_pre")
    if by_edges:
        patch = interp.patch_edges(selecting, pairs, torch.ones(len(selecting.edges)))
    with patch:
        patched = selecting(pairs.base.tokens)
    for row, (base, source) in enumerate(zip(pairs.base.tokens, pairs.source.tokens, strict=True)):
        base, source = plain.real(base), plain.real(source)
        spliced = source[: len(base)] + base[len(source) :]
        size = min(len(base), len(source)) if by_edges else len(base)
        expected = plain.logits(selecting, spliced)[:size]
        torch.testing.assert_close(patched[row, :size], expected, atol=1e-4, rtol=0)


def test_integrated_gradients_tend_to_the_exact_effect(selecting, pairs):
    exact, estimate = (
        interp.patching_effects(selecting, pairs, "L0H0", **options).query(
            "metric == 'log_prob_diff'"
        )
        for options in ({}, {"method": "integrated", "steps": 16})
    )
    assert exact["mean"].abs().max() > 0.1
    np.testing.assert_allclose(estimate["mean"], exact["mean"], atol=0.03)


def test_resampling_never_takes_a_donors_padding(selecting):
    donor, batch = (
        selecting.suite.parse(f"reds: {ONE_RED}"),
        selecting.suite.sample(1, 3, task="copy"),
    )
    with interp.ablate(selecting, SITE, "resample", reference=donor):
        seen = interp.collect(selecting, batch, SITE).values
    donated = interp.collect(selecting, donor, SITE).values
    np.testing.assert_allclose(seen, donated[[0, 1, 2, 3, 4, 5, 6, 6, 6, 6]], atol=1e-5)


def test_booleans_have_the_shape_of_the_tokens_in_every_mode(selecting):
    batch = selecting.suite.sample(3, 6, task="top_3")
    lean_to(selecting, "item")
    results = []
    for tokens in ({"where": batch.mask("input")}, {"role": "input"}):
        with interp.ablate(selecting, "L0MLP", **tokens):
            scores = interp.evaluate(selecting, batch)["log_prob"]
            results.append((scores.tolist(), selecting.generate(batch).tolist()))
    assert results[0] == results[1]


def test_the_lens_and_attribution_average_over_the_items_there_are(selecting, batch):
    scores = interp.evaluate(selecting, batch)
    lens = interp.logit_lens(selecting, batch)
    last = lens.query("site == 'blocks.1.hook_resid_post' and metric == 'log_prob'")
    by_task = scores.groupby("task")["log_prob"]
    np.testing.assert_allclose(last.groupby("task")["mean"].sum(), by_task.mean(), 1e-4)
    n_empty = by_task.size() - by_task.count()
    assert last.groupby("task")["left_out"].max().tolist() == n_empty.tolist()
    for analysis in (interp.logit_lens, interp.logit_attribution, interp.find_circuit):
        with pytest.raises(InputError, match="Every answer is empty"):
            analysis(
                selecting,
                selecting.suite.parse(
                    [NO_REDS, *(f"{NO_REDS}, cross blue {t}" for t in ("empty", "solid", "dotted"))]
                ),
            )


def test_similarity_counts_dropped_items_too(selecting):
    batch = selecting.suite.parse(f"reds: {ONE_RED}")
    values = torch.nn.functional.normalize(
        torch.tensor(interp.collect(selecting, batch, SITE, "input").values)
    )
    table = interp.group_similarity(selecting, batch, SITE).set_index("shared")
    assert table["mean"]["item"] == pytest.approx(
        ((values @ values.T).sum().item() - 3) / 6, abs=1e-5
    )


def test_kept_can_be_probed_and_erased(selecting):
    batch = selecting.suite.sample(240, 6, task="reds")
    acts = interp.collect(selecting, batch, "hook_embed", "input")
    assert interp.probe(acts, "kept")["accuracy"].item() == 1
    effects = interp.erasure_effects(selecting, batch, "hook_embed", "kept", controls=1)
    assert effects["read_after"].max() < 0.85
    assert effects["drop"].notna().all()
    with pytest.raises(InputError, match="answers differ in length"):
        interp.erasure_effects(selecting, batch, SITE, "shape", role="output")


def test_kept_is_a_mask(selecting):
    acts = interp.collect(selecting, f"reds: {ONE_RED}", "hook_embed", "input")
    assert acts.values[acts.meta["kept"]].tolist() == acts.values[[1]].tolist()
    assert acts.meta[~acts.meta["kept"]]["pos"].tolist() == [1, 3]


def test_the_predicting_role_decides_when_to_stop():
    model = interp.load("six-select")
    batch = model.suite.sample(20, 8, task="top_3")
    layer = [*(f"L1H{head}" for head in range(4)), "L1MLP"]
    with interp.ablate(model, layer, role="predicting"):
        assert interp.evaluate(model, batch)["eos_accuracy"].mean() == 0
    assert "eos_accuracy" in set(interp.ablation_effects(model, batch, "L1H0")["metric"])


def test_an_answer_that_runs_on_is_collected_whole(selecting):
    lean_to(selecting, "item")
    text = f"reds: {ONE_RED}, square blue solid, star green empty"
    said = selecting.generate(selecting.to_tokens(text))[0]
    outputs = said[7:][said[7:] >= selecting.suite.vocab.first_item]
    assert len(outputs) > 3  # the true answer has one
    meta = interp.collect(selecting, text, SITE, "output", mode="free").meta
    assert meta["label"].tolist() == selecting.suite.vocab.labels(outputs).tolist()
    assert meta["next_label"][:-1].tolist() == meta["label"][1:].tolist()
    assert not meta["said_right"].any()
    assert len(interp.attention_maps(selecting, text, mode="free").tokens) == len(said)


def test_maps_put_dropped_items_last_and_show_an_empty_answer(selecting):
    maps = interp.attention_maps(selecting, f"reds: {ONE_RED}")
    assert maps.positions.tolist() == [0, 2, 1, 3, 4, 5, 6, 7]
    grouped = interp.attention_maps(selecting, f"circles_by_color: {ONE_RED}")
    assert grouped.group_starts == {1: "red", 6: "red"}
    for mode in ("teacher", "free"):
        empty = interp.attention_maps(selecting, NO_REDS, mode=mode)
        figure = interp.plot_attention(empty)
        assert figure.axes[0].images[0].get_array().shape[0] == max(1, len(empty.tokens) - 5)
        assert "L0H0" in interp.view_attention(selecting, NO_REDS, mode=mode).page()


def test_explain_takes_stopping_for_a_step(selecting):
    lean_to(selecting, "item")
    runs_on = interp.explain(selecting, NO_REDS, step=0)
    assert (runs_on.step, runs_on.wanted, runs_on.right) == (0, "<eos>", False)
    assert runs_on.fields["field"].tolist() == ["kind"]
    assert "redirect" not in set(runs_on.repairs["repair"])
    assert "kind: eos vs item" in repr(runs_on)

    for _ in range(2):
        lean_to(selecting, "eos")
    stops_early = interp.explain(selecting, f"reds: {ONE_RED}", step=0)
    assert stops_early.steps["right"].tolist() == [False, False, True]
    assert stops_early.predicted == "<eos>"
    assert set(stops_early.attention.query("is_wanted")["pos"]) == {2}
    with pytest.raises(InputError, match="from -1 to 1"):
        interp.explain(selecting, f"reds: {ONE_RED}", step=2)


def test_a_search_shrinks_a_failure_to_stop(selecting):
    lean_to(selecting, "item")
    found = interp.find_failures(selecting, 4, "reds", climbs=3, rounds=2)
    assert (found.broken, set(found.lengths)) == (3, {1})


def test_a_written_model_refuses(selecting):
    with pytest.raises(InputError, match="'reds' selects"):
        interp.constructed_model(suite=selecting.suite)


def test_a_run_records_means_over_the_answers_that_have_items(selecting, tmp_path):
    suite = selecting.suite.replace(held_out=["red star"])
    recipe = {"name": "mend", "steps": 2, "lengths": (1, 4), "hard_fraction": 0.5}
    recipe |= {"search_items": 12, "search_rounds": 2, "evaluations": 1, "validation_rows": 6}
    config = training.Config(
        suite=suite,
        architecture=selecting.architecture,
        recipe=recipe,
        test_rows=48,
        decoded_rows=6,
    )
    training.train(config, out=tmp_path)
    model = interp.load(tmp_path)
    assert model.suite == suite
    test = suite.sample(8, (1, 4), even_lengths=True, purpose="test")
    scores = interp.evaluate(model, test).query("task == 'reds'")["item_accuracy"]
    assert 0 < scores.count() < len(scores)
    recorded = read_record(tmp_path)["metrics"]["training"]["teacher"]["reds"]
    assert recorded["item_accuracy"] == pytest.approx(scores.mean())
