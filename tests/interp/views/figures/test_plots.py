"""Every plot, with planted values that are read back from its artists."""

import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

import interp
from interp import InputError
from interp.tasks.paper import INKS
from interp.views.figures.style import render

SITE = "blocks.0.hook_resid_post"


def planted(value="mean", **levels):
    """Every combination of the levels, numbered 0.01, 0.02, ... in order."""
    table = pd.DataFrame(itertools.product(*levels.values()), columns=list(levels))
    table[value] = (table.index + 1) / 100
    return table.assign(low=table[value] - 0.005, high=table[value] + 0.02)


def ticks(along):
    """Each named place on an axis."""
    pairs = zip(along.get_ticklabels(), along.get_ticklocs(), strict=True)
    return {label.get_text().replace("\n", " "): place for label, place in pairs}


def cell(axis, row, column, rows_from=None):
    y, x = ticks((rows_from or axis).yaxis)[row], ticks(axis.xaxis)[column]
    return axis.images[0].get_array()[round(y), round(x)]


def titles(figure):
    return [axis.get_title().replace("\n", " ") for axis in figure.axes]


def key(figure):
    """Each entry of the legend, with its handle."""
    (legend,) = figure.legends
    return dict(zip([text.get_text() for text in legend.texts], legend.legend_handles, strict=True))


def texts(figure):
    return [text.get_text().replace("\n", " ").strip() for text in figure.findobj(Text)]


def test_lines_follow_x_with_their_bands():
    table = planted(metric=["item_accuracy"], mode=["teacher"], length=[3, 1, 2])
    (axis,) = interp.plot_summary(table, "length", shade=(1, 2)).axes
    (line,), (band,), (shade,) = axis.lines, axis.collections, axis.patches
    assert line.get_xydata().tolist() == [[1, 0.02], [2, 0.03], [3, 0.01]]
    assert {(1, 0.015), (1, 0.04)} <= set(map(tuple, band.get_paths()[0].vertices.round(3)))
    assert (shade.get_x(), shade.get_width()) == (1, 1)
    names = (axis.get_title(), axis.get_xlabel(), axis.get_ylabel())
    assert names == ("teacher forcing", "length", "item accuracy")


def test_a_series_keeps_its_colour_and_place_where_others_are_missing():
    table = planted(metric=["my_score"], seed=[0, 1], of=["a", "_b"], task=["x_1", "y"])
    figure = interp.plot_summary(table.drop([4, 5, 6]), "task", "of", panel="seed")
    (dot,), (interval,) = figure.axes[1].lines, figure.axes[1].collections
    assert dot.get_ydata().tolist() == [0.08]
    assert round(dot.get_xdata()[0]) == ticks(figure.axes[1].xaxis)["y"]
    assert dot.get_xdata()[0] == figure.axes[0].lines[1].get_xdata()[1]
    assert dot.get_color() == key(figure)[" _b"].get_color() != key(figure)["a"].get_color()
    np.testing.assert_allclose(interval.get_segments()[0][:, 1], [0.075, 0.1])
    assert figure.axes[0].get_ylabel() == "my_score"


def test_series_that_never_meet_stand_on_their_ticks():
    table = planted(metric=["m"], task=["x", "y"]).assign(of=["a", "b"])
    (axis,) = interp.plot_summary(table, "task", "of").axes
    assert [dot.get_xdata()[0] for dot in axis.lines] == list(ticks(axis.xaxis).values())


def test_named_and_shared_axes_still_say_which_metric_is_which():
    table = planted(metric=["item_accuracy", "exact"], length=[20, 10])
    figure = interp.plot_summary(table, "length", bars=True, sharey=True, xlabel="n", ylabel="%")
    first, second = figure.axes
    assert titles(figure) == ["item accuracy", "exact answers"]
    assert (first.get_xlabel(), first.get_ylabel()) == ("n", "%")
    assert first.get_ylim() == second.get_ylim()
    heights = {round(bar.get_center()[0]): bar.get_height() for bar in second.patches}
    assert {name: heights[at] for name, at in ticks(second.xaxis).items()} == {
        "10": 0.04,
        "20": 0.03,
    }


def test_a_missing_name_is_drawn_too():
    table = planted(metric=["m"], kind=["a", None], of=["b", None], task=["x"])
    axes = interp.plot_summary(table, hue="of", panel="kind").axes
    assert [line.get_ydata()[0] for axis in axes for line in axis.lines] == [0.01, 0.02, 0.03, 0.04]


