"""Tells a wait that holds up a loop from one that is rare, late or in the background."""

import collections
import statistics
import threading
from collections.abc import Callable, Sequence
from itertools import islice

from jaxplace._observe import sites
from jaxplace._observe.footprint import Location
from jaxplace._observe.ledger import Buffer
from jaxplace._observe.recorder import Key
from jaxplace._trace.model import Kind

FETCHING = {"stage", "dynamic_slice", "slice", "squeeze", "unstack", "_unstack", "gather", "reshape"}
FETCHING |= {"broadcast_in_dim", "convert_element_type"}
# Waits in a row that make a loop. Fewer are a short validation, a few metrics, or a library's set-up.
_SHORTEST_LOOP, _SHORTEST_EAGER_LOOP = 3, 8

Waits = dict[int, tuple[Sequence[Buffer], float]]  # Each site's latest wait: what for, and how long.


class Launch:
    """One function, called from one line."""

    __slots__ = ("feeds_a_step", "is_work", "key", "name", "pulled_by", "runs")

    def __init__(self, site: int, name: str, location: Location) -> None:
        self.name, self.runs, self.is_work = name, 0, name not in FETCHING
        self.key: Key = (Kind.COMPUTE, site, "", location.label, name, sites.UNKNOWN)
        self.feeds_a_step = False
        self.pulled_by: Key | None = None


class History:
    """A thread's latest launches on the accelerator: those of jitted steps, or those of eager operations."""

    __slots__ = ("latest", "shortest_loop", "streaks", "total")

    def __init__(self, length: int, shortest_loop: int) -> None:
        self.total, self.shortest_loop = 0, shortest_loop
        self.latest: collections.deque[Launch] = collections.deque(maxlen=length)
        self.streaks: dict[int, tuple[int, float]] = {}  # Each site's stalls in a row, and their seconds.

    def since(self, total: int) -> collections.Counter[Launch]:
        return collections.Counter(islice(reversed(self.latest), self.total - total))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps, self.operations = History(32, _SHORTEST_LOOP), History(256, _SHORTEST_EAGER_LOOP)
        self.last_sync: dict[int, tuple[int, int]] = {}
        self.task_waits: Waits | None = None  # Those of the pool's task that this thread is running.


class Stalls:
    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self.thread = _Thread()

    def synced(self, site: int, buffers: Sequence[Buffer], seconds: float) -> None:
        """A stall is a wait with just one step's work dispatched since this line last waited."""
        if all(buffer.producer and buffer.producer.runs > buffer.run for buffer in buffers):
            return  # An earlier step's result, read while a later step keeps the accelerator busy.
        thread = self.thread
        if thread.task_waits is not None:
            thread.task_waits[site] = buffers, seconds
        steps, operations = thread.last_sync.get(site, (0, 0))
        thread.last_sync[site] = thread.steps.total, thread.operations.total
        if launches := thread.steps.since(steps):
            thread.operations.streaks.pop(site, None)
            # A step may be followed by a jitted call for each leaf. An evaluation's result feeds no step.
            made_by = [b.producer for b in buffers if b.producer in launches and b.producer.feeds_a_step]
            step, passes = (made_by[0], launches[made_by[0]]) if made_by else launches.most_common(1)[0]
            self._count(thread.steps, site, step, passes, seconds)
        elif launches := thread.operations.since(operations):
            # With no jitted step, most operations run once in a pass. Those that feed the read don't count.
            others = [(runs, launch) for launch, runs in launches.items() if launch.key[1] != site]
            counted = others or [(runs, launch) for launch, runs in launches.items()]
            passes = statistics.median_high(runs for runs, _ in counted)
            busiest = next(launch for runs, launch in counted if runs == passes)
            self._count(thread.operations, site, busiest, passes, seconds)

    def joined(self, waits: Waits) -> None:
        """To wait for a task that read this thread's own step is to wait for that step."""
        for site, (buffers, seconds) in waits.items():
            if any(buffer.producer in self.thread.steps.latest for buffer in buffers):
                self.synced(site, buffers, seconds)

    def _count(self, history: History, site: int, busiest: Launch, passes: int, seconds: float) -> None:
        stalls, held_back = history.streaks.pop(site, (0, 0.0))
        if passes > 2:
            return
        stalls, seconds = stalls + 1, seconds + held_back
        history.streaks[site] = stalls, seconds if stalls < history.shortest_loop else 0.0
        if stalls >= history.shortest_loop:
            key = (Kind.STALL, site, "", "", busiest.name, busiest.key[1])
            self._emit(key, seconds=seconds, count=stalls if stalls == history.shortest_loop else 1)
