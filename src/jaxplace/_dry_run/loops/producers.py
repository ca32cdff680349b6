"""Ends a loader's thread that waits to put items on a queue which a shortened loop no longer empties."""

import queue
import threading
import weakref
from collections.abc import Callable

from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

_POLL_SECONDS = 0.2

_awaited: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_consumers: list[threading.Thread] = []  # The one that last cut a loop short.
_producers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # The other threads at that time.


def note_cut() -> None:
    _consumers[:] = [threading.current_thread()]
    _producers.update(set(threading.enumerate()) - {*_consumers, threading.main_thread()})


def install() -> None:
    patches.apply([Patch(queue.Queue, "put", _wrap_put), Patch(threading.Thread, "join", _wrap_join)])


def _wrap_join(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Thread.join` to note the threads that the consumer waits for after it has shortened a loop."""

    def join(self: threading.Thread, timeout: float | None = None) -> None:
        if timeout is None and threading.current_thread() in _consumers:
            _awaited.add(self)
        original(self, timeout)

    return join


def _wrap_put(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Queue.put` to end the thread if the queue is full and its consumer has ended or waits for it."""

    def put(
        self: "queue.Queue[object]", item: object, block: bool = True, timeout: float | None = None
    ) -> None:
        if not block or timeout is not None:
            return original(self, item, block, timeout)
        while True:
            try:
                return original(self, item, True, _POLL_SECONDS)
            except queue.Full:
                thread = threading.current_thread()
                if thread in _producers and (thread in _awaited or not _consumers[0].is_alive()):
                    raise SystemExit from None  # This ends a thread without a word.

    return put