def test_a_plot_never_averages_silently():
    with pytest.raises(InputError, match="Several lines share one task"):
        interp.plot_summary(planted(metric=["m"], task=["x"], length=[1, 2]))
    with pytest.raises(InputError, match="Several lines share a task"):
        interp.plot_task_similarity(planted("cosine", task=["x"], other=["x"], seed=[0, 1]))


def test_group_similarity_is_bars_on_one_axis():
    sites = ["blocks.0.hook_resid_pre", SITE]
    table = planted(metric=["cosine"], task=["x", "y"], site=sites, shared=["item", "shape"])
    figure = interp.plot_group_similarity(table)
    first, second = figure.axes
    assert first.get_shared_y_axes().joined(first, second)
    assert list(ticks(second.xaxis)) == ["before layer 0", "after layer 0"]
    heights = {bars.get_label(): [bar.get_height() for bar in bars] for bars in second.containers}
    assert heights == {"any two items": [0.05, 0.07], "same shape": [0.06, 0.08]}
    assert list(key(figure)) == ["same shape", "any two items"]
    ends = np.array([lines.get_segments() for lines in second.collections])[..., 1]
    np.testing.assert_allclose(
        ends, [[(0.055, 0.08), (0.075, 0.1)], [(0.045, 0.07), (0.065, 0.09)]]
    )


def test_the_logit_lens_draws_the_chosen_metric():
    sites = ["blocks.0.hook_resid_mid", SITE]
    table = planted(metric=["accuracy", "log_prob"], task=["x"], field=["a", "b"], site=sites)
    (axis,) = interp.plot_logit_lens(table, "log_prob").axes
    drawn = {line.get_label(): line.get_ydata().tolist() for line in axis.lines}
    assert drawn == {"a": [0.05, 0.06], "b": [0.07, 0.08]}
    assert list(ticks(axis.xaxis)) == ["after layer 0 attention", "after layer 0"]


def test_effects_have_a_scale_for_each_metric():
    metrics = ["item_accuracy", "exact"]
    table = planted(metric=metrics, component=["L0H0", "L1H0.q"], task=["x", "y"])
    figure = interp.plot_effects(table.assign(effect="drop", mode="rollout"), metrics)
    first, second = figure.axes
    assert titles(figure) == ["rollout, drop in item accuracy", "rollout, drop in exact answers"]
    assert cell(second, "L1H0 query", "x", rows_from=first) == 0.07
    assert {text.get_position(): text.get_text() for text in second.texts}[0, 1] == ".07"
    assert [axis.images[0].get_clim() for axis in figure.axes] == [(-0.04, 0.04), (-0.08, 0.08)]


def test_each_unit_and_edge_has_a_row_of_its_own():
    shared = {"metric": ["log_prob_diff"], "task": ["x"]}
    units = planted(**shared, component=["blocks.0.mlp.hook_post", "L0H0"], unit=[3, 17])
    whole, edges = planted(**shared, component=["L0H0"]), planted(**shared, edge=["embed->L0H0.q"])
    (axis,) = interp.plot_effects(pd.concat([units, whole.assign(mean=0.5), edges])).axes
    assert {row: cell(axis, row, "x") for row in ticks(axis.yaxis)} == {
        **{"layer 0 neurons[3]": 0.01, "layer 0 neurons[17]": 0.02},
        **{"L0H0[3]": 0.03, "L0H0[17]": 0.04, "L0H0": 0.5, "embed->L0H0.q": 0.01},
    }
    assert list(ticks(interp.plot_effects(edges).axes[0].yaxis)) == ["embed->L0H0.q"]
    with pytest.raises(InputError, match="300 rows are too many"):
        interp.plot_effects(planted(**shared, component=["L0MLP"], unit=range(300)))


def drawn_edges(axis):
    """Each line's value and width, by the texts that are nearest to its ends."""

    def nearest(point):
        return min(axis.texts, key=lambda text: np.hypot(*(point - text.get_position()))).get_text()

    lines = axis.collections[-1]
    parts = zip(lines.get_segments(), lines.get_array().data, lines.get_linewidths(), strict=True)
    return {(nearest(line[0]), nearest(line[-1])): (value, width) for line, value, width in parts}


