"""Fetches and transfers batches ahead of the consumer, in one thread."""

import contextlib
import queue
import threading
from collections.abc import Sequence
from typing import NamedTuple

from jaxplace._devices.processes import others_are_absent
from jaxplace._pipeline import agreement
from jaxplace._pipeline.delivery import Delivery
from jaxplace._pipeline.loaders import Loader
from jaxplace._pipeline.staging import Upload
from jaxplace._runtime.context import Context, current

_STUCK_AFTER = 5.0  # Seconds. A source that is blocked in next() must not block close() for good.


class Item(NamedTuple):
    """A batch, or the error that ended the pass. That is `StopIteration` at the end of the data."""

    batch: object = None
    state: object = None  # Just after this batch.
    error: BaseException | None = None
    uploads: Sequence[Upload] = ()


class NoState(NamedTuple):
    """Takes the place of a state that could not be had."""

    error: Exception


def state_of(loader: Loader) -> object:
    """Return the loader's state, or else the error to raise if the user asks for it."""
    if not loader.has_state():
        kind = type(loader.source).__name__
        return NoState(
            TypeError(f"A {kind} has no state to save or restore. Grain's datasets and loader do.")
        )
    try:
        return loader.get_state()
    except Exception as error:
        return NoState(error)


class Prefetcher:
    """Reads a loader from where it stands until it is stopped. With a depth of 0 it reads on demand."""

    def __init__(self, loader: Loader, scope: Context, delivery: Delivery, depth: int) -> None:
        self._loader = loader
        self._scope = scope
        self._delivery = delivery
        self._depth = depth
        self._stop = threading.Event()
        self._lock = threading.Lock()
        processes = [] if others_are_absent() else delivery.processes
        self._agreement = agreement.Agreement(processes, self._stop) if processes else None
        self._items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # A token for each batch to fetch.
        self._thread: threading.Thread | None = None
        self._running = self._paused = self._finished = self._must_close = False
        self._budgets = current.get().budgets
        self._start()

    def _start(self) -> None:
        """Start the thread, with room for as many batches as are not fetched already."""
        if self._thread is not None:
            self._thread.join()
        self._paused = False
        if self._depth and not self._finished:
            self._room = queue.SimpleQueue()
            self._running = True
            for _ in range(self._depth - self._items.qsize()):
                self._room.put(None)
            self._thread = threading.Thread(target=self._run, name="jaxplace-pipeline", daemon=True)
            self._thread.start()

    def take(self) -> Item:
        """Return the next item, waiting for it if need be."""
        self._budgets = current.get().budgets  # Whoever consumes the batches pays for them.
        if not self._depth:
            with self._scope.entered():
                item = self._produce()
        else:
            if self._paused:
                self._start()
            item = self._items.get()
            self._room.put(None)
        self._delivery.blocks.finish(item.uploads)
        return item

    def _produce(self) -> Item:
        """Fetch and deliver one batch. An error is returned, for the consumer to raise."""
        current.set(current.get()._replace(budgets=self._budgets))
        try:
            try:
                leaves = self._delivery.prepare(self._loader.fetch())
            except Exception as error:
                if self._agreement:
                    outcome = agreement.ENDED if isinstance(error, StopIteration) else agreement.FAILED
                    self._agreement.require(outcome)
                raise
            if self._agreement:
                self._agreement.require(self._delivery.describe(leaves))
            batch, uploads = self._delivery.deliver(leaves)
            return Item(batch, state_of(self._loader), uploads=uploads)
        except BaseException as error:
            self._finished = True
            return Item(error=error)

    def _run(self) -> None:
        with self._scope.entered():
            while not self._finished and self._room.get() is None and not self._paused:
                self._items.put(self._produce())
            with self._lock:
                self._running = False
            if self._must_close:
                self._loader.close()

    def pause(self, timeout: float | None = _STUCK_AFTER) -> None:
        """End the thread and keep what it has fetched. The next `take` carries on."""
        self._paused = True
        self._room.put(None)
        waits_for_others = self._agreement and not self._stop.is_set()
        if self._thread and self._thread is not threading.current_thread() and not waits_for_others:
            self._thread.join(timeout)

    def stop(self, *, close: bool) -> None:
        """End the thread and drop what it has fetched. With `close`, close the loader too."""
        self._stop.set()
        timeout = _STUCK_AFTER if close else None
        self.pause(timeout)
        if self._agreement:
            self._agreement.leave()
        with contextlib.suppress(queue.Empty):
            while True:
                self._items.get_nowait()
        self._items.put(Item(error=StopIteration()))  # For a consumer that waits in another thread.
        with self._lock:
            self._must_close = close and self._running  # Then the thread does it, once it gets free.
        if close and not self._must_close:
            self._scope.run(self._loader.close)
