"""The one handler of `fork`."""

import os
from collections.abc import Callable

Handler = Callable[[], object]

_before: list[Handler] = []
_repairs: list[Handler] = []
_resumptions: list[Handler] = []


def before(handler: Handler) -> None:
    _before.append(handler)


def in_child(handler: Handler) -> None:
    """For renewing locks, which a thread that no longer exists may hold, and dropping the parent's state."""
    _repairs.append(handler)


def in_repaired_child(handler: Handler) -> None:
    """For work that takes those locks."""
    _resumptions.append(handler)


def _run(*handlers: Handler) -> None:
    for handler in handlers:
        handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _run(*_before), after_in_child=lambda: _run(*_repairs, *_resumptions))
