"""The pages, in headless Chromium with no network."""

import numpy as np
import pytest

import interp

ZOOMED = "h3:has-text('Zoomed')"


def ink(page):
    """How many pixels each canvas has painted."""
    script = """canvases => canvases.map(c => {
        const pixels = c.getContext('2d').getImageData(0, 0, c.width, c.height).data;
        return pixels.filter((value, i) => i % 4 == 3 && value > 0).length;
    })"""
    return page.eval_on_selector_all("canvas", script)


@pytest.mark.parametrize("order", ["input", "output"])
def test_the_view_draws_every_head_and_answers_a_click(trained, open_page, tmp_path, order):
    text = "sort_color: blue star solid, red circle dotted, green cross empty"
    view = interp.view_attention(trained, text, order=order)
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
    assert "L0H0" in open_page(path).frame_locator("iframe").locator(ZOOMED).inner_text()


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
