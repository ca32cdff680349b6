"""Holds each thread's records until their results arrive, and raises the first failure."""

import collections
import contextlib
import functools
import threading

import jax

from jaxplace._checks import at_exit, sending, switch
from jaxplace._checks.message import describe
from jaxplace._checks.record import Record
from jaxplace._checks.sending import Pending
from jaxplace._errors import CheckError
from jaxplace._jax import backends, internals
from jaxplace._jax.hooks.reads import read_ready
from jaxplace._runtime import forks
from jaxplace._types import HostArray

_MOST_PENDING = 1024
# A record that spans processes is ready at a different moment in each, and one that raised sooner than
# the rest would leave them in a collective. So all read it this many such calls later, ready or not.
# JAX lets about as many calls run ahead of the device, so by then it has usually arrived.
_SHARED_DELAY = 32
_MOST_FROM_ENDED_THREADS = 16


_Entry = Pending | str  # A string is the text of a known failure.


def _arrived(entry: _Entry) -> bool:
    """Return whether an entry's outcome can be read without waiting."""
    if isinstance(entry, str):
        return True
    return entry.summary is not None and entry.summary.is_ready()  # type: ignore[attr-defined]


def _read(words: jax.Array) -> HostArray:
    if internals.config.jax_transfer_guard_device_to_host is None:
        return read_ready(words)
    with jax.transfer_guard_device_to_host("allow"):  # A guard is for the user's own reads.
        return read_ready(words)


def _failure(entry: _Entry) -> str | None:
    """Return the text of an entry's failure, or None if its checks passed. This may wait."""
    if isinstance(entry, str):
        return entry
    record = entry.record
    if entry.summary is not None and entry.summary is not record.words:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The error may be another record's.
            if not _read(entry.summary).item(0):
                return None
    try:
        words = _read(record.words)
    except jax.errors.JaxRuntimeError as error:
        site = record.layouts[0].site if record.layouts else "a check"
        return f"{site}: could not be checked, because its computation failed: {error}"
    code = words.item(0)
    if not code:
        return None
    return describe(record.layouts[code - 1].read(words), entry.function, entry.call)


@functools.cache
def _is_only_process() -> bool:
    return jax.process_count() == 1 and not jax.distributed.is_initialized()


@functools.cache
def _has_own_memory() -> bool:
    """Return whether an open accelerator is a real one, whose arrays must be copied to be read."""
    return not all(map(backends.has_host_memory, backends.open_accelerators()))


def _spans_processes(args: object) -> bool:
    return any(isinstance(x, jax.Array) and not x.is_fully_addressable for x in jax.tree.leaves(args))


