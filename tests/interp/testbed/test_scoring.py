import math

import pandas as pd
import pytest
import torch

import interp
from interp import InputError
from interp.testbed import cases
from interp.testbed.methods import TRACKS

CASE = cases.make_case("written")


def oracle(change=lambda line: float(line.used), track="parts"):
    def method(model, batch, *site):
        truth = CASE.truth(track)
        lines = truth[truth["task"] == batch.rows["task"][0]].itertuples()
        return dict.fromkeys(TRACKS[track](model), 0) | {line.name: change(line) for line in lines}

    return method


def score(method, *track, **options):
    return interp.score_method(method, *track, cases="written", **options)


@pytest.mark.parametrize("track", ["parts", "features"])
@pytest.mark.parametrize(
    ("change", "auroc"),
    [
        (lambda line: line.used, 1),
        (lambda line: torch.tensor(-float(line.used)), 0),
        (lambda line: 7, 0.5),
        (lambda line: 1e7 + line.used, 1),
        (lambda line: math.inf if line.used else -math.inf, 1),
    ],
)
def test_the_truth_its_opposite_and_a_constant(track, change, auroc):
    scores = score(oracle(change, track), track)
    assert scores["auroc"].tolist() == [auroc] * 2
    assert scores["fooled_by"].ne("").tolist() == [auroc < 1] * 2


@pytest.mark.parametrize(("trap", "count"), [("redundancy", 3), ("saturation", 1)])
def test_a_method_that_falls_into_one_trap_is_told_which(trap, count):
    method = oracle(lambda line: line.used and line.trap != trap)
    scores, lines = score(method), score(method, detail=True)
    assert set(scores["fooled_by"]) == {trap}
    # Each member ties with all that are unused.
    assert scores["auroc"].tolist() == pytest.approx(1 - count / scores["used"] / 2)
    assert lines["fooled"].sum() == 2 * count
    assert lines["used"].isna().sum() == scores["left_out"].sum() > 0


@pytest.mark.slow
def test_the_written_circuit_is_faithful_once_it_fits():
    def method(model, batch):
        """The table leaves out edges that both members share, and those that decide few steps."""
        circuit = ["embed->L0MLP", "L0MLP->L1MLP", "L2MLP->logits"]
        for head, used in oracle()(model, batch).items():
            if used and head.startswith("L2"):
                circuit += [f"L1MLP->{head}.q", f"L0MLP->{head}.k", f"L0MLP->{head}.v"]
        return oracle(track="edges")(model, batch) | dict.fromkeys(circuit, 1)

    scores = score(method, "edges")
    assert scores["auroc"].tolist() == [1, 1]
    assert scores["faithfulness_16"].max() < 0.5
    assert scores["faithfulness_32"].tolist() == pytest.approx([1, 1])
    assert score("random", "edges")["faithfulness_64"].max() < 0.1


def test_passes_are_counted_on_copies_on_every_route_and_backward():
    def method(model, batch):
        with torch.no_grad():
            model.copy()(batch[:8])
        model(batch).sum().backward()
        return oracle()(model, batch)

    def scoring(model, batch):
        interp.evaluate(model, batch)  # which skips the positions that it does not need
        return oracle()(model, batch)

    assert score(method)["passes"].tolist() == [2.5, 2.5]
    assert score(scoring)["passes"].between(0.7, 1).all()
    assert score("random")["passes"].tolist() == [0, 0]


def test_a_random_ranking_does_not_depend_on_how_weights_were_rounded(monkeypatch):
    before = score("random", detail=True)
    monkeypatch.setattr(CASE.model.unembed.W_U, "data", CASE.model.W_U.data * (1 + 1e-6))
    monkeypatch.setattr("interp.testbed.scoring.make_case", lambda *_: CASE)
    pd.testing.assert_frame_equal(score("random", detail=True), before)


def test_a_method_may_give_a_circuit_and_cannot_spoil_the_next_call():
    def method(model, batch):
        assert not hasattr(model, "roles") and interp.evaluate(model, batch)["exact"].all()
        model.W_U.data.zero_()
        return interp.Circuit([name for name, used in oracle()(model, batch).items() if used])

    assert set(score(method)["auroc"]) == {1}


def test_a_methods_own_exception_passes_through_with_the_name_of_the_case():
    with pytest.raises(ZeroDivisionError) as raised:
        score(lambda model, batch: 1 / 0)
    assert "case 'written', under" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda model, batch: [1], "gave a list"),
        (lambda model, batch: pd.Series({"L0H0": 1}), "left out L0H1, .* and 11 more"),
        (lambda *given: oracle()(*given) | {"embed": 1}, "scored embed"),
        (oracle(lambda line: float("nan")), "gave L0H0 nan"),
        (oracle(lambda line: torch.ones(2)), "gave L0H0 tensor"),
        (oracle(lambda line: "1"), "gave L0H0 '1'"),
    ],
)
def test_a_wrong_result_gets_the_name_of_the_case(method, message):
    opening = r"case 'written', under \w+, the method for track='parts'"
    with pytest.raises(InputError, match=f"{opening} {message}"):
        score(method)


def test_a_name_must_fit_its_track():
    with pytest.raises(InputError, match="method for features: 'zero'"):
        score("zero", "features")
    with pytest.raises(InputError, match="Did you mean 'gradient'"):
        score("gradients")
