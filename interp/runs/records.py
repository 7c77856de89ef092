"""A run's record, run.json, and the files that it holds checksums of. See docs/formats.md."""

import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from interp.digests import checksum
from interp.errors import InputError
from interp.files import read_bytes
from interp.runs.folders import RECORD, WEIGHTS
from interp.runs.old_formats import predates_checksums, upgraded, with_added_fields

FORMAT = 4
_SEAL = "record_sha256"

Record = dict[str, Any]


def read_record(folder: Path) -> Record:
    """A run's record, checked and in today's format, whichever release wrote it."""
    stored = _read_stored(folder)
    try:
        if stored["format"] < FORMAT:
            return upgraded(stored, folder, _read_stored)
        return with_added_fields(stored)
    except (KeyError, TypeError, InputError) as error:
        raise _damaged(folder / RECORD, error) from None


def _read_stored(folder: Path) -> Record:
    path = folder / RECORD
    try:
        record = json.loads(read_bytes(path))
        version = record["format"]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise _damaged(path, error) from None
    if version not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {version!r}, and this release reads 1 to {FORMAT}. "
            "Upgrade sortlens."
        )
    if not predates_checksums(record) and record.get(_SEAL) != _record_checksum(record):
        raise InputError(
            f"{path} was edited or damaged: its checksum differs. "
            "Undo the edit, or copy the folder again."
        )
    return record


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({error!r}). Copy the folder again.")


def record_text(record: Record) -> str:
    """A record as it is stored: in today's format, with its checksum."""
    record = json.loads(json.dumps(record | {"format": FORMAT}, allow_nan=False))
    return json.dumps(record | {_SEAL: _record_checksum(record)}, indent=1) + "\n"


def _record_checksum(record: Record) -> str:
    """Of the values, so that other spacing or line ends do no harm."""
    values = {key: value for key, value in record.items() if key != _SEAL}
    return checksum(json.dumps(values, sort_keys=True).encode())


def read_weights(folder: Path, record: Record) -> bytes:
    if record["weights_sha256"] is None:
        remedy = f'sortlens train --resume --out "{folder}"'
        if record["made_under"]:
            remedy = "training.train(..., model=model, resume=True), under the same hooks"
        raise InputError(f"The run in {folder} has not finished. Continue it with: {remedy}")
    if not (folder / WEIGHTS).exists():
        raise InputError(
            f"{folder} has a run's results but no {WEIGHTS}. Train it into another folder."
        )
    content = read_bytes(folder / WEIGHTS)
    if checksum(content) != record["weights_sha256"]:
        raise InputError(
            f"{folder / WEIGHTS} is not the file that {RECORD} describes: it is cut short, "
            "damaged or from another run. Copy the folder again."
        )
    return content


def read_table(folder: Path, name: str, record: Record) -> bytes:
    """The content of a finished run's CSV file, checked as far as its record allows."""
    content, expected = read_bytes(folder / name), record["tables_sha256"].get(name)
    if not content.endswith(b"\n"):
        raise InputError(f"{folder / name} is cut short. Copy the folder again.")
    if expected not in (None, table_checksum(content)):
        raise InputError(
            f"{folder / name} is not the table that {RECORD} describes: it is cut short, edited "
            "or from another run. Copy the folder again, and edit only a copy of the table."
        )
    return content


def table_checksum(content: bytes) -> str:
    """Git and Windows change line ends, so they do not count."""
    return checksum(content.replace(b"\r\n", b"\n"))


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("sortlens", "torch", "transformer-lens", "numpy", "scikit-learn"):
        installed = (package.version for package in metadata.distributions(name=name))
        versions[name] = next(installed, "unknown")
    return versions