class Inbox:
    """One thread's checks whose outcome nobody has seen yet, oldest first."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self._lock = threading.RLock()
        self._local: collections.deque[_Entry] = collections.deque()  # Records that only this process has.
        self._shared: collections.deque[_Entry] = collections.deque()  # Records that span processes.
        self._shared_failure: str | None = None
        self._outbox = sending.Outbox()

    def before_call(self, args: object) -> None:
        """Raise the first failure that is known, before a call can donate its arguments."""
        if self._shared_failure is not None and _spans_processes(args):
            self._raise_shared()
        pending = self._local
        with self._lock:
            must_wait = len(pending) >= _MOST_PENDING and self.drop_passed() >= _MOST_PENDING // 2
            while pending and (must_wait or _arrived(pending[0])):
                failure = _failure(pending[0])
                must_wait = False
                pending.popleft()
                if failure is not None:
                    pending.clear()  # What followed a failure is likely to be its consequence.
                    self._outbox.clear()
                    raise CheckError(failure)

    def receive(self, record: Record, function: str | None = None, call: int = 0) -> None:
        """Queue the record of a call that has just been dispatched."""
        if not switch.on:
            return
        pending = Pending(record, function, call)
        if _is_only_process() or record.words.is_fully_addressable:
            with self._lock:
                self._local.append(pending)
                if _has_own_memory():
                    self._outbox.add(pending)
                else:
                    pending.summary = record.words
            return
        if _has_own_memory():
            sending.start_copy(record.words)
        if self._shared_failure is not None:  # A call that spans processes though no argument does.
            self._raise_shared()
        with self._lock:
            self._shared.append(pending)
            if len(self._shared) > _SHARED_DELAY:
                self._shared_failure = _failure(self._shared.popleft())

    def receive_failure(self, failure: str) -> None:
        """Queue a failure that the host has found by itself."""
        with self._lock:
            self._local.append(failure)

    def _raise_shared(self) -> None:
        with self._lock:
            failure = self._shared_failure
            self._shared_failure = None
            self._shared.clear()
        raise CheckError(failure)

    def drop_passed(self) -> int:
        """Forget the records that have arrived and hold no failure, and count what is left."""
        with self._lock:
            self._outbox.send()
            for _ in range(len(self._local)):
                entry = self._local.popleft()
                outcome = _failure(entry) if _arrived(entry) else entry
                if outcome is not None:
                    self._local.append(outcome)
            return len(self._local) + len(self._shared) + (self._shared_failure is not None)

    def has_failed(self) -> bool:
        """Return whether a failure has been read and is still queued."""
        with self._lock:
            return any(isinstance(entry, str) for entry in self._local)

    def collect(self) -> str | None:
        """Wait for the first failure, if there is one, and forget everything."""
        with self._lock:
            entries = [*filter(None, [self._shared_failure]), *self._shared, *self._local]
            failure = next(filter(None, map(_failure, entries)), None)  # If interrupted, all stay pending.
            self._shared_failure = None
            self._shared.clear()
            self._local.clear()
            self._outbox.clear()
        return failure


_this_thread = threading.local()
_inboxes: list[Inbox] = []
_registering = threading.Lock()


def inbox() -> Inbox:
    """Return this thread's inbox, making it on first use."""
    try:
        return _this_thread.inbox  # type: ignore[no-any-return]
    except AttributeError:
        pass
    with _registering:
        if not _inboxes:
            at_exit.report(_uncollected)
        _forget_ended_threads()
        _this_thread.inbox = new = Inbox()
        _inboxes.append(new)
    return new


def _forget_ended_threads() -> None:
    """Drop the inboxes of ended threads, except those with results to come and a screenful of failures."""
    failed = 0
    for box in [box for box in _inboxes if not box.thread.is_alive()]:
        left = box.drop_passed()
        failed += box.has_failed()
        if not left or (box.has_failed() and failed > _MOST_FROM_ENDED_THREADS):
            _inboxes.remove(box)


def _forget_parent() -> None:
    """Drop, in a forked child, the inboxes of its parent."""
    vars(_this_thread).clear()
    _inboxes.clear()
    if _registering.locked():  # By a thread that no longer exists.
        _registering.release()


forks.in_child(_forget_parent)


def flush() -> None:
    """Wait for this thread's checks, and raise `CheckError` for the first that failed.

    Call it before anything that must not follow a failure, such as saving a checkpoint, and at the end of
    a run. The checks made after the one that is raised are forgotten, so the next call starts afresh.
    In a job of several processes, call it at the same point in all of them.

    Examples:
        >>> jaxplace.asserts.finite(jnp.ones(8))
        >>> jaxplace.flush()  # Every check so far has passed, so a checkpoint is safe to save.
    """
    failure = inbox().collect()
    if failure is not None:
        raise CheckError(failure)


def _uncollected() -> list[str]:
    """Wait for the checks of every thread, and return each thread's first failure."""
    failures = []
    for box in list(_inboxes):
        failure = box.collect()
        if failure is None:
            continue
        if box.thread is not threading.main_thread():
            failure += f"\n  in thread {box.thread.name}"
        failures.append(failure)
    return failures


def flush_all_threads() -> None:
    """Wait for the checks of every thread, raise the first failure, and forget the rest."""
    failures = _uncollected()
    if failures:
        raise CheckError(failures[0])
