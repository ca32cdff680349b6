"""Defines the one context that threads, tasks and child processes inherit."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

from jaxplace._model.sites import Site

P = ParamSpec("P")
T = TypeVar("T")


class Scope(Protocol):
    """Says where computation runs. `jaxplace._place` has the JAX side of it."""

    def captured(self) -> "Scope":
        """Return this scope with the calling thread's settings, for another thread."""

    def applied(self) -> AbstractContextManager[None]:
        """Make JAX in this thread follow it."""

    def for_process(self) -> Callable[[], "Scope"]:
        """Return a function that pickles, and gives this scope in another process."""

    def forgoes_accelerator(self) -> bool:
        """Return whether a process that starts in it does without an accelerator that it could have had."""


class Request(NamedTuple):
    """A plain `jax.default_device` block. Followed only while watching, to tell when it is lost."""

    device: str
    site: Site


class Budget(Protocol):
    """An open `jaxplace.budget` block. `jaxplace._watch` implements it."""

    def overrun_to_raise(self) -> str: ...


@dataclass(eq=False)
class Assignment:
    """The work that a thread or a pool's task was given: libraries read and upload in the background."""

    site: Site  # The user's line that asked for it.
    waits: dict[Site, object] = field(default_factory=dict)  # What a watch saw it wait for, by line.


class Context(NamedTuple):
    """All that work inherits from the code that started it."""

    scope: Scope | None = None
    requests: tuple[Request | None, ...] = ()  # Innermost last. None stands for `default_device(None)`.
    budgets: tuple[Budget, ...] = ()
    assignment: Assignment | None = None

    @property
    def request(self) -> Request | None:
        """The innermost `jax.default_device` block, if there is one."""
        return self.requests[-1] if self.requests else None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Put this context in force in the calling thread, for the length of a block."""
        token = current.set(self)
        try:
            applied = contextlib.nullcontext() if self.scope is None else self.scope.applied()
            with applied:
                yield
        finally:
            current.reset(token)

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` in this context."""
        with self.entered():
            return function(*args, **kwargs)


EMPTY = Context()
current: ContextVar[Context] = ContextVar("jaxplace", default=EMPTY)


def capture() -> Context:
    """Return the context in force, ready to be entered in another thread."""
    context = current.get()
    return context if context.scope is None else context._replace(scope=context.scope.captured())


def without(items: tuple[T, ...], item: T) -> tuple[T, ...]:
    """Return `items` without the last that is `item`.

    Blocks need not end in order, because a generator that holds one can be closed at any time.
    """
    for index in reversed(range(len(items))):
        if items[index] is item:
            return items[:index] + items[index + 1 :]
    return items
