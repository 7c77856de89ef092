import numpy as np
import pandas as pd
import pytest

import interp
from interp import InputError
from interp.views.style import render

SITE = "blocks.0.hook_resid_post"


def acts(model, batch):
    return interp.collect(model, batch, SITE, role="output")


def circuits(model, batch):
    return {"$a$": interp.find_circuit(model, batch[:8], ["eos", "self"], keep=1e-3, controls=1)}


RESULTS = {
    interp.plot_attention: interp.attention_maps,
    interp.plot_attention_tables: lambda m, b: interp.attention_tables(m),
    interp.plot_attribution: interp.logit_attribution,
    interp.plot_circuit: circuits,
    interp.plot_cross_decoding: lambda m, b: interp.cross_decoding_matrix(acts(m, b), baselines=[]),
    interp.plot_effects: lambda m, b: interp.patching_effects(m, m.suite.pairs(b, "task")),
    interp.plot_group_similarity: interp.group_similarity,
    interp.plot_head_scores: interp.score_heads,
    interp.plot_label_modes: lambda m, b: interp.label_modes(m),
    interp.plot_label_order: lambda m, b: interp.label_order(m),
    interp.plot_logit_lens: interp.logit_lens,
    interp.plot_partition: lambda m, b: interp.partition_by_task(acts(m, b)),
    interp.plot_probes: lambda m, b: interp.probe(acts(m, b), "size"),
    interp.plot_projection: lambda m, b: interp.project(acts(m, b)),
    interp.plot_shared_edges: circuits,
    interp.plot_summary: lambda m, b: interp.summarize(interp.evaluate(m, b), "task"),
    interp.plot_task_similarity: lambda m, b: interp.task_similarity(m),
}


@pytest.mark.parametrize("name", [name for name in interp.__all__ if name.startswith("plot_")])
def test_every_plot_draws_its_analysis_on_another_suite(make_model, other_suite, name):
    model, plot = make_model(other_suite, heads=(2, 3)), getattr(interp, name)
    figure = plot(RESULTS[plot](model, model.suite.sample(12, (4, 8))))
    assert render(figure, "png").startswith(b"\x89PNG")
    assert any(axis.has_data() or axis.texts for axis in figure.axes)


def test_plots_show_the_tables_numbers(model):
    table = pd.DataFrame({"length": [3, 1, 2], "metric": "score", "mean": [0.3, 0.1, 0.2]})
    (line,) = interp.plot_summary(table.assign(low=0, high=1), "length").axes[0].lines
    assert line.get_xydata().tolist() == [[1, 0.1], [2, 0.2], [3, 0.3]]

    similarity = interp.task_similarity(model)
    (image,) = interp.plot_task_similarity(similarity).axes[0].images
    np.testing.assert_array_equal(image.get_array().ravel(), similarity["cosine"])


def test_an_item_is_drawn_in_its_own_shape_and_color(model):
    items = interp.project(interp.input_embeddings(model))
    star = items.query("shape == 'star' and color == 'green' and texture == 'solid'")
    lines = interp.plot_projection(items).axes[0].lines
    (line,) = (each for each in lines if each.get_xdata()[0] == star["pc1"].item())
    assert (line.get_marker(), line.get_markerfacecolor()) == ("*", "#009E73")


def test_a_plot_never_averages_silently(model, batch):
    summary = interp.summarize(interp.evaluate(model, batch), ["task", "length"])
    with pytest.raises(InputError, match="Several lines share one task"):
        interp.plot_summary(summary)


def test_classes_and_numbers_are_both_drawn_on_their_own_axes(model):
    def label_value(meta):
        return meta["label"].astype(float)

    batch, targets = model.suite.sample(20, 8, task="copy"), ["shape", label_value]
    scores = interp.sweep_probes(model, batch, SITE, targets, baselines=["chance"])
    drawn = {
        axis.get_ylabel(): [line.get_ydata()[0] for line in axis.lines]
        for axis in interp.plot_probes(scores).axes
    }
    assert drawn == {
        "accuracy": scores.loc[0, ["accuracy", "chance"]].tolist(),
        "r2": scores.loc[1, ["r2", "chance"]].tolist(),
    }
    matrix = interp.cross_decoding_matrix(acts(model, batch), targets, baselines=[])
    images = [axis.images[0].get_array() for axis in interp.plot_cross_decoding(matrix).axes]
    np.testing.assert_array_equal(images, [[matrix["accuracy"][:2]], [matrix["r2"][2:]]])
