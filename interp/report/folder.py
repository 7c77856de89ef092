"""A report's folder. A new report replaces the sections that it ran, and loses nothing else."""

import contextlib
import io
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from interp.digests import checksum
from interp.errors import InputError
from interp.files import from_csv, holds_files, read_bytes, write_files

FORMAT = 2
MANIFEST = "report.json"
PAGE = "index.html"
VERDICTS = "verdicts"
# What every release has written.
_MANIFEST_KEYS = {"model", "weights_sha256", "runs", "recipes", "seed", "versions", "files"}
# Text is escaped, so only the template can have written these tags.
_SECTION = re.compile(r'<section id="([^"]*)">(.*?)</section>', re.DOTALL)


class ReportFolder:
    """The report that is there stays as it is until `publish`.

    `earlier_sections` has its sections' HTML by name, and `kept` those that have not been `run`.
    `earlier_pages` has the title of the page that each was on, which for the first page is "".
    """

    def __init__(self, path: Path, run: list[str]) -> None:
        self.path, self.earlier = path, read_manifest(path)
        self.earlier_page = self._text(PAGE)
        self.earlier_sections, self.earlier_pages = dict[str, str](), dict[str, str]()
        for file, title in ({PAGE: ""} | self.earlier["pages"]).items():
            for name, html in _SECTION.findall(self._text(file)):
                self.earlier_sections[name], self.earlier_pages[name] = html, title
        self.kept = {name: html for name, html in self.earlier_sections.items() if name not in run}

        folders = {_slug(name) for name in [*run, VERDICTS]}
        self._replaced = {
            file
            for file in self.earlier["files"]
            if file.partition("/")[0] in folders and not self._is_in_kept(f'href="{quote(file)}"')
        }
        self._replaced |= self.earlier["pages"].keys()
        self._new: dict[str, bytes] = {}

    def kept_verdicts(self) -> list[dict[str, str]]:
        """The lines of the earlier table of verdicts that belong to kept sections."""
        link = re.search(rf'href="({VERDICTS}/all_*\.csv)"', self.earlier_page)
        try:
            text = io.StringIO(self._text(link[1]) if link else "")
            table = pd.read_csv(text, dtype=str, keep_default_na=False).map(from_csv)
            lines = table.dropna(subset=["claim", "statement", "verdict", "basis"])
        except (ValueError, KeyError):  # there is none, or the user has made it their own
            return []
        is_kept = [self._is_in_kept(f'id="claim-{claim}"') for claim in lines["claim"]]
        return lines.loc[is_kept].to_dict("records")

    def add(self, section: str, name: str, suffix: str, content: bytes) -> str:
        """Add a file, and return its path within the folder."""
        return self._add(f"{_slug(section)}/{_slug(name)}", suffix, content)

    def add_page(self, title: str) -> str:
        """The name of its file, which `publish` fills."""
        return self._add(_slug(title), "html", b"")

    def _add(self, stem: str, suffix: str, content: bytes) -> str:
        while self._is_taken(f"{stem}.{suffix}"):
            stem += "_"
        self._new[f"{stem}.{suffix}"] = content
        return f"{stem}.{suffix}"

    def publish(self, pages: dict[str, str], about: dict[str, Any]) -> None:
        new = {file: content for file, content in self._new.items() if file not in pages}
        new |= {file: page.encode() for file, page in reversed(pages.items())}
        staying = [file for file in self.earlier["files"] if file not in self._replaced]
        checksums = {file: self.earlier["sha256"].get(file) for file in staying}
        checksums |= {file: checksum(content) for file, content in new.items()}
        files = sorted(checksums.keys() - pages.keys())
        listing = {"format": FORMAT, "files": files, "sha256": checksums}
        manifest = json.dumps(about | listing, indent=1)

        edited = self._copies_of_edited(new)
        # The manifest goes before the files that it lists, and the page after those it links to.
        contents = edited | {MANIFEST: manifest.encode()} | new
        write_files({self.path / file: content for file, content in contents.items()})
        for file in self._replaced - new.keys():
            with contextlib.suppress(OSError):
                (self.path / file).unlink()

    def _copies_of_edited(self, new: dict[str, bytes]) -> dict[str, bytes]:
        """Of each file that is about to go, unless it is known to be as a report wrote it."""
        copies = {}
        for file in [*self._replaced, PAGE]:
            if not (self.path / file).is_file():
                continue
            content = read_bytes(self.path / file)
            if content != new.get(file) and checksum(content) != self.earlier["sha256"].get(file):
                stem, _, suffix = file.rpartition(".")
                names = (f"{stem}.kept-{number}.{suffix}" for number in itertools.count(1))
                copies[next(name for name in names if not self._is_taken(name))] = content
        return copies

    def _is_taken(self, file: str) -> bool:
        is_another = os.path.lexists(self.path / file) and file not in self._replaced
        return is_another or file in self._new or file == PAGE

    def _is_in_kept(self, attribute: str) -> bool:
        return any(attribute in html for html in self.kept.values())

    def _text(self, file: str) -> str:
        path = self.path / file
        return read_bytes(path).decode(errors="replace") if path.is_file() else ""


def read_manifest(folder: Path) -> dict[str, Any]:
    """Of the report in a folder. A folder that holds anything else is refused."""
    if not holds_files(folder):
        return {"files": [], "sha256": {}, "pages": {}}
    try:
        manifest = json.loads(read_bytes(folder / MANIFEST))
        if set(manifest) >= _MANIFEST_KEYS and "sortlens" in manifest["versions"]:
            pattern = r"[\w-]+/[\w-]+\.(csv|png|pdf)"
            files = [name for name in manifest["files"] if re.fullmatch(pattern, name)]
            titles = manifest.get("pages", {}).items()
            pages = {file: title for file, title in titles if re.fullmatch(r"[\w-]+\.html", file)}
            if manifest.get("format", 1) <= FORMAT:  # format 1 has no checksums, and one page
                return {"sha256": {}} | manifest | {"files": files, "pages": pages}
    except (ValueError, TypeError, AttributeError):
        pass
    raise InputError(
        f"{folder} holds files that are not a report that this release can read. "
        "Choose a new or empty folder."
    )


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name.casefold()).strip("-")[:80] or "result"
