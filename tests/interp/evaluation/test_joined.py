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


@pytest.mark.parametrize("rows", ["the same", "two halves", "two samples"])
def test_two_hooks_of_ones_own_are_never_pooled(model, batch, rows):
    batches = {
        "the same": [batch, batch],
        "two halves": [batch[:12], batch[12:]],
        "two samples": [batch, model.suite.sample(4, 5, seed=9)],
    }

    def scale(x, hook):  # one function, which reads the loop's variable
        return factor * x

    tables = []
    for factor, part in zip((0, 2), batches[rows], strict=True):  # noqa: B007
        with model.hooks([("hook_embed", scale)]):
            tables.append(interp.evaluate(model, part))
    summary = interp.summarize(pd.concat(tables), [], "log_prob")
    assert summary["mean"].tolist() == pytest.approx([t["log_prob"].mean() for t in tables])


def test_samples_under_one_hook_are_pooled_unless_it_is_seen_to_change(model, batch):
    factor = 2
    with model.hooks([("hook_embed", lambda x, hook: factor * x)]):
        tables = [interp.evaluate(model, part) for part in (batch, model.suite.sample(5, 4))]
        factor = 0
        changed = interp.evaluate(model, batch)
    assert interp.summarize(pd.concat(tables), [], "log_prob")["sequences"].item() == 9
    with pytest.raises(InputError, match="different hooks"):
        interp.summarize(pd.concat([*tables, changed]), [], "log_prob")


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
