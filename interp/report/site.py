"""Lay sections out on one page or several, beside those that an earlier report left."""

import base64
import re
from collections import Counter
from dataclasses import dataclass, field
from html import unescape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from interp.files import csv_bytes
from interp.report.claims import Verdict
from interp.report.folder import PAGE, ReportFolder
from interp.report.parts import Part
from interp.report.replication import VERDICTS
from interp.views.pages.view import circuitsvis_bundle, render

_VERDICT_ORDER = (*VERDICTS, "holds", "holds in part", "holds in some seeds", "does not hold")


@dataclass(eq=False)
class Section:
    """One that is `kept` from an earlier report is only its HTML. The first `page` is ""."""

    name: str
    title: str
    page: str = ""
    paragraphs: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    kept: str = ""

    @property
    def every_part(self) -> list[Part]:
        """Those that are folded away too."""
        return [inner for part in self.parts for inner in part.with_inner_parts()]

    @property
    def verdicts(self) -> list[Verdict]:
        return [part.content for part in self.every_part if isinstance(part.content, Verdict)]

    @property
    def claims(self) -> list[str]:
        kept = map(unescape, re.findall(r'id="claim-([^"]*)"', self.kept))
        return [*kept, *(verdict.claim.label for verdict in self.verdicts)]

    @property
    def finding(self) -> str:
        kept = map(unescape, re.findall(r'<p class="finding">(.*?)</p>', self.kept, re.DOTALL))
        return next(iter([*kept, *(x.content for x in self.parts if x.kind == "finding")]), "")

    @property
    def uses_circuitsvis(self) -> bool:
        views = [part.content for part in self.every_part if part.kind == "heads"]
        return 'class="view"' in self.kept or any(view.uses_circuitsvis for view in views)


@dataclass(eq=False)
class Page:
    file: str
    title: str
    sections: list[Section]


def publish(path: Path, ran: list[Section], left_out: list[str], about: dict[str, Any]) -> None:
    folder = ReportFolder(path, [section.name for section in ran])
    for section in ran:
        for part in section.every_part:
            for suffix, content in part.files.items():
                part.links[suffix] = folder.add(section.name, part.name, suffix, content)

    pages = _pages(_with_kept(ran, folder), folder)
    shared = _verdicts(ran, pages, folder) | {"about": about, "earlier": folder.earlier}
    shared |= {"pages": pages, "left_out": left_out, "image": _linked if pages[1:] else _embedded}
    written = {}
    for page in pages:
        has_views = any(section.uses_circuitsvis for section in page.sections)
        written[page.file] = render(
            "report.html", page=page, bundle=has_views and circuitsvis_bundle(), **shared
        )
    folder.publish(written, about | {"pages": {page.file: page.title for page in pages[1:]}})


def _with_kept(ran: list[Section], folder: ReportFolder) -> list[Section]:
    """A section that is run again takes its old place, unless it is given a page."""
    sections = {section.name: section for section in ran}
    for name, kept in folder.kept.items():
        # An introduction's title is the page's.
        titled = folder.earlier_page if name == "introduction" else kept
        title = re.search(r"<h[12]>(.*?)</h[12]>", titled)
        sections[name] = Section(name, unescape(title[1]) if title else name, kept=kept)
    keeps_its_order = folder.kept and not any(section.page for section in ran)
    for section in sections.values():
        section.page = section.page or folder.earlier_pages.get(section.name, "")
    order = [*folder.earlier_sections, *sections] if keeps_its_order else sections
    return [sections[name] for name in dict.fromkeys(order)]


def _pages(sections: list[Section], folder: ReportFolder) -> list[Page]:
    pages = {"": Page(PAGE, "", [])}
    for section in sections:
        if section.name == "introduction":
            section.page, pages[""].title = "", section.title
        if section.page not in pages:
            pages[section.page] = Page(folder.add_page(section.page), section.page, [])
        pages[section.page].sections.append(section)
    return list(pages.values())


def _verdicts(ran: list[Section], pages: list[Page], folder: ReportFolder) -> dict[str, Any]:
    verdicts = {verdict.claim.label: verdict for section in ran for verdict in section.verdicts}
    lines: list[dict[str, Any]] = [*folder.kept_verdicts()]
    lines += [verdict.summary for section in ran for verdict in section.verdicts]
    lines.sort(key=lambda line: (len(re.sub(r"\D", "", line["claim"])), line["claim"]))
    link = folder.add("verdicts", "all", "csv", csv_bytes(pd.DataFrame(lines))) if lines else ""
    counts = Counter(line["verdict"] for line in lines)
    judging = [(page, section) for page in pages for section in page.sections if section.claims]
    return {
        "verdicts": verdicts,
        "verdict_lines": lines,
        "verdicts_link": link,
        "counts": {name: counts[name] for name in (*_VERDICT_ORDER, *counts) if counts[name]},
        "first_with_claims": next(
            (x for _, x in judging if lines and x.name != "introduction"), None
        ),
        "claim_links": {
            label: f"{quote(page.file) if pages[1:] else ''}#claim-{label}"
            for page, section in judging
            for label in section.claims
        },
    }


def _embedded(figure: Part) -> str:
    """So that a report of one page is one file to send."""
    return f"data:image/png;base64,{base64.b64encode(figure.files['png']).decode()}"


def _linked(figure: Part) -> str:
    return quote(figure.links["png"])
