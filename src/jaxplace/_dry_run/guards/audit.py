"""Shares one audit hook among the guards. Python calls every hook for each `id(x)`, so they must be few."""

import sys
from collections.abc import Callable, Iterable

Listener = Callable[[str, tuple[object, ...]], None]

_listeners: dict[str, Listener] = {}


def listen(events: Iterable[str], listener: Listener) -> None:
    """Call `listener` with the name and the arguments of each of these audit events, from now on."""
    if not _listeners:
        sys.addaudithook(_hook)
    _listeners.update(dict.fromkeys(events, listener))


def _hook(event: str, args: tuple[object, ...], listeners: dict[str, Listener] = _listeners) -> None:
    if event in listeners:  # It is an argument, since Python clears a module's globals as it exits.
        listeners[event](event, args)
