"""Makes events of what the hooks report, and hands them to every watch and budget that is open."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

import jax

from jaxplace._errors import BudgetError
from jaxplace._jax import backends
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.hooks.listener import Arrival, Call, physical, thread
from jaxplace._observe import footprint, sites
from jaxplace._observe.footprint import Location
from jaxplace._observe.ledger import Buffer, Entry, Full, Ledger
from jaxplace._observe.moves import Moves, remote_label, room_needed
from jaxplace._observe.recorder import Key, Recorder
from jaxplace._observe.stalls import Launch, Waits
from jaxplace._observe.suspects import LARGE, Suspects
from jaxplace._place.scope import budgets, requested
from jaxplace._sizes import format_size
from jaxplace._trace.model import HOST, Kind, on_accelerator

P = ParamSpec("P")
_NOWHERE = sites.UNKNOWN
_SIMULATED = "jaxplace's simulated"


def _event(method: Callable[Concatenate["Observer", P], None]) -> Callable[Concatenate["Observer", P], None]:
    """Only a full device or a spent budget may raise into the user's program."""

    @functools.wraps(method)
    def guarded(self: "Observer", /, *args: P.args, **kwargs: P.kwargs) -> None:
        __tracebackhide__ = True
        failure, quiet, thread.quiet = None, thread.quiet, True
        try:
            with self.lock:
                self.now = time.time()
                try:
                    if self.ledger.dead:
                        self.ledger.sweep()
                    method(self, *args, **kwargs)
                except Full as full:
                    failure = self._simulate_failure(full.memory, full.nbytes)
                except Exception as error:
                    self.broke(error)
                for recorder in self.recorders:
                    if recorder.urgent or recorder.process.worker:  # Workers are often killed, not ended.
                        recorder.write()
        finally:
            thread.quiet = quiet
        if failure is not None:
            raise jax.errors.JaxRuntimeError(failure)
        for budget in budgets.get():
            if message := budget.overrun_to_raise():
                raise BudgetError(message)

    return guarded


