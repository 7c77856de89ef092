"""A report's folder. A new report replaces the sections that it ran, and loses nothing else."""

import itertools
import json
import os
from contextlib import suppress
from pathlib import Path

from interp.digests import checksum
from interp.errors import InputError
from interp.files import holds_files, read_bytes, write_files
from interp.report.old_formats import upgraded
from interp.report.sections import FIRST_PAGE, Provenance, Report, Section, slug
from interp.report.site import draw_pages, verdicts_csv

MANIFEST = "report.json"


def open_report(folder: Path, made_from: Provenance) -> Report:
    """The report in a folder. Other files, and a report on another subject, are refused."""
    if not holds_files(folder):
        return Report(format=3, sections=[])
    try:
        report = Report.model_validate(upgraded(json.loads(read_bytes(folder / MANIFEST)), folder))
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise InputError(
            f"{folder} holds files that are not a report that this release can read. "
            "Choose a new or empty folder."
        ) from error
    for section in report.sections:
        if not section.made_from.has_subject_of(made_from):
            raise InputError(
                f"{folder} holds a report on {section.made_from.subject_in_words}, and this one "
                f"has another subject: {made_from.subject_in_words}. Choose another folder."
            )
    return report


def update_report(folder: Path, earlier: Report, ran: list[Section], left_out: list[str]) -> None:
    """Store the sections that `ran` with the rest of the `earlier` report, and draw every page."""
    report = Report(format=3, sections=_merged(earlier.sections, ran), left_out=left_out)
    kept = [part for section in report.sections if section.is_kept for part in section.every_part]
    staying = {file for part in kept for file in part.links.values()}
    replaced = earlier.sha256.keys() - staying
    new = {FIRST_PAGE: b""}

    def add(stem: str, suffix: str, content: bytes = b"") -> str:
        """Under a name that no other file has, the user's included."""
        file = f"{stem}.{suffix}"
        if file in {*new, *staying} or (os.path.lexists(folder / file) and file not in replaced):
            return add(f"{stem}_", suffix, content)
        new[file] = content
        return file

    for section in ran:
        for part in section.every_part:
            stem = f"{slug(section.name)}/{slug(part.name)}"
            part.links = {suffix: add(stem, suffix, data) for suffix, data in part.files.items()}
    for part in kept:
        if part.kind == "figure" and (image := folder / part.links["png"]).is_file():
            part.files["png"] = read_bytes(image)
    verdicts = verdicts_csv(report)
    verdicts_link = add("verdicts/all", "csv", verdicts) if verdicts else ""
    titles = dict.fromkeys(section.page for section in report.sections if section.page)
    page_files = {"": FIRST_PAGE} | {title: add(slug(title), "html") for title in titles}
    for file, html in reversed(draw_pages(report, page_files, verdicts_link).items()):
        del new[file]  # a page is written after all that it links to
        new[file] = html.encode()

    report.sha256 = {file: earlier.sha256.get(file, "") for file in sorted(staying)}
    report.sha256 |= {file: checksum(content) for file, content in new.items()}
    contents = _copies_of_edited(folder, {file: earlier.sha256[file] for file in replaced}, new)
    contents |= {MANIFEST: report.model_dump_json().encode(), **new}
    write_files({folder / file: content for file, content in contents.items()})
    for file in replaced - new.keys():
        with suppress(OSError):
            (folder / file).unlink()


def _merged(earlier: list[Section], ran: list[Section]) -> list[Section]:
    """A section that is run again takes its old place, unless the new report lays out pages."""
    old = {section.name: section.model_copy(update={"is_kept": True}) for section in earlier}
    new = {section.name: section for section in ran}
    keeps_its_order = old.keys() - new.keys() and not any(section.page for section in ran)
    for name in new.keys() & old.keys():
        new[name].page = new[name].page or old[name].page
    order = old | new if keeps_its_order else new | old
    return [new.get(name) or old[name] for name in order]


def _copies_of_edited(
    folder: Path, checksums: dict[str, str], new: dict[str, bytes]
) -> dict[str, bytes]:
    """Of each file that is about to go, unless it is as a report wrote it."""
    copies = {}
    for file in checksums:
        if (folder / file).is_file():
            content = read_bytes(folder / file)
            if content != new.get(file) and checksum(content) != checksums[file]:
                stem, _, suffix = file.rpartition(".")
                names = (f"{stem}.kept-{number}.{suffix}" for number in itertools.count(1))
                copies[next(name for name in names if not os.path.lexists(folder / name))] = content
    return copies
