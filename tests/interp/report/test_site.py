import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import interp
from interp import InputError

FIXTURES = Path(__file__).parents[2] / "fixtures"


@interp.experiment
def introduction():
    """The title"""
    return "What this is."


@interp.experiment
def drawn(seed):
    table = pd.DataFrame({"task": ["copy"], "metric": "exact", "mean": 1, "low": 1, "high": 1})
    return {"finding": f"<Seed> {seed} is so.", "figure": interp.plot_summary(table)}


@interp.experiment
def judged():
    claim = interp.Claim(7, "So.", ["a > 0"], "", "")
    return claim.judge(pd.DataFrame({"recipe": ["fast"], "seed": 0, "a": 1}))


@interp.experiment
def viewed(model):
    return interp.view_attention(model, "copy: red star solid")


SITE = {"": introduction, "Index": [drawn], "<b>Claims": [judged]}


def test_a_dict_makes_a_site_whose_first_page_sums_it_up(tmp_path, browser):
    index = interp.write_report(SITE, None, tmp_path)
    page = browser.new_page()
    page.goto(index.as_uri())
    assert page.inner_text("h1") == "The title"
    assert page.locator("dt").all_inner_texts() == ["Index", "<b>Claims"]
    assert page.inner_text("dd") == "<Seed> 0 is so."
    page.click(".chips a")
    assert "So." in page.inner_text("#claim-7:target")
    page.click("header >> text=Index")
    page.wait_for_function("document.querySelector('img')?.naturalWidth > 0")
    page.close()


def test_only_a_page_with_a_view_has_circuitsvis(tmp_path, model):
    interp.write_report(SITE | {"Heads": viewed}, model, tmp_path)
    assert [path.name for path in tmp_path.glob("*.html") if path.stat().st_size > 1e5] == [
        "heads.html"
    ]


def test_a_section_that_is_run_again_keeps_its_page_in_a_stored_site(tmp_path):
    folder = shutil.copytree(FIXTURES / "report-2", tmp_path / "site")
    (folder / "b-claims.html").write_text((folder / "b-claims.html").read_text() + "my note")
    index = interp.write_report(drawn, None, folder, seed=4).read_text()
    assert "&lt;Seed&gt; 4 is so." in index and 'href="b-claims.html#claim-7"' in index
    assert "<img" in (folder / "index_.html").read_text() and "<img" not in index
    assert 'id="claim-7"' in (folder / "b-claims.html").read_text()
    assert (folder / "b-claims.kept-1.html").read_text().endswith("my note")

    index = interp.write_report(judged, None, folder).read_text()
    assert '&lt;Seed&gt; 4 is so. <span class="quiet">(Kept from' in index
    assert "What is marked as kept is from an earlier report." in index


def test_a_site_keeps_a_released_reports_section_and_a_users_page(tmp_path):
    folder = shutil.copytree(FIXTURES / "released-report", tmp_path / "report")
    (folder / "mine.html").write_text("mine")
    index = interp.write_report({"Mine": drawn}, None, folder).read_text()
    assert "released/released.csv" in index and 'href="mine_.html"' in index
    assert (folder / "mine.html").read_text() == "mine"
    interp.write_report({"Renamed": drawn}, None, folder)
    assert not (folder / "mine_.html").exists()


def test_a_later_format_is_left_alone(tmp_path):
    interp.write_report(judged, None, tmp_path)
    manifest = tmp_path / "report.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    with pytest.raises(InputError, match="that this release can read"):
        interp.write_report(judged, None, tmp_path)
