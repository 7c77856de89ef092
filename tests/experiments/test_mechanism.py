"""Each statistic of the account, on a case whose answer is known."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import interp
import training
from experiments import mechanism
from experiments.mechanism import forming, mistakes, picking, successors
from experiments.mechanism.division import serving_heads
from experiments.mechanism.steps import Steps
from interp.model.passes import current_pass
from interp.runs.folders import SHIPPED_RUNS
from interp.tasks.relations import find_relations

SERVING = {"shape": ["L0H0"], "position": ["L0H1"]}


def planted_carry(gated=False):
    """L0H0 copies the first item of the next shape, and L0H1 the next of this shape, more loudly.

    If `gated`, they are as loud, and the head whose key does not decide is switched off.
    """
    suite = interp.Suite(tasks=["group_shape"], n_labels=25)
    units = suite.vocab.n_units
    architecture = interp.Architecture(heads=(2,), d_model=2 * units, d_mlp=0, norm="none")
    model = interp.Transformer(suite, architecture).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    eye, n_values = torch.eye(units, 2 * units), suite.vocab.fields["label"].start
    model.embed.W_item += 0.01 * eye[:n_values]
    model.pos_embed.W_pos += 0.01 * eye[suite.vocab.fields["label"]]
    model.blocks[0].attn.W_V += 100 * eye.T
    model.W_U.copy_(torch.cat([torch.eye(units), (1 if gated else 3) * torch.eye(units)]))

    def holds(name):
        return current_pass().relates(find_relations(name)[0])

    def aim(module, inputs, pattern):
        rank = torch.tensor(current_pass().layout["rank"])[:, None]
        scores = [
            torch.where(holds(name), 900.0 - 30 * rank, -900.0)
            for name in ("later_shape", "later_position")
        ]
        return torch.stack(scores, 1).masked_fill(holds("eos")[:, None], 0).softmax(-1)

    def gate(module, inputs, z):
        position_decides = holds("later_position").any(-1)
        return z * torch.stack([~position_decides, position_decides], -1)[..., None]

    model.blocks[0].attn.hook_attn_scores.register_forward_hook(
        lambda *args: aim(*args).clamp(min=1e-20).log()
    )
    if gated:
        model.blocks[0].attn.hook_z.register_forward_hook(gate)
    return model


def steps_of(model, task="group_shape", n=12):
    return Steps.sample(model.suite, task, n, (8, 12), 0, "test")


def test_the_planted_heads_are_found_and_divide_the_work():
    model = planted_carry()
    assert serving_heads(model, steps_of(model)) == SERVING
    division = mechanism.division_of_labor(model, n=8).set_index(["ablated", "decided_by"])["right"]
    assert division["nothing"].tolist() == [1, 1]
    assert division["shape", "position"] == 1
    assert max(division["shape", "shape"], division["position", "position"]) < 0.05


def test_one_key_has_nothing_to_divide():
    model = interp.constructed_model()
    division = mechanism.division_of_labor(model, ["reverse"], n=4)
    assert division["heads"][1].startswith("L1H1")
    assert division["right"].round().tolist() == [1, 0]
    assert mechanism.verdicts(division).empty


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ([0.05, 0.95, 1.0, 0.0], [0.05, 0.95, True, True]),
        ([0.05, 0.7, 1.0, 0.0], [0.05, 0.7, True, False]),
        ([0.0, 1.0, 1.0, 0.9], [0.9, 1.0, False, False]),
    ],
)
def test_verdicts_take_the_worst_key(right, expected):
    cells = {"task": "t", "ablated": list("aabb"), "decided_by": list("abab"), "right": right}
    judged = mechanism.verdicts(pd.DataFrame(cells).assign(heads="L1H0"))
    assert judged.iloc[0, :5].tolist() == ["t", *expected]


def test_a_key_that_the_model_cannot_do_and_no_head_serves_is_no_division():
    cells = {
        "ablated": ["nothing", "nothing", "a", "a", "b", "b"],
        "heads": ["", "", "L1H0", "L1H0", "", ""],
        "decided_by": list("ababab"),
        "right": [1.0, 0.5, 0.0, 0.5, 1.0, 0.5],
    }
    judged = mechanism.verdicts(pd.DataFrame(cells).assign(task="t")).iloc[0]
    assert judged[["divided", "intact", "unserved"]].tolist() == [False, 0.5, "b"]


def test_lengths_are_cut_to_what_the_suite_allows(make_model):
    model = make_model(interp.Suite(n_labels=6))
    division = mechanism.division_of_labor(model, ["copy"], n=3, lengths=(4, 9))
    assert 3 * 3 <= division["steps"][0] <= 3 * 5


@pytest.mark.parametrize(("gated", "share"), [(False, 1), (True, 0)])
def test_the_interventions_tell_loudness_from_a_gate(gated, share):
    model = planted_carry(gated)
    steps = steps_of(model)
    assert steps.right(model)[~steps.decided_by("first").numpy()].all()
    tests = picking.interventions(model, steps, SERVING, [2.0, 4.0], seed=0)
    follows = tests.groupby(["test", "gain"])["follows"].mean()
    assert follows.to_dict() == {
        ("rest", 1): share,
        ("wake", 1): share,
        ("distract", 1): 0,
        ("amplify", 2): 0,
        ("amplify", 4): share,
    }


@pytest.mark.parametrize("task", ["copy", "reverse"])
def test_the_planted_successor_and_loudness_are_read(task):
    model = interp.constructed_model()
    steps = steps_of(model, task, n=40)
    tables = successors.read_tables(model, steps)
    planted, decoy = (
        successors.successor_lines(tables, steps.task, {"position": [head]}).iloc[0]
        for head in ("L1H1", "L1H0")
    )
    assert planted[["values", "best_head", "any_head", "nearer"]].tolist() == [15, 15, 15, 1]
    assert planted["successor"] > 0.99 > 0.2 > decoy["successor"]
    # It adds 20 to one of five values, and a field's mean is taken off in its inputs and outputs.
    assert [planted["loudness"], decoy["loudness"]] == pytest.approx([16, 0], abs=0.2)


def test_doubt_finds_a_planted_confusion():
    """Label 7 is scored just below 8 and not far above, so the model errs where both are left."""
    model = interp.constructed_model()

    def confuse(module, inputs, keys):
        labels = torch.from_numpy(model.current_pass.layout["label"])
        eos = model.suite.vocab.n_units - 2  # to which every query gives a score of 20
        keys[:, :, 1, eos] -= 21 / 20 * (labels == 7)

    model.blocks[1].attn.hook_k.register_forward_hook(confuse)
    tables = successors.read_tables(model, steps_of(model, "copy", n=40))
    fresh = Steps(model.suite.sample(30, 12, task="copy", seed=1))
    wrong = ~fresh.right(model)
    assert 5 < wrong.sum() < 40
    assert roc_auc_score(wrong, mistakes.doubt(tables, fresh)) > 0.95


def test_aucs_match_scikit_learn_and_resample_whole_sequences():
    rng = np.random.default_rng(0)
    wrong = rng.random(200) < 0.3
    steps = pd.DataFrame({"task": "t", "sequence": range(200), "wrong": wrong})
    steps["score"] = (wrong + rng.normal(size=200)).round()
    once, repeated = (
        mistakes.auc_table(pd.concat([steps] * copies), ["score"], 0).iloc[0] for copies in (1, 9)
    )
    assert once["auc"] == pytest.approx(roc_auc_score(wrong, steps["score"]))
    assert 0.05 < once["high"] - once["low"] < 0.2
    assert repeated[["low", "high"]].tolist() == pytest.approx(once[["low", "high"]].tolist())


def test_a_part_forms_when_it_stays_above_half_of_its_rise():
    run = {"seed": 0, "task": "sort_shape", "key": "color", "step": [0, 10, 100, 1000]}
    parts = {"right": [0, 0.6, 0.4, 1], "finds": [0.2, 0.5, 0.7, 1], "successor": [1, 0, 0, 0]}
    record = pd.DataFrame(run | parts | {"rests": np.nan, "loudness": [0, 9, 9, 10]})
    formed = forming.half_way_steps(record).fillna(-1).iloc[0]
    assert formed["right":].tolist() == [1000, 100, -1, -1, 10]


def test_the_parts_of_a_planted_carry_are_whole():
    model = planted_carry()
    parts = forming.parts(model, steps_of(model, n=30), SERVING).set_index("key")
    np.testing.assert_allclose(parts[["right", "finds"]], 1, atol=1e-4)
    assert parts["rests"].fillna(-1).tolist() == pytest.approx([-1, 1])
    assert parts["loudness"].tolist() == pytest.approx([0.8, 2.4], abs=0.01)


def test_forming_is_stored_for_three_seeds_at_every_snapshot():
    steps = forming.train_and_follow.table().groupby("seed")["step"].unique()
    last = training.preset("six-task").recipe.steps
    assert list(steps.index) == list(forming.SEEDS)
    assert {(len(each), each[0], each[-1]) for each in steps} == {(37, 0, last)}


def test_sections_cope_with_a_sweep_that_lacks_the_models(tmp_path):
    shutil.copytree(SHIPPED_RUNS / "copy-fast-0", tmp_path / "copy")
    for experiment in mechanism.EXPERIMENTS[:3]:
        assert "missing" in experiment.run(None, interp.Runs(tmp_path), 0)["finding"]


def test_the_rivals_know_the_second_gap_and_the_models_confidence(model):
    text = "copy: red star solid 1, red star empty 4, red star dotted 9, blue star empty 11"
    gaps = mistakes.second_gaps(Steps(model.suite.parse(text)))
    assert np.nan_to_num(gaps, nan=-1).tolist() == [-1, 5, 2, -1]

    batch = model.suite.sample(5, (2, 9), task="reverse")
    fields = model.suite.split_logits(model(batch)[batch.mask("predicting")])
    expected = sum(x.softmax(1).amax(1).log() for name, x in fields.items() if name != "kind")
    decoded = list(mistakes.decode_answers(model, batch, "teacher"))
    assert mistakes._confidence(model, decoded) == pytest.approx(expected.tolist(), abs=1e-4)
