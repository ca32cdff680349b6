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
from jaxplace._model.programs import Change, Program, Step, merged
from jaxplace._model.recording import Process, Span, Tally
from jaxplace._model.sites import UNKNOWN
from jaxplace._trace import records
from jaxplace._trace.folder import Journal
from jaxplace._trace.windows import WARM_UP
from jaxplace._watch.gauges import Gauge

if TYPE_CHECKING:
    from jaxplace._ledger.ledger import Ledger, Producer

_MOST_TALLIES = 20_000
_MOST_ARGUMENTS = 200_000
_MOST_SPANS = 4096
_MOST_STEPS = 1024
_FIRST_STEPS = 64
_MOST_CHANGES = 16_384  # In all the steps.
_MOST_DEVICES = 32
_DROPPED = -1  # In place of the number of a tally that there was no room for.
_URGENT = (AllocationFailure, BackendStart, Crash, RemoteDeviceUse)  # A crash often follows.
_TIMED = (Traffic, BackendStart, Compile)


class Recorder:
    """Builds one `Process` of a trace. Callers hold the bookkeeper's lock."""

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
        self._at_step: dict[int, tuple[int, int, int, float]] = {}  # Each tally's sums at the last sample.
        self._unplaced: tuple[Change, ...] = ()  # Those of dropped samples, which the next one takes over.
        self._changes = 0
        self._timed_events = 0
        self._span_stride = 1
        self._spans_written = 0
        self._steps_written = 0
        self._requests_written = 0
        self._thinned = False
        self._memory_written = 0.0

    def add(
        self, event: Event, now: float, count: int, nbytes: int = 0, seconds: float = 0, syncs: int = 0
    ) -> int:
        """Count an event, and return the number of its tally."""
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
        """Count calls that were made from `since` to `last`, and return the number of their tally."""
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
        """Add an event to the timeline. When that is full, keep every other one from then on."""
        self.process.spans.append(span)
        if len(self.process.spans) >= _MOST_SPANS:
            del self.process.spans[1::2]
            # An odd stride does not keep step with the program's loop.
            self._span_stride = 2 * self._span_stride + 1
            self._thinned = True

    def stepped(
        self, call: Call, program: Program | None, producer: "Producer", now: float, ledger: "Ledger"
    ) -> int:
        """Sample a jitted call if it is due, and return the next run of `producer` that will be."""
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
        """Store a sample of a step, with what each tally has gained since the last sample."""
        tally = self.add_calls(call, program, now, 0)
        changes = []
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
        """Drop every other sample but the first few. Its changes pass to the next that is kept."""
        self._step_stride *= 2
        kept: list[Step] = []
        dropped = []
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
        """Update the memories' gauges. Returns the fullest memory, if that is at a new peak."""
        held = None  # One copy serves all the memories.
        fullest = None
        highest = -1
        for memory in memories:
            level = ledger.level[memory]
            gauge = self.gauges.get(memory) or self.gauges.setdefault(memory, Gauge())
            gauge.live = level
            if level > highest:
                highest = level
                fullest = memory if level > gauge.peak else None
            if level > gauge.peak:
                gauge.peak = level
                gauge.peak_time = now
                held = held or ledger.held.copy()
                gauge.held = held
            if now >= gauge.until:
                gauge.next_interval(now, level)
            elif level > gauge.high:
                gauge.high = level
                gauge.series[-1] = (gauge.series[-1][0], level)
        return fullest

    def note_problem(self, problem: str) -> None:
        """Say in the trace that something was not recorded."""
        if problem not in self.process.problems and len(self.process.problems) < 10:
            self.process.problems.append(problem)
            self.urgent = True

    def update_memory(self) -> None:
        """Copy the gauges into the process. Of a great many devices, only the fullest are kept."""
        fullest = sorted(self.gauges, key=lambda name: (not on_accelerator(name), -self.gauges[name].peak))
        kept = {*fullest[:_MOST_DEVICES], *(name for name in fullest if not on_accelerator(name))}
        self.process.memory = {
            name: gauge.memory(name) for name, gauge in self.gauges.items() if name in kept
        }

    def write(self, *, final: bool = False) -> None:
        """Write what has changed. A failure is noted and tried again later, never raised."""
        process = self.process
        journal = self.journal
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
                requests=process.requests[self._requests_written :],
                memory=process.memory if with_memory else {},
            )
        # The last record says whether the file is whole, so a file that is cut short never claims to be.
        lines = records.contents(changes)
        state = records.state(process)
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
            self._requests_written = len(process.requests)
            self._thinned = False
