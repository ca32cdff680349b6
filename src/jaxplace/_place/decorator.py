"""Lets `on` decorate any kind of callable, in such a way that the result pickles."""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager

from jaxplace._jax import settings
from jaxplace._runtime.context import Scope, current
from jaxplace._runtime.decorators import Function, decorate

Block = AbstractContextManager[None]


def placed(function: object, block: Block) -> object:
    """Return `function` wrapped so that its own code runs inside `block`."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(placed(function.__func__, block))  # type: ignore[arg-type]
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"on() decorates functions and methods, not {function!r}. Use a `with` block.")
    # A function pickles by its name, which leads to the wrapper only when `@on(...)` is about to rebind it.
    if isinstance(function, types.FunctionType) and _by_name(function) is not function:
        return decorate(function, functools.partial(_Use, block))
    return _Placed(function, block)


def _by_name(function: object) -> object:
    """Return what pickle would find under this function's module and qualified name."""
    found: object = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found


class _Placed:
    """A decorated callable that pickles as the original and its place."""

    def __init__(self, function: Function, block: Block) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._block = block
        self._call = decorate(function, functools.partial(_Use, block))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> str | tuple[object, ...]:
        if _by_name(self) is self:
            return str(vars(self)["__qualname__"])
        return _Placed, (self._function, self._block)


class _Use:
    """Resumes suspended code in its own scope, including any block that it has left open."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._inside: tuple[Scope | None, settings.Saved] | None = None

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *error: object) -> None:
        self._block.__exit__(None, None, None)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        outside = _swap(self._inside)
        try:
            yield
        finally:
            self._inside = _swap(outside)


def _swap(state: tuple[Scope | None, settings.Saved] | None) -> tuple[Scope | None, settings.Saved]:
    """Put a scope and JAX's settings in force, unless `state` is None. Return those from before."""
    before = current.get().scope, settings.save()
    if state is not None:
        current.set(current.get()._replace(scope=state[0]))
        settings.restore(state[1])
    return before
