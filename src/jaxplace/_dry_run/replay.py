"""Replays a call that is like an earlier one, for next to nothing.

A line's first calls of a function are *whole*: they go through JAX, the ledger and the watch. Once those have
shown what such a call does, a `Replay` does the same without them: it returns hollow arrays of the same
types, moves the ledger's levels, and counts the call. That is quick enough for a dry run to make every call
of a long training run, so the program's own Python decides its counters, schedules and sweeps.

A call that would raise the peak by much is made whole again, so that the peak is explained.
"""

import dataclasses
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, cast

import jax
import numpy as np

from jaxplace._dry_run import execution, hollow, meter
from jaxplace._dry_run.accounting import Accounting
from jaxplace._dry_run.doubt import numbers
from jaxplace._dry_run.recipes import Recipe
from jaxplace._dry_run.recycling import Recycler, Results
from jaxplace._jax import backends, executables
from jaxplace._jax.executables import Function
from jaxplace._jax.execution import (
    call_in_python,
    deleted_by,
    function_of,
    intercept_calls,
    jit_is_disabled,
    settings_in_force,
)
from jaxplace._jax.hooks.listener import thread as hooks
from jaxplace._jax.internals import at_top_level, hide_frames
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry
from jaxplace._model import events
from jaxplace._runtime import patches, stack
from jaxplace._watch.call_records import CallRecord, Echo
from jaxplace._watch.watcher import Watcher

_WHOLE_CALLS = 24  # Of each signature. That is enough for the findings about loops.
_NOTABLE_RISE = 1.005  # Of the peak.
_MOST_SIGNATURES = 4096  # Of calls of one function.
_REPEATED = (events.Traffic, events.Reupload, events.Reshard, events.WorkOutsideScope)
_HOST_VALUES = (np.ndarray, np.generic, int, float, complex)
_REAL = 1  # Added to the number of a kind of input whose value is known. The others' numbers are even.
_functions_by_id = executables.tables.of_jitted
hide_frames(__file__)


class Supervisor(Protocol):
    """Knows how full the accelerator is, and which calls it must see for itself."""

    @property
    def limit(self) -> int: ...
    @property
    def peak(self) -> int: ...
    def wants_whole_call(self, launch: Launch) -> bool: ...


class Replay:
    """What one kind of call does, as its latest whole call showed."""

    def __init__(self, seen: "_Seen", result: object, inputs: int, price: tuple[float, float, float]) -> None:
        launch = self.launch = seen.launch
        self.record = seen.record
        self.temporaries = seen.temporaries
        self.price = price  # Its work, and its predicted seconds on the host and on the accelerator.
        executable = launch.executable
        assert executable is not None
        treatment = execution.treatments[executable]
        self.demand = treatment.demand
        self.counters = treatment.counters
        arrays, self.structure = cast("tuple[list[jax.Array], Any]", executables.flatten(result))
        self.dtypes = [array.dtype for array in arrays]
        makers = list(map(_maker, arrays))
        # One call's results are usually the next one's arguments, so two sets take turns.
        self.result_sets = itertools.cycle([Results(makers, launch.origins) for _ in range(2)])
        ((self.account, self.nbytes),) = launch.totals.items()
        closed_over = executable.arity - inputs
        self.reused = [position - closed_over for position in executable.reused if position >= closed_over]
        self.deleted = [
            position - closed_over for position in deleted_by(executable) if position >= closed_over
        ]
        self.rise = seen.rise


def _maker(like: jax.Array) -> Callable[[], jax.Array]:
    """Return a function that makes hollow arrays like this one. A read of them gives a made-up value."""
    recipe = dataclasses.replace(cast(Recipe, hollow.recipe_of(like)), value=None, is_replayed=True)
    make = hollow.maker(jax.typeof(like), like.sharding, like.committed)
    return lambda: cast(jax.Array, make(recipe))


@dataclasses.dataclass
class _Seen:
    """What the watch saw of one whole call."""

    launch: Launch
    record: CallRecord
    temporaries: int
    rise: int  # How far the level was above the one before the call.


@dataclasses.dataclass(slots=True)
class _Signature:
    """The calls that one line makes of one function, with inputs of the same types and the same settings."""

    site: object  # Keeps its id unique.
    calls: int = 0
    replay: Replay | None = None
    echoes: Sequence[Echo] = ()
    batches: Sequence[Callable[[], object]] = ()  # Weak references to the latest call's NumPy arrays.


class _Thread(threading.local):
    seen: _Seen | None = None
    echoes: list[Echo] | None = None  # Of the whole call that is under way.


