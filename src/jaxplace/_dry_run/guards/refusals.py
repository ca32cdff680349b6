"""The errors that the guards raise, and the events that record them."""

import errno
import socket
import subprocess
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import ClassVar, NoReturn, Self

from jaxplace._model.events import CrashAtGuard, Refusal
from jaxplace._runtime import patches, stack
from jaxplace._watch import session

# What Landlock, a read-only mount and an unprivileged overlay answer to a change.
_ERRORS_OF_A_WRITE = (errno.EACCES, errno.EROFS, errno.EOVERFLOW, errno.EXDEV)
# What a network namespace and the seccomp filter answer to a connection.
_ERRORS_OF_A_CONNECTION = (errno.ENETUNREACH, errno.ECONNREFUSED, errno.EPERM)


class RefusedError(PermissionError):
    """A guard refused something. `filename` is the path or the address."""

    action: ClassVar[str]
    code: ClassVar[int]
    message: ClassVar[str]

    @classmethod
    def of(cls, target: str) -> Self:
        return cls(cls.code, cls.message, target)

    @classmethod
    def refuse(cls, target: str) -> NoReturn:
        """Record a refusal of this kind in the trace, and raise it."""
        session.record_once(Refusal(stack.here(), cls.action, target))
        raise cls.of(target)


class RefusedWrite(RefusedError):
    """A change to a file could not be kept aside."""

    action = Refusal.WRITE
    code = errno.EACCES
    message = "jaxplace fit cannot redirect this change; see --allow-writes"


class RefusedConnection(RefusedError, ConnectionRefusedError):
    """A connection would have left the run. Clients take this for a server that is down, and fall back."""

    action = Refusal.CONNECTION
    code = errno.ECONNREFUSED
    message = "jaxplace fit refused this connection, as values may be made up; see --allow-network"


class RefusedLookup(RefusedConnection, socket.gaierror):
    """A name could not be looked up without a connection."""


def refusal_behind(error: BaseException | None) -> RefusedError | None:
    """Return the guard's refusal that `error` is or came from, however a library has wrapped it."""
    return next((cause for cause in causes(error) if isinstance(cause, RefusedError)), None)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, and every exception that it was raised from, was raised during or holds."""
    pending: list[object] = [error]
    seen = set()
    while pending:
        one = pending.pop()
        if isinstance(one, BaseException) and id(one) not in seen:
            seen.add(id(one))
            yield one
            pending += [one.__context__, one.__cause__, *one.args]
            if isinstance(one, BaseExceptionGroup):
                pending += one.exceptions


def record_crashes(is_offline: bool) -> None:
    """From now on, record whether a guard is or may be the cause of an exception that ends this process."""

    def record(error: BaseException, traceback: TracebackType | None) -> None:
        site = stack.in_traceback(traceback) if traceback else stack.here()
        if refusal := refusal_behind(error):
            session.record_once(CrashAtGuard(site, refusal.action, refusal.filename))
            return
        for cause in causes(error):
            if (action := _suspected_action(cause, is_offline)) is not None:
                session.record_once(CrashAtGuard(site, action))
                return

    patches.apply([patches.on_crash(record)])


def _suspected_action(error: BaseException, is_offline: bool) -> str | None:
    """Return what the kernel may have refused to cause `error`, or "" if it may be either.

    Return None if such an error does not come of a refusal.
    """
    code = error.errno if isinstance(error, OSError) else None
    is_from_sqlite = isinstance(error, getattr(sys.modules.get("sqlite3"), "OperationalError", ()))
    if code in _ERRORS_OF_A_WRITE or is_from_sqlite:
        return Refusal.WRITE
    if is_offline and code in _ERRORS_OF_A_CONNECTION:
        return Refusal.CONNECTION
    if isinstance(error, subprocess.CalledProcessError):
        return "" if is_offline else Refusal.WRITE
    return None