def test_an_edges_effect_is_its_width_and_colour_on_its_metrics_scale():
    edges = ["embed->L0H0.k", "L0H0->L0MLP", "L0H1->logits"]
    table = planted(metric=["a", "b"], task=["x", "y"], edge=edges)
    table["mean"] = [1, -2, 0, 8, 4, np.nan, *[0.5] * 6]
    figure = interp.plot_edges(table)
    assert titles(figure) == ["x, a", "y, a", "x, b", "y, b"]
    assert drawn_edges(figure.axes[0]) == {
        ("embed", "k"): (1, 0.5),
        ("L0H0", "L0MLP"): (-2, 1),
        ("L0H1", "logits"): (0, 0),
    }
    scales = [axis.collections[-1].get_clim() for axis in figure.axes]
    assert scales == [(-8, 8), (-8, 8), (-0.5, 0.5), (-0.5, 0.5)]
    dashes = [pattern is not None for _, pattern in figure.axes[1].collections[0].get_linestyle()]
    assert dashes == [False, False, True]


def test_edges_are_never_pooled_or_made_up():
    table = planted(metric=["a"], task=["x"], edge=["embed->logits"], model=["one", "two"])
    assert titles(interp.plot_edges(table)) == ["x, one", "x, two"]
    for other, message in [
        (table.drop(columns="model"), "share an edge"),
        (table.assign(edge="L0H0"), "'L0H0' is no edge"),
        (table.assign(edge="L0H0->output"), "'L0H0->output' is no edge"),
        (table.rename(columns={"edge": "component"}), "column 'edge'"),
    ]:
        with pytest.raises(InputError, match=message):
            interp.plot_edges(other)


def test_panels_that_share_names_share_their_order():
    table = planted(field=["a", "b"], component=["embed", "L0H0", "bias"], task=["x", "y"])
    first, second = interp.plot_attribution(table.iloc[[0, 1, 2, 3, 4, 5, 11, 10, 6]]).axes
    assert cell(second, "bias", "y", rows_from=first) == 0.12
    assert cell(second, "item embedding", "x", rows_from=first) == 0.07
    assert cell(second, "L0H0", "x", rows_from=first) is np.ma.masked
    assert first.images[0].get_clim() == second.images[0].get_clim()


def test_head_scores_mark_the_answer_and_show_uniform_attention():
    table = planted(task=["x"], head=["L0H0", "L1H0"], relation=["next_item", "my_own"])
    table = table.assign(uniform=[0.5, 0.6] * 2, uses_answer=[True, False] * 2)
    (axis,) = interp.plot_head_scores(table).axes
    assert (cell(axis, "L1H0", "next item *"), cell(axis, "uniform", "my_own")) == (0.03, 0.6)


def test_task_similarity():
    table = planted("cosine", task=["y", "x"], other=["y", "x"])
    (axis,) = interp.plot_task_similarity(table).axes
    assert (cell(axis, "y", "x"), cell(axis, "x", "y")) == (0.02, 0.03)


def test_classes_and_numbers_are_drawn_on_their_own_axes():
    table = planted("accuracy", task=["x"], site=[SITE], target=["a", "b", "c"])
    table = table.assign(accuracy=[0.7, 0.8, None], r2=[None, None, -0.3], chance=[0.1, 0.2, 0.0])
    drawn = {
        axis.get_ylabel(): {line.get_label(): line.get_ydata().tolist() for line in axis.lines}
        for axis in interp.plot_probes(table).axes
    }
    assert drawn == {
        "accuracy": {"probe": [0.7, 0.8], "chance": [0.1, 0.2]},
        "R²": {"probe": [-0.3], "chance": [0.0]},
    }
    first, second = interp.plot_cross_decoding(table.assign(train_task="y", train_target="a")).axes
    assert (cell(first, "y: a", "x: b"), cell(second, "y: a", "x: c")) == (0.8, -0.3)


def test_a_sweep_of_probes_runs_along_its_sites_with_its_intervals():
    sites = ["blocks.0.hook_resid_pre", SITE]
    table = planted("accuracy", task=["x"], site=sites, target=["a", "b"])
    _, second = interp.plot_probes(table).axes
    (dots,), (intervals,) = second.lines, second.collections
    scores = {round(x): y for x, y in dots.get_xydata()}
    drawn = {name: scores[at] for name, at in ticks(second.xaxis).items()}
    assert drawn == {"before layer 0": 0.02, "after layer 0": 0.04}
    ends = np.array(intervals.get_segments())[..., 1]
    np.testing.assert_allclose(ends, [(0.015, 0.04), (0.035, 0.06)])


def partition(factors, scale=1):
    dimensions = planted("share", factor=factors, dimension=[0, 1, 2])
    dimensions["share"] *= scale
    shares = dimensions.groupby("factor", sort=False)["share"].sum().rename("sequential")
    return interp.Partition(shares.reset_index(), dimensions)


