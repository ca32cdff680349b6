"""Keeps the ledger in step with JAX, for as long as a memory limit, a watch or a budget needs it."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Concatenate, ParamSpec, Protocol, Self, TypeVar, cast

import jax
from jax.sharding import Sharding

from jaxplace._errors import BudgetError
from jaxplace._jax import backends, hooks
from jaxplace._jax.arrays import physical
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.executables import Executable, Function
from jaxplace._jax.hooks.listener import Arrival, Dispatch, thread
from jaxplace._jax.internals import hide_frames
from jaxplace._ledger import footprint, launches, transfers
from jaxplace._ledger.footprint import Footprint
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Buffer, Entry, Ledger, Producer
from jaxplace._ledger.request_log import RequestLog
from jaxplace._ledger.transfers import Transfer
from jaxplace._model.events import LARGE
from jaxplace._model.sites import Site
from jaxplace._runtime import forks, stack
from jaxplace._runtime.context import current
from jaxplace._runtime.shared import Shared
from jaxplace._types import Device

P = ParamSpec("P")

SIMULATED = "jaxplace's simulated"  # In the message of each refusal.
_MOST_LAUNCHES = 4096  # For each function.
_MOST_PRODUCERS = 50_000
_is_deleted = ArrayImpl.is_deleted
hide_frames(__file__)


class NoRoom(Exception):
    """A memory is full. A ledger's `admit` raises it, and the program gets it as a `JaxRuntimeError`."""

    def __init__(self, message: str, memory: str, nbytes: int) -> None:
        super().__init__(message)
        self.memory = memory
        self.nbytes = nbytes


Pending = tuple[Executable, Sequence[object]]  # A program that is being given room, and its inputs.


class Follower(Protocol):
    """Is told of each change that the bookkeeper makes to the ledger, under the bookkeeper's lock."""

    @property
    def urgent(self) -> bool:
        """Whether `write_urgent` has anything to do."""

    def write_urgent(self) -> None:
        """Write what a crash should not lose."""

    def called(self, launch: Launch, dispatch: Dispatch, entries: Sequence[Entry | None], /) -> None:
        """Note a call. `entries` are its inputs', and its outputs and temporaries are in the ledger."""

    def transferring(self, transfer: Transfer, site: Site, whole: bool, by_jit: bool, /) -> None:
        """Note that a value is on its way to a device."""

    def embedded(self, constants: Sequence[jax.Array], where: Footprint, site: Site, /) -> None:
        """Note that closed-over arrays were compiled into a program."""

    def placed(self, array: jax.Array, entry: Entry, site: Site, uploaded: bool, /) -> None:
        """Note the array that a transfer has made."""

    def refused(self, memory: str, nbytes: int, call: "Pending | None", /) -> None:
        """Note that the stand-in had no room for so many bytes."""

    def failed(self, error: BaseException, /) -> None:
        """Note an error of JAX's, which may be a real device's running out of memory."""

    def broke(self, error: Exception, /) -> None:
        """Note an error of jaxplace's own, by which an event was lost."""


class HasBooks(Protocol):
    """An object whose methods can be `guarded`."""

    @property
    def books(self) -> "Bookkeeper": ...


Listener = TypeVar("Listener", bound=HasBooks)


def guarded(method: Callable[Concatenate[Listener, P], None]) -> Callable[Concatenate[Listener, P], None]:
    """Decorate a method that a hook calls, so that it takes the lock and keeps its errors to itself.

    Only a full device or a spent budget may raise into the user's program.
    """

    @functools.wraps(method)
    def guard(self: Listener, /, *args: P.args, **kwargs: P.kwargs) -> None:
        __tracebackhide__ = True
        books = self.books
        refusal = None
        quiet = thread.quiet
        thread.quiet = True
        try:
            with books.lock:
                try:
                    if books.ledger.dead or books.ledger.recycler:
                        books.ledger.sweep()
                    method(self, *args, **kwargs)
                except NoRoom as error:
                    refusal = str(error)
                    books.refuse(error.memory, error.nbytes)
                except Exception as error:
                    books.broke(error)
                books.pending = None
                if books.follower is not None and books.follower.urgent:
                    books.follower.write_urgent()
        finally:
            thread.quiet = quiet
        if refusal is not None:
            raise jax.errors.JaxRuntimeError(refusal)
        for budget in current.get().budgets:
            if message := budget.overrun_to_raise():
                raise BudgetError(message)

    return guard


