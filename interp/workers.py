"""Worker processes, for reports and sweeps. They end when this process does."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress

import joblib
import psutil
from joblib.externals.loky import process_executor

_PARENT_CHECK_SECONDS = 0.5


@contextmanager
def worker_pool(size: int, *, run_the_script: bool = False) -> Iterator[Executor]:
    """Workers that share the cores. Leaving the block stops what they are doing.

    With `run_the_script`, each imports the user's script, and so knows the tasks that it registers.
    """
    context = None
    if run_the_script:
        # macOS has a fork server too, but its system libraries do not survive a fork.
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        # So torch is imported once for all. The server could take a user's training.py for ours.
        context.set_forkserver_preload(["interp.runs.storage"])
    threads = max(1, joblib.cpu_count() // size)
    pool = process_executor.ProcessPoolExecutor(
        size,
        context=context,
        initializer=_start,
        initargs=(os.getpid(),),
        env=dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads)),
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _start(parent_id: int) -> None:
    # Freed memory is kept for reuse. loky would take that for a leak, warn, and start a new worker.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    threading.Thread(target=_end_with, args=[parent_id], daemon=True).start()


def _end_with(parent_id: int) -> None:
    """A process that is killed cannot stop its workers, so each of them watches it."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)
