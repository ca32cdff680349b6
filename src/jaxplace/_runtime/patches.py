"""Applies and undoes all of jaxplace's changes to other people's code.

Patches of one name stack up, and come off in any order. If someone else has patched on top of ours, ours
has to stay until theirs is gone, so a replacement must do nothing when jaxplace is not in use.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

from jaxplace._runtime import forks

_INHERITED = object()


class Patch(NamedTuple):
    """Replaces `owner.name`, or `owner[name]` in a dict, with `wrap` of it. `wrap` may be called again."""

    owner: object
    name: Any
    wrap: Callable[[Any], object]

    def read(self) -> object:
        """Return the owner's own current value, or `_INHERITED` if that comes from a base class."""
        namespace = self.owner if type(self.owner) is dict else vars(self.owner)
        return namespace.get(self.name, _INHERITED)

    def write(self, value: object) -> None:
        if type(self.owner) is dict:
            self.owner[self.name] = value
        elif value is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


@dataclass(eq=False)
class _Layer:
    """A patch that has been applied, with what it replaced."""

    patch: Patch
    below: object = None
    replacement: object = None
    wanted: bool = True  # False once it has been undone, though it may not have come off yet.

    def put_on(self) -> None:
        """Wrap the current value, and write the replacement over it."""
        owner, name, wrap = self.patch
        self.below = self.patch.read()
        original = inspect.getattr_static(owner, name) if self.below is _INHERITED else self.below
        self.replacement = wrap(original)
        if isinstance(self.replacement, FunctionType) and isinstance(original, FunctionType):
            functools.update_wrapper(self.replacement, original)
        self.patch.write(self.replacement)


class _Registry:
    """The layers on each patched name, lowest first."""

    def __init__(self) -> None:
        self._layers: dict[tuple[int, object], list[_Layer]] = {}
        self.renew_lock()
        forks.in_child(self.renew_lock)

    def renew_lock(self) -> None:
        self.lock = threading.RLock()

    def add(self, patch: Patch) -> _Layer:
        layer = _Layer(patch)
        with self.lock:
            layer.put_on()
            self._layers.setdefault((id(patch.owner), patch.name), []).append(layer)
        return layer

    def remove(self, layer: _Layer) -> None:
        """Take off every layer that can be reached, down to the last unwanted one, and put the rest back."""
        patch = layer.patch
        lifted = []
        with self.lock:
            layer.wanted = False
            layers = self._layers[id(patch.owner), patch.name]
            top = patch.read()
            while not all(other.wanted for other in layers) and top is layers[-1].replacement:
                lifted.append(layers.pop())
                top = lifted[-1].below
            if lifted:
                patch.write(top)
            for other in reversed(lifted):
                if other.wanted:
                    other.put_on()
                    layers.append(other)


_registry = _Registry()


def apply(patches: Iterable[Patch]) -> ExitStack:
    """Apply all of `patches`, or none if one fails. Closing the result undoes them."""
    with ExitStack() as stack:
        for patch in patches:
            stack.callback(_registry.remove, _registry.add(patch))
        return stack.pop_all()


def before(owner: object, name: str, listener: Callable[..., object]) -> Patch:
    """Return a patch that calls `listener` with a function's arguments, and then the function."""

    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            listener(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    return Patch(owner, name, wrap)


def on_crash(listener: Callable[[BaseException, TracebackType | None], object]) -> Patch:
    """Return a patch that tells `listener` of an exception that ends the main thread."""
    return before(sys, "excepthook", lambda kind, error, traceback: listener(error, traceback))


def once(install: Callable[[], object]) -> Callable[[], None]:
    """Make `install` run until it has once succeeded. Other threads wait for it."""
    lock = threading.RLock()
    started = finished = False

    @functools.wraps(install)
    def ensure() -> None:
        nonlocal started, finished
        if finished:
            return
        with lock:
            if started:
                return
            started = True
            try:
                install()
                finished = True
            finally:
                started = finished

    return ensure


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call `callback(module)` now if `name` is imported, or else as soon as the program imports it.

    Importing JAX ourselves would freeze its environment variables before the program has set them. A
    callback for JAX imports our own packages, so each of those that needs JAX imports it before all else.
    """
    import wrapt

    wrapt.register_post_import_hook(callback, name)


def apply_when_imported(name: str, patches: Callable[[ModuleType], Iterable[Patch]]) -> None:
    """Permanently apply `patches(module)`, once the program has imported the module `name`."""
    when_imported(name, lambda module: apply(patches(module)))
