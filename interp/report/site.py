"""Draw a report's pages, and its table of verdicts, from its data alone."""

import base64
import re
from collections import Counter
from typing import Any
from urllib.parse import quote

import pandas as pd

from interp.files import csv_bytes
from interp.report.replication import VERDICTS
from interp.report.sections import Part, Report, Section
from interp.views.pages.view import circuitsvis_bundle, render

_VERDICT_ORDER = (*VERDICTS, "holds", "holds in part", "holds in some seeds", "does not hold")


def draw_pages(report: Report, files: dict[str, str], verdicts_link: str) -> dict[str, str]:
    """Each page's HTML by its file, given each page's file by its title."""
    verdicts = _verdicts(report)
    counts = Counter(verdict["summary"]["verdict"] for _, verdict in verdicts)
    pages = {}
    for title, file in files.items():
        sections = [section for section in report.sections if section.page == title]
        pages[file] = render(
            "report.html",
            report=report,
            files=files,
            page=title,
            sections=sections,
            verdicts=verdicts,
            verdicts_link=verdicts_link,
            counts={name: counts[name] for name in (*_VERDICT_ORDER, *counts) if counts[name]},
            image=_linked if len(files) > 1 else _embedded,
            bundle=any(section.circuitsvis_views for section in sections) and circuitsvis_bundle(),
        )
    return pages


def verdicts_csv(report: Report) -> bytes | None:
    lines = [verdict["summary"] for _, verdict in _verdicts(report)]
    return csv_bytes(pd.DataFrame(lines)) if lines else None


def _verdicts(report: Report) -> list[tuple[Section, dict[str, Any]]]:
    """Each with its section, in the order 2, 10, 16a, 16b."""
    found = [
        (section, part.content)
        for section in report.sections
        for part in section.every_part
        if part.kind == "verdict"
    ]
    return sorted(found, key=lambda pair: _by_number(pair[1]["summary"]["claim"]))


def _by_number(label: str) -> tuple[int, str]:
    return len(re.sub(r"\D", "", label)), label


def _embedded(figure: Part) -> str:
    """So that a report of one page is one file to send. A file that was deleted is not there."""
    return f"data:image/png;base64,{base64.b64encode(figure.files.get('png', b'')).decode()}"


def _linked(figure: Part) -> str:
    return quote(figure.links["png"])
