"""Runs on a Dask cluster that shares no disk with us.

A run travels to a worker as files, trains for a while, and comes back. So a lost worker costs
only that stretch, and the run folder here can always be resumed.
"""

import json
import random
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.files import claim, is_leftover, read_bytes, write_file
from interp.runs.folders import CHECKPOINT, RECORD
from interp.runs.records import record_text
from training.api import train
from training.config import Config
from training.loop import Paused

STRETCH_SECONDS = 60.0
# Each holds an open lock file and a checkpoint in memory while it waits for a worker.
RUNS_AT_ONCE = 128
_WORKER_CHECK_SECONDS = 2.0

Files = dict[str, bytes]


@contextmanager
def connect(scheduler: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask. Install sortlens with [cluster].") from None
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())  # Dask draws from the global generator
        try:
            client = stack.enter_context(Client(scheduler, timeout=10, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {scheduler!r} ({error}). Check the address."
            ) from None
        yield client


@contextmanager
def announcing_waits(client: Any, scheduler: str) -> Iterator[None]:
    """Say when the scheduler has no workers, at the start or later. It would look like a hang."""
    stop = threading.Event()

    def watch() -> None:
        had_workers = True
        with suppress(Exception):  # the runs themselves report a scheduler that is gone
            while not stop.is_set():
                has_workers = bool(client.nthreads())
                if had_workers and not has_workers:
                    print(
                        f"The scheduler has no workers, so the sweep is waiting for them. "
                        f"Start one with: dask worker {scheduler} --nthreads 1",
                        file=sys.stderr,
                    )
                had_workers = has_workers
                stop.wait(_WORKER_CHECK_SECONDS)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join(_WORKER_CHECK_SECONDS)


def train_on(client: Any, options: dict[str, Any], config: Config, folder: Path) -> None:
    with claim(folder):
        error: Exception | None = Paused()
        while isinstance(error, Paused):
            task = client.submit(
                _stretch, options, config, _pack(folder), STRETCH_SECONDS, pure=False
            )
            files, error = task.result()
            _unpack(files, folder)
        if error:
            raise error
        (folder / CHECKPOINT).unlink(missing_ok=True)


def _stretch(
    options: dict[str, Any], config: Config, files: Files, seconds: float
) -> tuple[Files, Exception | None]:
    """On a worker. A run that fails still sends back what it has."""
    with tempfile.TemporaryDirectory() as name:
        _unpack(files, Path(name))
        try:
            train(config, out=name, resume=True, pause_after=seconds, **options)
        except InputError as error:
            return _pack(Path(name)), InputError(str(error).replace(name, config.run_name))
        except Exception as error:  # Paused too
            return _pack(Path(name)), error
        return _pack(Path(name)), None


def _pack(folder: Path) -> Files:
    kept = (path for path in folder.rglob("*") if path.is_file() and not is_leftover(path))
    return {path.relative_to(folder).as_posix(): read_bytes(path) for path in kept}


def _unpack(files: Files, folder: Path) -> None:
    """An unfinished record marks the folder as a run's first, and a finished one goes last."""
    if RECORD in files and not (folder / RECORD).exists():
        record = json.loads(files[RECORD])
        for key in ("step", "seconds", "tables_sha256", "metrics"):
            record.pop(key, None)
        write_file(folder / RECORD, record_text(record | {"weights_sha256": None}))
    for name in sorted(files, key=lambda name: name == RECORD):
        write_file(folder / name, files[name])
