"""Files and folders. An interrupted write leaves either the old file or the whole new one."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock
import pandas as pd

from interp.errors import InputError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
LOCK = ".lock"
_FORMULA = re.compile(r"[=+\-@\t\r]")


def as_path(path: PathLike) -> Path:
    """With ~ expanded. `Path.expanduser` would raise on a name that is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def write_atomically(path: PathLike, content: bytes | str) -> Path:
    path = as_path(path)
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


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(folder, error) from error


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it when a process dies."""
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    make_folder(folder)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing {folder}. Wait, or choose another folder."
        ) from None
    except OSError as error:
        raise cannot_write(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def is_leftover(path: Path) -> bool:
    """What a lock or an interrupted write leaves."""
    return path.name == LOCK or path.suffix == PARTIAL_SUFFIX


def holds_files(folder: Path) -> bool:
    try:
        return not all(map(is_leftover, folder.glob("*")))
    except OSError as error:
        raise cannot_write(folder, error) from error


def cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write {path}: {error.strerror}. Free space or choose another folder."
    )


def write_csv(path: PathLike, table: pd.DataFrame) -> Path:
    return write_atomically(path, csv_bytes(table))


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = with_index_as_columns(table)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].astype(object).map(_as_text)
    text = table.rename(columns=_as_text).to_csv(index=False, float_format="%.6g")
    return text.encode()


def with_index_as_columns(table: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A copy that keeps an index of names as a column, and drops one that only numbers rows."""
    table = pd.DataFrame(table)
    numbering = table.index.names == [None] and pd.api.types.is_integer_dtype(table.index)
    names = [f"{name}_index" if name in table.columns else name for name in table.index.names]
    return table.rename_axis(names).reset_index(drop=numbering)


def from_csv(text: str) -> str:
    """A name as it was before `write_csv`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
