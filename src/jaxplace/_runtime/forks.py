"""Runs jaxplace's handlers of `fork`, in a fixed order."""

import os
from collections.abc import Callable

Handler = Callable[[], object]

_before: list[Handler] = []
_repairs: list[Handler] = []
_resumptions: list[Handler] = []


def before(handler: Handler) -> None:
    """Call `handler` in the parent, just before each fork."""
    _before.append(handler)


def in_child(handler: Handler) -> None:
    """Call `handler` first in a forked child, to drop the parent's state or to renew a lock.

    A thread that the child does not have may be holding that lock.
    """
    _repairs.append(handler)


def in_repaired_child(handler: Handler) -> None:
    """Call `handler` in a forked child once its locks have been renewed."""
    _resumptions.append(handler)


def _run(*handlers: Handler) -> None:
    for handler in handlers:
        handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _run(*_before), after_in_child=lambda: _run(*_repairs, *_resumptions))
