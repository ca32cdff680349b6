"""Makes events of what the hooks and the ledger report, and hands them to every watch and budget."""

import collections
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self, cast

import jax

from jaxplace._devices import opening
from jaxplace._devices.labels import device_label, is_local
from jaxplace._dry_run import hollow
from jaxplace._jax import backends, executables, hooks, settings
from jaxplace._jax.hooks.listener import Dispatch, thread
from jaxplace._ledger import bookkeeper
from jaxplace._ledger.bookkeeper import guarded
from jaxplace._ledger.footprint import Footprint
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, holders
from jaxplace._ledger.transfers import Transfer
from jaxplace._model import events
from jaxplace._model.events import LARGE, Event
from jaxplace._model.labels import HOST, on_accelerator
from jaxplace._model.programs import Program
from jaxplace._model.sites import Line, Site
from jaxplace._runtime import context, patches, stack, threads
from jaxplace._runtime.context import current
from jaxplace._runtime.shared import Shared
from jaxplace._types import Device
from jaxplace._watch import naming, peaks, programs, requests
from jaxplace._watch.allowance import Allowance
from jaxplace._watch.arguments import Arguments
from jaxplace._watch.crashes import Crashes
from jaxplace._watch.failures import Failures, is_out_of_memory
from jaxplace._watch.growth import Growths
from jaxplace._watch.moves import Moves, route_of
from jaxplace._watch.new_arrays import NewArrays
from jaxplace._watch.observer import MemoryView, ObservedCall, Observer
from jaxplace._watch.provenance import Provenance
from jaxplace._watch.recorder import Gauge, Recorder
from jaxplace._watch.reuse import Followed, Reuse
from jaxplace._watch.uploads import Uploads
from jaxplace._watch.waits import FETCHING, Waits

_REMOTE_BACKEND = (
    "This is a Pathways backend, which jaxplace has never been tried on. Its workers' hosts are not watched."
)
_LONGEST_ROUTE = 6
_WORTH_NAMING = 4 * 2**20
_MOST_PROGRAMS = 64  # Described for one function and line. Further ones are only counted.


@dataclass(eq=False, slots=True)
class _Note:
    """A launch's event. A call only counts itself here, and the recorders hear of it later."""

    event: events.Call
    program: Program | None
    large_inputs: list[int]
    large_outputs: list[int]
    is_work: bool
    only_memory: str  # If the call touches no other.
    line: Line
    ends: tuple[object, object]  # The first and last input of its first call, as entries or numbers.
    next_step: int = 0  # The run of its producer at which something wants to hear of a step.
    made_peak: bool = False  # Then its results get their names as the next call's arguments.
    visits: int = 0
    repetitions: int = -1
    last: float = 0.0
    unreported: int = 0
    since: float = 0.0
    on_cpu: events.StepOnCpu | None = None
    followed: Followed | None = None


