"""Run experiments in order, here or in worker processes that end when this one does."""

import os
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import joblib
import psutil

from interp.lab.experiment import Experiment

_PARENT_CHECK_SECONDS = 0.5


def run_in_order(
    experiments: list[Experiment], inputs: tuple, processes: int
) -> Generator[dict[str, Any], None, None]:
    """Each experiment's results. Nothing starts until the first is asked for."""
    if processes == 1:
        yield from (experiment.run(*inputs) for experiment in experiments)
        return
    pool = joblib.Parallel(
        processes,
        backend="loky",
        return_as="generator",
        batch_size=1,
        max_nbytes=None,
        initializer=_end_with,
        initargs=(os.getpid(),),
    )
    yield from pool(joblib.delayed(experiment.run)(*inputs) for experiment in experiments)


def _end_with(parent_id: int) -> None:
    """A process that is killed cannot stop its workers, so each of them watches it."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_CHECK_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
