import base64
import json
import re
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
    page.click(".verdicts >> text=So.")
    assert "So." in page.inner_text("#claim-7:target")
    page.click("header >> text=Index")
    page.wait_for_function("document.querySelector('img')?.naturalWidth > 0")
    page.close()


def test_only_a_page_with_a_view_has_circuitsvis(tmp_path, model):
    interp.write_report(SITE | {"Heads": viewed}, model, tmp_path)
    assert [path.name for path in tmp_path.glob("*.html") if path.stat().st_size > 1e5] == [
        "heads.html"
    ]
    (anchor,) = re.findall(r'href="heads.html#(.*?)"', (tmp_path / "index.html").read_text())
    assert f'<div id="{anchor}" class="view">' in (tmp_path / "heads.html").read_text()


def test_a_figure_links_to_the_table_that_comes_with_it(tmp_path):
    @interp.experiment
    def paired():
        return {"both": (drawn(0)["figure"], pd.DataFrame({"mean": [1]}))}

    assert 'href="paired/both.csv"' in interp.write_report(paired, None, tmp_path).read_text()
    assert (tmp_path / "paired/both.csv").read_text().split() == ["mean", "1"]


@pytest.mark.parametrize("fixture", ["report-2", "report-3"])
def test_a_section_that_is_run_again_keeps_its_page_in_a_stored_site(tmp_path, fixture):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "site")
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


def test_pages_are_drawn_from_the_stored_data_alone(tmp_path, model):
    site = SITE | {"Heads": viewed}
    interp.write_report(site, model, tmp_path)
    interp.write_report(introduction, model, tmp_path)
    pages = {path: path.read_text() for path in tmp_path.glob("*.html")}
    for path in [*pages, tmp_path / "verdicts/all.csv"]:
        path.unlink()
    interp.write_report(introduction, model, tmp_path)
    assert len(pages) == 4 and pages == {path: path.read_text() for path in pages}
    assert pd.read_csv(tmp_path / "verdicts/all.csv")["verdict"].tolist() == ["holds"]


def test_a_single_page_still_holds_a_kept_figure(tmp_path):
    interp.write_report(drawn, None, tmp_path)
    image = base64.b64encode((tmp_path / "drawn/figure.png").read_bytes()).decode()
    assert image in interp.write_report(judged, None, tmp_path).read_text()


@pytest.mark.parametrize("table", ["claim,verdict\n7,mine", "my notes", '\0\r"', ""])
def test_an_old_reports_claims_outlive_an_edit_of_its_table(tmp_path, table):
    folder = shutil.copytree(FIXTURES / "report-2", tmp_path / "site")
    (folder / "verdicts/all.csv").write_text(table)
    assert "Of 1 claim:" in interp.write_report(drawn, None, folder).read_text()
    assert pd.read_csv(folder / "verdicts/all.csv")["verdict"].tolist() == ["holds"]
    assert (folder / "verdicts/all.kept-1.csv").read_bytes() == table.encode()


@pytest.mark.parametrize("file", ["../mine.html", "/mine.html", "drawn/../../mine.html"])
def test_a_report_that_lists_a_file_outside_its_folder_is_refused(tmp_path, file):
    folder = shutil.copytree(FIXTURES / "report-3", tmp_path / "site")
    stored = json.loads((folder / "report.json").read_text())
    stored["sha256"][file] = ""
    (folder / "report.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="that this release can read"):
        interp.write_report(judged, None, folder)


def test_a_cell_is_never_rounded_to_zero_or_one(tmp_path):
    values = [1e-5, 3e-5, -0.00125, 0.0, 0.123456, 0.99999, 1.0]
    page = interp.write_report(interp.experiment(lambda: pd.Series(values)), None, tmp_path)
    cells = re.findall(r"<td[^>]*>([^<]*)<", page.read_text())
    assert cells == ["1e-05", "3e-05", "-0.00125", "0.0000", "0.1235", "0.9999900", "1.0000"]


def test_a_later_format_is_left_alone(tmp_path):
    interp.write_report(judged, None, tmp_path)
    manifest = tmp_path / "report.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 4}))
    with pytest.raises(InputError, match="that this release can read"):
        interp.write_report(judged, None, tmp_path)
