"""Makes decorators whose block covers a generator's or coroutine's own code, and not its caller's."""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Protocol, cast

Function = Callable[..., object]
_AsyncGeneratorFunction = Callable[..., AsyncGenerator[object, object]]


class Use(AbstractContextManager[object], Protocol):
    """One use of a decorator's block. It is entered once, and may be put aside in between."""

    def resumed(self) -> AbstractContextManager[object]:
        """Bring back the block as it was last left, for as long as the decorated code runs."""


def decorate(function: Function, new_use: Callable[[], Use]) -> Function:
    """Return `function` wrapped so that each call runs in a block from `new_use()`.

    What a call returns is looked at too, since another decorator may hide that the function is a generator.
    """

    def call(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        with new_use():
            result = function(*args, **kwargs)
        if isinstance(result, types.GeneratorType) and not inspect.isawaitable(result):
            return _generate(lambda: result, new_use)
        if isinstance(result, types.CoroutineType):
            return _wait(lambda: result, new_use)
        if isinstance(result, types.AsyncGeneratorType):
            return _streaming(lambda: result, new_use)()
        return result

    # Frameworks look at the function's kind, so the wrapper is of the same one.
    def generate(*args: object, **kwargs: object) -> Generator[object, object, object]:
        return (yield from _generate(lambda: function(*args, **kwargs), new_use))

    async def wait(*args: object, **kwargs: object) -> object:
        return await _wait(lambda: function(*args, **kwargs), new_use)

    if inspect.isasyncgenfunction(function):
        return functools.wraps(function)(_streaming(function, new_use))
    if inspect.isgeneratorfunction(function):
        return functools.wraps(function)(generate)
    if inspect.iscoroutinefunction(function):
        return functools.wraps(function)(wait)
    return functools.wraps(function)(call)


def _generate(start: Function, new_use: Callable[[], Use]) -> Generator[object, object, object]:
    """Run the generator or coroutine that `start()` returns, inside a block."""
    use = new_use()

    def inside() -> Generator[object, object, object]:
        with use:
            return (yield from _as_generator(start()))

    return (yield from _drive(inside(), use))


async def _wait(start: Function, new_use: Callable[[], Use]) -> object:
    """Await the coroutine that `start()` returns, inside a block."""
    return await _Awaited(_generate(start, new_use))


def _streaming(start: _AsyncGeneratorFunction, new_use: Callable[[], Use]) -> _AsyncGeneratorFunction:
    """Return an async generator function that runs the one from `start` inside a block."""

    async def stream(*args: object, **kwargs: object) -> AsyncGenerator[object, object]:
        use = new_use()
        inner = start(*args, **kwargs)
        with use.resumed():
            use.__enter__()
        try:
            advance = inner.asend(None)
            while True:
                try:
                    item = await _Awaited(_drive(advance, use))
                except StopAsyncIteration:
                    break
                try:
                    advance = inner.asend((yield item))
                except GeneratorExit:
                    await _Awaited(_drive(inner.aclose(), use))
                    raise
                except BaseException as error:
                    advance = inner.athrow(error)
        finally:
            with use.resumed():
                use.__exit__(*sys.exc_info())

    return stream


def _as_generator(suspended: object) -> Generator[object, object, object]:
    """Return a coroutine or a generator as something that `yield from` takes."""
    steps = suspended.__await__() if isinstance(suspended, types.CoroutineType) else suspended
    return cast(Generator[object, object, object], steps)


class _Awaited(Awaitable[object]):
    """Lets a generator be awaited."""

    def __init__(self, steps: Generator[object, object, object]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[object, object, object]:
        return self._steps


def _drive(
    inner: Generator[object, object, object] | Coroutine[object, object, object], use: Use
) -> Generator[object, object, object]:
    """Do `yield from inner`, with `use` in force only while `inner` runs."""
    resume: Function = inner.send
    argument: object = None
    while True:
        try:
            with use.resumed():
                item = resume(argument)
        except StopIteration as stop:
            return stop.value
        try:
            argument = yield item
            resume = inner.send
        except GeneratorExit:
            with use.resumed():
                inner.close()
            raise
        except BaseException as error:
            resume = inner.throw
            argument = error
