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
    atexit.register(_Reporter(collect))
    if multiprocessing.parent_process() is not None:
        # A child that was forked leaves through os._exit, with no atexit handlers.
        multiprocessing.util.Finalize(None, _report_in_child, (collect,), exitpriority=-sys.maxsize)


class _Reporter:
    def __init__(self, collect: Collect) -> None:
        self._collect = collect

    def __call__(self) -> None:
        if _print(self._collect):
            _fail_last()

    # Python releases its handlers after running them all, which catches the checks that the last ones made.
    __del__ = __call__


def _print(collect: Collect) -> bool:
    failures = collect()
    for failure in failures:
        print(f"jaxplace.CheckError: {failure}", file=sys.stderr)
    if failures:
        print("This was found at exit. Call jaxplace.flush() to have it raised.", file=sys.stderr, flush=True)
    return bool(failures)


def _report_in_child(collect: Collect) -> None:
    if multiprocessing.get_start_method(allow_none=True) != "spawn" and _print(collect):
        raise SystemExit(1)


def _fail_last() -> None:
    """Exit with status 1, once Python has run its other handlers and closed its files.

    Python gives a handler no way to set the status, so this registers `_exit(1)` with the C library.
    """
    if os.name != "posix":
        sys.stdout.flush()
        os._exit(1)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
    libc["__cxa_atexit"](libc.fflush, None, None)  # Handlers run in reverse, so this one comes first.
