"""Says, for each wait, how much work the thread had dispatched since that line last waited."""

import collections
import statistics
import threading
from collections.abc import Sequence
from itertools import islice
from typing import cast

from jaxplace._ledger.ledger import Entry, Producer
from jaxplace._model.events import MOST_IN_A_ROW, MOST_PASSES, WaitForLatest
from jaxplace._model.sites import Site
from jaxplace._runtime import stack
from jaxplace._runtime.context import Assignment, current
from jaxplace._watch.sinks import Emit

# Eager operations that only pick out or convert what is about to be read.
FETCHING = {"stage", "dynamic_slice", "slice", "squeeze", "unstack", "_unstack", "gather", "reshape"}
FETCHING |= {"broadcast_in_dim", "convert_element_type"}


class _RecentCalls:
    """A thread's latest calls on the accelerator: those of jitted steps, or those of eager operations."""

    __slots__ = ("in_a_row", "latest", "total")

    def __init__(self, length: int) -> None:
        self.total = 0
        self.latest: collections.deque[Producer] = collections.deque(maxlen=length)
        self.in_a_row: dict[Site, int] = {}

    def since(self, total: int) -> collections.Counter[Producer]:
        """Count the calls that were made after the count stood at `total`."""
        return collections.Counter(islice(reversed(self.latest), self.total - total))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps = _RecentCalls(32)
        self.operations = _RecentCalls(256)
        self.last_wait: dict[Site, tuple[int, int]] = {}  # The two totals when each line last waited.
        self.download: object = None  # For `Uploads`.


class Waits:
    """Reports the waits that leave the accelerator idle, with the work that each one waited for."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.thread = _Thread()

    def waited(self, site: Site, entries: Sequence[Entry], seconds: float) -> None:
        """Report that a line waited for these arrays, if any is the latest result of its function."""
        if all(entry.origin.producer and entry.origin.producer.runs > entry.run for entry in entries):
            return  # An earlier step's result, read while a later step keeps the accelerator busy.
        if assignment := current.get().assignment:
            assignment.waits[site] = entries, seconds
        thread = self.thread
        steps, operations = thread.last_wait.get(site, (0, 0))
        thread.last_wait[site] = thread.steps.total, thread.operations.total
        if calls := thread.steps.since(steps):
            thread.operations.in_a_row.pop(site, None)
            # A step may be followed by a jitted call for each leaf. An evaluation's result feeds no step.
            makers = (entry.origin.producer for entry in entries)
            feeding = (maker for maker in makers if maker and maker in calls and maker.feeds_a_step)
            most_called, _ = calls.most_common(1)[0]
            step = next(feeding, most_called)
            self._report(thread.steps, site, step, calls[step], seconds)
        elif calls := thread.operations.since(operations):
            # With no jitted step, most operations run once in a pass. Those that feed the read don't count.
            counted = {producer: runs for producer, runs in calls.items() if producer.site != site} or calls
            passes = statistics.median_high(counted.values())
            typical = next(producer for producer, runs in counted.items() if runs == passes)
            self._report(thread.operations, site, typical, passes, seconds)

    def joined(self, assignment: Assignment) -> None:
        """Count a finished task's waits as this thread's, if they were for this thread's own step."""
        for site, wait in list(assignment.waits.items()):
            entries, seconds = cast(tuple[Sequence[Entry], float], wait)
            if any(entry.origin.producer in self.thread.steps.latest for entry in entries):
                self.waited(site, entries, seconds)

    def _report(self, recent: _RecentCalls, site: Site, work: Producer, passes: int, seconds: float) -> None:
        passes = min(passes, MOST_PASSES)
        in_a_row = 0
        if passes < MOST_PASSES:
            in_a_row = min(recent.in_a_row.get(site, 0) + 1, MOST_IN_A_ROW)
        recent.in_a_row[site] = in_a_row
        wait = WaitForLatest(site, work.name, work.site, work.jitted, passes, in_a_row, stack.entrance(site))
        self._emit(wait, seconds=seconds)
