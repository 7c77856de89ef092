"""What makes a figure fit for a paper: its size, its axes, its style and its files."""

import itertools
import pickle
from unittest import mock

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import interp
from interp import InputError
from interp.views import words
from interp.views.figures import style
from interp.views.figures.style import render, render_all

SITE = "blocks.0.hook_resid_post"
SUMMARY = pd.DataFrame(
    {"task": list("abab"), "mode": ["teacher"] * 2 + ["rollout"] * 2, "metric": "exact"}
).assign(mean=0.5, low=0.4, high=0.6)


def acts(model, batch):
    return interp.collect(model, batch, SITE, role="output")


def circuits(model, batch):
    with mock.patch(
        "interp.analyses.causal.circuits._check_beats_random"
    ):  # the model is untrained
        circuit = interp.find_circuit(model, batch[:8], ["eos", "self"], keep=1e-3, controls=1)
    return {"$a$": circuit}


RESULTS = {
    "plot_attention": interp.attention_maps,
    "plot_attention_tables": lambda m, b: interp.attention_tables(m),
    "plot_attribution": interp.logit_attribution,
    "plot_circuit": circuits,
    "plot_cross_decoding": lambda m, b: interp.cross_decoding_matrix(acts(m, b), baselines=[]),
    "plot_edges": lambda m, b: interp.patching_effects(m, m.suite.pairs(b, "task"), "edges"),
    "plot_effects": lambda m, b: interp.patching_effects(m, m.suite.pairs(b, "task")),
    "plot_group_similarity": interp.group_similarity,
    "plot_head_scores": interp.score_heads,
    "plot_label_modes": lambda m, b: interp.label_modes(m),
    "plot_label_order": lambda m, b: interp.label_order(m, permutations=10),
    "plot_logit_lens": interp.logit_lens,
    "plot_partition": lambda m, b: interp.partition_by_task(acts(m, b), permutations=0),
    "plot_probes": lambda m, b: interp.probe(acts(m, b), "size"),
    "plot_projection": lambda m, b: interp.project(acts(m, b)),
    "plot_shared_links": circuits,
    "plot_summary": lambda m, b: interp.summarize(interp.evaluate(m, b), "task", ["exact"]),
    "plot_task_similarity": lambda m, b: interp.task_similarity(m),
}


@pytest.fixture
def drawn(monkeypatch):
    """Each text that reaches a PNG: its words, its size, its box, and its angle."""
    texts, draw = [], Text.draw

    def note(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip() and hasattr(renderer, "buffer_rgba"):
            box = text.get_window_extent(renderer).frozen()
            texts.append((text.get_text(), text.get_fontsize(), box, text.get_rotation()))

    monkeypatch.setattr(Text, "draw", note)
    return texts


@pytest.mark.parametrize("name", [name for name in interp.__all__ if name.startswith("plot_")])
def test_every_plot_fits_a_page_on_another_suite(make_model, other_suite, drawn, name):
    model, plot = make_model(other_suite, heads=(2, 3)), getattr(interp, name)
    result, settings = RESULTS[name](model, model.suite.sample(12, (4, 8))), mpl.rcParams.copy()
    figure = pickle.loads(pickle.dumps(plot(result)))
    files = render_all(figure, ["png", "pdf"])
    assert (files["png"][:4], files["pdf"][:4]) == (b"\x89PNG", b"%PDF")
    assert figure.get_figwidth() <= 5.5
    assert mpl.rcParams.copy() == settings

    width, height = figure.get_size_inches() * style.DPI
    assert len(drawn) > 2
    for text, size, box, _ in drawn:
        assert size >= 6 and "hook_" not in text, text
        assert box.x0 > -1 and box.x1 < width + 1 and box.y0 > -1 and box.y1 < height + 1, text
    boxes = [(text, box.padded(-2)) for text, _, box, angle in drawn if angle % 90 == 0]
    assert [(a[0], b[0]) for a, b in itertools.combinations(boxes, 2) if a[1].overlaps(b[1])] == []

    theirs = Figure()
    untouched, *axes = theirs.subplots(len(figure.axes) + 1)
    assert plot(result, ax=axes) is theirs
    assert all(axis.has_data() or axis.texts for axis in axes) and not untouched.has_data()
    assert (theirs.legends, theirs.texts) == ([], [])
    assert plot(result, size=(4, 3)).get_size_inches().tolist() == [4, 3]


def test_the_users_settings_win_and_outlast_their_context(drawn):
    settings = {"font.size": 11, "font.family": "serif", "xtick.labelsize": 9}
    settings |= {"axes.prop_cycle": mpl.cycler(color=["red", "blue"]), "figure.figsize": (4, 9)}
    with mpl.rc_context(settings):
        figure = interp.plot_summary(SUMMARY, "task", "mode")
    render(figure, "png")
    sizes = {text: size for text, size, _, _ in drawn}
    assert (sizes.pop("a"), sizes.pop("b"), set(sizes.values())) == (9, 9, {11})
    assert figure.get_figwidth() == 4
    assert [line.get_color() for line in figure.axes[0].lines] == ["red", "blue"]
    assert {label.get_family()[0] for label in figure.axes[0].get_yticklabels()} == {"serif"}


def test_one_subplot_is_divided_among_the_panels():
    figure = Figure((18, 3), layout="constrained")
    left, right = figure.subfigures(1, 2)[1].subplots(1, 2)
    assert interp.plot_summary(SUMMARY, ax=right, sharey=True) is figure
    figure.draw_without_rendering()
    assert [axis.get_title() for axis in figure.axes] == ["", "teacher forcing", "rollout"]
    assert all(axis.bbox.x0 > left.bbox.x1 for axis in figure.axes[1:])


def test_rendering_leaves_the_figure_as_it_was():
    figure = interp.plot_summary(SUMMARY)
    before = figure.get_layout_engine(), figure.dpi
    render(figure, "pdf")
    assert (figure.get_layout_engine(), figure.dpi) == before


def test_numbers_leave_cells_that_are_too_small(drawn):
    pairs = pd.DataFrame(itertools.product("abcdefgh", repeat=2), columns=["task", "other"])
    figure = interp.plot_task_similarity(pairs.assign(cosine=-0.37), size=(1.8, 1.8))
    render(figure, "png")
    assert "-.37" not in [text for text, *_ in drawn]
    figure.set_size_inches(4, 3)
    render(figure, "png")
    assert [text for text, *_ in drawn].count("-.37") == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 5.5}, "width, height"),
        ({"size": (800, 600)}, "in inches"),
        ({"size": (5, np.nan)}, "in inches"),
        ({"size": (5, 3), "ax": Figure().subplots()}, "not both"),
        ({"ax": Figure().subplots(3)}, r"2 panels \(teacher forcing; rollout\), and ax has 3"),
        ({"ax": [Figure().subplots(), Figure().subplots()]}, "one figure"),
        ({"ax": Figure()}, "not a Figure"),
        ({"bars": True, "shade": (1, 2)}, "no range to shade"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        interp.plot_summary(SUMMARY, **options)


@pytest.mark.parametrize(
    ("site", "wanted"),
    [
        ("blocks.11.mlp.hook_post", "layer 11 neurons"),
        (f"{SITE}, mapped by my_sae", "after layer 0, mapped by my_sae"),
        ("blocks.0.hook_my_own", "blocks.0.hook_my_own"),
        ("hook_resid_post", "hook_resid_post"),
    ],
)
def test_only_the_librarys_hooks_are_put_in_words(site, wanted):
    assert words.site(site) == wanted
