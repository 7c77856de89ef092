"""A report's folder. Only files that a report lists as its own are replaced or deleted."""

import json
import os
import re
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.files import cannot_write, holds_files, read_bytes, write_atomically

MANIFEST = "report.json"
PAGE = "index.html"
# What every release has written.
_MANIFEST_KEYS = {"model", "weights_sha256", "runs", "recipes", "seed", "versions", "files"}


class ReportFolder:
    """An earlier report stays whole until `publish`, and no page outlives its tables."""

    def __init__(self, path: Path, about: dict[str, Any]) -> None:
        self.path, self.about = path, about
        self.earlier = earlier_files(path)
        self.files: list[str] = []
        self._held: dict[str, bytes] = {}
        if not (path / PAGE).exists():  # a folder that cannot be written fails before the work
            self._write_manifest()

    def add(self, section: str, name: str, suffix: str, content: bytes) -> str:
        """Add a file, and return its path within the folder."""
        stem = f"{_slug(section)}/{_slug(name)}"
        while self._is_taken(f"{stem}.{suffix}"):
            stem += "_"
        file = f"{stem}.{suffix}"
        self.files.append(file)
        self._held[file] = content
        if not (self.path / PAGE).exists():
            self._write_held()
        return file

    def publish(self, page: str, is_complete: bool) -> None:
        self._delete(PAGE)
        self._write_held()
        if is_complete:  # an earlier report's leftovers would pass for this one's results
            for file in set(self.earlier) - set(self.files):
                self._delete(file)
            self.earlier = []
            self._write_manifest()
        write_atomically(self.path / PAGE, page)

    def _is_taken(self, file: str) -> bool:
        is_the_users = os.path.lexists(self.path / file) and file not in self.earlier
        return is_the_users or file in self.files

    def _write_held(self) -> None:
        self._write_manifest()  # first, so that a kill leaves no file of ours unlisted
        for file, content in self._held.items():
            write_atomically(self.path / file, content)
        self._held.clear()

    def _write_manifest(self) -> None:
        manifest = self.about | {"files": sorted({*self.files, *self.earlier})}
        write_atomically(self.path / MANIFEST, json.dumps(manifest, indent=1))

    def _delete(self, file: str) -> None:
        try:
            (self.path / file).unlink(missing_ok=True)
        except OSError as error:
            raise cannot_write(self.path / file, error) from error


def earlier_files(folder: Path) -> list[str]:
    """The tables and figures of the report in a folder. Anything but ours is refused."""
    if not holds_files(folder):
        return []
    try:
        manifest = json.loads(read_bytes(folder / MANIFEST))
        if set(manifest) >= _MANIFEST_KEYS and "sortlens" in manifest["versions"]:
            names = manifest["files"]
            return [name for name in names if re.fullmatch(r"[\w-]+/[\w-]+\.(csv|png|pdf)", name)]
    except (ValueError, TypeError):
        pass
    raise InputError(
        f"{folder} holds files that are not a report of sortlens's. Choose a new or empty folder."
    )


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name.casefold()).strip("-")[:80] or "result"
