"""Run experiments in order, here or in worker processes that end when this one does."""

import os
import sys
import threading
import time
from collections.abc import Generator
from contextlib import suppress

import joblib
import psutil
from joblib.externals.loky import process_executor

from interp.lab.experiment import Experiment
from interp.lab.parts import Part, make_parts

_PARENT_CHECK_SECONDS = 0.5


def run_in_order(
    experiments: list[Experiment], inputs: tuple, processes: int
) -> Generator[list[Part], None, None]:
    """The parts of each experiment's section. Nothing starts until the first is asked for."""
    if processes == 1:
        yield from (_run(experiment, inputs) for experiment in experiments)
        return
    pool = joblib.Parallel(
        processes,
        backend="loky",
        return_as="generator",
        batch_size=1,
        pre_dispatch="all",
        max_nbytes=None,
        initializer=_start_worker,
        initargs=(os.getpid(),),
    )
    yield from pool(joblib.delayed(_run)(experiment, inputs) for experiment in experiments)


def _run(experiment: Experiment, inputs: tuple) -> list[Part]:
    return make_parts(experiment.name, experiment.run(*inputs))


def _start_worker(parent_id: int) -> None:
    # Freed memory is kept for reuse. loky would take that for a leak, warn, and start a new worker.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    _end_with(parent_id)


def _end_with(parent_id: int) -> None:
    """A process that is killed cannot stop its workers, so each of them watches it."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_CHECK_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
