"""Counts what has been spent of a budget, and by which lines."""

import collections
from collections.abc import Mapping, Sequence

from jaxplace._jax import backends
from jaxplace._ledger.ledger import Ledger, holders
from jaxplace._model.events import Compile, Event, Traffic
from jaxplace._model.labels import direction, on_accelerator
from jaxplace._model.memory import Holder
from jaxplace._model.sites import Site
from jaxplace._runtime import stack
from jaxplace._sizes import format_size
from jaxplace._text import printable


class Allowance:
    """One use of a budget. `overrun` is the error's message, once a limit has been passed."""

    def __init__(self, limits: Mapping[str, int], ignore_below: int, ledger: Ledger) -> None:
        self.open = True
        self.overrun = ""
        self.problem = ""
        self._limits = limits
        self._ignore_below = ignore_below
        self._spent = {name: collections.Counter[Site]() for name in limits}
        self._ledger = ledger
        self._held_before = ledger.held.copy()
        self._level_before = dict(ledger.level)
        self._raised = False

    def add(self, event: Event, nbytes: int, syncs: int) -> None:
        """Charge an event to the limits that it counts towards."""
        if isinstance(event, Compile):
            self.spend("compiles", event.site, 1)
        elif isinstance(event, Traffic):
            self.spend("syncs", event.site, syncs)
            if nbytes >= self._ignore_below:
                self.spend(direction(event.source, event.target), event.site, nbytes)

    def spend(self, name: str | None, site: Site, amount: int) -> None:
        """Charge an amount to the limit of this name, if the budget has one."""
        if amount and name in self._spent:
            self._spent[name][site] += amount
            self._compare(name, self._spent[name].total(), self._spent[name], site)

    def measure(self, memories: Sequence[str]) -> None:
        """Compare how far these memories have risen with the limit on memory."""
        if "memory" not in self._limits:
            return
        for memory in memories:
            risen = self._ledger.level[memory] - self._level_before.get(memory, 0)
            if risen > self._limits["memory"] and on_accelerator(memory):
                now = _by_site(holders(self._ledger.held, memory))
                before = _by_site(holders(self._held_before, memory))
                self._compare("memory", risen, now - before, stack.here())

    def _compare(self, name: str, figure: int, by_site: collections.Counter[Site], here: Site) -> None:
        """Write the error's message, if this figure is the first to pass its limit."""
        if figure <= self._limits[name] or self.overrun or not self.open:
            return
        show = str if name in ("syncs", "compiles") else format_size
        simulated = " (simulated accelerator)" if backends.simulated() else ""
        lines = [
            f"Over budget at {here.file}:{here.line}: {name} is {show(figure)}, and the limit is "
            f"{show(self._limits[name])}{simulated}. Top lines:"
        ]
        for top, amount in by_site.most_common(5):
            inside = f"  (in {top.library})" if top.library else ""
            lines.append(f"  {show(amount):>10}  {top.file}:{top.line}  {top.source}{inside}")
        self.overrun = "\n".join(map(printable, lines))

    def overrun_to_raise(self) -> str:
        """Return the message the first time only, so that clean-up code is not interrupted as well."""
        message = "" if self._raised else self.overrun
        self._raised = bool(self.overrun)
        return message


def _by_site(found: Sequence[Holder]) -> collections.Counter[Site]:
    sums = collections.Counter[Site]()
    for site, nbytes, _ in found:
        sums[site] += nbytes
    return sums