class Bookkeeper:
    """The `ArrayListener` of the hooks. It enters every array that is made, shared or freed."""

    def __init__(self) -> None:
        self.books = self
        self.lock = threading.RLock()
        self.ledger = Ledger()
        self.follower: Follower | None = None
        self.log: RequestLog | None = None  # Only in a dry run.
        self.missed: Exception | None = None  # What went wrong while there was no follower to tell.
        self.pending: Pending | None = None
        self._producers: dict[Hashable, Producer] = {}
        self._launches: weakref.WeakKeyDictionary[Function, dict[Hashable, Launch]] = (
            weakref.WeakKeyDictionary()
        )
        backends.on_clear(self)

    def cache_clear(self) -> None:
        """Let go of the static arguments in the launches' keys, as `jax.clear_caches` is meant to."""
        self._launches.clear()

    def __enter__(self) -> Self:
        try:
            self.ledger.adopt(backends.live_arrays())
        except Exception as error:
            self.broke(error)
        self._hooks: ExitStack = hooks.install_for_arrays(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()
        self.follow(None)

    def follow(self, follower: Follower | None) -> None:
        """Report to this follower from now on, or to none."""
        with self.lock:
            self.follower = follower

    @property
    def limited(self) -> bool:
        """Whether the stand-in has a limit on its memory."""
        return self.ledger.admit is not None

    def refuse(self, memory: str, nbytes: int) -> None:
        """Tell the follower that a memory had no room for so many bytes."""
        if self.follower is not None:
            self.follower.refused(memory, nbytes, self.pending)

    def failed(self, error: BaseException) -> None:
        if self.follower is not None:
            self.follower.failed(error)

    def broke(self, error: Exception) -> None:
        if self.follower is None:
            self.missed = error
        else:
            self.follower.broke(error)

    @guarded
    def called(self, dispatch: Dispatch, caller: FrameType) -> None:
        """Enter a call's outputs and free what it donated. Its temporaries count until this returns."""
        function, executable, inputs, rest, outputs, arrivals, _, _ = dispatch
        ledger = self.ledger
        site = stack.here(caller)
        known = ledger.entries
        entries = [known.get(id(value)) for value in inputs]  # Comprehensions start quicker than `map`.
        kinds: list[object] = [entry.origin for entry in entries if entry is not None]
        all_known = len(kinds) == len(inputs)
        if not all_known:
            entries = [entry or self._entry_of(value) for entry, value in zip(entries, inputs, strict=True)]
            kinds = list(map(_kind, entries, inputs))
        if executable is not None:  # C++ returns nothing but arrays; Python may add a token.
            outputs = [array for array in outputs if type(array) is ArrayImpl]
            dispatch = dispatch._replace(outputs=outputs)
        # The launch keeps the site alive. The last output tells programs apart that only a setting does.
        key = None
        if outputs:
            key = id(site), executable, rest, footprint.of_array(outputs[-1]), len(outputs), tuple(kinds)
        known_launches = self._launches.get(function)
        launch = known_launches.get(key) if known_launches else None
        if launch is None:
            launch = self._new_launch(key, site, dispatch, entries)
            if launch is None:
                return
        producer = launch.producer
        producer.runs += 1

        during_call = launch.temporary_bytes
        if arrivals or launch.inputs_to_transfer:
            during_call += self._bring_inputs(launch, dispatch)
        held: Sequence[Entry] = ()
        if function.may_donate:
            held = self._free_donated(launch, inputs, entries, all_known)
        if ledger.admit is not None and launch.executable is not None:
            self.pending = launch.executable, inputs
        allocated = 0
        try:
            ledger.add_results(outputs, launch.origins, launch.totals, producer.runs)
            if during_call:
                ledger.allocate(launch.temporaries, during_call)
                allocated = during_call
            if self.log is not None:
                self.log.called(launch, entries, outputs, during_call - launch.temporary_bytes)
            if self.follower is not None:
                self.follower.called(launch, dispatch, entries)
        finally:
            if allocated:
                ledger.grow(launch.temporaries, -allocated)
            if held:
                ledger.release(held, deleted=True)

    def _free_donated(
        self, launch: Launch, inputs: Sequence[object], entries: Sequence[Entry | None], all_known: bool
    ) -> Sequence[Entry]:
        """Release the donated inputs that outputs took over, and return the other donated ones.

        JAX 0.12.2 deletes those too, but their memory is in use until the call ends.
        """
        known = inputs
        if not all_known:  # Leave out what is no array, and unwrap PRNG keys.
            known = [physical(x) for x in itertools.compress(inputs, entries)]
        arrays = cast("Sequence[jax.Array]", known)
        spent = list(itertools.compress(filter(None, entries), map(_is_deleted, arrays)))
        held = []
        late = {id(inputs[position]) for position in launch.unreused}
        if late:
            held = [entry for entry in spent if entry.key in late]
            spent = [entry for entry in spent if entry.key not in late]
        self.ledger.release(spent, deleted=True)
        return held

    def _entry_of(self, value: object) -> Entry | None:
        """Return the entry of an input that may be a PRNG key, or an array that no hook has seen."""
        array = physical(value)
        if type(array) is not ArrayImpl:
            return None
        if array.is_deleted():
            return self.ledger.entries.get(id(array))
        return self.ledger.find(array)

    def _new_launch(
        self, key: Hashable, site: Site, dispatch: Dispatch, entries: Sequence[Entry | None]
    ) -> Launch | None:
        """Prepare a kind of call that is new. Returns None if it has no arrays to say where it ran."""
        function = dispatch.function
        location = launches.location_of(dispatch)
        if location is None:
            return None
        known_launches = self._launches.setdefault(function, {})
        if len(known_launches) > _MOST_LAUNCHES or len(self._producers) > _MOST_PRODUCERS:
            known_launches.clear()
            self._producers.clear()
        # Optax jits a few helpers of its own, which are no more the user's step than `jnp.tanh` is.
        jitted = function.jitted and not (site.library and site.library.module.startswith("optax."))
        identity = site, function.name, jitted, location
        producer = self._producers.get(identity) or self._producers.setdefault(identity, Producer(*identity))
        launch = launches.prepare(self.ledger, dispatch, entries, producer, site)
        if key is not None:
            known_launches[key] = launch
        return launch

    def _bring_inputs(self, launch: Launch, dispatch: Dispatch) -> int:
        """Report the inputs that a call had to transfer, and return their bytes on each device."""
        site = launch.producer.site
        location = launch.producer.location
        moves = [transfers.plan(value, footprint.of_array(result)) for value, result in dispatch.arrivals]
        moved_by_python = {id(move.value) for move in moves}
        for position in launch.inputs_to_transfer:
            value = physical(dispatch.inputs[position])
            if id(value) not in moved_by_python and not (type(value) is ArrayImpl and value.is_deleted()):
                moves.append(transfers.plan(value, footprint.of_value(value, location.devices[0])))
        for move in moves:
            self._report_transfer(move, site, whole=location.accelerator, by_jit=True)
        return sum(move.target.shard_bytes for move in moves if len(move.kept) < len(location.devices))

    def _report_transfer(self, transfer: Transfer, site: Site, whole: bool, by_jit: bool = False) -> None:
        if self.follower is not None:
            self.follower.transferring(transfer, site, whole, by_jit)

    def _shared_buffers(self, transfer: Transfer) -> dict[Device, Buffer]:
        """Return the source's buffers that the result of a transfer shares."""
        entry = self.ledger.entries.get(id(transfer.value))
        if entry is None:
            return {}
        return {device: self.ledger.buffers(entry)[device] for device in transfer.kept}

    def _place(self, array: jax.Array, site: Site, shared: dict[Device, Buffer], source: object) -> None:
        """Enter the result of a transfer, unless JAX returned an array that is known already."""
        if id(array) not in self.ledger.entries:
            lender = self.ledger.entries.get(id(source))
            entry = self.ledger.add(array, site, shared, lender)
            if self.follower is not None:
                self.follower.placed(array, entry, site, type(source) is not ArrayImpl)

    @guarded
    def moved(self, arrivals: Sequence[Arrival], copies: bool) -> None:
        """Enter the results of a `device_put`. With `copies`, they share nothing with their sources."""
        site = stack.here()
        for value, result in arrivals:
            transfer = transfers.plan(value, footprint.of_array(result))
            if copies and len(transfer.kept) < len(transfer.target.location.devices):
                transfer = transfer._replace(kept=frozenset())
            self._report_transfer(transfer, site, whole=True)
            self._place(result, site, {} if copies else self._shared_buffers(transfer), value)
            entry = self.ledger.entries.get(id(value))
            if entry is not None and _is_deleted(cast(jax.Array, value)):  # It was donated.
                self.ledger.release([entry], deleted=True)

    @guarded
    def assembled(self, shards: Sequence[object], devices: Sequence[Device], result: jax.Array) -> None:
        """Enter an array that was put together from one shard for each device."""
        site = stack.here()
        shared: dict[Device, Buffer] = {}
        moves = [
            transfers.plan(x, footprint.of_value(x, device))
            for x, device in zip(shards, devices, strict=True)
        ]
        staying = {id(move.value): move.value for move in moves if move.kept}
        for move in moves:
            self._report_transfer(move, site, whole=id(move.value) not in staying)
            shared |= self._shared_buffers(move)
        self._place(result, site, shared, next(iter(staying.values()), result))

    @guarded
    def aliased(self, sources: Sequence[jax.Array], views: Sequence[jax.Array]) -> None:
        """Enter arrays that are views of others, and so take no memory of their own."""
        ledger = self.ledger
        views = [view for view in views if id(view) not in ledger.entries]
        if sources and views:
            lenders = [ledger.find(source) for source in sources]
            shared = {
                device: buffer for lender in lenders for device, buffer in ledger.buffers(lender).items()
            }
            for view in views:
                ledger.add(view, lenders[0].origin.site, shared, lenders[0])

    @guarded
    def embedded(self, constants: Sequence[jax.Array], devices: Sequence[Device], owner: object) -> None:
        """Enter the constants of a compiled program, for as long as `owner` is alive."""
        site = stack.here()
        parts = [footprint.of_value(physical(constant), devices[0]) for constant in constants]
        location = footprint.locate(tuple(devices), False)
        nbytes = sum(part.nbytes for part in parts)
        where = Footprint(location, parts[0].sharding, (nbytes,), nbytes, nbytes)
        if nbytes >= LARGE:
            self.ledger.add_owned(owner, site, where, "constants")
        if self.follower is not None:
            self.follower.embedded(constants, where, site)

    @guarded
    def imported(self, array: jax.Array) -> None:
        """Enter an array that came through DLPack."""
        self.ledger.find(array, stack.here()).details().from_dlpack = True

    @guarded
    def deleted(self, array: jax.Array) -> None:
        """Release an array that the program has deleted."""
        entry = self.ledger.entries.get(id(array))
        if entry is not None:
            self.ledger.release([entry], deleted=True)

    @guarded
    def expect_call(
        self, devices: Sequence[Device], executable: Executable, inputs: Sequence[object]
    ) -> None:
        """Raise before a call is made, if its outputs and temporaries would not fit."""
        sizes = executable.sizes
        self.pending = executable, inputs
        if self.ledger.admit is not None:
            memories = footprint.locate(tuple(devices), False).memories
            self.ledger.admit(memories, sizes.outputs - sizes.aliased + sizes.temporaries)

    @guarded
    def expect_moves(self, sources: Sequence[object], targets: Sequence[Sharding | Device]) -> None:
        """Raise before transfers are made, if their results would not fit."""
        for memory, nbytes in transfers.room_needed(sources, targets).items():
            if self.ledger.admit is not None:
                self.ledger.admit([memory], nbytes)


def _kind(entry: Entry | None, value: object) -> object:
    """Return what tells this input from others, as far as a `Launch` depends on it."""
    if entry is not None:
        return entry.origin
    return type(value), getattr(value, "shape", None), getattr(value, "dtype", None)


shared = Shared(Bookkeeper)


def _renew_lock() -> None:
    if shared.value is not None:
        shared.value.lock = threading.RLock()


forks.in_child(_renew_lock)
