"""Ties work in other threads to the line that asked for it: libraries read and upload in the background."""

import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxplace._observe import sites
from jaxplace._observe.observer import Observer
from jaxplace._observe.stalls import Waits
from jaxplace._patching import Undo, patch

_WAITS = "_jaxplace_waits"
# From Python 3.14. It is a thread pool too, but pickles its tasks.
_INTERPRETER_POOL = getattr(concurrent.futures, "InterpreterPoolExecutor", ())


def install(observer: Observer) -> list[Undo]:
    thread = observer.suspects.stalls.thread

    def wrap_submit(original: Callable[..., Any]) -> Callable[..., Any]:
        def submit(executor: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(executor, _INTERPRETER_POOL):
                return original(executor, fn, *args, **kwargs)
            origin = _origin()
            waits: Waits = {}

            def task(*args: Any, **kwargs: Any) -> Any:
                vars(threading.current_thread())[sites.ORIGIN], thread.task_waits = origin, waits
                return fn(*args, **kwargs)

            future = original(executor, task, *args, **kwargs)
            vars(future)[_WAITS] = waits
            return future

        return submit

    def wrap_result(original: Callable[..., Any]) -> Callable[..., Any]:
        def result(future: Any, *args: Any, **kwargs: Any) -> Any:
            value = original(future, *args, **kwargs)
            if waits := vars(future).pop(_WAITS, None):
                observer.joined(waits)
            return value

        return result

    return [
        patch(threading.Thread, "start", _wrap_start),
        patch(ThreadPoolExecutor, "submit", wrap_submit),
        patch(Future, "result", wrap_result),
    ]


def _origin() -> int:
    site = sites.here()
    if sites.table[site].is_users:
        return site
    return getattr(threading.current_thread(), sites.ORIGIN, sites.UNKNOWN)


def _wrap_start(original: Callable[..., None]) -> Callable[..., None]:
    def start(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
        vars(thread).setdefault(sites.ORIGIN, _origin())
        original(thread, *args, **kwargs)

    return start
