"""The pages, in headless Chromium with no network."""

import html
import re

import marimo
import numpy as np
import pandas as pd
import pytest

import interp

pytestmark = pytest.mark.slow

ZOOMED = "h3:has-text('Zoomed')"
WHITE = "rgb(255, 255, 255)"


def ink(page):
    """How many pixels each canvas has painted."""
    script = """canvases => canvases.map(c => {
        const pixels = c.getContext('2d').getImageData(0, 0, c.width, c.height).data;
        return pixels.filter((value, i) => i % 4 == 3 && value > 0).length;
    })"""
    return page.eval_on_selector_all(".heads canvas", script)


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def background(element):
    return element.evaluate("element => getComputedStyle(element).backgroundColor")


def test_the_view_draws_every_head_and_answers_a_click(trained, open_page, tmp_path):
    text = "sort_color: blue star solid, red circle dotted, green cross empty"
    view = interp.view_attention(trained, text)
    page = open_page(view.save(tmp_path / "heads.html"))
    page.wait_for_selector(ZOOMED)
    page.wait_for_timeout(300)
    assert len(ink(page)) == 5 + 1
    assert min(ink(page)) > 100
    assert "star·blue·solid" in page.evaluate("painted")

    assert "L0H0" in page.inner_text(ZOOMED)
    page.locator("canvas").nth(3).click()
    page.mouse.move(0, 0)
    assert "L1H2" in page.inner_text(ZOOMED)


def test_every_token_of_30_items_has_a_label_on_both_axes(model, open_page, tmp_path):
    view = interp.view_attention(model, model.suite.sample(1, 30), heads="L0H0", order="output")
    page = open_page(view.save(tmp_path / "heads.html"))
    page.wait_for_selector(ZOOMED)
    page.evaluate("painted = ''")
    page.set_viewport_size({"width": 375, "height": 700})
    page.wait_for_function("painted.includes('(63)')")
    painted = page.evaluate("painted")
    labels = [f"{token} ({at})" for at, token in enumerate(view.props["tokens"])]
    assert len({painted.count(label) for label in labels}) == 1
    assert painted.count(labels[0]) == 2 * painted.count("Source Token") > 0
    assert page.locator(".heads canvas").last.bounding_box()["width"] > 64 * 10 + 100
    assert not scrolls_sideways(page)


def test_hovering_over_a_token_paints_the_one_that_it_attends_to(
    make_model, other_suite, open_page, tmp_path
):
    view = interp.view_attention(make_model(other_suite), "reverse: small </script>, small é")
    view.maps.patterns[:] = 0
    view.maps.patterns[3, 5, 1] = 1
    tokens = open_page(view.save(tmp_path / "heads.html")).locator(".hover button")
    tokens.nth(5).hover()
    assert tokens.all_inner_texts() == view.props["tokens"]
    tokens.nth(5).click()
    assert [at for at, token in enumerate(tokens.all()) if background(token) != WHITE] == [1]


def test_two_conditions_stand_beside_their_difference(model, batch, open_page, tmp_path):
    intact = interp.attention_maps(model, batch, 4, heads=["L0H0", "L1H1"])
    with interp.ablate(model, "L0H0"):
        view = interp.view_attention(model, batch, 4, against=intact)
    cells = ["head", "query", "key"]
    wanted = (view.maps.table.set_index(cells) - intact.table.set_index(cells))["attention"]
    assert view.table.set_index(cells)["difference"].to_dict() == wanted.to_dict()
    with pytest.raises(interp.InputError, match="other tokens"):
        interp.view_attention(model, batch, 5, against=intact)

    view.maps.patterns[:], view.against.patterns[:] = 0, 0
    view.maps.patterns[1, -1, 0], view.against.patterns[1, -1, -1] = 1, 1
    page = open_page(view.save(tmp_path / "heads.html"))
    page.wait_for_selector(ZOOMED)
    names = page.locator(".heads h4").all_inner_texts()
    assert names[:2] == ["zero ablation of L0H0", "no intervention"]
    assert page.inner_text("[aria-pressed=true]") == "L1H1 (1.00)"
    page.wait_for_timeout(300)
    corners = """canvases => canvases.slice(0, 3).map(c => [3, c.width - 4].map(x =>
        [...c.getContext('2d').getImageData(x, c.height - 4, 1, 1).data].slice(0, 3)))"""
    blue, red, white = [0, 0, 255], [255, 0, 0], [255, 255, 255]
    drawn = page.eval_on_selector_all(".heads canvas", corners)
    assert drawn == [[blue, white], [white, blue], [blue, red]]
    assert len({canvas.bounding_box()["y"] for canvas in page.locator("canvas").all()[:3]}) == 1
    page.click("text=L0H0 (0.00)")
    assert page.locator(".pane:visible").count() == 1


