"""Checks many files, on every core."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from jaxplace._lint.check import Job, check
from jaxplace._lint.outcomes import Outcome
from jaxplace._runtime.cores import usable_cores

_FILES_PER_WORKER = 48  # Fewer do not pay for starting it.


def check_all(jobs: list[Job]) -> list[Outcome]:
    """Check the files, in worker processes if there are enough of them, and return outcomes in order."""
    workers = min(usable_cores(), len(jobs) // _FILES_PER_WORKER, 32)
    if workers < 2:
        return list(map(_check, jobs))
    # Otherwise a worker starts with the current folder on its path, and imports the user's `signal.py`.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    except (OSError, NotImplementedError):  # Some sandboxes have no semaphores.
        return list(map(_check, jobs))
    with pool:
        return list(pool.map(_check, jobs, chunksize=8))


def _check(job: Job) -> Outcome:
    # A syntax tree is many small objects that all die together: collecting while it grows only wastes time.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return check(job)
    finally:
        if was_enabled:
            gc.enable()
