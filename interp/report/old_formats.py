"""Reports of formats 1 and 2, which kept their sections only as HTML. Nothing else knows them."""

import csv
import io
import re
from html import unescape
from pathlib import Path
from typing import Any

from interp.files import from_csv, read_bytes
from interp.report.sections import FIRST_PAGE, RUNS, SHIPPED, SWEEP, Part, Provenance, Section, slug

# Text was escaped, so only the templates can have written these tags.
_SECTION = re.compile(r'<section id="([^"]*)">(.*?)</section>', re.DOTALL)
_TITLE = re.compile(r"<h[12]>(.*?)</h[12]>", re.DOTALL)
_FINDING = re.compile(r'<p class="finding">(.*?)</p>', re.DOTALL)
_CLAIM = re.compile(r'id="claim-([^"]*)">\s*<p><b>Claim \1\. (.*?)</b>.*?data-is="([^"]*)"', re.S)
_KEPT = re.compile(
    r"<p data-kept.*?(?: on (.*) \(weights (\w+)\))?, with seed (\d+) and sortlens (.*?)\.</p>"
)
# By format. Their number is all that tells them from a sweep's.
_SHIPPED_RUNS = {1: 147, 2: 150}


def upgraded(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What report.json would hold in today's format."""
    if stored.setdefault("format", 1) not in _SHIPPED_RUNS or "sortlens" not in stored["versions"]:
        return stored
    pages = {FIRST_PAGE: ""} | stored.get("pages", {})
    tables = [file for file in stored["files"] if re.fullmatch(r"verdicts/all_*\.csv", file)]
    texts = (io.StringIO(_text(folder / file), newline="") for file in tables)
    lines = [line for text in texts for line in csv.DictReader(text)]
    sections, files = [], [*pages, *tables]
    for file, page in pages.items():
        text = _text(folder / file)
        for name, html in _SECTION.findall(text):
            # An introduction's title is the page's.
            title = _TITLE.search(text if name == "introduction" else html)
            own = [file for file in stored["files"] if file.startswith(f"{slug(name)}/")]
            files += own
            section = Section(
                name=name,
                title=unescape(title[1]) if title else name,
                page=page,
                parts=_parts(name, html, own, lines),
                made_from=_provenance(stored, html),
            )
            sections.append(section)
    checksums = {file: stored.get("sha256", {}).get(file, "") for file in files}
    return {"format": 3, "sections": sections, "sha256": checksums}


def _parts(name: str, html: str, files: list[str], lines: list[dict[str, str]]) -> list[Part]:
    """The finding, and the rest as it was drawn, with its files and its claims' verdicts."""
    parts = [Part(kind="finding", name="", content=unescape(x)) for x in _FINDING.findall(html)]
    verdicts = [_verdict(lines, *map(unescape, found)) for found in _CLAIM.findall(html)]
    for drawn_anew in (_TITLE, _FINDING, _KEPT):
        html = drawn_anew.sub("", html)
    content = {"html": html.strip(), "id": name, "circuitsvis": "CircuitsVis" in html}
    links = {file: file for file in files}
    return [*parts, Part(kind="html", name="", content=content, links=links, parts=verdicts)]


def _verdict(lines: list[dict[str, str]], label: str, statement: str, verdict: str) -> Part:
    """The page has the verdict, and the table, unless it was edited, each recipe's outcome."""
    line = next((line for line in lines if line.get("claim") == label), {})
    summary = {key: from_csv(text) for key, text in line.items() if key and text}
    summary = {"basis": ""} | summary | {"claim": label, "statement": statement, "verdict": verdict}
    recipes = [key.removesuffix("_seeds") for key in summary if key.endswith("_seeds")]
    outcomes = [
        {"recipe": recipe, "decides": f"{recipe}: " in summary["basis"]}
        | {"verdict": summary.get(f"{recipe}_verdict", ""), "count": summary[f"{recipe}_seeds"]}
        for recipe in recipes
        if summary[f"{recipe}_seeds"] != "no runs"
    ]
    return Part(kind="verdict", name=label, content={"summary": summary, "outcomes": outcomes})


def _provenance(stored: dict[str, Any], html: str) -> Provenance:
    """report.json told of the last report, and a section kept from before it told of itself."""
    if kept := _KEPT.search(html):
        model, weights, seed, release = kept.groups()
        stored = stored | {"model": model and unescape(model), "weights_sha256": weights}
        stored |= {"seed": seed, "versions": {"sortlens": release}}
    subject = [f"weights {stored['weights_sha256'][:12]}"] if stored["model"] else []
    if stored["runs"] or 'class="outcome"' in html:  # the paper's claims are always of runs
        subject.append(RUNS)
    if stored["runs"]:
        subject.append(SHIPPED if stored["runs"] == _SHIPPED_RUNS[stored["format"]] else SWEEP)
    return Provenance(subject=subject, **stored)


def _text(path: Path) -> str:
    return read_bytes(path).decode("utf-8-sig", errors="replace") if path.is_file() else ""
