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
    """Raised by a ledger's `admit`. The program gets its message in a `JaxRuntimeError`."""

    def __init__(self, message: str, memory: str, nbytes: int) -> None:
        super().__init__(message)
        self.memory = memory
        self.nbytes = nbytes


Pending = tuple[Executable, Sequence[object]]  # A program that is being given room, and its inputs.


class Follower(Protocol):
    """Is told what the bookkeeper has entered, under its lock."""

    urgent: bool  # Whether `settle` has anything to do.

    def called(self, launch: Launch, dispatch: Dispatch, entries: Sequence[Entry | None], /) -> None: ...
    def transferring(self, transfer: Transfer, site: Site, whole: bool, by_jit: bool, /) -> None: ...
    def embedded(self, constants: Sequence[jax.Array], where: Footprint, site: Site, /) -> None: ...
    def placed(self, array: jax.Array, entry: Entry, site: Site, uploaded: bool, /) -> None: ...
    def refused(self, memory: str, nbytes: int, call: "Pending | None", /) -> None: ...
    def failed(self, error: BaseException, /) -> None: ...
    def broke(self, error: Exception, /) -> None: ...
    def settle(self) -> None: ...


class HasBooks(Protocol):
    @property
    def books(self) -> "Bookkeeper": ...


Listener = TypeVar("Listener", bound=HasBooks)


def guarded(method: Callable[Concatenate[Listener, P], None]) -> Callable[Concatenate[Listener, P], None]:
    """For what a hook calls. Only a full device or a spent budget may raise into the user's program."""

    @functools.wraps(method)
    def guard(self: Listener, /, *args: P.args, **kwargs: P.kwargs) -> None:
        __tracebackhide__ = True
        books, refusal = self.books, None
        quiet, thread.quiet = thread.quiet, True
        try:
            with books.lock:
                try:
                    if books.ledger.dead:
                        books.ledger.sweep()
                    method(self, *args, **kwargs)
                except NoRoom as error:
                    refusal = str(error)
                    books.refuse(error.memory, error.nbytes)
                except Exception as error:
                    books.broke(error)
                books.pending = None
                if books.follower is not None and books.follower.urgent:
                    books.follower.settle()
        finally:
            thread.quiet = quiet
        if refusal is not None:
            raise jax.errors.JaxRuntimeError(refusal)
        for budget in current.get().budgets:
            if message := budget.overrun_to_raise():
                raise BudgetError(message)

    return guard


