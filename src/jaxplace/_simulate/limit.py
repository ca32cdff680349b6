"""Makes the stand-in fail where an accelerator of its size would."""

import collections
import functools
from collections.abc import Sequence

from jaxplace._devices.labels import device_label
from jaxplace._jax import backends
from jaxplace._ledger import bookkeeper, footprint
from jaxplace._ledger.request_log import RequestLog
from jaxplace._model.labels import on_accelerator
from jaxplace._model.memory import Tuning
from jaxplace._runtime import stack
from jaxplace._sizes import format_size
from jaxplace._types import Device


class _Limit:
    """The memory limit of each of the stand-in's devices, and the peak that each has reached."""

    def __init__(self) -> None:
        self.books = bookkeeper.shared.acquire()  # It is never released.
        self.capacity = 0
        self.enforced = True
        self.peaks: dict[str, int] = collections.defaultdict(int)
        self._was_exceeded = False

    def admit(self, memories: Sequence[str], nbytes: int) -> None:
        """Refuse an allocation of `nbytes` in each of these memories if one has no room for it."""
        level = self.books.ledger.level
        for memory in memories:
            if level[memory] + nbytes > self.capacity and on_accelerator(memory):
                self._refuse(memory, nbytes)
            self.peaks[memory] = max(self.peaks[memory], level[memory] + nbytes)

    def _refuse(self, memory: str, nbytes: int) -> None:
        """Raise the error that a full device would, or in a dry run record the first excess."""
        if self.enforced:
            message = (
                f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {nbytes} bytes "
                f"({format_size(nbytes)}). {bookkeeper.SIMULATED} {memory} holds "
                f"{format_size(self.books.ledger.level[memory])} of {format_size(self.capacity)}."
            )
            raise bookkeeper.NoRoom(message, memory, nbytes)
        if not self._was_exceeded:  # A dry run says where it would have failed, and goes on to the true peak.
            self._was_exceeded = True
            self.books.refuse(memory, nbytes)


_limit = functools.cache(_Limit)


def impose(capacity: int | None, enforced: bool = True) -> None:
    """Limit each device to `capacity` bytes, or to none. Unless `enforced`, an excess is only recorded."""
    if capacity is not None:
        limit = _limit()
        limit.capacity = capacity
        limit.enforced = enforced
        limit.books.ledger.admit = limit.admit
    elif bookkeeper.shared.value is not None:
        bookkeeper.shared.value.ledger.admit = None


def log_requests() -> None:
    """Write down the requests for memory from now on, for a dry run's trace."""
    books = _limit().books
    books.log = books.ledger.log = RequestLog(books.ledger)


def log_tuning(tuning: Tuning, devices: Sequence[Device]) -> None:
    """Write down that a real compile would time a kernel now, on these devices of this process."""
    books = _limit().books
    with books.lock:
        if books.log is not None:
            books.ledger.sweep()
            books.log.tuning(tuning, stack.here(), footprint.locate(tuple(devices), False))


def memory_stats(device: Device) -> dict[str, int]:
    """Return what `Device.memory_stats` does on real hardware, as far as the ledger knows the values."""
    limit = _limit()
    memory = device_label(device)
    with limit.books.lock:
        limit.books.ledger.sweep()
        in_use = limit.books.ledger.level[memory]
    pool = backends.choice.pool
    bytes_limit = pool.budget if pool else limit.capacity
    return {
        "bytes_in_use": in_use,
        "peak_bytes_in_use": max(in_use, limit.peaks[memory]),
        "bytes_limit": bytes_limit,
        "largest_free_block_bytes": max(0, limit.capacity - in_use),
    }
