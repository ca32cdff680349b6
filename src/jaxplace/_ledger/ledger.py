"""Records which buffers are alive on each device, and which line made each. It keeps no array alive."""

import collections
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import jax

from jaxplace._jax.arrays import ready_pointers
from jaxplace._ledger import footprint
from jaxplace._ledger.footprint import Footprint, Location
from jaxplace._model.events import ArgumentNeeded
from jaxplace._model.memory import Holder
from jaxplace._model.sites import UNKNOWN, Site
from jaxplace._types import Device

_MOST_INTERNED = 100_000

_Address = tuple[str, int]  # A memory, and a pointer into it.


@dataclass(eq=False, slots=True)
class Producer:
    """One function, called from one line."""

    site: Site
    name: str
    jitted: bool
    location: Location
    runs: int = 0
    carries_state: bool = False  # Whether it has taken an array for which `Entry.is_carried_by` holds.
    feeds_a_step: bool = False  # Whether a jitted function has taken one of its results.
    route: tuple[Site, ...] = ()  # The lines that its inputs came through, if all were eager.


@dataclass(frozen=True, eq=False, slots=True)
class Account:
    """What one line holds in each of `memories`."""

    site: Site
    memories: tuple[str, ...]
    temporaries: bool


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """What the arrays of one shape from one line have in common, so that a warm call need not work it out."""

    site: Site
    footprint: Footprint
    producer: Producer | None
    account: Account
    shard_bytes: int


@dataclass(eq=False, slots=True)
class Buffer:
    """One shard that arrays share."""

    account: Account
    nbytes: int
    owners: dict[int, None] = field(default_factory=dict)  # Keys of entries.


@dataclass(eq=False, slots=True, weakref_slot=True)
class History:
    """What has happened to an array. It is made only when first needed, since most arrays have none."""

    buffers: Mapping[Device, Buffer] | None = None  # Once it shares any.
    fetched: bool = False  # Whether the host has its value.
    from_dlpack: bool = False
    resharded: bool = False
    name: str = ""  # Its pytree path, as an argument of a step.
    original: "History | None" = None  # If it is a view of another array, that one's.
    passed_as: ArgumentNeeded | None = None  # The event to report if it is used again.


class Entry(weakref.ref[jax.Array]):
    """A live array. There is one for every output of every call, so it is kept small."""

    __slots__ = ("history", "key", "kind", "origin", "run")
    key: int
    origin: Origin
    run: int  # Of its producer.
    history: History | None
    kind: int  # Only a dry run sets it: a number for the array's type and place.

    @property
    def footprint(self) -> Footprint:
        return self.origin.footprint

    def is_carried_by(self, step: Producer) -> bool:
        """Return whether this is an earlier result of the same jitted function, as a model's state is."""
        maker = self.origin.producer
        return maker is not None and maker.jitted and step.jitted and maker.name == step.name

    def details(self) -> History:
        """Return the array's history, which is made now if it has none."""
        self.history = self.history or History()
        return self.history


class Log(Protocol):
    """Writes down the order in which memory is asked for. A dry run uses the one in `request_log.py`."""

    @property
    def is_caught_up(self) -> bool: ...
    def added(self, entry: Entry, /) -> None: ...
    def released(self, entry: Entry, /) -> None: ...


class Recycler(Protocol):
    """Reuses a dry run's array objects. Those never die, so it tells the ledger when they are dropped."""

    def settle(self) -> None: ...
    def stop_recycling(self, entry: Entry, /) -> None: ...


