import numpy as np
import plain
import pytest
import torch

import interp
from interp import InputError

SITE = "blocks.1.hook_resid_post"
TEXT = "sort_shape: square red dotted, square blue empty, star red solid, square red solid"


@pytest.fixture
def broken(trained):
    with interp.ablate(trained, "L1H2"):
        yield trained


@pytest.mark.parametrize("which", ["broken", "model"])
def test_free_activations_are_those_of_the_generated_tokens(request, which, small_chunks):
    model = request.getfixturevalue(which)
    batch = model.suite.sample(2, (3, 12), seed=2)
    said = model.generate(batch)
    assert not torch.equal(said, batch.tokens)
    acts, cache = interp.collect(model, batch, SITE, mode="free"), model.run_with_cache(said)[1]
    np.testing.assert_allclose(acts.values, cache[SITE][said != 0], atol=1e-4)
    embedded = cache["resid_pre", 0][said != 0]
    np.testing.assert_allclose(acts.baselines["embedding"], embedded, atol=1e-5)
    items = acts.meta.query("role == 'output'")
    tokens = said[items["row"].tolist(), items["pos"].tolist()].tolist()
    described = items[["shape", "color", "texture", "label"]].itertuples(index=False, name=None)
    assert list(described) == [plain.unpack(model.suite, token) for token in tokens]


def test_the_table_says_what_was_wanted_and_what_was_said(broken, tmp_path):
    batch = broken.suite.sample(8, 12, task="sort_shape")
    batch.meta["by_row"], batch.meta["by_token"] = batch.meta["row"] % 2, batch.meta["texture"]
    acts = interp.collect(broken, batch, SITE, "predicting", mode="rollout")
    meta, scores = acts.meta, interp.evaluate_tokens(broken, batch, "rollout")
    for field in ("shape", "texture", "label"):
        assert meta[f"next_{field}"].tolist() == scores[f"predicted_{field}"].tolist()
        assert meta[f"wanted_{field}"].tolist() == scores[f"wanted_{field}"].tolist()
    is_right = scores["item_accuracy"] * scores["label_accuracy"] == 1
    assert meta["said_right"].tolist() == is_right.tolist() and not is_right.all()
    assert meta["by_row"].tolist() == (meta["row"] % 2).tolist()
    known = meta.dropna(subset="by_token")
    assert 0 < len(known) < len(meta.dropna(subset="texture"))
    assert known["by_token"].tolist() == known["texture"].tolist()

    loaded = interp.Activations.load(acts.save(tmp_path / "acts.safetensors"))
    assert interp.probe(loaded, "said_right", baselines=[])["mode"].item() == "rollout"


def test_a_last_layer_head_changes_the_view_of_the_first_layer(trained):
    def maps(mode):
        return interp.view_attention(trained, TEXT, heads="L0H0", mode=mode).maps

    intact = maps("free")
    with interp.ablate(trained, "L1H2"):
        forced, free = maps("teacher"), maps("free")
        said = trained.generate(trained.to_tokens(TEXT))
        expected = trained.run_with_cache(said)[1]["pattern", 0][0]
    assert forced.tokens == intact.tokens
    np.testing.assert_allclose(free.patterns, expected, atol=1e-5)
    names = trained.to_str_tokens(said)
    marked = [
        name if name == due else f"{name} (wanted {due})"
        for name, due in zip(names, intact.tokens, strict=False)
    ]
    assert free.tokens == marked != names
    assert not free.table["said_right"].all()


def test_a_row_that_stops_early_has_a_map_of_its_own_size(model, batch):
    model.b_U.data[-2] += 1e3  # EOS
    with model.hooks([("hook_embed", lambda x, hook: x)]):
        maps = interp.attention_maps(model, batch, 7, mode="free")
    assert maps.tokens[batch.lengths[7] + 2 :] == ["<eos> (wanted <reverse>)"]
    with pytest.raises(InputError, match="said no token at output"):
        interp.collect(model, batch, SITE, "output", mode="free")


def test_typed_text_stands_for_its_batch(trained):
    parsed = trained.suite.parse(TEXT)
    assert interp.evaluate(trained, TEXT).equals(interp.evaluate(trained, parsed))
    assert repr(interp.explain(trained, TEXT)) == repr(interp.explain(trained, parsed))
    assert len(interp.evaluate(trained, [TEXT, "red star solid"])) == 7
    with pytest.raises(InputError, match="Start the text with a task"):
        interp.explain(trained, "red star solid")


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_a_site_before_an_ablation_that_has_a_reference_can_be_read(model, method):
    batch = model.suite.sample(3, 4)
    with interp.ablate(model, "L1H2", method, reference=batch):
        read = interp.collect_many(model, batch, ["L0H0", SITE])
        expected = model.run_with_cache(batch.tokens)[1][SITE].flatten(0, 1)
    np.testing.assert_allclose(read[SITE].values, expected, atol=1e-5)
    np.testing.assert_allclose(read["L0H0"].values, interp.collect(model, batch, "L0H0").values)


def test_a_failure_to_stop_is_a_mistake(trained):
    text = (
        "sort_color: circle purple dashed #9, square purple solid #30, pentagon orange striped #45"
    )
    assert interp.explain(trained, text).stops
    with interp.ablate(trained, "L1H2"):
        assert trained.to_str_tokens(trained.generate(trained.to_tokens(text)))[9] != "<eos>"
        meta = interp.collect(trained, text, "L1H0", mode="free").meta
        assert "fails to stop" in str(interp.explain(trained, text))
    assert meta["said_right"].dropna().to_dict() == {5: True, 6: True, 7: True, 8: False}


def test_a_sweep_of_probes_reads_the_models_own_answers(trained):
    batch = trained.suite.sample(40, 6, task="copy")
    with interp.ablate(trained, "L1H0"):
        acts = interp.collect(trained, batch, "L1H2", "output", mode="rollout")
        swept = interp.sweep_probes(trained, batch, "L1H2", "shape", mode="rollout", baselines=[])
    assert swept["accuracy"].item() == interp.probe(acts, "shape", baselines=[])["accuracy"].item()
    assert swept["mode"].item() == "rollout"
