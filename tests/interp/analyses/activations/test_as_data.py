"""Activations from arrays, through `map`, and in files."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from scipy.linalg import subspace_angles

import interp
from interp import Activations, InputError
from interp.analyses.activations import saving
from interp.views.figures.style import render

SITE = "blocks.0.hook_resid_post"


@pytest.fixture
def foreign():
    """Task 1 holds the animal in units 0-2, and task 2 in units 3-5. The index is shuffled."""
    rng = np.random.default_rng(0)
    animal, task = rng.integers(3, size=240), 1 + np.arange(240) % 2
    meta = pd.DataFrame({"animal": np.array(["$a$", "=cat", "é"])[animal], "task": task})
    meta = meta.assign(prompt=[f"p{line // 6}" for line in range(240)], size=rng.random(240))
    values = np.eye(6)[animal + 3 * (task - 1)] + rng.normal(0, 0.01, (240, 6))
    noise = {"noise": rng.normal(size=(240, 2))}
    return Activations.from_arrays(
        torch.tensor(values).bfloat16(),
        meta.set_axis(rng.permutation(240)),
        "prompt",
        baselines=noise,
    )


@pytest.fixture
def acts(model):
    return interp.collect(model, model.suite.sample(16, 8, task="copy"), SITE, "input")


def neighbours(values, meta):
    first = np.flatnonzero(meta["row"] == meta["row"].shift(-1))
    is_larger = meta["shape"].to_numpy(int)[first] > meta["shape"].to_numpy(int)[first + 1]
    return values[first] - values[first + 1], meta.iloc[first].assign(is_larger=is_larger)


def test_every_analysis_finds_what_was_planted_in_arrays(foreign):
    matrix = interp.cross_decoding_matrix(foreign, "animal")
    assert (matrix["accuracy"] == 1).tolist() == [True, False, False, True]
    assert matrix["noise"].max() < 0.6
    assert not {"embedding", "untrained", "control"} & set(matrix.columns)
    assert "embedding: none came" in matrix["left_out"][0]

    partition = interp.partition_by_task(foreign, ["animal"])
    np.testing.assert_allclose(partition.total["animal"], 0.8, atol=0.03)
    subspace = interp.feature_subspace(foreign.where(task=2), "animal")
    assert subspace_angles(subspace, np.diff(np.eye(6)[3:], axis=0).T).max() < 0.02
    points = interp.project(foreign, 5, by="animal")
    np.testing.assert_allclose(
        np.linalg.norm(points.filter(regex=r"\d$"), axis=1), 0.913, atol=0.01
    )

    assert len(interp.plot_probes(matrix[:2]).axes[0].lines) == 3
    plots = {interp.plot_cross_decoding: matrix, interp.plot_partition: partition}
    for plot, result in (plots | {interp.plot_projection: points}).items():
        assert render(plot(result), "png").startswith(b"\x89PNG")


def test_groups_stay_whole_and_tables_go_by_index(foreign):
    by_prompt = pd.Series(interp.fit_probe(foreign, "animal").is_test, foreign.meta["prompt"])
    assert by_prompt.groupby(level=0).mean().value_counts().to_dict() == {0: 30, 1: 10}
    cats = foreign[foreign.meta.sort_values("size")["animal"] == "=cat"]
    assert set(cats.values.argmax(1)) == {1, 4}
    table = pd.DataFrame(foreign.values, foreign.meta.index).sort_index()
    np.testing.assert_array_equal(
        Activations.from_arrays(table, foreign.meta).values, foreign.values
    )


def test_baselines_go_through_the_map(model, acts):
    pairs, untrained = acts.map(neighbours), interp.Transformer(None, model.architecture)
    sources = {"embedding": (model, "blocks.0.hook_resid_pre"), "untrained": (untrained, SITE)}
    line = interp.probe(pairs, "is_larger").loc[0]
    for name, (source, site) in sources.items():
        other = interp.collect(source, acts.batch, site, "input")
        expected = Activations.from_arrays(*neighbours(other.values, other.meta))
        np.testing.assert_array_equal(pairs.baselines[name], expected.values)
        assert line[name] == interp.probe(expected, "is_larger")["accuracy"][0]
    assert line["left_out"].startswith("control: no column names a row's item")


def test_a_map_that_cannot_be_repeated_leaves_its_baselines_out(model, acts):
    rng = np.random.default_rng(0)

    def unseeded(values, meta):
        rows = rng.permutation(len(meta))
        return values[rows], meta.iloc[rows]

    head = interp.collect(model, acts.batch, "L1H0", "input")
    for mapped, reason in [
        (acts.map(unseeded), "gives it other lines"),
        (acts.map(lambda values, meta: (meta[["label"]].to_numpy(float), meta)), "gives the same"),
        (head.map(lambda values, meta: (values @ np.eye(6), meta)), "fails on it"),
    ]:
        line = interp.probe(mapped, "shape").loc[0]
        assert np.isnan(line["embedding"])
        assert f"embedding: map's function {reason}" in line["left_out"]


def test_values_changed_by_hand_lose_their_baselines_and_the_same_values_do_not(acts):
    assert len(replace(acts, values=acts.values.copy()).baselines) == 2
    assert len(replace(acts, meta=acts.meta.assign(new=1)).baselines) == 2

    assert replace(acts, values=acts.values**2).where(shape=0).baselines == {}
    acts.values[5] = 0
    assert (
        "embedding: the values are not as collected" in interp.probe(acts, "shape")["left_out"][0]
    )


def test_a_file_gives_back_the_same_results(make_model, other_suite, foreign, tmp_path):
    model = make_model(other_suite)
    collected = interp.collect(model, model.suite.sample(12, 5), SITE).where(sequence=range(2, 12))
    foreign.meta["bin"] = pd.cut(foreign.meta["size"], [0.2, 0.5, 1])
    foreign.meta["odd"] = pd.Series([None, "NA", "", "1"] * 60, foreign.meta.index, dtype=object)
    foreign.meta["wide"] = [np.nan, np.inf, 1 / 3] * 80
    for acts, target in [(collected, "size"), (foreign, "bin")]:
        loaded = Activations.load(acts.save(tmp_path / "acts.safetensors"))
        pd.testing.assert_frame_equal(loaded.meta, acts.meta, check_exact=True)
        pd.testing.assert_frame_equal(interp.probe(loaded, target), interp.probe(acts, target))
        assert loaded.suite == acts.suite
    foreign.meta["list"] = [[1]] * 240
    with pytest.raises(InputError, match="'list' holds a list"):
        foreign.save(tmp_path / "other")


def test_a_damaged_file_is_refused(foreign, tmp_path):
    path = foreign.save(tmp_path / "acts")
    whole = path.read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 97)
    ]
    edited = [whole.replace(b"=cat", b"=dog"), whole.replace(b'"F32"', b'"I32"')]
    others = [b"", whole[:-1], b"\x80\x04pickle", safetensors.numpy.save({"a": np.ones(2)})]
    for content in (*flipped, *edited, *others):
        path.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            Activations.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4}, "Upgrade sortlens"),
        ({"meta": [["a", {"type": "int64", "cells": [1]}]]}, "damaged"),
        ({"index": []}, "damaged"),
        ({"baselines": {"absent": None}}, "damaged"),
        ({"suite": {"n_labels": -1}}, "damaged"),
        ({"group": ["a"]}, "damaged"),
    ],
)
def test_a_wrong_record_is_refused_even_with_a_right_checksum(foreign, tmp_path, change, message):
    path = foreign.save(tmp_path / "acts")
    arrays = safetensors.numpy.load(path.read_bytes())
    record = json.loads(arrays["record"].tobytes()) | change
    arrays["record"] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    del arrays["sha256"]
    path.write_bytes(safetensors.numpy.save(arrays | {"sha256": saving._checksum(arrays)}))
    with pytest.raises(InputError, match=message):
        Activations.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: Activations.from_arrays(a.values[1:], a.meta), "239 rows"),
        (lambda a: Activations.from_arrays(a.values[None], a.meta), r"\[tokens, width\]"),
        (lambda a: Activations.from_arrays(a.values * np.nan, a.meta), "NaN"),
        (lambda a: Activations.from_arrays(a.values, a.meta, "promt"), "Did you mean 'prompt'"),
        (
            lambda a: Activations.from_arrays(a.values, a.meta, baselines={"low": a.values}),
            "Rename",
        ),
        (lambda a: interp.probe(Activations.from_arrays(a.values, a.meta), "animal"), "group="),
        (lambda a: a.map(lambda values, meta: values), "return both"),
        (lambda a: a.map(lambda values, meta: (values, meta[["task"]])), "no 'prompt'"),
        (lambda a: a.map(lambda values, meta: (values, meta.sort_values("size"))), "reorders"),
        (lambda a: interp.partition_by_task(a), "factors="),
        (lambda a: interp.project(a), "by="),
    ],
)
def test_mistakes_are_named(foreign, call, message):
    with pytest.raises(InputError, match=message):
        call(foreign)


@pytest.fixture
def shuffled():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"group": np.arange(200) // 5, "kind": rng.integers(0, 2, 200)})
    table = table.sample(frac=1, random_state=0)
    values = rng.normal(size=(200, 4)) + 9 * table[["kind"]].to_numpy()
    return interp.Activations.from_arrays(values, table, "group")


def test_an_index_of_the_users_survives_selection_and_map(shuffled):
    kind = shuffled.meta["kind"].sort_values()
    for acts in (
        shuffled.map(lambda values, meta: (2 * values, meta)),
        shuffled.map(lambda values, meta: (values[::-1], meta[::-1])),
        shuffled[shuffled.meta["group"] < 30],
    ):
        outside = kind[kind.index.isin(acts.meta.index)]
        assert interp.probe(acts, lambda meta, outside=outside: outside)["accuracy"][0] == 1
        assert set(acts[outside == 1].meta["kind"]) == {1}


def test_a_column_that_could_go_by_label_or_by_place_is_refused(shuffled):
    with pytest.raises(InputError, match="by label or by place"):
        interp.probe(shuffled, lambda meta: pd.Series(np.where(meta["kind"], "a", "b")))
    unshuffled = shuffled.meta.sort_index().reset_index(drop=True)
    assert interp.partition_variance(shuffled, unshuffled[["kind"]]).total["kind"] > 0.9


def test_interventions_name_the_models_that_they_take():
    with pytest.raises(InputError, match="collect_text"):
        interp.project_out(torch.nn.Linear(2, 2, device="meta"), "hook_embed", [1.0, 0.0])