class Observer:
    def __init__(self, lock: threading.RLock) -> None:
        self.lock, self.now = lock, time.time()
        self.recorders: list[Recorder] = []
        self.budgets: list[Any] = []
        self.ledger, self.suspects = Ledger(), Suspects(self.emit)
        self.moves = Moves(self.emit, self.ledger, self.suspects)
        self.limited = False
        self._launches: dict[tuple[int, str, Location], Launch] = {}
        self._last_failure = 0

    def emit(self, key: Key, nbytes: int = 0, seconds: float = 0.0, syncs: int = 0, count: int = 1) -> None:
        for recorder in self.recorders:
            recorder.add(key, self.now, nbytes, seconds, syncs, count)
        if self.budgets:
            for budget in self.budgets if key[0] == Kind.CALLBACK else budgets.get():
                budget.add(key, nbytes, syncs)

    def measure(self, memories: Sequence[str]) -> None:
        for memory in memories:
            for recorder in self.recorders:
                recorder.measure(memory, self.ledger, self.now)
            if self.budgets:
                for budget in budgets.get():
                    budget.measure(memory, self.ledger)

    def broke(self, error: Exception) -> None:
        for watcher in (*self.recorders, *self.budgets):
            watcher.note_problem(f"an event could not be recorded: {type(error).__name__}: {error}"[:300])

    @_event
    def called(self, call: Call) -> None:
        ledger, function = self.ledger, call.function
        site = sites.here(sys._getframe(2).f_back)  # Past this method, its guard and the hook.
        results = footprint.of_arrays(call.outputs)
        if results:
            location = results[0][1].location
        elif not (location := self._guess_location(call)):  # type: ignore[assignment]
            return
        launch = self._launches.get((site, function.name, location)) or self._new_launch(site, call, location)
        launch.runs += 1

        known, elsewhere, large, is_step = ledger.entries, False, [], function.is_step
        for value in call.inputs:
            entry = known.get(id(value))
            if entry is None or entry.footprint.location is not location:
                elsewhere = True
                continue
            if entry.footprint.nbytes >= LARGE:
                large.append(entry)
            if is_step and entry.buffers and (producer := entry.buffers[0].producer):
                producer.feeds_a_step = True
        passing = self.moves.bring_inputs(call, location, site) if elsewhere or call.arrivals else 0
        if location.accelerator:
            if function.is_step or launch.is_work:
                launched = self.suspects.stalls.thread
                history = launched.steps if function.is_step else launched.operations
                history.total += 1
                history.latest.append(launch)
        elif function.is_step and backends.has_accelerator():
            entries = [known[id(value)] for value in call.inputs if id(value) in known]
            self.suspects.step_ran_on_host(call, launch, entries)
        if function.may_donate:
            for value in call.inputs:
                if (entry := known.get(id(value))) is not None and value.is_deleted():
                    self.ledger.free(entry)

        large_results = ledger.add_results(results, site, launch, LARGE)
        if large_results and location.accelerator:
            fresh = self.suspects.freshness(call, large, site)
            for buffer in large_results:
                buffer.fresh = fresh
        for entry in large:
            self.suspects.used(entry)
        self.emit(launch.key)
        if (request := requested.get()) and results and not results[0][0].committed:
            self.suspects.check_scope(request, site, location, sum(where.nbytes for _, where in results))

        if call.program is not None:
            passing += call.program.temporaries
        memories = location.device_memories if passing else location.memories
        if passing:
            ledger.grow(memories, passing, ~site)
        self.measure(memories)
        if passing:
            ledger.shrink(memories, passing, ~site)

    def _new_launch(self, site: int, call: Call, location: Location) -> Launch:
        if len(self._launches) > 50_000:
            self._launches.clear()
        name = call.function.name
        launch = self._launches[site, name, location] = Launch(site, name, location)
        return launch

    def _guess_location(self, call: Call) -> Location | None:
        """Where a call with no outputs ran, going by its inputs."""
        arrays = [result for _, result in call.arrivals] + [x for x in call.inputs if type(x) is ArrayImpl]
        return footprint.of_array(arrays[0]).location if arrays else None

    def _place(self, result: Any, shared: Sequence[Buffer], needed: Sequence[str], site: int) -> Entry:
        where, ledger = footprint.of_array(result), self.ledger
        new = [ledger.allocate(needed, where.shard_bytes, site)] if needed else []
        entry = ledger.track(result, where, (*new, *ledger.share(shared)))
        if (request := requested.get()) and not result.committed:
            self.suspects.check_scope(request, site, where.location, where.nbytes)
        self.measure(where.location.memories)
        return entry

    @_event
    def moved(self, arrivals: Sequence[Arrival], copies: bool) -> None:
        site = sites.here()
        for source, result in arrivals:
            target = footprint.of_array(result)
            shared, needed = self.moves.count(source, target, site, copies=copies)
            if id(result) not in self.ledger.entries:
                entry = self._place(result, shared, needed, site)
                if needed and type(source) is not ArrayImpl and not result.committed:
                    entry.buffers[0].fresh = 1
            if (old := self.ledger.entries.get(id(source))) is not None and source.is_deleted():
                self.ledger.release(old)

    @_event
    def assembled(self, shards: Sequence[Any], devices: Sequence[Any], result: Any) -> None:
        site = sites.here()
        shared: list[Buffer] = []
        needed: list[str] = []
        kept = {
            id(x) for x, device in zip(shards, devices, strict=True) if getattr(x, "device", None) == device
        }
        for shard, device in zip(shards, devices, strict=True):
            target = footprint.of_value(shard, device)
            buffers, memories = self.moves.count(shard, target, site, staging=id(shard) not in kept)
            shared += buffers
            needed += memories
        if id(result) not in self.ledger.entries:
            self._place(result, shared, needed, site)

    @_event
    def aliased(self, sources: Sequence[Any], views: Sequence[Any]) -> None:
        if views := [view for view in views if id(view) not in self.ledger.entries]:
            buffers = [buffer for source in sources for buffer in self.ledger.find(source).buffers]
            for view in views:
                self.ledger.track(view, footprint.of_array(view), self.ledger.share(buffers))

    @_event
    def imported(self, array: Any) -> None:
        self.ledger.find(array, sites.here()).buffers[0].imported = True

    @_event
    def deleted(self, array: Any) -> None:
        if (entry := self.ledger.entries.get(id(array))) is not None:
            self.ledger.free(entry)

    @_event
    def embedded(self, constants: Sequence[Any], device: Any) -> None:
        nbytes = sum(footprint.of_value(physical(constant), device).nbytes for constant in constants)
        if (location := footprint.locate((device,), False)).accelerator:
            self.emit((Kind.UPLOAD, sites.here(), HOST, location.label, "constants", _NOWHERE), nbytes)

    def called_back(self, line: tuple[str, int, str], sent: int, returned: int) -> None:
        with self.lock:  # On a thread of the runtime's, where a budget must not raise.
            self.now, site = time.time(), sites.at(*line)
            self.emit((Kind.CALLBACK, site, "accelerator", HOST, "", _NOWHERE), sent)
            if returned:
                self.emit((Kind.CALLBACK, site, HOST, "accelerator", "", _NOWHERE), returned)

    @_event
    def read(self, array: Any, seconds: float, was_cached: bool, was_ready: bool) -> None:
        entry = self.ledger.find(array)
        where = entry.footprint
        # A card keeps the value that it has sent. The stand-in does not, so we remember.
        if was_cached or entry.fetched or not where.in_accelerator_memory:
            return
        entry.fetched, site = True, sites.here()
        self.emit(
            (Kind.READ, site, where.location.label, HOST, "", _NOWHERE), where.nbytes, seconds, not was_ready
        )
        if not was_ready:
            self.suspects.stalls.synced(site, entry.buffers, seconds)
        if where.nbytes >= LARGE:
            self.suspects.used(entry)
            self.suspects.large_read(site, where.nbytes)

    @_event
    def waited(self, arrays: Sequence[Any], seconds: float) -> None:
        entries = [entry for entry in map(self.ledger.find, arrays) if entry.footprint.location.accelerator]
        if entries:
            site = sites.here()
            self.emit((Kind.WAIT, site, entries[0].footprint.location.label, "", "", _NOWHERE), 0, seconds, 1)
            self.suspects.stalls.synced(
                site, [buffer for entry in entries for buffer in entry.buffers], seconds
            )

    @_event
    def joined(self, waits: Waits) -> None:
        self.suspects.stalls.joined(waits)

    @_event
    def started(self, client: Any, platform: str, seconds: float) -> None:
        site = sites.here()
        self.emit((Kind.BACKEND, site, "", platform, "", _NOWHERE), seconds=seconds)
        if platform != "cpu":
            for recorder in self.recorders:
                recorder.process.accelerators = [
                    f"{platform}:{i}" for i in range(client.local_device_count())
                ]
            if chain := sites.import_chain():
                self.emit((Kind.IMPORT, site, "", platform, " > ".join(chain), _NOWHERE))

    @_event
    def chose_remote(self, device: Any) -> None:
        self.emit((Kind.REMOTE, sites.here(), "", remote_label(device), "", _NOWHERE))

    @_event
    def expect_call(self, devices: Sequence[Any], nbytes: int) -> None:
        self.ledger.require_room(footprint.locate(tuple(devices), False).memories, nbytes)

    @_event
    def expect_moves(self, sources: Sequence[Any], targets: Sequence[Any]) -> None:
        for memory, nbytes in room_needed(sources, targets).items():
            self.ledger.require_room([memory], nbytes)

    def failed(self, error: BaseException, site: int | None = None) -> None:
        """Note a real out-of-memory error, once however many hooks it passes through."""
        text = str(error) if isinstance(error, jax.errors.JaxRuntimeError | ValueError) else ""
        if "RESOURCE_EXHAUSTED" in text and _SIMULATED not in text and id(error) != self._last_failure:
            self._last_failure = id(error)
            with self.lock:
                self.ledger.sweep()
                self.now, levels = time.time(), self.ledger.level
                used = sorted(filter(on_accelerator, levels), key=levels.__getitem__)
                if backends.has_accelerator():
                    memory = used[-1] if used else footprint.locate((jax.local_devices()[0],), False).label
                    self._note_full(memory, 0, text.splitlines()[0][:200], site or sites.here())

    def _simulate_failure(self, memory: str, nbytes: int) -> str:
        self._note_full(memory, nbytes, "", sites.here())
        held, capacity = format_size(self.ledger.level[memory]), format_size(self.ledger.capacity or 0)
        return (
            f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {nbytes} bytes "
            f"({format_size(nbytes)}). {_SIMULATED} {memory} holds {held} of {capacity}."
        )

    def _note_full(self, memory: str, nbytes: int, message: str, site: int) -> None:
        self.emit((Kind.FULL, site, "", memory, message, _NOWHERE), nbytes)
        for holder, held in sorted(self.ledger.holders[memory].items(), key=lambda item: -item[1])[:5]:
            self.emit((Kind.HELD, max(holder, ~holder), "", memory, "", site), held)
        for recorder in self.recorders:
            recorder.write()
