"""Which buffers are alive on each device, and which line made each. Keeps no array alive."""

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from jaxplace._jax.hooks.listener import shard_pointers
from jaxplace._observe import footprint, sites
from jaxplace._observe.footprint import Footprint
from jaxplace._trace.model import on_accelerator


class Full(Exception):
    """The simulated device `memory` has no room for `nbytes` more."""

    def __init__(self, memory: str, nbytes: int) -> None:
        self.memory, self.nbytes = memory, nbytes


class Buffer:
    """`nbytes` in each of `memories`, shared by `owners` arrays. The rest is for `suspects` to note."""

    fresh = 0
    staged: Any = None
    imported = False

    def __init__(
        self, memories: Sequence[str], nbytes: int, site: int, producer: Any = None, run: int = 0
    ) -> None:
        self.memories, self.nbytes, self.site, self.owners = memories, nbytes, site, 1
        self.producer, self.run = producer, run


class Entry(weakref.ref[Any]):
    __slots__ = ("buffers", "fetched", "footprint", "key")
    key: int
    fetched: bool
    footprint: Footprint
    buffers: tuple[Buffer, ...]


class Ledger:
    def __init__(self) -> None:
        self.capacity: int | None = None
        self.entries: dict[int, Entry] = {}
        self.level: dict[str, int] = collections.defaultdict(int)
        # For each memory, bytes by site. A call's temporaries are under the complement of its site.
        self.holders: dict[str, dict[int, int]] = collections.defaultdict(dict)
        # An array can die in any thread at any moment, so its death is only queued there.
        self.dead: collections.deque[Any] = collections.deque()
        self._on_death = self.dead.append

    def sweep(self) -> None:
        dead, known, entries = self.dead, self.entries, []
        while dead:
            entry = dead.pop()
            if (tracked := known.get(entry.key)) is not None and tracked is entry:
                entries.append(tracked)
        self.release(*entries)

    def release(self, *entries: Entry) -> None:
        memories: Sequence[str] = ()
        site = freed = 0  # A step's outputs die together, so their bytes are given back together.
        for entry in entries:
            del self.entries[entry.key]
            for buffer in entry.buffers:
                buffer.owners -= 1
                if buffer.owners:
                    continue
                if buffer.site != site or buffer.memories is not memories:
                    if freed:
                        self.shrink(memories, freed, site)
                    memories, site, freed = buffer.memories, buffer.site, 0
                freed += buffer.nbytes
        if freed:
            self.shrink(memories, freed, site)

    def free(self, entry: Entry) -> None:
        """Deleting or donating an array also takes the buffer from the views that JAX caches on it."""
        self.release(entry)
        if any(buffer.owners for buffer in entry.buffers):
            for other in list(self.entries.values()):
                if (
                    other.buffers[:1] == entry.buffers[:1]
                    and (view := other()) is not None
                    and view.is_deleted()
                ):
                    self.release(other)

    def require_room(self, memories: Iterable[str], nbytes: int) -> None:
        if self.capacity is not None:
            for memory in memories:
                if self.level[memory] + nbytes > self.capacity and on_accelerator(memory):
                    raise Full(memory, nbytes)

    def grow(self, memories: Sequence[str], nbytes: int, site: int) -> None:
        if self.capacity is not None:
            self.require_room(memories, nbytes)
        for memory in memories:
            self.level[memory] += nbytes
            holders = self.holders[memory]
            holders[site] = holders.get(site, 0) + nbytes

    def shrink(self, memories: Sequence[str], nbytes: int, site: int) -> None:
        for memory in memories:
            self.level[memory] -= nbytes
            holders = self.holders[memory]
            if left := holders.pop(site, 0) - nbytes:
                holders[site] = left

    def allocate(self, memories: Sequence[str], nbytes: int, site: int) -> Buffer:
        self.grow(memories, nbytes, site)
        return Buffer(memories, nbytes, site)

    def add_results(
        self, results: Sequence[tuple[Any, Footprint]], site: int, producer: Any, large: int
    ) -> list[Buffer]:
        """`allocate` and `track` for all of a call's outputs at once. Returns the `large` buffers."""
        known, on_death, run = self.entries, self._on_death, producer.runs
        needed: dict[Any, int] = {}
        entries, large_buffers = {}, []
        for array, where in results:
            if (key := id(array)) not in known and key not in entries:
                location, nbytes = where.location, where.shard_bytes
                buffer, entry = Buffer(location.memories, nbytes, site, producer, run), Entry(array, on_death)
                entry.key, entry.footprint, entry.buffers, entry.fetched = key, where, (buffer,), False
                entries[key], needed[location] = entry, needed.get(location, 0) + nbytes
                if where.nbytes >= large:
                    large_buffers.append(buffer)
        for location, nbytes in needed.items() if self.capacity is not None else ():
            self.require_room(location.memories, nbytes)
        for location, nbytes in needed.items():
            self.grow(location.memories, nbytes, site)
        known.update(entries)
        return large_buffers

    def track(self, array: Any, where: Footprint, buffers: tuple[Buffer, ...]) -> Entry:
        """Note that `array` is one of the `owners` of each of `buffers`."""
        entry = Entry(array, self._on_death)
        entry.key, entry.footprint, entry.buffers, entry.fetched = id(array), where, buffers, False
        self.entries[entry.key] = entry
        return entry

    def share(self, buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
        shared = tuple(dict.fromkeys(buffers))
        for buffer in shared:
            buffer.owners += 1
        return shared

    def find(self, array: Any, site: int = sites.UNKNOWN) -> Entry:
        """The entry of `array`, made now if no hook saw where it came from."""
        if (entry := self.entries.get(id(array))) is not None:
            return entry
        where = footprint.of_array(array)
        return self.track(array, where, (self.allocate(where.location.memories, where.shard_bytes, site),))

    def adopt(self, arrays: Iterable[Any]) -> None:
        """Count the arrays that were there before us, and each buffer that they share only once."""
        known: dict[tuple[str, int], Buffer] = {}
        for array in arrays:
            where = footprint.of_array(array)
            if not array.is_ready():  # Asking for its pointers would wait.
                self.find(array)
                continue
            buffers = []
            for memory, pointer in zip(where.location.memories, shard_pointers(array), strict=True):
                if buffer := known.get((memory, pointer)):
                    buffer.owners += 1
                else:
                    buffer = known[memory, pointer] = self.allocate(
                        (memory,), where.shard_bytes, sites.UNKNOWN
                    )
                buffers.append(buffer)
            if id(array) not in self.entries:
                self.track(array, where, tuple(buffers))
