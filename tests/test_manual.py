"""The built manual, in a browser with no network."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "-q", "-d", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


@pytest.mark.slow
def test_search_finds_a_name_and_a_topic_from_a_folder(site, open_page):
    page = open_page(site / "reference" / "scores.html", site)
    page.locator("#rtd-search-form input").fill("patch_edges")
    page.keyboard.press("Enter")
    page.locator("#mkdocs-search-results a").first.click()
    expect(page).to_have_url(re.compile("reference/interventions.html#interp.patch_edges$"))

    page = open_page(site / "search.html", site)
    for typed, first in [("label gap", "Label gaps"), ("clusters: <b>*", "Clusters")]:
        page.locator("#mkdocs-search-query").fill(typed)
        expect(page.locator("#mkdocs-search-results a").first).to_have_text(first, timeout=30_000)
    page.locator("#mkdocs-search-query").fill("xylophone")
    expect(page.locator("#mkdocs-search-results")).to_have_text("No results found")


@pytest.mark.slow
def test_what_a_function_returns_is_one_bullet(site, open_page):
    page = open_page(site / "reference" / "probes.html", site)
    sections = page.locator("th:text-is('Returns:') + td").all()
    assert len(sections) > 10
    assert {section.locator("> ul > li").count() for section in sections} == {1}


def test_each_guide_links_to_its_reference():
    nav = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))["nav"]
    (guides,) = [part["How to"] for part in nav if "How to" in part]
    for guide in guides:
        opening = (ROOT / "docs" / guide).read_text(encoding="utf-8").partition("```")[0]
        assert "](reference/" in opening, guide
