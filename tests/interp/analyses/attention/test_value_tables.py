import numpy as np
import pytest
import torch

import interp
from interp import InputError
from interp.analyses.attention.table_fit import fit_tables
from interp.model.passes import current_pass

ARCHITECTURES = {
    "the paper's": {},
    "scaled ALiBi": {"length_scaling": True, "encoding": "alibi"},
    "no norm, Fourier": {"norm": "none", "label_basis": "fourier"},
    "pre-norm": {"norm": "pre", "output_projection": True},
    "no MLP, RoPE": {"d_mlp": 0, "encoding": "rope"},
}


def token_values(token):
    """The (field, value) pairs of a line of `meta`, for the paper's suite."""
    if token["role"] in ("task", "eos"):
        return [("kind", token["task"] if token["role"] == "task" else "eos")]
    values = [(x.name, x.values[token[x.name]]) for x in interp.Suite().features]
    return [*values, ("label", str(token["label"])), ("kind", "item")]


def test_fitted_tables_of_layer_0_sum_to_the_real_scores(make_model):
    model = make_model(heads=(2, 1))
    tables = interp.attention_tables(model, model.suite.sample(60, 20, task="reverse"))
    cells = tables.set_index(list(tables.columns[1:7]))["score"].to_dict()
    fresh = model.suite.sample(1, 3, task="reverse", seed=1)
    scores = model.run_with_cache(fresh.tokens)[1]["attn_scores", 0][0]
    tokens = fresh.meta.to_dict("records")
    for head, query, key in scores.isfinite().nonzero().tolist():
        if fresh.mask("predicting")[0, query]:
            total = sum(
                cells[f"L0H{head}", *of_query, tokens[key]["segment"], *of_key]
                for of_query in token_values(tokens[query])
                for of_key in token_values(tokens[key])
            )
            assert total == pytest.approx(scores[head, query, key].item(), abs=1e-3)


@pytest.mark.parametrize("architecture", list(ARCHITECTURES)[:3])
def test_all_of_layer_0_is_explained(make_model, other_suite, architecture):
    model = make_model(other_suite, heads=(2, 4), **ARCHITECTURES[architecture])
    for each in (model, model.with_uniform_heads()):
        tables = interp.attention_tables(each, model.suite.sample(30, (6, 10)))
        assert set(tables["head"]) == {"L0H0", "L0H1"}
        np.testing.assert_allclose(tables["explained"], 1, atol=1e-4)


def test_the_planted_successor_table_and_copying_are_read():
    model = interp.constructed_model()
    batch = model.suite.sample(40, (4, 16))
    chosen = "head == 'L1H1' and key_segment == 'prompt' and key_field == 'label'"
    scores = interp.attention_tables(model, batch, layer=1).query(chosen)
    assert scores["explained"].min() > 0.999
    for task, direction in [("copy", 1), ("reverse", -1)]:
        lines = scores[(scores["task"] == task) & (scores["query_field"] == "label")]
        values = lines.astype({"query_value": int, "key_value": int})
        cells = values.pivot(index="query_value", columns="key_value", values="score")
        # A column's mean is shared with the kind "item", so it is put back.
        of_item = scores.query(f"task == '{task}' and query_value == 'item'")["score"].to_numpy()
        best = (cells + of_item).loc[1:14].idxmax(axis=1)
        assert best.tolist() == (best.index + direction).tolist()

    logits = interp.attention_tables(model, batch, layer=1, of="logits").query(chosen)
    assert logits["explained"].min() > 0.999
    cells = logits.query("task == 'copy' and output_field == 'label'")["logit"].to_numpy()
    np.testing.assert_allclose(cells.reshape(16, 16), 20 * (np.eye(16) - 1 / 16), atol=0.2)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_logits_written_agree_with_direct_attribution(make_model, architecture):
    """Large equal parts of every embedding hold the norms' gains still, as the tables assume."""
    model = make_model(heads=(2, 1), **ARCHITECTURES[architecture])
    ballast = 300 * torch.tensor([1.0, -1.0]).repeat(12)
    with torch.no_grad():
        model.embed.b_item += ballast
        model.embed.b_task += ballast
        if model.cfg.norm == "pre":
            model.blocks[0].ln1.w.fill_(300)
        attn = model.blocks[0].attn
        for weight in (attn.W_Q, attn.W_K, attn.W_V):
            weight -= ballast[:, None] * (ballast @ weight)[:, None] / ballast.square().sum()
    batch = model.suite.sample(40, 20, task="copy")
    tables = fit_tables(model, batch, layer=0)
    pattern = model.run_with_cache(batch.tokens)[1]["pattern", 0]
    written = tables.direct_logits(batch.layout, pattern)[batch.mask("predicting")]
    wanted = batch.meta["next_shape"].dropna().to_numpy(int)
    real = interp.logit_attribution(model, batch).query("field == 'shape'").set_index("component")
    fitted = written[np.arange(len(wanted)), :, wanted].mean(0)
    expected = real.loc[tables.heads, "mean"]
    np.testing.assert_allclose(fitted, expected, atol=0.02 * expected.abs().max())
    assert interp.attention_tables(model, batch, of="logits")["explained"].min() > 0.99


def test_variants_without_exact_tables_are_refused(make_model):
    with pytest.raises(InputError, match="not under pre-norm"):
        interp.attention_tables(make_model(norm="pre"))
    rotary = make_model(encoding="rope")
    with pytest.raises(InputError, match="Under RoPE"):
        interp.attention_tables(rotary, rotary.suite.sample(8, 5))


def test_a_planted_product_needs_an_interaction(make_model, other_suite):
    model = make_model(other_suite, heads=(1,), d_model=8)
    batch = other_suite.sample(60, 10, task="reverse")
    fields = tuple(other_suite.feature_names)
    by_item = torch.randn(15, 1, 8, generator=torch.Generator().manual_seed(0))

    def explained(**options):
        return interp.attention_tables(model, batch, **options)["explained"].iloc[0]

    def plant(module, inputs, keys):
        return by_item[current_pass().layout["item"]]

    with model.blocks[0].attn.hook_k.register_forward_hook(plant):
        assert explained() < 0.9
        assert explained(interactions=[fields]) > 0.999


def test_what_context_adds_is_not_explained(make_model):
    model = make_model(heads=(1, 1))
    with torch.no_grad():
        model.blocks[0].attn.W_V *= 30
    batch = model.suite.sample(60, 10, task="copy")
    for of in ("scores", "logits"):
        assert interp.attention_tables(model, batch, 1, of=of)["explained"].max() < 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": None, "layer": 1}, "Pass a batch"),
        ({"batch": None, "of": "logits"}, "Pass a batch"),
        ({"layer": 2}, "Unknown layer"),
        ({"layer": -3}, "Unknown layer"),
        ({"of": "logit"}, "Did you mean 'logits'"),
        ({"interactions": ["shape", "label"]}, "two or more fields"),
        ({"interactions": [("shape", "colour")]}, "Did you mean 'color'"),
        ({"interactions": [("shape", "color", "texture", "label")]}, "smaller interactions"),
    ],
)
def test_mistakes_are_named(model, batch, options, message):
    with pytest.raises(InputError, match=message):
        interp.attention_tables(model, **{"batch": batch} | options)


def test_tables_follow_an_intervention_or_are_refused(model):
    with interp.edit(model, "blocks.0.attn.hook_q", lambda q: 0 * q):
        with pytest.raises(interp.InputError, match="would ignore"):
            interp.attention_tables(model)
        assert not interp.attention_tables(model, model.suite.sample(8, 4))["score"].any()