def stacks(axis):
    """For each factor of each view, its bars as (middle, bottom, top)."""
    boxes = [[path.get_extents() for path in bars.get_paths()] for bars in axis.collections]
    return np.array([[(box.intervalx.mean(), box.y0, box.y1) for box in bars] for bars in boxes])


def test_a_partition_stacks_the_top_dimensions_and_totals_all():
    (axis,) = interp.plot_partition(partition(["shape", "residual"]), dimensions=2).axes
    wanted = [[(0, 0, 0.01), (1, 0, 0.02)], [(0, 0.01, 0.05), (1, 0.02, 0.07)]]
    np.testing.assert_allclose(stacks(axis), wanted, atol=1e-9)
    assert [text.get_text() for text in axis.get_legend().texts] == ["shape 6%", "residual 15%"]


def test_current_and_next_share_a_panel():
    views = {"current": partition(["shape"]), "next": partition(["next_shape"], scale=3)}
    figure = interp.plot_partition(views)
    (axis,) = figure.axes
    np.testing.assert_allclose(stacks(axis)[:, 1], [(0.8, 0, 0.02), (1.2, 0, 0.06)])
    assert axis.get_legend().texts[0].get_text() == "shape 6% / 18%"
    assert list(key(figure)) == ["current", "next"]


def test_label_modes_share_one_scale():
    table = planted("value", model=["a", "b"], label=[4, 7], mode=range(25))
    first, second = interp.plot_label_modes(table).axes
    assert first.images[0].get_clim() == second.images[0].get_clim() == (-1, 1)
    assert cell(second, "7", "20") == 0.96


def test_label_order():
    columns = {"order": [0.9, 0.1], "chance_low": [-0.1, -0.4], "chance_high": [0.2, 0.3]}
    (axis,) = interp.plot_label_order(pd.DataFrame(columns, index=["a", "b"])).axes
    at = ticks(axis.yaxis)["b"]
    assert axis.lines[0].get_xydata()[1].tolist() == [0.1, at]
    assert axis.collections[0].get_segments()[1].tolist() == [[-0.4, at], [0.3, at]]
    assert axis.get_xlim()[0] < -0.4


@pytest.mark.parametrize("z", [None, "pc3"])
def test_an_item_is_drawn_in_its_own_shape_and_color(z):
    items = planted("pc1", shape=["circle", "star"], color=["red", "green"])
    items = items.astype({"shape": "category", "color": "category"})
    items = items.assign(pc2=[5, 6, 7, 8], pc3=[1, 2, 3, 4], pc1_share=0.5)
    (axis,) = interp.plot_projection(items, z=z).axes
    drawn = {
        (line.get_marker(), to_hex(line.get_markerfacecolor())): np.ravel(
            line.get_data_3d() if z else line.get_data()
        ).tolist()
        for line in axis.lines
    }
    assert drawn["*", INKS["green"].lower()] == [0.04, 8, 4][: 3 if z else 2]
    assert (len(drawn), axis.get_xlabel()) == (4, "PC1 (50%)")


def circuit(*kept):
    table = planted(component=["L0H0", "L1H0"], relation=["eos", "next_item"])
    table = table.assign(uses_answer=table["relation"] == "next_item", kept=table.index.isin(kept))
    return interp.Circuit((), table, pd.DataFrame())


def test_a_circuit_joins_heads_to_the_relations_that_they_keep():
    (axis,) = interp.plot_circuit(circuit(1, 3, 2)).axes
    names = {text.xy: text.get_text().strip() for text in axis.texts}
    links = {tuple(names[tuple(end)] for end in line.get_xydata()) for line in axis.lines}
    assert links == {("next item *", "L0H0"), ("next item *", "L1H0"), ("EOS", "L1H0")}


def test_shared_links_come_first():
    (axis,) = interp.plot_shared_links({"a": circuit(0, 3), "b": circuit(3)}).axes
    assert ticks(axis.xaxis) == {"L1H0 next item": 0, "L0H0 EOS": 1}
    assert ticks(axis.yaxis) == {"a": 0, "b": 1}
    assert axis.lines[0].get_xydata().tolist() == [[0, 0], [1, 0], [0, 1]]


