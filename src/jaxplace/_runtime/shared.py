"""Keeps one object for the whole process, for as long as anyone is using it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Generic, TypeVar

from jaxplace._runtime import forks

T = TypeVar("T")


class Shared(Generic[T]):
    """Enters `make()` for its first user, and exits it when the last has gone."""

    def __init__(self, make: Callable[[], AbstractContextManager[T]]) -> None:
        self.value: T | None = None
        self._make = make
        self._users = 0
        self._open = ExitStack()
        self._renew_lock()
        forks.in_child(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def acquire(self) -> T:
        with self._lock:
            if self.value is None:
                self.value = self._open.enter_context(self._make())
            self._users += 1
            return self.value

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.value = None
                self._open.close()

    @contextlib.contextmanager
    def used(self) -> Iterator[T]:
        value = self.acquire()
        try:
            yield value
        finally:
            self.release()