class Replayer:
    """Stands before every call of a compiled function."""

    def __init__(self, watcher: Watcher, accounting: Accounting, supervisor: Supervisor) -> None:
        self._watcher = watcher
        self._books = watcher.books
        self._ledger = watcher.ledger
        self._accounting = accounting
        self._supervisor = supervisor
        self.recycler = self._ledger.recycler = Recycler(self._ledger)
        self._signatures: weakref.WeakKeyDictionary[Function, dict[Hashable, _Signature]] = (
            weakref.WeakKeyDictionary()
        )
        self._type_numbers: dict[Hashable, int] = {}
        self._ceiling = 0.0  # A replayed call may fill a device up to here.
        self._thread = _Thread()
        patches.apply(intercept_calls(self._wrap_call))
        backends.on_clear(self)

    def cache_clear(self) -> None:
        """Forget every kind of call, as `jax.clear_caches` is meant to."""
        self._signatures.clear()

    def note_call(self, launch: Launch, record: CallRecord) -> None:
        """Note a whole call, while its temporaries are in the ledger."""
        temporaries = self._ledger.held.get(launch.temporaries, 0)
        self._thread.seen = _Seen(launch, record, temporaries, self._level(launch))

    def note_event(self, event: events.Event, nbytes: int, syncs: int) -> None:
        if self._thread.echoes is not None and isinstance(event, _REPEATED):
            self._thread.echoes.append(Echo(event, nbytes, syncs))

    def _level(self, launch: Launch) -> int:
        return max(map(self._ledger.level.__getitem__, launch.producer.location.device_memories), default=0)

    def _wrap_call(self, original: Callable[..., object]) -> Callable[..., object]:
        entry_of = self._ledger.entries.get
        signatures_of = self._signatures.get
        sinks = self._watcher.sinks

        def call(callee: object, /, *args: object, **kwargs: object) -> object:
            """Replay a call if that can be done. Every call comes here, so it is written for speed."""
            if not at_top_level() or jit_is_disabled():
                return original(callee, *args, **kwargs)
            function = _functions_by_id.get(id(callee)) or function_of(callee)
            if function is None or hooks.quiet or sinks.allowances:
                return call_in_python(original, callee, args, kwargs)
            inputs, rest = function.split(args, kwargs)
            with self._books.lock:
                self._ledger.sweep()
                entries = list(map(entry_of, map(id, inputs)))
                types = list(map(getattr, entries, itertools.repeat("kind"), itertools.repeat(0)))
                site = stack.here(sys._getframe().f_back)
                signature = None
                if all(types) or self._fill_in(types, entries, inputs):
                    signature = self._signature(
                        signatures_of(function), function, (id(site), rest, settings_in_force(), *types), site
                    )
                replay = signature and signature.replay
                # While its recipes are in demand, a call is whole, so that its values can be computed.
                if replay and replay.demand.calls <= 0 and self._may_replay(replay):
                    return self._replay(replay, inputs, entries)
            if signature is not None and all(number & _REAL for number in types) and not signature.replay:
                return self._call_and_learn(signature, inputs, lambda: original(callee, *args, **kwargs))
            return self._call_and_learn(
                signature, inputs, lambda: call_in_python(original, callee, args, kwargs)
            )

        return call

    def _fill_in(self, types: list[int], entries: Sequence[Entry | None], inputs: Sequence[object]) -> bool:
        """Number the inputs that have no number yet, and return whether all could be."""
        for position in [position for position, number in enumerate(types) if not number]:
            value = inputs[position]
            if entry := entries[position]:
                array = cast(jax.Array, value)
                description: tuple[object, ...] = jax.typeof(array), array.sharding, array.committed
                types[position] = entry.kind = self._number(description, not hollow.is_hollow(array))
            elif isinstance(value, _HOST_VALUES):
                description = type(value), getattr(value, "shape", ()), getattr(value, "dtype", None)
                types[position] = self._number(description, type(value) not in numbers.KINDS)
            else:
                return False
        return True

    def _number(self, description: Hashable, is_real: bool) -> int:
        return self._type_numbers.setdefault(description, 2 * len(self._type_numbers) + 2) + is_real * _REAL

    def _signature(
        self, signatures: dict[Hashable, _Signature] | None, function: Function, key: Hashable, site: object
    ) -> _Signature | None:
        if signatures is None or len(signatures) > _MOST_SIGNATURES:
            signatures = self._signatures[function] = {}
        try:
            return signatures.get(key) or signatures.setdefault(key, _Signature(site))
        except TypeError:  # A static argument cannot be hashed, which JAX is about to say better.
            return None

    def _may_replay(self, replay: Replay) -> bool:
        has_room = self._level(replay.launch) + replay.rise <= self._ceiling
        return has_room and not self._supervisor.wants_whole_call(replay.launch)

    def _replay(self, replay: Replay, inputs: Sequence[object], entries: Sequence[Entry | None]) -> object:
        ledger = self._ledger
        launch = replay.launch
        launch.producer.runs += 1
        ledger.replayed += 1
        values = [counter.after(inputs) for counter in replay.counters]
        if replay.reused:
            ledger.release(filter(None, map(entries.__getitem__, replay.reused)))
        results = next(replay.result_sets)
        self.recycler.reuse(results, launch.producer.runs)
        ledger.grow(replay.account, replay.nbytes)
        for counter, value in zip(replay.counters, values):  # noqa: B905
            dtype = replay.dtypes[counter.position]
            recipe = Recipe((), dtype, value=None if value is None else np.array(value, dtype))
            hollow.set_recipe(results.arrays[counter.position], recipe)
        self._watcher.calls.replayed(launch, replay.record, replay.temporaries)
        if replay.deleted:
            donated = list(filter(None, map(entries.__getitem__, replay.deleted)))
            if len(replay.deleted) > len(replay.reused):
                ledger.release(donated)
            self.recycler.donate(donated)
        self._accounting.charge(launch.producer, *replay.price)
        return replay.structure.unflatten(results.arrays)

    def _call_and_learn(
        self, signature: _Signature | None, inputs: Sequence[object], call: Callable[[], object]
    ) -> object:
        """Make a whole call, and learn from it how to replay the next."""
        thread = self._thread
        if signature is None:
            return call()
        if signature.replay:
            with self._books.lock:
                # The watch tells by weak references what became of arguments.
                self.recycler.stop_recycling_all()
        levels = dict(self._ledger.level)
        thread.seen = None
        outer_echoes = thread.echoes
        echoes = thread.echoes = []
        try:
            result = call()
        finally:
            thread.echoes = outer_echoes
        seen = cast("_Seen | None", thread.seen)
        work = _price_of_batches(signature, inputs)
        meter.meter.spent += work
        if seen is None or seen.launch.executable is None:
            return result
        signature.calls += 1
        earlier = signature.echoes
        signature.echoes = echoes
        treatment = execution.treatments[seen.launch.executable]
        if treatment.is_quick and not treatment.takes_references:
            execution.warm.add(seen.launch.executable)
        if (
            signature.calls >= _WHOLE_CALLS
            and treatment.demand.calls <= 0
            and self._is_replayable(seen, result)
        ):
            seen.rise -= max(
                levels.get(memory, 0) for memory in seen.launch.producer.location.device_memories
            )
            work += meter.REPLAY + meter.EACH_REPLAYED_ARRAY * (len(inputs) + len(seen.launch.origins))
            with self._books.lock:
                self._watcher.calls.flush()
                seen.record.echoes = [echo for echo in echoes if echo in earlier]
                self._watcher.calls.stop_following(seen.launch.producer, seen.record)
                host, accelerator = self._accounting.seconds(seen.record)
                host += sum(
                    self._accounting.seconds_of_event(event, nbytes)
                    for event, nbytes, _ in seen.record.echoes
                )
                signature.replay = Replay(seen, result, len(inputs), (work, host, accelerator))
        peak = self._supervisor.peak
        limit = self._supervisor.limit
        self._ceiling = _NOTABLE_RISE * peak + events.LARGE
        if peak <= limit:
            self._ceiling = min(self._ceiling, limit)
        return result

    def _is_replayable(self, seen: _Seen, result: object) -> bool:
        """Return whether a call's results are just the hollow arrays that its program gave, in one memory."""
        launch = seen.launch
        assert launch.executable is not None
        arrays, _ = executables.flatten(result)
        origins = [entry and entry.origin for entry in map(self._ledger.entries.get, map(id, arrays))]
        return (
            origins == launch.origins
            and all(map(hollow.is_hollow, arrays))
            and len(launch.totals) == 1
            and not execution.treatments[launch.executable].takes_references
        )


def _price_of_batches(signature: _Signature, inputs: Sequence[object]) -> float:
    """Return the work that the host did to make those of a call's NumPy arrays that the last did not have."""
    batches = [value for value in inputs if isinstance(value, np.ndarray)]
    old = {id(reference()) for reference in signature.batches}
    signature.batches = list(map(weakref.ref, batches))
    return sum(meter.of_batch(batch) for batch in batches if id(batch) not in old)
