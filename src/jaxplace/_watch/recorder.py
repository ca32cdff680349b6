"""Counts one process's events for one watch, in bounded memory, and writes them out as the run goes."""

import dataclasses
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxplace._model.events import (
    AllocationFailure,
    BackendStart,
    Call,
    Compile,
    Crash,
    Event,
    RemoteDeviceUse,
    Traffic,
)
from jaxplace._model.labels import on_accelerator
from jaxplace._model.memory import Memory
from jaxplace._model.programs import Change, Program, Step, merged
from jaxplace._model.recording import Process, Span, Tally
from jaxplace._model.sites import UNKNOWN, Site
from jaxplace._trace import records
from jaxplace._trace.folder import Journal
from jaxplace._trace.windows import WARM_UP

if TYPE_CHECKING:
    from jaxplace._ledger.ledger import Account, Ledger, Producer
    from jaxplace._watch.peaks import Snapshot

_MOST_TALLIES = 20_000
_MOST_ARGUMENTS = 200_000
_MOST_SPANS = 4096
_MOST_STEPS = 1024
_FIRST_STEPS = 64
_MOST_CHANGES = 16_384  # In all the steps.
_MOST_POINTS = 512
_MOST_DEVICES = 32
_MOST_HOLDERS = 20
_DROPPED = -1
_URGENT = (AllocationFailure, BackendStart, Crash, RemoteDeviceUse)  # A crash often follows.
_TIMED = (Traffic, BackendStart, Compile)


@dataclasses.dataclass(slots=True)
class Gauge:
    """One device's peak, and its highest level in each of a bounded number of intervals."""

    live: int = 0
    peak: int = -1
    peak_time: float = 0.0
    held: "dict[Account, int]" = dataclasses.field(default_factory=dict)
    site: Site | None = None
    program: int | None = None
    snapshot: "Snapshot | None" = None
    named_at: int = 0  # The level at the snapshot.
    series: list[tuple[float, int]] = dataclasses.field(default_factory=list)
    reported: dict[str, int] = dataclasses.field(default_factory=dict)
    interval: float = 0.0002
    until: float = 0.0
    high: int = 0

    def next_interval(self, now: float, level: int) -> None:
        if len(self.series) >= _MOST_POINTS:
            pairs = zip(self.series[::2], self.series[1::2], strict=True)
            self.series = [(first[0], max(first[1], second[1])) for first, second in pairs]
            self.interval = max(2 * self.interval, (now - self.series[0][0]) / _MOST_POINTS)
        self.series.append((now, level))
        self.until = now + self.interval
        self.high = level

    def memory(self, name: str) -> Memory:
        from jaxplace._ledger.ledger import holders  # There is a gauge only once JAX is there.

        largest = holders(self.held, name)[:_MOST_HOLDERS]
        named = self.snapshot.named() if self.snapshot else []
        series = list(self.series)
        return Memory(
            self.live,
            self.peak,
            self.peak_time,
            largest,
            series,
            self.reported,
            named,
            self.site,
            self.program,
            self.snapshot.causes() if self.snapshot else [],
        )


