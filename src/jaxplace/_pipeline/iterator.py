"""Runs one pass over a pipeline, keeps its position, and ends its threads and workers."""

import atexit
import contextlib
import copy
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self, TypeVar, cast

from jaxplace._pipeline.delivery import Delivery
from jaxplace._pipeline.loaders import Loader
from jaxplace._pipeline.prefetch import NoState, Prefetcher, state_of
from jaxplace._runtime.context import Context

T = TypeVar("T", covariant=True)

_alive: "weakref.WeakSet[PipelineIterator[object]]" = weakref.WeakSet()


class _Checkpointable(Protocol):
    """The class of an iterator that Orbax can save, as Grain's are."""

    async def save(self, iterator: object, directory: object, /) -> object: ...
    async def load(self, iterator: object, directory: object, /) -> object: ...


class PipelineIterator(Iterator[T]):
    """One pass over a pipeline.

    The prefetching thread holds no reference to it, so dropping it, as `break` does, closes it.
    """

    def __init__(self, loader: Loader, scope: Context, delivery: Delivery, depth: int) -> None:
        self._loader = loader
        self._scope = scope
        self._pid = os.getpid()
        self._settings = delivery, depth
        self._prefetcher: Prefetcher | None = None
        self._closed = False
        self.when_dropped: Callable[[PipelineIterator[T]], None] | None = None
        self._inner_type = cast(_Checkpointable, type(loader.iterator))
        self._state = scope.run(state_of, loader)
        _alive.add(self)

    @classmethod
    def over(cls, loader: Loader, scope: Context, delivery: Delivery, depth: int) -> "PipelineIterator[T]":
        """Open `loader` inside `scope`, and return a pass over it that prefetches `depth` batches."""
        scope.run(loader.open)
        if not loader.state_is_grains:
            return PipelineIterator(loader, scope, delivery, depth)
        # Grain's checkpoint handler takes the state of its own iterators for a dict, and any other for bytes.
        sys.modules["grain"].DatasetIterator.register(_DatasetIterator)
        return _DatasetIterator(loader, scope, delivery, depth)

    def __next__(self) -> T:
        self.start_prefetch()
        if self._prefetcher is None:
            raise StopIteration
        batch, state, error, _ = self._prefetcher.take()
        if error is not None:
            self.close()
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame.
        self._state = state
        return cast(T, batch)

    def start_prefetch(self) -> None:
        """Start fetching now, and not at the first `next`."""
        if self._prefetcher is None and not self._closed:
            self._prefetcher = Prefetcher(self._loader, self._scope, *self._settings)

    def get_state(self) -> Any:
        """Return the source's own state as of the last batch that was taken, whatever has been prefetched."""
        if isinstance(self._state, NoState):
            raise self._state.error
        return copy.deepcopy(self._state)

    def set_state(self, state: object) -> None:
        """Go back, or forward, to `state`. It may come from the bare source."""
        before = self.get_state()
        if self._prefetcher is not None:
            self._prefetcher.stop(close=False)
            self._prefetcher = None
        try:
            self._scope.run(self._loader.set_state, copy.deepcopy(state))
        except Exception:
            # The loader had run ahead, and those batches must not be lost.
            with contextlib.suppress(Exception):
                self._scope.run(self._loader.set_state, before)
            raise
        self._state = copy.deepcopy(state)
        self._closed = False

    async def save(self, directory: object) -> object:
        """Save the state for Orbax, with the source's own method. Grain's uses only `get_state`."""
        return await self._inner_type.save(self, directory)

    async def load(self, directory: object) -> object:
        """Load what `save` wrote."""
        return await self._inner_type.load(self, directory)

    def close(self) -> None:
        """End this pass's threads and workers. Its state can still be read."""
        prefetcher = self._prefetcher
        self._prefetcher = None
        self._closed = True
        if os.getpid() != self._pid:
            return  # A forked worker's copy, whose threads and workers are the parent's.
        if prefetcher is not None:
            prefetcher.stop(close=True)
        elif self._loader.iterator is not None:
            self._scope.run(self._loader.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._closed or sys.is_finalizing():
            return
        if self.when_dropped is None or os.getpid() != self._pid:
            self.close()
            return
        if self._prefetcher is not None:
            self._prefetcher.pause()
        paused = copy.copy(self)  # Python finalises an object only once.
        paused.when_dropped = None
        _alive.add(paused)
        self.when_dropped(paused)


class _DatasetIterator(PipelineIterator[T]):
    """A pass that is registered as one of Grain's own iterators."""


@atexit.register
def _close_all() -> None:
    """Close every pass at exit. A daemon thread that is still inside JAX then would abort the process."""
    for iterator in list(_alive):
        if not iterator._closed:
            iterator.close()
