"""Makes events of the calls of compiled programs. It sees every dispatch, so it is written for speed."""

import collections
import time
import weakref
from collections.abc import Sequence

from jaxplace._devices.labels import device_label
from jaxplace._jax import backends, settings
from jaxplace._jax.hooks.listener import Dispatch
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, Ledger, Producer
from jaxplace._model.events import LARGE
from jaxplace._model.programs import Program
from jaxplace._model.sites import Line
from jaxplace._runtime.context import current
from jaxplace._watch import peaks, programs, requests
from jaxplace._watch.arguments import Arguments
from jaxplace._watch.broadcasts import Broadcasts
from jaxplace._watch.call_records import CallRecord
from jaxplace._watch.failures import Failures
from jaxplace._watch.growth import Growths
from jaxplace._watch.levels import Levels, RunningCall
from jaxplace._watch.moves import route_of
from jaxplace._watch.new_arrays import NewArrays
from jaxplace._watch.observer import Observer
from jaxplace._watch.provenance import Provenance
from jaxplace._watch.reuse import Reuse
from jaxplace._watch.sinks import Sinks
from jaxplace._watch.waits import Waits

_LONGEST_ROUTE = 6  # Lines.
_MOST_PROGRAMS = 64  # Described for one function and line. Further ones are only counted.
_MOST_UNREPORTED = 4096