class Watcher:
    """The follower of the bookkeeper, and the listener of the hooks on the host. They share one lock."""

    def __init__(self) -> None:
        self.recorders: list[Recorder] = []
        self.allowances: list[Allowance] = []
        self.observer: Observer | None = None
        self.urgent = False
        self._notes: weakref.WeakKeyDictionary[Launch, _Note] = weakref.WeakKeyDictionary()
        self._running: tuple[Launch, _Note, Sequence[Entry | None]] | None = None
        self._provenance = Provenance()
        self._waits = Waits(self.emit)
        self._thread = self._waits.thread
        self._new_arrays = NewArrays(self.emit)
        self._uploads = Uploads(self.emit, self._waits)
        self._arguments = Arguments(self.emit)
        self._reuse = Reuse(self.emit)
        self._last_line: Line | None = None
        self._unreported: list[_Note] = []
        self._described: dict[tuple[Line, str], set[int]] = collections.defaultdict(set)
        self._failures = Failures()
        self._last_failure = 0
        # Until this time, no recorder needs to hear of a level up to these.
        self._quiet_until = 0.0
        self._highs: dict[str, int] = {}

    def __enter__(self) -> Self:
        threads.install()
        with ExitStack() as installed:
            self.books = installed.enter_context(bookkeeper.shared.used())
            self.ledger = self.books.ledger
            self.memory = MemoryView(self.books, lambda: self.recorders, self.measure)
            self._growths = Growths(self.emit, self.ledger)
            self._moves = Moves(
                self.emit, self.ledger, self._waits, self._uploads, self._new_arrays, self._used
            )
            self.crashes = Crashes(self.ledger)
            executables.refusal_listeners.append(self._call_failed)
            installed.callback(executables.refusal_listeners.remove, self._call_failed)
            installed.enter_context(hooks.install_for_host(self))
            installed.enter_context(settings.follow_default_device(self.follow_request))
            installed.enter_context(patches.apply([patches.Patch(Future, "result", self._wrap_result)]))
            threads.watchers.append(self)
            installed.callback(threads.watchers.remove, self)
            self.books.follow(self)
            installed.callback(self.books.follow, None)
            self._installed = installed.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._installed.close()

    def set_recorders(self, recorders: list[Recorder]) -> None:
        self.flush()
        self.recorders = recorders
        self._notes.clear()  # They were for the old recorders.
        self._reuse.forget()
        self._quiet_until = 0.0
        self.urgent = any(recorder.process.worker for recorder in recorders)

    def add_allowance(self, allowance: Allowance) -> None:
        self.allowances.append(allowance)
        self._quiet_until = 0.0

    def emit(self, event: Event, nbytes: int = 0, seconds: float = 0.0, syncs: int = 0) -> None:
        now = time.time()
        for recorder in self.recorders:
            recorder.add(event, now, 1, nbytes, seconds, syncs)
            self.urgent |= recorder.urgent
        if self.allowances:
            # A callback runs on a thread of the runtime's, which has no context.
            for allowance in (
                self.allowances if isinstance(event, events.Callback) else self._own_allowances()
            ):
                allowance.add(event, nbytes, syncs)

    def record(self, event: Event, count: int = 1) -> None:
        """Add an event that did not come from a hook."""
        with self.books.lock:
            for recorder in self.recorders:
                recorder.add(event, time.time(), count)

    def flush(self) -> None:
        for note in self._unreported:
            for recorder in self.recorders:
                call = note.event
                recorder.add_calls(call, note.program, note.since, note.unreported, note.last)
                if note.visits:
                    recorder.add(events.Visit(call.site), note.since, note.visits)
                if note.repetitions > 0:
                    recorder.add(events.Repetition(call.site, call.function), note.since, note.repetitions)
            note.unreported = note.visits = 0
            note.repetitions = min(note.repetitions, 0)
        self._unreported.clear()

    def catch_up(self) -> None:
        self.flush()
        try:
            self.ledger.sweep()
        except Exception as error:
            self.broke(error)

    def settle(self) -> None:
        """Write what a crash should not lose. A worker writes everything, as workers are often killed."""
        self.flush()
        self.urgent = any(recorder.process.worker for recorder in self.recorders)
        for recorder in self.recorders:
            if recorder.urgent or recorder.process.worker:
                recorder.write()

    def measure(self, memories: Sequence[str], now: float) -> None:
        for recorder in self.recorders:
            if fullest := recorder.measure(memories, self.ledger, now):
                self._explain_peak(recorder.gauges[fullest], fullest)
        for allowance in self._own_allowances() if self.allowances else ():
            allowance.measure(memories)
        if len(memories) == 1 and self.recorders and not self.allowances:
            gauges = [recorder.gauges[memories[0]] for recorder in self.recorders]
            self._highs = {memories[0]: min(gauge.high for gauge in gauges)}
            self._quiet_until = min(gauge.until for gauge in gauges)
        else:
            self._quiet_until = 0.0

    def _explain_peak(self, gauge: Gauge, memory: str) -> None:
        """Naming every array takes time, so it is done for each new line at the peak, and each rise of 2%."""
        launch, note, entries = self._running or (None, None, ())
        site = note.event.site if note else stack.here()
        is_new = note is not None and note.event.jitted and site != gauge.site
        if gauge.peak >= _WORTH_NAMING and (is_new or gauge.peak > 1.02 * gauge.named_at):
            if note and note.program and note.event.jitted:
                peaks.name_inputs(note.program, entries)
                note.made_peak, note.next_step = True, 0
            provenance = self._provenance if backends.choice.dry else None
            gauge.snapshot = peaks.take(self.ledger, memory, provenance, launch)
            gauge.named_at = gauge.peak
        gauge.site = site
        gauge.program = note.event.program if note else None

    def _own_allowances(self) -> Sequence[Allowance]:
        return cast(Sequence[Allowance], current.get().budgets)

    def broke(self, error: Exception) -> None:
        problem = f"an event could not be recorded: {type(error).__name__}: {error}"[:300]
        for recorder in self.recorders:
            recorder.note_problem(problem)
        for allowance in self.allowances:
            allowance.problem = problem

    def called(self, launch: Launch, dispatch: Dispatch, entries: Sequence[Entry | None]) -> None:
        note = self._notes.get(launch) or self._new_note(launch, dispatch, entries)
        producer = launch.producer
        location = producer.location
        now = time.time()
        if not note.unreported:
            note.since = now
            self._unreported.append(note)
            self.urgent |= len(self._unreported) > 4096
        note.unreported += 1
        note.last = now
        if not producer.jitted:
            note.visits += note.line != self._last_line
            first, last = note.ends
            if (
                entries
                and (entries[0] or dispatch.inputs[0]) is first
                and (entries[-1] or dispatch.inputs[-1]) is last
            ):
                note.repetitions += 1
        self._last_line = note.line
        if self._arguments.open or self._reuse.is_active:
            self._used(entries)
        if note.followed is not None:
            self._reuse.called(note.followed, producer, entries)
        if self.allowances and note.program:
            for allowance in self._own_allowances():
                allowance.spend("between_devices", producer.site, note.program.collective_bytes)
        if location.accelerator:
            if note.is_work:
                history = self._thread.steps if producer.jitted else self._thread.operations
                history.total += 1
                history.latest.append(producer)
        elif producer.jitted:
            self._ran_on_cpu(note, dispatch, entries)
        if producer.jitted and producer.runs >= note.next_step and location.memories:
            self.flush()
            wanted = [r.stepped(note.event, note.program, producer, now, self.ledger) for r in self.recorders]
            if location.accelerator and self.recorders:
                wanted.append(self._growths.sample(producer))
                if note.program:
                    if note.made_peak:
                        note.made_peak = False
                        peaks.name_inputs(note.program, entries)
                    wanted.append(self._arguments.called(producer, note.event, note.program, entries))
            note.next_step = min(wanted, default=0)
        if note.large_inputs or note.large_outputs:
            large = [entry for position in note.large_inputs if (entry := entries[position])]
            made = [self.ledger.entries[id(dispatch.outputs[position])] for position in note.large_outputs]
            self._new_arrays.computed(producer, dispatch.inputs, large, made)
        if current.get().requests and dispatch.outputs and not dispatch.outputs[0].committed:
            requests.check(
                self.emit, producer.site, location, sum(o.footprint.nbytes for o in launch.origins)
            )
        memory = note.only_memory
        if now >= self._quiet_until or self.ledger.level.get(memory, 0) > self._highs.get(memory, -1):
            self._running = launch, note, entries
            self.measure(location.memories, now)
            if location.device_memories is not location.memories:
                self.measure(location.device_memories, now)
            self._running = None
        if self.observer is not None and location.accelerator:
            self.observer.called(_observed(launch, note, dispatch, entries))

    def _used(self, entries: Sequence[Entry | None]) -> None:
        if self._arguments.open:
            self._arguments.used(entries)
        self._reuse.used(entries)

    def _new_note(self, launch: Launch, dispatch: Dispatch, entries: Sequence[Entry | None]) -> _Note:
        producer, executable, program = launch.producer, launch.executable, None
        if executable and (
            producer.jitted or sum(executable.sizes) >= LARGE or producer.location.devices[1:]
        ):
            described = self._described[producer.site.location, producer.name]
            # A program with no arguments takes little room, and Keras makes one for each variable.
            if len(described) < _MOST_PROGRAMS or executable.number in described or not dispatch.inputs:
                described.add(executable.number)
                program = programs.describe(executable, producer, dispatch, entries)
                if producer.jitted:
                    peaks.name_inputs(program, entries)
        self._failures.note(launch)
        if backends.choice.dry:
            self._provenance.note(launch, program, entries, dispatch.outputs)
        if not producer.jitted and all(routes := [route_of(entry) for entry in entries if entry]):
            sites = {site.location: site for route in (*routes, [producer.site]) for site in route}
            producer.route = tuple(sites.values())[-_LONGEST_ROUTE:]
        number = executable.number if executable and program else None
        scoped = settings.thread_default_device() is not None
        self._notes[launch] = note = _Note(
            events.Call(
                producer.site, producer.name, producer.location.label, producer.jitted, number, scoped
            ),
            program,
            large_inputs=[i for i, entry in enumerate(entries) if entry and entry.footprint.nbytes >= LARGE],
            large_outputs=[i for i, origin in enumerate(launch.origins) if origin.footprint.nbytes >= LARGE],
            only_memory=producer.location.label
            if len(producer.location.memories) == 1
            and producer.location.label == producer.location.memory_label
            else "",
            line=producer.site.location,
            ends=(_identity(entries, dispatch, 0), _identity(entries, dispatch, -1)),
            is_work=producer.jitted or producer.name not in FETCHING,
        )
        if program and producer.jitted and producer.location.accelerator and self.recorders:
            note.followed = self._reuse.follow(note.event, program)
        return note

    def _ran_on_cpu(self, note: _Note, dispatch: Dispatch, entries: Sequence[Entry | None]) -> None:
        default = settings.default_device()
        asked = default is not None and (default if isinstance(default, str) else device_label(default))
        if backends.has_accelerator() and not (asked and asked.startswith("cpu")):
            note.on_cpu = note.on_cpu or programs.step_on_cpu(note.event, dispatch, entries)
            self.emit(note.on_cpu)

    def transferring(self, transfer: Transfer, site: Site, whole: bool, by_jit: bool) -> None:
        self._moves.transferring(transfer, site, whole, by_jit)

    def placed(self, array: jax.Array, entry: Entry, site: Site, uploaded: bool) -> None:
        where = entry.footprint
        if not array.committed:
            if uploaded and where.nbytes >= LARGE:
                self._new_arrays.uploaded(entry)
            requests.check(self.emit, site, where.location, where.nbytes)
        self.measure(where.location.memories, time.time())

    def follow_request(self, device: Device | str | None) -> Callable[[], None]:
        """Remember what a `jax.default_device` block asks for, to hold threads and children to it."""
        if device is not None and not isinstance(device, str):
            if not is_local(device):
                self._chose_remote(device)
            device = device_label(device)
        return requests.begin(device)

    @guarded
    def _chose_remote(self, device: Device) -> None:
        self.emit(events.RemoteDeviceUse(stack.here(), device_label(device)))

    @guarded
    def read(self, array: jax.Array, seconds: float, was_cached: bool, was_ready: bool) -> None:
        entry = self.ledger.find(array)
        where = entry.footprint
        self._used([entry])
        # A GPU's array keeps the value that it has sent. The stand-in's does not, so we remember.
        if was_cached or entry.details().fetched or not where.in_accelerator_memory:
            return
        entry.details().fetched = True
        site = stack.here()
        self.emit(events.Read(site, where.location.label, HOST), where.nbytes, seconds, not was_ready)
        if not was_ready:
            self._waits.waited(site, [entry], seconds)
        if where.nbytes >= LARGE:
            self._new_arrays.used(entry)
            self._uploads.downloaded(site, where.nbytes)

    @guarded
    def waited(self, arrays: Sequence[jax.Array], seconds: float) -> None:
        entries = [entry for entry in map(self.ledger.find, arrays) if entry.footprint.location.accelerator]
        if entries:
            if not thread.pacing:
                self._reuse.used(entries)
            site = stack.here()
            self.emit(events.Wait(site, entries[0].footprint.location.label, ""), 0, seconds, 1)
            if not thread.pacing:
                self._waits.waited(site, entries, seconds)

    def _wrap_result(self, original: Callable[..., object]) -> Callable[..., object]:
        def result(future: object, *args: object, **kwargs: object) -> object:
            value = original(future, *args, **kwargs)
            if (assignment := vars(future).pop(threads.ASSIGNMENT, None)) and assignment.waits:
                self._joined(assignment)
            return value

        return result

    @guarded
    def _joined(self, assignment: context.Assignment) -> None:
        self._waits.joined(assignment)

    def embedded(self, constants: Sequence[jax.Array], where: Footprint, site: Site) -> None:
        location, miss = where.location, executables.thread.miss
        if location.accelerator:
            self.emit(events.Upload(site, HOST, location.label), where.nbytes * len(location.devices))
            if miss and where.nbytes >= LARGE:
                variables = naming.of_constants(miss.function, constants)
                self.emit(events.Constants(site, miss.function.name, variables), where.nbytes)
        self.measure(location.memories, time.time())

    @guarded
    def compiled(self, function: str, jitted: bool, seconds: float) -> None:
        if not hollow.thread.is_recomputing:
            self.emit(events.Compile(stack.here(), function, jitted), seconds=seconds)

    @guarded
    def assumed(self, message: str) -> None:
        self.emit(events.Assumption(stack.here(), message))

    @guarded
    def made_up(self, array: jax.Array) -> None:
        self.emit(events.MadeUpRead(stack.here()))
        if self.observer is not None:
            self.observer.made_up(array)

    @guarded
    def left_unsized(self, message: str, decisive: bool) -> None:
        self.emit(events.Unsized(stack.here(), message, decisive))

    def called_back(self, site: Site, sent: int, returned: int) -> None:
        with self.books.lock:  # On a thread of the runtime's, where a budget must not raise.
            self.emit(events.Callback(site, "accelerator", HOST), sent)
            if returned:
                self.emit(events.Callback(site, HOST, "accelerator"), returned)

    @guarded
    def started(self, devices: int, platform: str, seconds: float) -> None:
        site = stack.here()
        self.emit(events.BackendStart(site, platform), seconds=seconds)
        if platform in opening.REMOTE:
            self.emit(events.Assumption(site, _REMOTE_BACKEND))
        if platform != "cpu":
            for recorder in self.recorders:
                recorder.process.accelerators = [f"{platform}:{i}" for i in range(devices)]
            if chain := stack.import_chain():
                self.emit(events.StartDuringImport(site, platform, chain))

    @guarded
    def _call_failed(self, error: Exception, call: executables.Miss) -> None:
        self.crashes.call_failed(error, call)

    def failed(self, error: BaseException, site: Site | None = None) -> None:
        """Note a real out-of-memory error, once however many hooks it passes through."""
        if id(error) == self._last_failure or not (backends.has_accelerator() and is_out_of_memory(error)):
            return
        self._last_failure = id(error)
        with self.books.lock:
            self.ledger.sweep()
            levels, first = self.ledger.level, device_label(jax.local_devices()[0])
            memory = max(filter(on_accelerator, levels), key=levels.__getitem__, default=first)
            here, cause = site or stack.here(), self._failures.cause(error, self.ledger)
            held, message = holders(cause.held, memory), str(error).splitlines()[0][:200]
            total, read_at = sum(holder.nbytes for holder in held), cause.site and here
            self.emit(
                events.AllocationFailure(
                    cause.site or here, memory, message, tuple(held[:5]), None, total, read_at
                )
            )
            self.settle()

    def refused(self, memory: str, nbytes: int, call: bookkeeper.Pending | None) -> None:
        site, largest = stack.here(), tuple(holders(self.ledger.held, memory)[:5])
        program = call and programs.outline(call[0], site, call[1], programs.devices_of(call[1]))
        self.emit(
            events.AllocationFailure(site, memory, "", largest, program, self.ledger.level[memory]), nbytes
        )
        self.settle()


def _observed(
    launch: Launch, note: _Note, dispatch: Dispatch, entries: Sequence[Entry | None]
) -> ObservedCall:
    producer = launch.producer
    executable = launch.executable
    return ObservedCall(
        note.event,
        producer.runs,
        executable=executable.number if executable else 0,
        is_large=executable is not None and executable.is_large,
        has_static_arguments=bool(dispatch.function.static_positions or dispatch.function.static_names),
        carries_state=producer.carries_state,
        takes_large_arrays=bool(note.large_inputs),
        large_inputs=[id(entries[position]) for position in note.large_inputs],
    )


def _identity(entries: Sequence[Entry | None], dispatch: Dispatch, position: int) -> object:
    """Something that `is` the same for the same input, and keeps no array alive."""
    if not any(entries):
        return None
    value = dispatch.inputs[position]
    return entries[position] or (value if isinstance(value, int | float) else None)


shared = Shared(Watcher)