def test_attention_tables_name_every_value_and_some_of_50_labels():
    values = [("size", "low"), ("size", "big"), ("cost", "low")]
    values = pd.DataFrame(
        values + [("label", str(i)) for i in range(50)], columns=["field", "value"]
    )
    table = values.add_prefix("query_").merge(values.add_prefix("key_"), how="cross")
    table = table.assign(head="L1H2", score=np.arange(len(table)))
    both = pd.concat([table.assign(task="x"), table.assign(task="y", score=-table["score"])])
    figure = interp.plot_attention_tables(both)
    first, second = figure.axes
    render(figure, "png")
    assert titles(figure) == ["L1H2, x", "L1H2, y"]
    assert cell(first, "big", "label 20") == 53 + 23
    assert cell(second, "label 40", "cost low", rows_from=first) == -(43 * 53 + 2)


def test_tables_of_logits_keep_segments_apart_and_labels_in_order():
    levels = {"key_segment": ["prompt", "answer"], "key_value": ["2", "10"], "output_value": "ab"}
    table = planted("logit", **levels).iloc[2:].assign(key_field="label", output_field="size")
    figure = interp.plot_attention_tables(table.assign(head="L1H0", explained=0.5))
    first, second = figure.axes
    assert titles(figure)[1] == "L1H0, keys in the answer, head's R² 0.50"
    assert list(ticks(first.yaxis)) == ["label 2", "label 10"]
    assert cell(first, "label 2", "a") is np.ma.masked
    assert cell(second, "label 2", "b", rows_from=first) == 0.06


@pytest.fixture
def maps(model):
    return interp.attention_maps(model, model.suite.sample(1, 6, task="sort_shape"))


def test_attention_is_drawn_from_the_predicting_positions(maps):
    maps.patterns[:] = 0
    maps.patterns[2, 8 + 3, 5] = 1  # the answer starts after a task token, six items and EOS
    figure = interp.plot_attention(maps)
    assert titles(figure) == maps.heads
    drawn = [axis.images[0].get_array() for axis in figure.axes]
    assert np.argwhere(drawn).tolist() == [[2, 3, 5]]


@pytest.mark.parametrize("planted_value", [0.75, -0.75])
def test_one_cell_of_a_long_map_keeps_its_value_and_its_place(planted_value):
    model = interp.load("six-task-250")
    batch = model.suite.sample(1, 250, task="copy")
    maps, empty = (interp.attention_maps(model, batch, heads=["L0H0"]) for _ in range(2))
    maps.patterns[:] = empty.patterns[:] = 0
    maps.patterns[0, 252 + 101, 33] = 0.75
    first, second = (maps, empty) if planted_value > 0 else (empty, maps)
    figure = interp.plot_attention(first, against=second, size=(2.5, 5))
    image = figure.axes[2].images[0]
    cells = image.get_array()
    ((row, column),) = np.argwhere(cells)
    block = (image.get_extent()[1] + 0.5) / cells.shape[1]
    assert block > 1
    assert (row, column, cells[row, column]) == (101 // block, 33 // block, planted_value)
    assert f"largest of {block:.0f} steps" in figure.get_supxlabel().replace("\n", " ")


def test_no_two_values_of_a_feature_look_alike():
    values = {"a": range(9), "b": range(12), "c": range(6)}
    items = pd.DataFrame(itertools.product(*values.values()), columns=list(values))
    figure = interp.plot_projection(items.astype("category").assign(pc1=items.index, pc2=0.0))
    looks = {
        (line.get_marker(), to_hex(line.get_mfc()), to_hex(line.get_mec()))
        for line in figure.axes[0].lines
    }
    assert len(looks) == len(items)


def test_conditions_are_named_and_lined_up(model, batch):
    intact = interp.attention_maps(model, batch, 4)
    in_input_order = interp.attention_maps(model, batch, 4, order="input")
    with interp.ablate(model, "L0H0"):
        ablated = interp.attention_maps(model, batch, 4, heads=["L1H3", "L1H1"])
    figure = interp.plot_attention(ablated, against=in_input_order)
    queries = intact.meta["step"].notna().to_numpy()
    wanted = (ablated.patterns[1] - intact.patterns[2])[queries]
    assert abs(wanted).max() > 0.01
    np.testing.assert_array_equal(figure.axes[-1].images[0].get_array(), wanted)
    assert {"sort_shape, zero ablation of L0H0", "sort_shape, no intervention"} <= set(
        texts(figure)
    )
    assert "sort_shape, zero ablation of L0H0" in texts(interp.plot_attention(ablated))

    with pytest.raises(InputError, match="other tokens: position 0 holds '<sort_color>'"):
        interp.plot_attention(ablated, against=interp.attention_maps(model, batch, 5))
    with pytest.raises(InputError, match="lack L0H0"):
        interp.plot_attention(intact, against=ablated)
