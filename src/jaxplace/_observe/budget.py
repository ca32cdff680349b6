"""`budget`: limits on waits, transfers and memory that fail at the line that goes over."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import jax

from jaxplace._errors import BudgetError, PlaceError, UnsupportedJaxError
from jaxplace._frames import user_line
from jaxplace._jax import backends
from jaxplace._observe import attachment, sites
from jaxplace._observe.ledger import Ledger
from jaxplace._observe.recorder import Key
from jaxplace._place.scope import budgets
from jaxplace._sizes import format_size, parse_size
from jaxplace._text import printable
from jaxplace._trace.model import TRAFFIC, direction, on_accelerator

Size = int | str
F = TypeVar("F", bound=Callable[..., Any])


class _Entered(threading.local):
    def __init__(self) -> None:
        self.blocks: list[contextlib.AbstractContextManager[None]] = []


class budget:
    """Limit what a block or function asks of the accelerator: `BudgetError` at the line that goes over.

    `syncs` counts the host's waits. `to_host` and `to_device` are sizes, such as `"1MiB"`; a transfer smaller
    than `ignore_below` does not count towards them, but still counts as a wait. `memory` limits how far any
    one accelerator may rise above its level at the start. Threads and pool tasks that are started inside are
    covered, and traffic between NumPy and the CPU is free. An error that the code inside swallows is raised
    again at the end. With no accelerator to watch, entering is a `PlaceError`.
    """

    def __init__(
        self,
        *,
        syncs: int | None = None,
        to_host: Size | None = None,
        to_device: Size | None = None,
        memory: Size | None = None,
        ignore_below: Size = 0,
    ) -> None:
        if syncs is not None and (not isinstance(syncs, int) or isinstance(syncs, bool) or syncs < 0):
            raise ValueError(f"syncs must be a whole number, 0 or more, not {syncs!r}.")
        sizes = {"to_host": to_host, "to_device": to_device, "memory": memory}
        self._limits = {name: parse_size(size) for name, size in sizes.items() if size is not None}
        if syncs is not None:
            self._limits["syncs"] = syncs
        if not self._limits:
            raise ValueError(
                "A budget with no limit checks nothing. Give syncs, to_host, to_device or memory."
            )
        self._ignore_below = parse_size(ignore_below)
        self._entered = _Entered()

    def __enter__(self) -> None:
        block = self._block()
        block.__enter__()
        self._entered.blocks.append(block)

    def __exit__(self, *error: Any) -> None:
        __tracebackhide__ = True
        self._entered.blocks.pop().__exit__(*error)

    def __call__(self, function: F) -> F:
        """Each call gets the whole budget."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._block():
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self._block():
                return await function(*args, **kwargs)

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "A budget cannot decorate a generator. Put `with budget(...)` around its consumer."
            )
        return cast(F, functools.wraps(function)(wait if inspect.iscoroutinefunction(function) else call))

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        __tracebackhide__ = True
        jax.local_devices()
        if not backends.has_accelerator():
            raise PlaceError(
                f"The budget at {user_line()} has no accelerator to watch, so it could never fail. Call "
                "jaxplace.simulate() first, or use `pytest --jaxplace-simulate` or `jaxplace run --simulate`."
            )
        observer = attachment.attach()
        with observer.lock:
            observer.ledger.sweep()
            account = _Account(self._limits, self._ignore_below, observer.ledger)
            observer.budgets.append(account)
        token = budgets.set((*budgets.get(), account))
        try:
            yield
        finally:
            budgets.reset(token)
            with observer.lock:
                observer.budgets.remove(account)
                account.open = False
            attachment.detach()
        if account.overrun:
            raise BudgetError(account.overrun)
        if account.problem:
            raise UnsupportedJaxError(f"The budget cannot be trusted, because {account.problem}")


class _Account:
    """One use of a budget."""

    def __init__(self, limits: Mapping[str, int], ignore_below: int, ledger: Ledger) -> None:
        self._limits, self._ignore_below = limits, ignore_below
        self._spent: dict[str, collections.Counter[int]] = {name: collections.Counter() for name in limits}
        self._holders_before = {memory: dict(holders) for memory, holders in ledger.holders.items()}
        self._level_before = dict(ledger.level)
        self._raised, self.open = False, True
        self.overrun = self.problem = ""

    def add(self, key: Key, nbytes: int, syncs: int) -> None:
        kind, site, source, target = key[:4]
        if kind in TRAFFIC:
            self._spend("syncs", site, syncs)
            self._spend(direction(source, target), site, nbytes if nbytes >= self._ignore_below else 0)

    def _spend(self, name: str | None, site: int, amount: int) -> None:
        if amount and name in self._spent:
            self._spent[name][site] += amount
            self._compare(name, self._spent[name].total(), self._spent[name], site)

    def measure(self, memory: str, ledger: Ledger) -> None:
        risen = ledger.level[memory] - self._level_before.get(memory, 0)
        if risen > self._limits.get("memory", risen) and on_accelerator(memory):
            holders: collections.Counter[int] = collections.Counter()
            for site, nbytes in ledger.holders[memory].items():
                holders[max(site, ~site)] += nbytes - self._holders_before.get(memory, {}).get(site, 0)
            self._compare("memory", risen, +holders, sites.here())

    def _compare(self, name: str, figure: int, by_site: collections.Counter[int], site: int) -> None:
        if figure <= self._limits[name] or self.overrun or not self.open:
            return
        show = str if name == "syncs" else format_size
        here = sites.table[site]
        simulated = " (simulated accelerator)" if backends.simulated() else ""
        lines = [
            f"Over budget at {here.file}:{here.line}: {name} is {show(figure)}, and the limit is "
            f"{show(self._limits[name])}{simulated}. Top lines:"
        ]
        for number, amount in by_site.most_common(5):
            top = sites.table[number]
            inside = f"  (in {top.library})" if top.library else ""
            lines.append(f"  {show(amount):>10}  {top.file}:{top.line}  {top.source}{inside}")
        self.overrun = "\n".join(map(printable, lines))

    def overrun_to_raise(self) -> str:
        """The message, the first time only, so that clean-up code is not interrupted as well."""
        message, self._raised = "" if self._raised else self.overrun, bool(self.overrun)
        return message

    def note_problem(self, problem: str) -> None:
        self.problem = problem
