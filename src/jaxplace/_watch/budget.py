"""`budget`: limits on waits, transfers and memory that fail at the line that goes over."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import jax

from jaxplace._errors import BudgetError, PlaceError, UnsupportedJaxError
from jaxplace._jax import backends
from jaxplace._runtime import context, decorators
from jaxplace._runtime.context import current
from jaxplace._runtime.stack import user_line
from jaxplace._sizes import parse_size
from jaxplace._watch import watcher
from jaxplace._watch.allowance import Allowance

Size = int | str
F = TypeVar("F", bound=Callable[..., object])


class budget:
    """Limit what a block or function asks of the accelerator: `BudgetError` at the line that goes over.

    `syncs` counts the host's waits, and `compiles` XLA's compilations, those of eager operations included.
    `to_host`, `to_device` and `between_devices` are sizes, such as `"1MiB"`; the last includes programs'
    collectives. A transfer smaller than `ignore_below` does not count towards them, but still counts as a
    wait. `memory` limits how far any one accelerator may rise above its level at the start.

    Threads and pool tasks that are started inside are covered, and traffic between NumPy and the CPU is free.
    An error that the code inside swallows is raised again at the end. With no accelerator to watch, entering
    is a `PlaceError`.

    Examples:
        >>> with jaxplace.budget(syncs=0):
        ...     float(jnp.ones(8).sum())
        Traceback (most recent call last):
        jaxplace._errors.BudgetError: Over budget at ...: syncs is 1, and the limit is 0...
    """

    def __init__(
        self,
        *,
        syncs: int | None = None,
        to_host: Size | None = None,
        to_device: Size | None = None,
        memory: Size | None = None,
        compiles: int | None = None,
        between_devices: Size | None = None,
        ignore_below: Size = 0,
    ) -> None:
        sizes = {
            "to_host": to_host,
            "to_device": to_device,
            "between_devices": between_devices,
            "memory": memory,
        }
        self._limits = {name: parse_size(size) for name, size in sizes.items() if size is not None}
        for name, count in (("syncs", syncs), ("compiles", compiles)):
            if count is not None and (not isinstance(count, int) or isinstance(count, bool) or count < 0):
                raise ValueError(f"{name} must be a whole number, 0 or more, not {count!r}.")
            if count is not None:
                self._limits[name] = count
        if not self._limits:
            raise ValueError(
                f"A budget with no limit checks nothing. Give syncs, compiles, {', '.join(sizes)}."
            )
        self._ignore_below = parse_size(ignore_below)
        # Each open `with`, and the id of the frame that entered it.
        self._blocks: list[tuple[_Use, int]] = []

    def __enter__(self) -> None:
        use = self._new_use()
        use.__enter__()
        self._blocks.append((use, id(sys._getframe(1))))

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        __tracebackhide__ = True
        # Threads and tasks may share this object, and a generator's block may end in any of them.
        frame = id(sys._getframe(1))
        in_force = current.get().budgets
        block = max(reversed(list(self._blocks)), key=lambda b: (b[0].allowance in in_force, b[1] == frame))
        self._blocks.remove(block)
        block[0].__exit__(kind)

    def __call__(self, function: F) -> F:
        """Decorate a function, so that each call gets the whole budget.

        A generator or coroutine is covered while its own code runs.
        """
        return cast(F, decorators.decorate(function, self._new_use))

    def _new_use(self) -> "_Use":
        return _Use(self._limits, self._ignore_below)


class _Use:
    """One `with` block of a budget, or one call of a function that it decorates."""

    def __init__(self, limits: dict[str, int], ignore_below: int) -> None:
        self._limits = limits
        self._ignore_below = ignore_below
        self._left_open: tuple[context.Budget, ...] = ()

    def __enter__(self) -> None:
        __tracebackhide__ = True
        jax.local_devices()
        if not backends.has_accelerator():
            raise PlaceError(
                f"The budget at {user_line()} has no accelerator to watch, so it could never fail. Call "
                "jaxplace.simulate() first, or use `pytest --jaxplace-simulate` or `jaxplace run --simulate`."
            )
        self._watcher = watcher.shared.acquire()
        with self._watcher.books.lock:
            self._watcher.ledger.sweep()
            self.allowance = Allowance(self._limits, self._ignore_below, self._watcher.ledger)
            self._watcher.add_allowance(self.allowance)
        _set_budgets((*current.get().budgets, self.allowance))

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        __tracebackhide__ = True
        allowance = self.allowance
        _set_budgets(context.without(current.get().budgets, allowance))
        with self._watcher.books.lock:
            self._watcher.sinks.allowances.remove(allowance)
            allowance.open = False
        watcher.shared.release()
        if kind is None and allowance.overrun:
            raise BudgetError(allowance.overrun)
        if kind is None and allowance.problem:
            raise UnsupportedJaxError(f"The budget cannot be trusted, because {allowance.problem}")

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Put the budget in force while a generator or coroutine runs, and lift it when that pauses."""
        outside = current.get().budgets
        _set_budgets((*outside, *self._left_open))
        try:
            yield
        finally:
            self._left_open = tuple(other for other in current.get().budgets if other not in outside)
            _set_budgets(outside)


def _set_budgets(budgets: tuple[context.Budget, ...]) -> None:
    current.set(current.get()._replace(budgets=budgets))