class Calls:
    """Counts each call, and passes it on to the parts that follow arrays from call to call."""

    def __init__(self, sinks: Sinks, ledger: Ledger, waits: Waits, new_arrays: NewArrays) -> None:
        self.observer: Observer | None = None
        self.failures = Failures(sinks.emit, ledger)
        self.reuse = Reuse(sinks.emit)
        self.provenance = Provenance()
        self.levels = Levels(sinks, ledger, self.provenance)
        self._sinks = sinks
        self._ledger = ledger
        self._thread = waits.thread
        self._new_arrays = new_arrays
        self._arguments = Arguments(sinks.emit)
        self._broadcasts = Broadcasts(sinks.emit)
        self._growths = Growths(sinks.emit, ledger)
        self._records: weakref.WeakKeyDictionary[Launch, CallRecord] = weakref.WeakKeyDictionary()
        self._unreported: list[CallRecord] = []
        self._described: dict[tuple[Line, str], set[int]] = collections.defaultdict(set)
        self._last_line: Line | None = None

    def flush(self) -> None:
        """Tell the recorders of the calls that have only been counted so far."""
        for record in self._unreported:
            record.report(self._sinks.recorders)
        self._unreported.clear()

    def forget(self) -> None:
        """Treat the next call of each kind as its first, for the sake of new recorders."""
        self._records.clear()
        self.reuse.forget()
        self.levels.quiet_until = 0.0

    def used(self, entries: Sequence[Entry | None]) -> None:
        """Note that these arrays were read, moved or passed to a call."""
        if self._arguments.open:
            self._arguments.used(entries)
        self.reuse.used(entries)

    def called(self, launch: Launch, dispatch: Dispatch, entries: Sequence[Entry | None]) -> None:
        """Take note of a call, while its temporaries are in the ledger. `entries` are its inputs'."""
        record = self._records.get(launch) or self._first_call(launch, dispatch, entries)
        producer = launch.producer
        location = producer.location
        sinks = self._sinks
        now = time.time()

        self._count(record, producer, now)
        if not producer.jitted:
            first, last = record.first_inputs
            if (
                entries
                and (entries[0] or dispatch.inputs[0]) is first
                and (entries[-1] or dispatch.inputs[-1]) is last
            ):
                record.repetitions += 1

        if self._arguments.open or self.reuse.is_active:
            self.used(entries)
        if record.followed is not None:
            self.reuse.called(record.followed, producer, entries)
        if sinks.allowances and record.program:
            for allowance in sinks.own_allowances():
                allowance.spend("between_devices", producer.site, record.program.collective_bytes)
        if producer.jitted and not location.accelerator:
            self._ran_on_cpu(record, dispatch, entries)
        if producer.jitted and producer.runs >= record.next_sample and location.memories:
            self._sample_step(record, producer, entries, now)
        if record.large_inputs or record.large_outputs:
            large = [entry for position in record.large_inputs if (entry := entries[position])]
            made = [self._ledger.entries[id(dispatch.outputs[position])] for position in record.large_outputs]
            self._new_arrays.computed(producer, dispatch.inputs, large, made)
        if current.get().requests and dispatch.outputs and not dispatch.outputs[0].committed:
            nbytes = sum(origin.footprint.nbytes for origin in launch.origins)
            requests.check(sinks.emit, producer.site, location, nbytes)

        levels = self.levels
        memory = record.only_memory
        if now >= levels.quiet_until or self._ledger.level.get(memory, 0) > levels.highs.get(memory, -1):
            running = RunningCall(launch, record, entries)
            levels.measure(location.memories, now, running)
            if location.device_memories is not location.memories:
                levels.measure(location.device_memories, now, running)
        if self.observer is not None and location.accelerator:
            self.observer.called(launch, record)

    def replayed(self, launch: Launch, record: CallRecord, temporaries: int) -> None:
        """Count a call that a dry run has replayed. What becomes of its arrays is not followed."""
        producer = launch.producer
        now = time.time()
        self._count(record, producer, now)
        record.replays += 1
        if producer.jitted and producer.runs >= record.next_sample:
            self._sample_step(record, producer, (), now)
        memories = producer.location.memories
        if now >= self.levels.quiet_until or self._ledger.level[memories[0]] + temporaries > record.highest:
            self._ledger.grow(launch.temporaries, temporaries)
            record.highest = self._ledger.level[memories[0]]
            self.levels.measure(memories, now, RunningCall(launch, record, ()))
            self._ledger.grow(launch.temporaries, -temporaries)

    def stop_following(self, producer: Producer, record: CallRecord) -> None:
        """Forget a line's latest arguments, as a replayed call does not say what became of them."""
        self._arguments.open.pop(producer, None)
        if record.followed is not None:
            record.followed.carried.clear()

    def _count(self, record: CallRecord, producer: Producer, now: float) -> None:
        if not record.unreported:
            record.first_time = now
            self._unreported.append(record)
            self._sinks.urgent |= len(self._unreported) > _MOST_UNREPORTED
        record.unreported += 1
        record.last_time = now
        if not producer.jitted:
            record.visits += record.line != self._last_line
        self._last_line = record.line
        if record.is_work and producer.location.accelerator:
            recent = self._thread.steps if producer.jitted else self._thread.operations
            recent.total += 1
            recent.latest.append(producer)

    def _sample_step(
        self, record: CallRecord, producer: Producer, entries: Sequence[Entry | None], now: float
    ) -> None:
        """Let each sampler see this step, and note the next one that any of them wants."""
        self.flush()
        recorders = self._sinks.recorders
        call = record.event
        wanted = [
            recorder.stepped(call, record.program, producer, now, self._ledger) for recorder in recorders
        ]
        if producer.location.accelerator and recorders:
            wanted.append(self._growths.sample(producer))
            if record.program and entries:
                if record.made_peak:
                    record.made_peak = False
                    peaks.name_inputs(record.program, entries)
                wanted.append(self._arguments.called(producer, call, record.program, entries))
        record.next_sample = min(wanted, default=0)

    def _first_call(self, launch: Launch, dispatch: Dispatch, entries: Sequence[Entry | None]) -> CallRecord:
        producer = launch.producer
        program = self._describe(launch, dispatch, entries)
        record = self._records[launch] = CallRecord.of(launch, program, dispatch, entries)
        self.failures.note(launch)
        self._broadcasts.note(launch, entries)
        if backends.choice.dry:
            self.provenance.note(launch, program, entries, dispatch.outputs)
        if not producer.jitted:
            _extend_route(producer, entries)
        elif program:
            peaks.name_inputs(program, entries)
            if producer.location.accelerator and self._sinks.recorders:
                record.followed = self.reuse.follow(record.event, program)
        return record

    def _describe(
        self, launch: Launch, dispatch: Dispatch, entries: Sequence[Entry | None]
    ) -> Program | None:
        """Return the call's program, unless it is a small eager operation or one of too many."""
        producer = launch.producer
        executable = launch.executable
        if executable is None:
            return None
        if not producer.jitted and sum(executable.sizes) < LARGE and len(producer.location.devices) <= 1:
            return None
        described = self._described[producer.site.location, producer.name]
        # A program with no arguments takes little room in a trace, and Keras makes one for each variable.
        if len(described) >= _MOST_PROGRAMS and executable.number not in described and dispatch.inputs:
            return None
        described.add(executable.number)
        return programs.describe(executable, producer, dispatch, entries)

    def _ran_on_cpu(self, record: CallRecord, dispatch: Dispatch, entries: Sequence[Entry | None]) -> None:
        """Report a jitted call on the CPU, unless there is nothing else or the default device is the CPU."""
        default = settings.default_device()
        if default is not None and not isinstance(default, str):
            default = device_label(default)
        if backends.has_accelerator() and not (default and default.startswith("cpu")):
            record.on_cpu = record.on_cpu or programs.step_on_cpu(record.event, dispatch, entries)
            self._sinks.emit(record.on_cpu)


def _extend_route(operation: Producer, inputs: Sequence[Entry | None]) -> None:
    """Note the lines that an eager operation's inputs came through, if no jitted function made any."""
    routes = [route_of(entry) for entry in inputs if entry]
    if all(routes):
        sites = {site.location: site for route in (*routes, [operation.site]) for site in route}
        operation.route = tuple(sites.values())[-_LONGEST_ROUTE:]
