"""Prints the failures that nobody collected, and makes the exit status non-zero."""

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

Collect = Callable[[], list[str]]


def report(collect: Collect) -> None:
    """Arrange for `collect()` to be printed when this process ends."""
    reporter = _Reporter(collect)
    atexit.register(reporter)
    in_child = multiprocessing.parent_process() is not None
    if in_child and multiprocessing.get_start_method(allow_none=True) in ("fork", "forkserver"):
        multiprocessing.util.Finalize(None, reporter.end_forked_child, exitpriority=-sys.maxsize)


class _Reporter:
    """Prints the failures when it is called, and again when it is released, if there are new ones."""

    def __init__(self, collect: Collect) -> None:
        self._collect = collect
        self._failed = False

    def __call__(self) -> None:
        failures = self._collect()
        if not failures:
            return
        for failure in failures:
            print(f"jaxplace.CheckError: {failure}", file=sys.stderr)
        print("This was found at exit. Call jaxplace.flush() to have it raised.", file=sys.stderr)
        self._failed = True
        _fail_last()

    # Python releases its handlers after running them all, which catches the checks that the last ones made.
    __del__ = __call__

    def end_forked_child(self) -> None:
        """Report in a forked child, which ends with `os._exit` and so skips the C library's handlers."""
        self()
        if self._failed:
            _fail_now()


def _fail_now() -> None:
    """Exit at once with status 1."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def _fail_last() -> None:
    """Exit with status 1, once Python has run its other handlers and closed its files.

    Python gives a handler no way to set the status, so this registers `_exit(1)` with the C library.
    """
    if os.name != "posix":
        _fail_now()
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
    libc["__cxa_atexit"](libc.fflush, None, None)  # Handlers run in reverse, so this one comes first.
