"""Writes that leave either the old file or the whole new one, whenever they are interrupted."""

import contextlib
import os
import re
from pathlib import Path

import pandas as pd

from interp.errors import InputError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
_FORMULA = re.compile(r"[=+\-@\t\r]")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def write_atomically(path: PathLike, content: bytes | str) -> Path:
    path = Path(path).expanduser()
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from error
    return path


def cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write {path}: {error.strerror}. Free space or choose another folder."
    )


def write_csv(path: PathLike, table: pd.DataFrame) -> Path:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = with_index_as_columns(table)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].astype(object).map(_as_text)
    text = table.rename(columns=_as_text).to_csv(index=False, float_format="%.6g")
    return write_atomically(path, text)


def with_index_as_columns(table: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A copy that keeps an index of names as a column, and drops one that only numbers rows."""
    table = pd.DataFrame(table)
    numbering = table.index.names == [None] and pd.api.types.is_integer_dtype(table.index)
    return table.reset_index(drop=numbering)


def from_csv(text: str) -> str:
    """A name as it was before `write_csv`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
