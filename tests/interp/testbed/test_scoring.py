import pandas as pd
import pytest
import torch

import interp
from interp import InputError
from interp.testbed import cases

CASE = cases.make_case("written")


def oracle(change=lambda name, value: value, track="parts"):
    def method(model, batch, *site):
        truth = CASE.used[track][batch.rows["task"][0]]
        return {name: change(name, float(bool(used))) for name, used in truth.items()}

    return method


def score(method, *track, **options):
    return interp.score_method(method, *track, cases="written", **options)


@pytest.mark.parametrize("track", ["parts", "features"])
@pytest.mark.parametrize(
    ("change", "auroc"),
    [
        (lambda name, value: value, 1),
        (lambda name, value: torch.tensor(-value), 0),
        (lambda name, value: 7, 0.5),
        (lambda name, value: 1e7 + value, 1),
    ],
)
def test_the_truth_its_opposite_and_a_constant(track, change, auroc):
    scores = score(oracle(change, track), track)
    assert scores["auroc"].tolist() == [auroc] * 3
    assert auroc < 1 or set(scores["fooled_by"]) == {""}


@pytest.mark.parametrize(
    ("trap", "given", "count"), [("twin", 0, 2), ("cancelling", 1, 2), ("unread head", 1, 1)]
)
def test_a_method_that_falls_into_one_trap_is_told_which(trap, given, count):
    method = oracle(lambda name, value: given if CASE.traps["parts"][name] == trap else value)
    scores = score(method)
    assert set(scores["fooled_by"]) == {trap}
    # Each member ties with all of the other kind.
    own_kind = scores["used" if trap == "twin" else "unused"]
    assert scores["auroc"].tolist() == pytest.approx(1 - count / own_kind / 2)
    assert score(method, detail=True)["fooled"].sum() == 3 * count


def test_a_method_may_give_a_circuit_and_cannot_spoil_the_next_call():
    def method(model, batch):
        assert not hasattr(model, "roles") and interp.evaluate(model, batch)["exact"].all()
        model.W_U.data.zero_()
        return interp.Circuit([name for name, used in oracle()(model, batch).items() if used])

    assert set(score(method)["auroc"]) == {1}


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda model, batch: 1 / 0, "failed with ZeroDivisionError"),
        (lambda model, batch: [1], "gave a list"),
        (lambda model, batch: pd.Series({"L0H0": 1}), "left out L0H1, "),
        (lambda *given: oracle()(*given) | {"embed": 1}, "scored embed"),
        (oracle(lambda name, value: float("nan")), "gave L0H0 nan"),
        (oracle(lambda name, value: torch.ones(2)), "gave L0H0 tensor"),
        (oracle(lambda name, value: "1"), "gave L0H0 '1'"),
    ],
)
def test_a_method_that_goes_wrong_gets_the_name_of_the_case(method, message):
    with pytest.raises(InputError, match=f"case 'written', under reverse, the method {message}"):
        score(method)


def test_a_name_must_fit_its_track():
    with pytest.raises(InputError, match="method for features: 'zero'"):
        score("zero", "features")
    with pytest.raises(InputError, match="Did you mean 'gradient'"):
        score("gradients")


def test_one_huge_score_leaves_the_others_in_their_order():
    method = oracle(lambda name, value: value * (1e7 if name == "L1MLP" else 1))
    assert score(method)["auroc"].tolist() == [1] * 3