class Ledger:
    """The live arrays, by the ids of their objects, and their bytes by memory and by line."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.level: dict[str, int] = collections.defaultdict(int)
        self.held: dict[Account, int] = {}
        self.admit: Callable[[Sequence[str], int], None] | None = None  # Raises if the bytes do not fit.
        self.log: Log | None = None
        self.recycler: Recycler | None = None
        self.replayed = 0  # Rises with each call that changes `entries` without telling the log.
        # An array can die in any thread at any moment, so its death is only queued there.
        self.dead: collections.deque[Entry] = collections.deque()
        self._on_death: Callable[..., None] = self.dead.append
        self._accounts: dict[object, Account] = {}
        self._origins: dict[object, Origin] = {}

    def account(self, site: Site, memories: tuple[str, ...], temporaries: bool = False) -> Account:
        """Return the one `Account` with these fields, so that accounts can be compared by identity."""
        key = site, memories, temporaries
        return self._accounts.get(key) or self._accounts.setdefault(key, Account(*key))

    def origin(self, site: Site, where: Footprint, producer: Producer | None = None) -> Origin:
        """Return the one `Origin` with these fields, so that origins can be compared by identity."""
        origin = self._origins.get((site, where, producer))
        if origin is None:
            if len(self._origins) > _MOST_INTERNED:
                self._origins.clear()
                self._accounts.clear()
            account = self.account(site, where.location.memories)
            origin = Origin(site, where, producer, account, where.shard_bytes)
            self._origins[site, where, producer] = origin
        return origin

    def grow(self, account: Account, nbytes: int) -> None:
        """Add bytes to an account, or take them away if `nbytes` is negative."""
        for memory in account.memories:
            self.level[memory] += nbytes
        total = self.held.pop(account, 0) + nbytes
        if total:
            self.held[account] = total

    def allocate(self, account: Account, nbytes: int) -> None:
        """Add bytes to an account, or raise `NoRoom` if a limit leaves no room for them."""
        if self.admit is not None:
            self.admit(account.memories, nbytes)
        self.grow(account, nbytes)

    def add_results(
        self, arrays: Iterable[jax.Array], origins: Sequence[Origin], totals: Mapping[Account, int], run: int
    ) -> None:
        """Enter a call's outputs, whose sizes add up to `totals`. This loop is most of what a step costs."""
        if self.admit is not None:
            for account, nbytes in totals.items():
                self.admit(account.memories, nbytes)
        entries = self.entries
        on_death = self._on_death
        for array, origin in zip(arrays, origins):  # noqa: B905  A keyword would triple the cost of zip.
            key = id(array)
            if key in entries:  # An input, passed through.
                self.grow(origin.account, -origin.shard_bytes)
                continue
            entry = entries[key] = Entry(array, on_death)
            entry.key = key
            entry.origin = origin
            entry.run = run
            entry.history = None
        for account, nbytes in totals.items():
            self.grow(account, nbytes)

    def new_entry(self, array: object, origin: Origin) -> Entry:
        """Return an entry for an array. It is for the caller to enter it, and to count its bytes."""
        entry = Entry(array, self._on_death)  # type: ignore[arg-type]
        entry.key = id(array)
        entry.origin = origin
        entry.run = 0
        entry.history = None
        return entry

    def add(self, array: jax.Array, site: Site, shared: Mapping[Device, Buffer], like: Entry | None) -> Entry:
        """Enter an array that has a new buffer on each device but those in `shared`, which `like` lends."""
        where = footprint.of_array(array)
        if shared and like is not None:
            entry = self.new_entry(array, self.origin(like.origin.site, where, like.origin.producer))
            entry.run = like.run
            lender = like.details()
            entry.history = History(from_dlpack=lender.from_dlpack, original=lender.original or lender)
        else:
            entry = self.new_entry(array, self.origin(site, where))
        if shared:
            places = zip(where.location.devices, where.location.memories, strict=True)
            buffers = entry.details().buffers = {
                d: shared.get(d) or self._new_buffer(site, m, where.shard_bytes) for d, m in places
            }
            for buffer in buffers.values():
                buffer.owners[entry.key] = None
        else:
            self.allocate(entry.origin.account, where.shard_bytes)
        self.entries[entry.key] = entry
        if self.log is not None:
            self.log.added(entry)
        return entry

    def add_owned(self, owner: object, site: Site, where: Footprint, name: str) -> None:
        """Enter memory that is no array's, such as a program's constants, for as long as `owner` is alive."""
        entry = self.new_entry(owner, self.origin(site, where))
        entry.history = History(name=name)
        self.allocate(entry.origin.account, where.shard_bytes)
        self.entries[entry.key] = entry

    def _new_buffer(self, site: Site, memory: str, nbytes: int) -> Buffer:
        buffer = Buffer(self.account(site, (memory,)), nbytes)
        self.grow(buffer.account, nbytes)
        return buffer

    def find(self, array: jax.Array, site: Site = UNKNOWN) -> Entry:
        """Return the entry of `array`, which is made now if no hook saw where it came from."""
        return self.entries.get(id(array)) or self.add(array, site, {}, None)

    def buffers(self, entry: Entry) -> Mapping[Device, Buffer]:
        """Return an array's buffer on each device.

        From now on they are counted one by one, as another array may outlive this one with only some of them.
        """
        history = entry.details()
        if history.buffers is None:
            if self.recycler is not None:
                self.recycler.stop_recycling(entry)
            origin = entry.origin
            location = entry.footprint.location
            self.grow(origin.account, -origin.shard_bytes)
            places = zip(location.devices, location.memories, strict=True)
            history.buffers = {d: self._new_buffer(origin.site, m, origin.shard_bytes) for d, m in places}
            for buffer in history.buffers.values():
                buffer.owners[entry.key] = None
        return history.buffers

    def sweep(self) -> None:
        """Release the arrays that have been garbage collected."""
        if self.recycler is not None:
            self.recycler.settle()
        dead = self.dead
        if len(dead) == 1:  # The usual case, which is quicker without a comprehension.
            self.release([dead.pop()])
        elif dead:
            self.release([dead.pop() for _ in range(len(dead))])

    def release(self, gone: Iterable[Entry], deleted: bool = False) -> None:
        """Remove entries, and free the buffers that no other array shares.

        If the arrays were `deleted` or donated, the views that JAX caches on them lose their buffers too.
        """
        entries = self.entries
        account = None
        freed = 0
        log = self.log if self.log is not None and self.log.is_caught_up else None
        for entry in gone:
            key = entry.key
            if key not in entries or entries[key] is not entry:
                continue
            del entries[key]
            if log is not None:
                log.released(entry)
            if deleted and self.recycler is not None:
                self.recycler.stop_recycling(entry)
            if entry.history is not None and entry.history.buffers is not None:
                self._release_shared(key, entry.history.buffers.values(), deleted)
                continue
            origin = entry.origin
            if origin.account is not account:  # A step's outputs die together, and are given back together.
                if account is not None:
                    self.grow(account, -freed)
                account = origin.account
                freed = 0
            freed += origin.shard_bytes
        if account is not None:
            self.grow(account, -freed)

    def _release_shared(self, key: int, buffers: Iterable[Buffer], deleted: bool) -> None:
        for buffer in buffers:
            del buffer.owners[key]
            if not buffer.owners:
                self.grow(buffer.account, -buffer.nbytes)
            elif deleted:
                others = filter(None, map(self.entries.get, buffer.owners))
                self.release(
                    [other for other in others if (view := other()) is not None and view.is_deleted()]
                )

    def adopt(self, arrays: Iterable[jax.Array]) -> None:
        """Count the arrays that were there before us, and each buffer that they share only once."""
        lenders: dict[_Address, Entry] = {}
        alone: dict[Footprint, list[tuple[jax.Array, list[_Address]]]] = collections.defaultdict(list)
        sharing: list[tuple[jax.Array, list[_Address]]] = []
        seen: set[_Address] = set()
        for array in arrays:
            pointers = None if id(array) in self.entries else ready_pointers(array)
            if pointers is None:
                continue
            where = footprint.of_array(array)
            keys = list(zip(where.location.memories, pointers))  # noqa: B905  It has none until it is ready.
            if seen.isdisjoint(keys):
                alone[where].append((array, keys))
            else:
                sharing.append((array, keys))
            seen.update(keys)
        # Nearly all share nothing. Those are entered a shape at a time, since every watch begins with this.
        for where, group in alone.items():
            origin = self.origin(UNKNOWN, where)
            totals = {origin.account: origin.shard_bytes * len(group)}
            self.add_results((array for array, _ in group), [origin] * len(group), totals, 0)
            if sharing:
                for array, keys in group:
                    lenders.update(dict.fromkeys(keys, self.entries[id(array)]))
        for array, keys in sharing:
            if id(array) in self.entries:
                continue
            places = zip(footprint.of_array(array).location.devices, keys, strict=True)
            found = {device: lenders[key] for device, key in places if key in lenders}
            shared = {d: buffer for d, lender in found.items() if (buffer := self.buffers(lender).get(d))}
            entry = self.add(array, UNKNOWN, shared, None)
            for key in keys:
                lenders.setdefault(key, entry)


def holders(held: Mapping[Account, int], memory: str) -> list[Holder]:
    """Return what each line has in `memory`, largest first."""
    sums: collections.Counter[tuple[Site, bool]] = collections.Counter()
    for account, nbytes in held.items():
        if copies := account.memories.count(memory):  # Pinned memory has a shard for each device.
            sums[account.site, account.temporaries] += nbytes * copies
    return [Holder(site, nbytes, temporaries) for (site, temporaries), nbytes in sums.most_common()]
