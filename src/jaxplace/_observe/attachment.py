"""Keeps the hooks installed for as long as any watch, budget or memory limit needs them."""

import os
import threading
from typing import Any

import jax

from jaxplace._frames import user_site
from jaxplace._jax import backends, hooks, settings
from jaxplace._observe import origins
from jaxplace._observe.observer import Observer
from jaxplace._patching import Undo
from jaxplace._place import places, threads
from jaxplace._place.scope import Request, requested, set_until_undone

_lock = threading.RLock()
_observer: Observer | None = None
_users = 0
_undos: list[Undo] = []


def attach() -> Observer:
    """The process's one observer. Each call is matched by one of `detach`."""
    global _observer, _users
    with _lock:
        if _observer is None:
            observer = Observer(threading.RLock())
            if backends.started():
                observer.ledger.adopt(backends.live_arrays())
            threads.install()
            _undos.append(hooks.install(observer))
            _undos.extend(origins.install(observer))
            _undos.append(settings.follow_default_device(follow_request))
            _observer = observer
        _users += 1
        return _observer


def detach() -> None:
    global _observer, _users
    with _lock:
        _users -= 1
        if not _users:
            _observer = None
            while _undos:
                _undos.pop()()


def follow_request(device: Any) -> Undo:
    """Remember what a `jax.default_device` block asks for, so that threads and children can be held to it."""
    request = None
    if isinstance(device, jax.Device):
        if _observer is not None and not places.is_local(device):
            _observer.chose_remote(device)
        device = places.label(device)
    if isinstance(device, str):
        request = Request(device, *user_site()[:2])
    return set_until_undone(requested, request)


def renew_locks() -> None:
    global _lock
    _lock = threading.RLock()  # A thread that no longer exists may have held these.
    if _observer is not None:
        _observer.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=renew_locks)
