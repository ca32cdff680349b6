"""Gives a replayed call the very arrays that an earlier one returned, once the program has dropped them.

Making a `jax.Array` takes twenty times as long as all else that a replay does for it. So these arrays are
kept here, and their reference counts say when the program has let go of them. The ledger is told just before
anyone reads it, and so stays exact.
"""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence

import jax

from jaxplace._dry_run import meter
from jaxplace._jax import execution
from jaxplace._ledger.ledger import Entry, Ledger, Origin

_MOST_WATCHED = 8  # Sets of results. Each is looked at before every call.
(_UNUSED,) = map(sys.getrefcount, [object()])  # The count of an object that only its list refers to.


class Results:
    """The arrays that one call returned, with their entries in the ledger."""

    def __init__(self, makers: Sequence[Callable[[], jax.Array]], origins: Sequence[Origin]) -> None:
        self.makers = makers
        self.origins = origins
        self.arrays: list[object] = [None] * len(makers)
        self.entries: dict[int, Entry] = {}  # By the ids of the arrays.
        self.missing = set(range(len(makers)))  # The positions that have no array.
        self.counts: list[int] = []  # Of references to each array, when they were last looked at.

    def stop_recycling(self, positions: Iterable[int]) -> None:
        """Stop keeping these arrays, so that they die as any others do."""
        for position in positions:
            self.entries.pop(id(self.arrays[position]), None)
            self.arrays[position] = None
            self.missing.add(position)

    def where(self, flags: Iterable[object]) -> list[int]:
        return list(itertools.compress(itertools.count(), flags))


class Recycler:
    """Keeps the results of the latest replayed calls. Its callers hold the bookkeeper's lock."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._watched: list[Results] = []  # Those of which the program may still have an array, oldest first.
        self._donated: set[int] = set()  # The ids of arrays whose deletion is put off.

    def settle(self) -> None:
        """Release the arrays that the program has dropped, and delete the donated ones that it has not."""
        for results in self._watched[:]:
            counts = list(map(sys.getrefcount, results.arrays))
            if counts.count(_UNUSED) == len(counts):
                self._ledger.release(results.entries.values())
                self._watched.remove(results)
                continue
            if counts != results.counts and _UNUSED in counts:
                dropped = itertools.compress(map(id, results.arrays), map(_UNUSED.__eq__, counts))
                self._ledger.release(map(results.entries.__getitem__, dropped))
            results.counts = counts
            if not self._donated.isdisjoint(results.entries):
                in_use = results.where(map(_UNUSED.__ne__, counts))
                spent = [position for position in in_use if id(results.arrays[position]) in self._donated]
                for position in spent:
                    execution.delete(results.arrays[position])
                results.stop_recycling(spent)
        self._donated.clear()

    def donate(self, entries: Sequence[Entry]) -> None:
        """Delete donated arrays. One of ours may yet be dropped and used again, so its deletion waits."""
        others = set(map(operator.attrgetter("key"), entries))
        self._donated |= others
        for results in self._watched:
            others.difference_update(results.entries)
        for entry in entries if others else ():
            if entry.key in others:
                execution.delete(entry())

    def reuse(self, results: Results, run: int) -> None:
        """Enter `results` in the ledger as a new call's, with new arrays in place of those still in use."""
        if results in self._watched:
            self._unwatch(results)
        if results.missing:
            self._replenish(results)
        for entry in results.entries.values():
            entry.run = run
            entry.history = None
        self._ledger.entries.update(results.entries)
        self._watched.append(results)
        if len(self._watched) > _MOST_WATCHED:
            self._unwatch(self._watched[0])

    def stop_recycling(self, entry: Entry) -> None:
        """Leave an array to the program, if it is one of ours, because it is deleted or has views."""
        for results in self._watched:
            if entry.key in results.entries:
                results.stop_recycling(results.where(map(entry.key.__eq__, map(id, results.arrays))))

    def stop_recycling_all(self) -> None:
        """Leave every array that is in use to the program."""
        self.settle()
        while self._watched:
            self._unwatch(self._watched[0])

    def _unwatch(self, results: Results) -> None:
        self._watched.remove(results)
        results.stop_recycling(results.where(map(_UNUSED.__ne__, map(sys.getrefcount, results.arrays))))
        self._ledger.release(results.entries.values())
        results.counts = []

    def _replenish(self, results: Results) -> None:
        meter.meter.spent += meter.EACH_HOLLOW_ARRAY * len(results.missing)
        with jax.transfer_guard("allow"):  # To JAX, making a hollow array is an upload.
            while results.missing:
                position = results.missing.pop()
                array = results.arrays[position] = results.makers[position]()
                results.entries[id(array)] = self._ledger.new_entry(array, results.origins[position])