class Recorder:
    """Callers hold the bookkeeper's lock."""

    def __init__(self, process: Process, folder: Path | None) -> None:
        self.process = process
        self.urgent = False  # Whether something new has happened, which a crash should not lose.
        self.gauges: dict[str, Gauge] = {}
        self.journal = Journal(folder, process) if folder else None
        self._tallies: dict[Event, tuple[int, Tally[Event]]] = {}
        self._changed: dict[int, Tally[Event]] = {}
        self._new_programs: dict[int, Program] = {}
        self._arguments = 0
        self._runs_before: dict[Producer, int] = {}
        self._step_stride = 1
        self._since_step: dict[int, Tally[Event]] = {}
        self._at_step: dict[int, tuple[int, int, int, float]] = {}
        self._unplaced: tuple[Change, ...] = ()
        self._changes = 0
        self._timed_events = 0
        self._span_stride = 1
        self._spans_written = 0
        self._steps_written = 0
        self._thinned = False
        self._memory_written = 0.0

    def add(
        self, event: Event, now: float, count: int, nbytes: int = 0, seconds: float = 0, syncs: int = 0
    ) -> int:
        """Returns the number of the event's tally."""
        number, tally = self._tallies.get(event) or self._new_tally(event, now)
        tally.count += count
        tally.last = max(tally.last, now)
        if number == _DROPPED:
            return number
        self._changed[number] = self._since_step[number] = tally
        if nbytes or syncs or seconds:
            tally.nbytes += nbytes
            tally.syncs += syncs
            tally.seconds += seconds
            if isinstance(event, _TIMED):
                self._timed_events += 1
                if self._timed_events % self._span_stride == 0 or tally.count == 1:
                    self._add_span(Span(now, seconds, number, threading.current_thread().name, nbytes))
        return number

    def add_calls(
        self, call: Call, program: Program | None, since: float, count: int, last: float = 0
    ) -> int:
        is_new = call.program is not None and call.program not in self.process.programs
        if is_new and call.program and program and self._arguments < _MOST_ARGUMENTS:
            self.process.programs[call.program] = self._new_programs[call.program] = program
            self._arguments += len(program.arguments) + 16
        number = self.add(call, since, count)
        if number != _DROPPED:
            tally = self.process.tallies[number]
            tally.last = max(tally.last, last)
        return number

    def _new_tally(self, event: Event, now: float) -> tuple[int, Tally[Event]]:
        if len(self._tallies) >= _MOST_TALLIES:  # Totals stay exact; only the line is lost.
            self.note_problem("the program has too many different lines, so some events have none")
            if isinstance(event, Call):
                event = Call(UNKNOWN, "", event.devices)
            elif isinstance(event, Compile):
                event = Compile(UNKNOWN, "", event.jitted)
            elif isinstance(event, Traffic):
                event = dataclasses.replace(event, site=UNKNOWN)
            else:
                return _DROPPED, Tally(event)
        if event not in self._tallies:
            number = len(self._tallies)
            self.process.tallies[number] = Tally(event, count=0, first=now)
            self._tallies[event] = number, self.process.tallies[number]
            self.urgent |= isinstance(event, _URGENT) or self.process.worker
        return self._tallies[event]

    def _add_span(self, span: Span) -> None:
        self.process.spans.append(span)
        if len(self.process.spans) >= _MOST_SPANS:
            del self.process.spans[1::2]
            self._span_stride = (
                2 * self._span_stride + 1
            )  # Odd, so as not to keep step with the program's loop.
            self._thinned = True

    def stepped(
        self, call: Call, program: Program | None, producer: "Producer", now: float, ledger: "Ledger"
    ) -> int:
        """Returns the next run of `producer` that is worth telling of."""
        number = producer.runs - self._runs_before.setdefault(producer, producer.runs - 1)
        if number % self._step_stride == 0:
            self._add_step(call, program, producer, number, now, ledger)
        return producer.runs + self._step_stride - number % self._step_stride

    def _add_step(
        self,
        call: Call,
        program: Program | None,
        producer: "Producer",
        number: int,
        now: float,
        ledger: "Ledger",
    ) -> None:
        tally, changes = self.add_calls(call, program, now, 0), []
        for key, sums in self._since_step.items():
            count, nbytes, syncs, seconds = self._at_step.get(key, (0, 0, 0, 0.0))
            self._at_step[key] = sums.count, sums.nbytes, sums.syncs, sums.seconds
            added = sums.count - count, sums.nbytes - nbytes, sums.syncs - syncs
            changes.append(Change(key, *added, round(sums.seconds - seconds, 6)))
        self._since_step.clear()
        level = ledger.level[producer.location.memories[0]]
        self.process.steps.append(Step(tally, number, now, level, (*self._unplaced, *changes)))
        self._changes += len(changes)
        self._unplaced = ()
        if len(self.process.steps) >= _MOST_STEPS or self._changes > _MOST_CHANGES + 4 * len(self._tallies):
            self._thin_steps()

    def _thin_steps(self) -> None:
        """Keep every other one, and the first few. The changes of the rest pass to the next that is kept."""
        self._step_stride *= 2
        kept, dropped = list[Step](), []
        for step in self.process.steps:
            dropped.append(step.changes)
            if step.number % self._step_stride == 0 or (step.number <= WARM_UP and len(kept) < _FIRST_STEPS):
                kept.append(step._replace(changes=merged(dropped)))
                dropped.clear()
        self.process.steps[:] = kept
        self._unplaced = merged(dropped)
        self._changes = sum(len(step.changes) for step in kept if step.number > WARM_UP)
        self._thinned = True

    def measure(self, memories: Sequence[str], ledger: "Ledger", now: float) -> str | None:
        """Returns the fullest of `memories`, if that is at a new peak."""
        held, fullest, highest = None, None, -1
        for memory in memories:
            level = ledger.level[memory]
            gauge = self.gauges.get(memory) or self.gauges.setdefault(memory, Gauge())
            gauge.live = level
            if level > highest:
                fullest, highest = memory if level > gauge.peak else None, level
            if level > gauge.peak:
                gauge.peak = level
                gauge.peak_time = now
                gauge.held = held = held or ledger.held.copy()
            if now >= gauge.until:
                gauge.next_interval(now, level)
            elif level > gauge.high:
                gauge.high = level
                gauge.series[-1] = (gauge.series[-1][0], level)
        return fullest

    def note_problem(self, problem: str) -> None:
        if problem not in self.process.problems and len(self.process.problems) < 10:
            self.process.problems.append(problem)
            self.urgent = True

    def update_memory(self) -> None:
        """Of a great many devices, only the fullest are kept."""
        fullest = sorted(self.gauges, key=lambda name: (not on_accelerator(name), -self.gauges[name].peak))
        kept = {*fullest[:_MOST_DEVICES], *(name for name in fullest if not on_accelerator(name))}
        self.process.memory = {
            name: gauge.memory(name) for name, gauge in self.gauges.items() if name in kept
        }

    def write(self, *, final: bool = False) -> None:
        """Write what has changed. A failure is noted and tried again later, never raised."""
        process, journal = self.process, self.journal
        self.urgent = False
        process.updated = time.time()
        if not journal:
            return
        everything = journal.wants_rewrite or self._thinned
        with_memory = everything or final or process.updated - self._memory_written > 0.25
        if with_memory:
            self._memory_written = process.updated
            self.update_memory()
        changes = process
        if not everything:
            changes = Process(
                tallies=self._changed,
                programs=self._new_programs,
                spans=process.spans[self._spans_written :],
                steps=process.steps[self._steps_written :],
                memory=process.memory if with_memory else {},
            )
        # The last record says whether the file is whole, so a file that is cut short never claims to be.
        lines, state = records.contents(changes), records.state(process)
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
            self._new_programs.clear()
            self._spans_written = len(process.spans)
            self._steps_written = len(process.steps)
            self._thinned = False