def test_tokens_are_painted_and_give_their_values(open_page, tmp_path):
    meta = pd.DataFrame({"token": ["<b>a", " &amp;", " <img src=x>", " z"], "prompt": "<i>"})
    acts = interp.Activations.from_arrays(np.ones((4, 1)), meta, "prompt")
    values = {"<b>": [2, np.nan, -2, 0.0], "other": [0, 0, 0, 0.25], "dead": np.zeros(4)}
    view = interp.view_tokens(acts, values)
    page = open_page(view.save(tmp_path / "tokens.html"))
    page.set_viewport_size({"width": 375, "height": 700})
    tokens = page.locator(".colored-tokens > span > span:visible")
    tokens.nth(1).hover()
    assert page.inner_text(".colored-tokens > div") == "-2"
    page.mouse.move(0, 0)
    assert list(map(background, tokens.all())) == ["rgb(0, 114, 178)", "rgb(213, 94, 0)", WHITE]
    assert page.inner_text(".painted").replace("\xa0", " ").startswith("".join(meta["token"]))
    assert page.locator(".view :is(b, i, img)").count() == 0
    page.click("button:has-text('other')")
    assert background(tokens.nth(3)) == "rgb(0, 114, 178)"
    page.click("button:has-text('dead')")
    assert page.inner_text(".scale:visible") == "No value differs from zero."
    assert not scrolls_sideways(page)


def test_reordering_hides_no_attention(trained):
    view = interp.view_attention(
        trained, trained.suite.sample(1, 8, task="reverse"), order="output"
    )
    assert np.triu(view.maps.patterns, 1).max() > 0.01
    assert view.props["maskUpperTri"] is False


def test_the_notebook_view_is_offline_too(model, batch, open_page, tmp_path):
    (path := tmp_path / "cell.html").write_text(
        "<meta charset=utf-8><link rel=icon href=data:,>"
        + interp.view_attention(model, batch)._repr_html_(),
        encoding="utf-8",
    )
    page = open_page(path)
    assert "L0H0" in page.frame_locator("iframe").locator(ZOOMED).inner_text()
    page.wait_for_function("frames[0].innerHeight >= frames[0].document.body.scrollHeight")


def test_awkward_names_stay_text(make_model, other_suite, open_page, tmp_path):
    @interp.experiment
    def everything(model):
        """<b>Bold</b> & co"""
        batch = model.suite.sample(3, 12)
        summary = interp.summarize(interp.evaluate(model, batch), "task")
        return {
            "<i>table</i>": summary,
            "../figure": interp.plot_summary(summary, metric="item_accuracy"),
            "heads": interp.view_attention(model, batch, order="output"),
        }

    page = open_page(interp.write_report(everything, make_model(other_suite), tmp_path / "out"))
    page.wait_for_selector(ZOOMED)
    text = page.locator("section").text_content()
    for name in ("<b>Bold</b> & co", "<i>table</i>", "=big <i>first"):
        assert name in text
    page.wait_for_function("painted.includes('</script>')")
    assert page.locator("section :is(b, i)").count() == 0
    assert "'=big <i>first" in (tmp_path / "out/everything/i-table-i.csv").read_text()
    assert (tmp_path / "out/everything/figure.png").is_file()


def test_a_view_stays_whole_in_markdown(trained):
    view = interp.view_attention(trained, "copy: red square dotted, blue star empty")
    text = marimo.md(f"The heads:\n\n{marimo.as_html(view)}").text
    assert html.unescape(re.search('srcdoc="(.*?)"', text, re.DOTALL)[1]) == view.page()
