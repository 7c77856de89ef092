"""The one way to write files. An interrupted write leaves the old file or the whole new one."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import pandas as pd

from interp.errors import InputError

PathLike = str | os.PathLike[str]
LOCK = ".lock"
_PARTIAL = ".partial"
# File browsers leave these in any folder that they show.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".directory")
# Apostrophes count too, so that `from_csv` can tell the one that was added.
_FORMULA = re.compile(r"'*([=+\-@]|[\t\r]\s*\S)")


def as_path(path: PathLike) -> Path:
    """With ~ expanded. `Path.expanduser` would raise on a name that is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def write_file(path: PathLike, content: bytes | str) -> Path:
    path = as_path(path)
    write_files({path: content})
    return path


def write_files(contents: Mapping[Path, bytes | str]) -> None:
    """Write them all beside their places, and only then rename them, in order.

    As with `open`, a link is followed and a file keeps its mode.
    """
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            target = Path(os.path.realpath(path))
            draft = target.with_name(f".{secrets.token_hex(8)}{_PARTIAL}")
            drafts[draft] = target
            _write_draft(draft, target, content.encode() if isinstance(content, str) else content)
        for draft, path in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()


def _write_draft(draft: Path, target: Path, content: bytes) -> None:
    # A rename would go through where `open` would not, or put a file in a device's place.
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, "It is read-only, or not a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("xb") as file:
        if target.exists():
            shutil.copymode(target, draft)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def make_folder(folder: Path) -> None:
    try:
        Path(os.path.realpath(folder)).mkdir(parents=True, exist_ok=True)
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
    """What a lock, an interrupted write or a file browser leaves."""
    return path.name in (LOCK, *_LITTER) or path.name.startswith("._") or path.suffix == _PARTIAL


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
    return write_file(path, csv_bytes(table))


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = with_index_as_columns(table)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].astype(object).map(_as_text)
    # Text is quoted if it holds a character of the line end, so RFC 4180's covers both.
    return table.rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n").encode()


def with_index_as_columns(table: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A copy that keeps an index of names as a column, and drops one that only numbers rows."""
    table = pd.DataFrame(table)
    numbering = table.index.names == [None] and pd.api.types.is_integer_dtype(table.index)
    names = [f"{name}_index" if name in table.columns else name for name in table.index.names]
    return table.rename_axis(names).reset_index(drop=numbering)


def from_csv(text: str) -> str:
    """A name as it was before `write_csv`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
