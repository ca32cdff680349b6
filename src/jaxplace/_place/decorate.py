"""Runs a function, generator or coroutine inside a scope, and only while its own code is running."""

import contextvars
import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any

from jaxplace._jax import settings
from jaxplace._place.scope import Scope, current

Block = AbstractContextManager[None]


def placed(function: Any, block: Block) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(placed(function.__func__, block))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"on() decorates functions and methods, not {function!r}. Use a `with` block.")
    # A function pickles by its name, which leads to the wrapper only when `@on(...)` is about to rebind it.
    if isinstance(function, types.FunctionType) and _by_name(function) is not function:
        return _wrap(function, block)
    return _Placed(function, block)


def _by_name(function: Any) -> Any:
    found = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found


class _Placed:
    """A decorated callable that pickles as the original and its place."""

    def __init__(self, function: Callable[..., Any], block: Block) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._block, self._call = function, block, _wrap(function, block)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        if _by_name(self) is self:
            return str(vars(self)["__qualname__"])
        return _Placed, (self._function, self._block)


def _wrap(function: Callable[..., Any], block: Block) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with block:
            return function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _Steps(block).drive(function(*args, **kwargs)))

    async def wait(*args: Any, **kwargs: Any) -> Any:
        return await _Steps(block).awaited(function(*args, **kwargs))

    async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        steps, inner = _Steps(block), function(*args, **kwargs)
        advance = inner.asend(None)
        while True:
            try:
                item = await steps.awaited(advance)
            except StopAsyncIteration:
                return
            try:
                advance = inner.asend((yield item))
            except GeneratorExit:
                await steps.awaited(inner.aclose())
                raise
            except BaseException as error:
                advance = inner.athrow(error)

    wrapper: Callable[..., Any] = call
    if inspect.isgeneratorfunction(function):
        wrapper = generate
    elif inspect.iscoroutinefunction(function):
        wrapper = wait
    elif inspect.isasyncgenfunction(function):
        wrapper = stream
    return functools.wraps(function)(wrapper)


class _Steps:
    """Resumes suspended code in its own scope, including any block that it has left open."""

    def __init__(self, block: Block) -> None:
        with block:
            self._scope: Scope | None = current.get()
            self._settings = settings.save()

    def _step(self, resume: Callable[..., Any], *args: Any) -> Any:
        outside = settings.save()
        token: contextvars.Token[Scope | None] = current.set(self._scope)
        settings.restore(self._settings)
        try:
            return resume(*args)
        finally:
            self._scope, self._settings = current.get(), settings.save()
            current.reset(token)
            settings.restore(outside)

    def drive(self, inner: Any) -> Generator[Any, Any, Any]:
        resume, argument = inner.send, None
        while True:
            try:
                item = self._step(resume, argument)
            except StopIteration as stop:
                return stop.value
            try:
                resume, argument = inner.send, (yield item)
            except GeneratorExit:
                self._step(inner.close)
                raise
            except BaseException as error:
                resume, argument = inner.throw, error

    @types.coroutine
    def awaited(self, awaitable: Any) -> Generator[Any, Any, Any]:
        return (yield from self.drive(awaitable))