class Bookkeeper:
    def __init__(self) -> None:
        self.books = self
        self.lock = threading.RLock()
        self.ledger = Ledger()
        self.follower: Follower | None = None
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
        with self.lock:
            self.follower = follower

    @property
    def limited(self) -> bool:
        return self.ledger.admit is not None

    def refuse(self, memory: str, nbytes: int) -> None:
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
        function, executable, inputs, rest, outputs, arrivals, _, _ = dispatch
        ledger, site = self.ledger, stack.here(caller)
        known = ledger.entries
        entries = [known.get(id(value)) for value in inputs]  # Comprehensions start quicker than `map`.
        kinds: list[object] = [entry.origin for entry in entries if entry is not None]
        if not (all_known := len(kinds) == len(inputs)):
            entries = [entry or self._entry_of(value) for entry, value in zip(entries, inputs, strict=True)]
            kinds = list(map(_kind, entries, inputs))
        if executable is not None:  # C++ returns nothing but arrays; Python may add a token.
            outputs = [array for array in outputs if type(array) is ArrayImpl]
            dispatch = dispatch._replace(outputs=outputs)
        # The launch keeps the site alive. The last output tells programs apart that only a setting does.
        key = (
            (id(site), executable, rest, footprint.of_array(outputs[-1]), len(outputs), tuple(kinds))
            if outputs
            else None
        )
        known_launches = self._launches.get(function)
        launch = known_launches.get(key) if known_launches else None
        if launch is None and (launch := self._new_launch(key, site, dispatch, entries)) is None:
            return
        producer = launch.producer
        producer.runs += 1

        passing = launch.temporary_bytes
        if arrivals or launch.travellers:
            passing += self._bring_inputs(launch, dispatch)
        held = self._free_donated(launch, inputs, entries, all_known) if function.may_donate else ()
        if ledger.admit is not None and launch.executable is not None:
            self.pending = launch.executable, inputs
        allocated = 0
        try:
            ledger.add_results(outputs, launch.origins, launch.totals, producer.runs)
            if passing:
                ledger.allocate(launch.temporaries, passing)
                allocated = passing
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
        """Returns those that no output took over. JAX 0.12.2 deletes them too, but the call needs them."""
        known = inputs if all_known else [physical(x) for x in itertools.compress(inputs, entries)]
        arrays = cast("Sequence[jax.Array]", known)
        spent = list(itertools.compress(filter(None, entries), map(_is_deleted, arrays)))
        held = []
        if late := {id(inputs[position]) for position in launch.unreused}:
            held = [entry for entry in spent if entry.key in late]
            spent = [entry for entry in spent if entry.key not in late]
        self.ledger.release(spent, deleted=True)
        return held

    def _entry_of(self, value: object) -> Entry | None:
        array = physical(value)
        if type(array) is not ArrayImpl:
            return None
        return self.ledger.entries.get(id(array)) if array.is_deleted() else self.ledger.find(array)

    def _new_launch(
        self, key: Hashable, site: Site, dispatch: Dispatch, entries: Sequence[Entry | None]
    ) -> Launch | None:
        function, location = dispatch.function, launches.location_of(dispatch)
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
        """Returns the bytes that the copies of the inputs take on each device."""
        site, location = launch.producer.site, launch.producer.location
        moves = [transfers.plan(value, footprint.of_array(result)) for value, result in dispatch.arrivals]
        moved_by_python = {id(move.value) for move in moves}
        for position in launch.travellers:
            value = physical(dispatch.inputs[position])
            if id(value) not in moved_by_python and not (type(value) is ArrayImpl and value.is_deleted()):
                moves.append(transfers.plan(value, footprint.of_value(value, location.devices[0])))
        for move in moves if self.follower is not None else ():
            self._tell(move, site, whole=location.accelerator, by_jit=True)
        return sum(move.target.shard_bytes for move in moves if len(move.kept) < len(location.devices))

    def _tell(self, transfer: Transfer, site: Site, whole: bool, by_jit: bool = False) -> None:
        if self.follower is not None:
            self.follower.transferring(transfer, site, whole, by_jit)

    def _lent(self, transfer: Transfer) -> dict[Device, Buffer]:
        entry = self.ledger.entries.get(id(transfer.value)) if transfer.kept else None
        return {device: self.ledger.buffers(entry)[device] for device in transfer.kept} if entry else {}

    def _place(self, array: jax.Array, site: Site, shared: dict[Device, Buffer], source: object) -> None:
        if id(array) not in self.ledger.entries:
            lender = self.ledger.entries.get(id(source))
            entry = self.ledger.add(array, site, shared, lender)
            if self.follower is not None:
                self.follower.placed(array, entry, site, type(source) is not ArrayImpl)

    @guarded
    def moved(self, arrivals: Sequence[Arrival], copies: bool) -> None:
        site = stack.here()
        for value, result in arrivals:
            transfer = transfers.plan(value, footprint.of_array(result))
            if copies and len(transfer.kept) < len(transfer.target.location.devices):
                transfer = transfer._replace(kept=frozenset())
            self._tell(transfer, site, whole=True)
            self._place(result, site, {} if copies else self._lent(transfer), value)
            if (entry := self.ledger.entries.get(id(value))) is not None and _is_deleted(
                cast(jax.Array, value)
            ):
                self.ledger.release([entry])

    @guarded
    def assembled(self, shards: Sequence[object], devices: Sequence[Device], result: jax.Array) -> None:
        site, shared = stack.here(), dict[Device, Buffer]()
        moves = [
            transfers.plan(x, footprint.of_value(x, device))
            for x, device in zip(shards, devices, strict=True)
        ]
        staying = {id(move.value): move.value for move in moves if move.kept}
        for move in moves:
            self._tell(move, site, whole=id(move.value) not in staying)
            shared |= self._lent(move)
        self._place(result, site, shared, next(iter(staying.values()), result))

    @guarded
    def aliased(self, sources: Sequence[jax.Array], views: Sequence[jax.Array]) -> None:
        ledger = self.ledger
        if sources and (views := [view for view in views if id(view) not in ledger.entries]):
            lenders = [ledger.find(source) for source in sources]
            shared = {
                device: buffer for lender in lenders for device, buffer in ledger.buffers(lender).items()
            }
            for view in views:
                ledger.add(view, lenders[0].origin.site, shared, lenders[0])

    @guarded
    def embedded(self, constants: Sequence[jax.Array], devices: Sequence[Device], owner: object) -> None:
        site, parts = (
            stack.here(),
            [footprint.of_value(physical(constant), devices[0]) for constant in constants],
        )
        location, nbytes = footprint.locate(tuple(devices), False), sum(part.nbytes for part in parts)
        where = Footprint(location, parts[0].sharding, (nbytes,), nbytes, nbytes)
        if nbytes >= LARGE:
            self.ledger.add_owned(owner, site, where, "constants")
        if self.follower is not None:
            self.follower.embedded(constants, where, site)

    @guarded
    def imported(self, array: jax.Array) -> None:
        self.ledger.find(array, stack.here()).details().from_dlpack = True

    @guarded
    def deleted(self, array: jax.Array) -> None:
        if (entry := self.ledger.entries.get(id(array))) is not None:
            self.ledger.release([entry], deleted=True)

    @guarded
    def expect_call(
        self, devices: Sequence[Device], executable: Executable, inputs: Sequence[object]
    ) -> None:
        sizes = executable.sizes
        self.pending = executable, inputs
        if self.ledger.admit is not None:
            memories = footprint.locate(tuple(devices), False).memories
            self.ledger.admit(memories, sizes.outputs - sizes.aliased + sizes.temporaries)

    @guarded
    def expect_moves(self, sources: Sequence[object], targets: Sequence[Sharding | Device]) -> None:
        for memory, nbytes in transfers.room_needed(sources, targets).items():
            if self.ledger.admit is not None:
                self.ledger.admit([memory], nbytes)


def _kind(entry: Entry | None, value: object) -> object:
    if entry is not None:
        return entry.origin
    return type(value), getattr(value, "shape", None), getattr(value, "dtype", None)


shared = Shared(Bookkeeper)


def _renew_lock() -> None:
    if shared.value is not None:
        shared.value.lock = threading.RLock()


forks.in_child(_renew_lock)
