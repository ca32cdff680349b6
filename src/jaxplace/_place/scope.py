"""What is in force in this thread or task. Needs no JAX until a scope is applied."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Scope(NamedTuple):
    place: Any  # As the user gave it.
    device: Any  # What JAX's default device is set to.
    mesh: Any = None
    carries_settings: bool = True
    undo: Any = None  # The `on` that entered it, the scope before, and JAX's settings before.


class Request(NamedTuple):
    """A plain `jax.default_device` block. Followed only while watching, to tell when it is lost."""

    device: str
    file: str
    line: int


current: ContextVar[Scope | None] = ContextVar("jaxplace_scope", default=None)
requested: ContextVar[Request | None] = ContextVar("jaxplace_request", default=None)
budgets: ContextVar[tuple[Any, ...]] = ContextVar("jaxplace_budgets", default=())


def anything_to_carry() -> bool:
    return bool(current.get() or requested.get() or budgets.get())


def set_until_undone(variable: ContextVar[T], value: T) -> Callable[[], None]:
    token = variable.set(value)

    def undo() -> None:
        with contextlib.suppress(ValueError):  # The block ended in another thread or task.
            variable.reset(token)

    return undo


class Snapshot(NamedTuple):
    """Everything that follows work into another thread."""

    scope: Scope | None = None
    settings: Mapping[str, Any] = {}
    request: Request | None = None
    budgets: tuple[Any, ...] = ()

    @classmethod
    def take(cls) -> "Snapshot":
        scope, overridden = current.get(), {}
        if scope is not None and scope.carries_settings:
            from jaxplace._jax import settings

            overridden = settings.result_settings()
        return cls(scope, overridden, requested.get(), budgets.get())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(current.reset, current.set(self.scope))
            stack.callback(requested.reset, requested.set(self.request))
            stack.callback(budgets.reset, budgets.set(self.budgets))
            if self.scope is not None:
                from jaxplace._jax import settings

                saved = settings.enter(self.scope.device, self.scope.mesh, self.settings)
                stack.callback(settings.restore, saved)
            yield

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.entered():
            return function(*args, **kwargs)
