import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import interp
from interp import InputError
from interp.tasks.relations import find_relations


@pytest.fixture(scope="module", params=[0, 1])
def known(request):
    model = interp.constructed_model(seed=request.param)
    batch = model.suite.sample(24, (4, 12))
    return model, batch, interp.find_circuit(model, batch, answer_free=False, controls=30)


def test_the_known_circuit_is_recovered(known):
    kept = known[2].table.query("kept")
    assert kept[["component", "relation", "uses_answer"]].to_numpy().tolist() == [
        ["L0H0", "task_token", False],
        ["L0MLP", "", False],
        ["L1H1", "next_item", True],
    ]


def test_only_the_circuit_itself_is_faithful(known):
    model, batch, circuit = known
    scores = circuit.scores.query("metric == 'label_accuracy'").set_index("condition")
    assert scores.loc["circuit", "faithfulness"] == 1
    assert scores.loc["random", "faithfulness"] < 0.3
    assert set(scores["sequences"]) == {18}
    with circuit.alone(model):
        rollout = interp.evaluate(model, batch, "rollout")
    assert rollout["exact"].all()
    assert "uses the true answer" in rollout["intervention"][0]


def test_scrambling_shows_a_mask_that_carries_the_answer():
    """With no queries at all, the masked head still copies the next item, only more faintly."""
    model = interp.constructed_model()
    with torch.no_grad():
        model.blocks[1].attn.W_K.zero_()
    batch = model.suite.sample(16, 6)
    assert interp.evaluate(model, batch)["label_accuracy"].mean() < 0.5
    circuit = interp.find_circuit(model, batch, ["next_item"], controls=2)
    scores = circuit.scores.query("metric == 'label_accuracy'").set_index("condition")
    assert scores.loc["scrambled", "mean"] > 0.95


def test_the_known_circuit_is_recovered_without_the_answer():
    model = interp.constructed_model()
    batch = model.suite.sample(16, (4, 8))
    circuit = interp.find_circuit(model, batch, controls=3)
    assert not circuit.table["uses_answer"].any()
    assert repr(circuit) == "Circuit(L0H0 task_token, L0MLP, L1H1 first_step, L1H1 later_position)"
    scores = circuit.scores.query("condition == 'circuit'")
    assert scores.groupby("mode")["mean"].min().to_dict() == {"rollout": 1, "teacher": 1}


@pytest.mark.parametrize("variant", [{}, {"encoding": "alibi", "norm": "pre", "d_mlp": 0}])
def test_an_untrained_model_is_refused(make_model, variant):
    model = make_model(heads=(1,), **variant)
    with pytest.raises(interp.InputError, match="Random circuits of this size do as well"):
        batch = model.suite.sample(16, 6, task="copy")
        interp.find_circuit(model, batch, answer_free=True, controls=3)


def test_mistakes_are_named(known):
    model, batch, _ = known
    with pytest.raises(InputError, match="lose too much"):
        interp.find_circuit(model, batch, ["self"])
    with pytest.raises(InputError, match="true answer: next_item"):
        interp.find_circuit(model, batch, ["eos", "next_item"], answer_free=True)
    with pytest.raises(InputError, match="leaves none"):
        interp.find_circuit(model, batch[:1])
    with interp.ablate(model, "L0H1"), pytest.raises(InputError, match="without hooks"):
        interp.find_circuit(model, batch)


@pytest.mark.parametrize("length_scaling", [False, True])
def test_attention_tables_sum_to_the_real_scores(make_model, length_scaling):
    model = make_model(heads=(2, 1), length_scaling=length_scaling)
    tokens = model.suite.sample(1, 3, task="reverse").tokens
    scores = model.run_with_cache(tokens)[1]["attn_scores", 0][0]
    tables = interp.attention_tables(model).drop(columns="model")

    def values(name):
        if name.startswith("<"):
            return [("kind", name.strip("<>"))]
        fields = ("shape", "color", "texture", "label", "kind")
        return list(zip(fields, [*name.replace("#", "").split(), "item"], strict=True))

    cells = {tuple(line[:-1]): line[-1] for line in tables.itertuples(index=False)}
    names = model.to_str_tokens(tokens)
    for head, query, key in scores.isfinite().nonzero().tolist():
        pairs = [(*q, *k) for q in values(names[query]) for k in values(names[key])]
        total = sum(cells[f"L0H{head}", *pair] for pair in pairs)
        factor = np.log(2 + query) / np.log(32) if length_scaling else 1
        assert_close(scores[head, query, key].item(), total * factor, atol=1e-4, rtol=1e-4)


def test_circuits_of_one_size_are_not_pooled_and_one_circuit_is(model, batch):
    eos, itself = find_relations(["eos", "self"])
    first, second = (("L0H0", eos), ("L1H0", itself)), (("L0H0", itself), ("L1H0", eos))
    tables = []
    for links in (first, second, first[::-1]):
        with interp.Circuit(links, None, None).alone(model):
            tables.append(interp.evaluate(model, batch))
    means = interp.summarize(pd.concat(tables), metrics="log_prob")["mean"]
    assert means.tolist() == pytest.approx([table["log_prob"].mean() for table in tables[:2]])


@pytest.mark.parametrize(
    "links",
    [
        ["L0H0", "L0MLP", "L1H1"],
        ["L0H0 task_token", "L0MLP", ("L1H1", None)],
        (("L0H0", "task_token"), ("L0MLP", None), ("L1H1", "next_item")),
    ],
)
def test_a_circuit_by_hand_keeps_what_it_names(links):
    model = interp.constructed_model()
    batch = model.suite.sample(4, 6)
    with interp.Circuit(links).alone(model):
        assert interp.evaluate(model, batch)["exact"].all()
    with interp.Circuit(links[1:]).alone(model):
        assert not interp.evaluate(model, batch)["exact"].any()


def test_a_whole_head_is_kept_exactly(model, batch):
    with interp.ablate(model, ["L1H0", "L1H2", "L1H3", "L0MLP"]):
        expected = model(batch)
    with interp.Circuit(["L0H0", "L1H1", "L1MLP"]).alone(model):
        assert_close(model(batch)[batch.mask()], expected[batch.mask()])


@pytest.mark.parametrize("link", ["l1h0", "L0MLP eos", "L1H0 eos self", "L1H0 eso", "L7H0", 3, ""])
def test_a_circuit_checks_its_names(model, link):
    with pytest.raises(InputError, match=r"no part|Unknown"), interp.Circuit([link]).alone(model):
        pass


def test_even_attention_shows_what_the_masks_do_by_themselves(known):
    """A mask of the next item is the answer. One of all later items leaves a choice."""
    model, batch, told = known
    free = interp.find_circuit(model, batch, controls=2)
    whole_answers = [
        circuit.scores.query("condition == 'even' and metric == 'exact' and mode == 'teacher'")
        for circuit in (told, free)
    ]
    assert whole_answers[0]["mean"].item() == 1
    assert whole_answers[1]["mean"].item() < 0.2


def test_a_circuit_survives_pickle():
    circuit = interp.Circuit(["L0H0 task_token", "L0MLP", "L1H1 later_position", "L1H1 first_step"])
    assert pickle.loads(pickle.dumps(circuit)).links == circuit.links
