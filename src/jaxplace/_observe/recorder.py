"""Counts one process's events for one watch, in bounded memory, and writes them out as the run goes."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from jaxplace._observe import sites
from jaxplace._trace import records
from jaxplace._trace.folder import Journal
from jaxplace._trace.model import TRAFFIC, Holder, Kind, Memory, Process, Span, Tally

if TYPE_CHECKING:
    from jaxplace._observe.ledger import Ledger

# Kind, site, source, target, name, and the site of the event's cause.
Key = tuple[Kind, int, str, str, str, int]

_MOST_TALLIES = 20_000
_MOST_SPANS = 4096
_MOST_POINTS = 512
_MOST_HOLDERS = 20
_TIMED = TRAFFIC | {Kind.BACKEND}


def largest_holders(holders: Mapping[int, int]) -> list[Holder]:
    largest = sorted(holders.items(), key=lambda item: -item[1])[:_MOST_HOLDERS]
    return [Holder(sites.table[~site if site < 0 else site], nbytes, site < 0) for site, nbytes in largest]


class _Gauge:
    """One device's peak, and its highest level in each of a bounded number of intervals."""

    def __init__(self) -> None:
        self.live, self.peak, self.peak_time = 0, -1, 0.0
        self.holders: dict[int, int] = {}
        self.series: list[tuple[float, int]] = []
        self.reported: dict[str, int] = {}
        self.interval, self.until, self.high = 0.0002, 0.0, 0

    def next_interval(self, now: float, level: int) -> None:
        if len(self.series) >= _MOST_POINTS:
            pairs = zip(self.series[::2], self.series[1::2], strict=True)
            self.series = [(first[0], max(first[1], second[1])) for first, second in pairs]
            self.interval = max(2 * self.interval, (now - self.series[0][0]) / _MOST_POINTS)
        self.series.append((now, level))
        self.until, self.high = now + self.interval, level

    def memory(self) -> Memory:
        holders = largest_holders(self.holders)
        return Memory(self.live, self.peak, self.peak_time, holders, list(self.series), self.reported)


class Recorder:
    """Callers hold the observer's lock."""

    def __init__(self, process: Process, folder: Path | None) -> None:
        self.process = process
        self.urgent = False  # Whether something new has happened, which a crash should not lose.
        self.gauges: dict[str, _Gauge] = {}
        self._tallies: dict[Key, tuple[int, Tally]] = {}
        self._changed: dict[int, Tally] = {}
        self._journal = folder and Journal(folder, process)
        self._timed_events, self._stride, self._spans_written = 0, 1, 0
        self._memory_written = 0.0

    def add(self, key: Key, now: float, nbytes: int, seconds: float, syncs: int, count: int) -> None:
        number, tally = self._tallies.get(key) or self._new_tally(key, now)
        tally.count += count
        self._changed[number] = tally
        if nbytes or syncs or seconds:
            tally.nbytes += nbytes
            tally.syncs += syncs
            tally.seconds += seconds
            if key[0] in _TIMED:
                self._timed_events += 1
                if self._timed_events % self._stride == 0 or tally.count == 1:
                    self._add_span(Span(now, seconds, number, threading.current_thread().name, nbytes))

    def _new_tally(self, key: Key, now: float) -> tuple[int, Tally]:
        kind, site, source, target, name, origin = key
        if len(self._tallies) >= _MOST_TALLIES:  # Totals stay exact; only the line is lost.
            site, name, origin = sites.UNKNOWN, "", sites.UNKNOWN
            key = (kind, site, source, target, name, origin)
        if key not in self._tallies:
            cause = sites.table[origin] if origin else None
            tally = Tally(kind, sites.table[site], source, target, name, cause, first=now)
            self._tallies[key] = len(self._tallies), tally
            self.process.tallies[self._tallies[key][0]] = tally
            self.urgent = self.urgent or kind != Kind.COMPUTE
        return self._tallies[key]

    def _add_span(self, span: Span) -> None:
        self.process.spans.append(span)
        if len(self.process.spans) >= _MOST_SPANS:
            del self.process.spans[1::2]
            self._stride = 2 * self._stride + 1  # Odd, so that it does not keep step with the program's loop.
            self._spans_written = -1

    def measure(self, memory: str, ledger: "Ledger", now: float) -> None:
        level, gauge = ledger.level[memory], self.gauges.get(memory)
        if gauge is None:
            gauge = self.gauges[memory] = _Gauge()
        gauge.live = level
        if level > gauge.peak:
            gauge.peak, gauge.peak_time, gauge.holders = level, now, ledger.holders[memory].copy()
        if now >= gauge.until:
            gauge.next_interval(now, level)
        elif level > gauge.high:
            gauge.high = level
            gauge.series[-1] = (gauge.series[-1][0], level)

    def note_problem(self, problem: str) -> None:
        if problem not in self.process.problems and len(self.process.problems) < 10:
            self.process.problems.append(problem)
            self.urgent = True

    def update_memory(self) -> None:
        self.process.memory = {name: gauge.memory() for name, gauge in self.gauges.items()}

    def write(self, *, final: bool = False) -> None:
        """Write what has changed. A failure is noted and tried again later, never raised."""
        process, journal, self.urgent = self.process, self._journal, False
        process.updated = time.time()
        if not journal:
            return
        everything = final or journal.wants_rewrite or self._spans_written < 0
        tallies = process.tallies if everything else self._changed
        lines = [records.tally_record(number, tally) for number, tally in tallies.items()]
        if spans := process.spans[0 if everything else self._spans_written :]:
            lines.append(records.spans_record(spans))
        if everything or process.updated - self._memory_written > 0.25:
            self._memory_written = process.updated
            self.update_memory()
            lines += [records.memory_record(name, memory) for name, memory in process.memory.items()]
        # The last record says whether the file is whole, so a file that is cut short never claims to be.
        state = records.process_record(process)
        try:
            if everything:
                journal.rewrite([state | {"complete": False}, *lines, state])
            else:
                journal.append([*lines, state])
        except OSError as error:
            self.note_problem(f"writing the trace failed: {error.strerror or error}")
            self.urgent = False
        else:
            self._changed.clear()
            self._spans_written = len(process.spans)
