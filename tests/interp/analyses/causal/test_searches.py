"""On the written model, whose circuit is known. Under one task, L0H0 says the same for any list."""

import pandas as pd
import pytest

import interp
from interp.analyses.causal import searches

CIRCUIT = ["embed->L0MLP", "L0MLP->L1H1.q", "embed->L1H1.k", "embed->L1H1.v", "L1H1->logits"]


@pytest.fixture(scope="module")
def model():
    return interp.constructed_model()


@pytest.fixture(scope="module")
def batch(model):
    return model.suite.sample(8, 5, task="reverse")


def above(scores, least):
    return {name for name, score in dict(scores).items() if abs(score) > least}


def test_other_lists_keep_their_task(model):
    pairs = searches.other_lists(model.suite.sample(3, 5))
    assert (pairs.base.task == pairs.source.task).all()
    assert (pairs.base.sequence != pairs.source.sequence).all()


def test_the_searches_find_the_circuit_and_nothing_else(model, batch):
    assert above(searches.acdc(model, batch), 0.01) == set(CIRCUIT)
    assert above(searches.pair_pruning(model, batch), 0.01) == {"L0MLP", "L1H1"}


def test_the_slopes_along_the_way_add_up_to_the_whole_change(make_model):
    model = make_model(norm="none")
    batch = model.suite.sample(4, 3, task="copy")
    source = searches.other_lists(batch).source

    def difference(logits):
        return (source.log_probs(logits) - batch.log_probs(logits)).sum(1).mean().item()

    total = searches.edge_attribution(model, batch, steps=16).sum()
    assert total == pytest.approx(difference(model(source)) - difference(model(batch)), rel=0.02)


def test_a_ranking_is_faithful_once_it_holds_the_whole_circuit(model, batch):
    scores = pd.Series({edge: edge in CIRCUIT for edge in model.edges})
    curve = searches.faithfulness(model, batch, scores, [4, 5], seed=0)
    assert curve["faithfulness_4"] < 0.9 and curve["faithfulness_5"] == 1
