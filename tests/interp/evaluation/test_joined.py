"""Tables of several models or samples, joined with `pd.concat`."""

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import interp
from interp import InputError


def test_two_models_are_never_pooled(make_model, batch):
    first, second = make_model(), make_model()
    second.W_U.data *= -1
    tables = [interp.evaluate(model, batch) for model in (first, second)]
    summary = interp.summarize(pd.concat(tables), [], "log_prob")
    assert summary["mean"].tolist() == pytest.approx([table["log_prob"].mean() for table in tables])
    assert interp.evaluate(first.copy(), batch)["model"].equals(tables[0]["model"])


def test_a_shipped_model_has_its_name_only_while_it_is_unchanged(trained, batch):
    changed = trained.copy()
    changed.b_U.data += 1
    names = [interp.evaluate(model, batch)["model"][0] for model in (trained, changed)]
    assert names[0] == "six-task" != names[1]


def test_five_samples_count_as_five_and_one_sample_twice_as_one(model):
    def sequences(batches):
        table = pd.concat(interp.evaluate(model, batch) for batch in batches)
        return interp.summarize(table, [], "log_prob")["sequences"].item()

    batch = model.suite.sample(10, 4)
    assert sequences(model.suite.sample(10, 4, seed=seed) for seed in range(5)) == 50
    assert sequences([batch, batch]) == sequences([batch[:30], batch[30:]]) == 10


def test_pairs_that_differ_in_other_things_are_never_pooled(model, batch):
    tables = [
        interp.evaluate_pairs(model, model.suite.pairs(batch, by)) for by in ("task", "shape")
    ]
    summary = interp.summarize(pd.concat(tables), [], "log_prob_diff")
    assert summary["mean"].tolist() == pytest.approx([t["log_prob_diff"].mean() for t in tables])


def test_two_hooks_of_ones_own_must_be_told_apart(model, batch):
    tables = {}
    for factor in (0, 2):
        with model.hooks([("hook_embed", lambda x, hook, factor=factor: factor * x)]):
            tables[factor] = interp.evaluate(model, batch).assign(factor=factor)
    with pytest.raises(InputError, match="different hooks"):
        interp.summarize(pd.concat(tables.values()), [], "log_prob")
    assert len(interp.summarize(pd.concat(tables.values()), "factor", "log_prob")) == 2


@pytest.mark.parametrize(
    ("measure", "plot"),
    [
        (interp.score_heads, interp.plot_head_scores),
        (interp.logit_attribution, interp.plot_attribution),
        (
            lambda model, batch: interp.patching_effects(model, model.suite.pairs(batch, "task")),
            interp.plot_effects,
        ),
    ],
)
def test_a_plot_of_joined_tables_has_the_cells_of_each(make_model, batch, measure, plot):
    def cells(table):
        figure = plot(table)
        plt.close(figure)
        images = [image for axes in figure.axes for image in axes.images]
        return sorted(value for image in images for value in image.get_array().compressed())

    tables = [measure(make_model(seed=seed), batch) for seed in (0, 1)]
    assert cells(tables[0])
    assert cells(pd.concat(tables)) == pytest.approx(sorted(cells(tables[0]) + cells(tables[1])))
