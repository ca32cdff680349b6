"""Fetches and transfers batches ahead of the consumer, in one thread."""

import queue
import threading
from typing import Any, NamedTuple

from jaxplace._pipeline import agreement
from jaxplace._pipeline.delivery import Delivery
from jaxplace._pipeline.loaders import Loader
from jaxplace._place.scope import Snapshot

_STUCK_AFTER = 5.0  # Seconds. A source that is blocked in next() must not block close() for good.


class Item(NamedTuple):
    batch: Any = None
    state: Any = None  # Just after this batch.
    error: BaseException | None = None


class NoState(NamedTuple):
    error: Exception


def state_of(loader: Loader) -> Any:
    """The loader's state, or else the error to raise if the user asks for it."""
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

    def __init__(self, loader: Loader, scope: Snapshot, delivery: Delivery, depth: int, line: Any) -> None:
        self._loader, self._scope, self._delivery = loader, scope, delivery
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._agreement = delivery.processes and agreement.Agreement(delivery.processes, self._stop)
        self._items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._running, self._must_close = depth > 0, False
        if depth:
            for _ in range(depth):
                self._room.put(None)
            self._thread = threading.Thread(target=self._run, name="jaxplace-pipeline", daemon=True)
            vars(self._thread)["started_at"] = line  # What a watch charges the transfers to.
            self._thread.start()

    def take(self) -> Item:
        if self._thread is None:
            return self._scope.run(self._produce)  # type: ignore[no-any-return]
        item = self._items.get()
        self._room.put(None)
        return item

    def _produce(self) -> Item:
        try:
            try:
                leaves = self._delivery.prepare(self._loader.fetch())
            except Exception as error:
                if self._agreement:
                    ended = isinstance(error, StopIteration)
                    self._agreement.require(agreement.ENDED if ended else agreement.FAILED)
                raise
            if self._agreement:
                self._agreement.require(agreement.describe(leaves))
            return Item(self._delivery.deliver(leaves), state_of(self._loader))
        except BaseException as error:
            return Item(error=error)

    def _run(self) -> None:
        with self._scope.entered():
            while self._room.get() is None and not self._stop.is_set():
                item = self._produce()
                self._items.put(item)
                if item.error is not None:
                    break
                del item  # The consumer alone decides how long a batch lives.
            with self._lock:
                self._running = False
            if self._must_close:
                self._loader.close()

    def stop(self, *, close: bool) -> None:
        self._stop.set()
        self._room.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_STUCK_AFTER if close else None)
        while not self._items.empty():
            self._items.get_nowait()
        self._items.put(Item(error=StopIteration()))
        with self._lock:
            self._must_close = close and self._running  # Then the thread does it, once it gets free.
        if close and not self._must_close:
            self._scope.run(self._loader.close)
