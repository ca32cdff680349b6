"""Shares one audit hook in a dry run. Python calls every hook for each `id(x)`, so they must be few."""

import sys
from collections.abc import Callable, Iterable

Listener = Callable[[str, tuple[object, ...]], None]

_listeners: dict[str, list[Listener]] = {}


def listen(events: Iterable[str], listener: Listener) -> None:
    """Call `listener` with the name and the arguments of each of these audit events, from now on."""
    if not _listeners:
        sys.addaudithook(_hook)
    for event in events:
        _listeners.setdefault(event, []).append(listener)


def _hook(event: str, args: tuple[object, ...], listeners: dict[str, list[Listener]] = _listeners) -> None:
    if event in listeners:  # It is an argument, since Python clears a module's globals as it exits.
        for listener in listeners[event]:
            listener(event, args)
