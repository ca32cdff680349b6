"""Writes down a dry run's requests for memory in order, so that `_cost` can put them through an allocator.

A run may make millions of calls, so the log hears only of novel ones: a line's first few, and those that
raise the peak. It falls behind while the program repeats itself. At the next novel request it catches up, by
comparing the arrays that it knows with those in the ledger. An array that a loop has replaced then keeps the
block of its predecessor, as it would if it had been donated.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence

import jax

from jaxplace._ledger import footprint
from jaxplace._ledger.footprint import Location
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry, Ledger, Origin
from jaxplace._model.events import LARGE
from jaxplace._model.memory import MemoryRequest, Tuning
from jaxplace._model.sites import Site

_FIRST_CALLS = 8  # Of each kind from each line. They are always novel.
_FIRST_LARGE_ARRAYS = 256  # So are the calls that make these, such as a loop over a model's weights.
_NOTABLE_RISE = 1.01  # Of the peak. A slow leak is thus logged a few hundred times, however long it lasts.
_LEAST_RISE = 16 * 2**20
_MOST_ALIKE = 256  # More small arrays of one kind than this, such as every step's loss, are put in one block.
_MOST_REQUESTS = 20_000
_MOST_BLOCKS = 200_000


class RequestLog:
    """The requests so far, and the blocks that are in use. Callers hold the bookkeeper's lock."""

    def __init__(self, ledger: Ledger) -> None:
        self.requests: list[MemoryRequest] = []
        self._ledger = ledger
        self._users: list[int] = []  # How many live arrays lie in each block.
        self._known: dict[int, tuple[Entry, Sequence[int]]] = {}  # With their blocks, by id.
        self._gone: dict[int, Entry] = {}  # Those of them that the ledger has released.
        self._freed: list[int] = []  # The blocks that the next request will list.
        self._counts = collections.Counter[Hashable]()
        self._peaks = collections.Counter[str]()
        self._caught_up_at: int | None = None  # `Ledger.replayed` as it last caught up, or None if behind.

    @property
    def is_caught_up(self) -> bool:
        """Whether it follows each release. Otherwise it will compare itself with the whole ledger."""
        return self._caught_up_at == self._ledger.replayed

    def released(self, entry: Entry) -> None:
        """Note that the ledger has released an array."""
        if id(entry) in self._known:
            self._gone[id(entry)] = entry

    def added(self, entry: Entry) -> None:
        """Log an array that a transfer has made, or a view of others."""
        origin = entry.origin
        if self._is_novel(origin, origin.footprint.location, 1, origin.shard_bytes):
            self._catch_up(without=[entry])
            self._enter(entry)

    def called(
        self, launch: Launch, inputs: Sequence[Entry | None], outputs: Sequence[jax.Array], copied: int
    ) -> None:
        """Log a call whose results and temporaries are in the ledger. `copied` is of inputs that it moved."""
        location = launch.producer.location
        program = launch.executable.number if launch.executable else 0
        nbytes = sum(launch.totals.values()) + launch.temporary_bytes
        if not self._is_novel((launch.producer, program), location, len(outputs), nbytes):
            return
        entries = self._ledger.entries
        taken = {id(entry): entry for entry in inputs if entry is not None}
        results = (entries[id(array)] for array in outputs)
        made = [entry for entry in results if id(entry) not in taken and id(entry) not in self._known]
        donated = [entry for entry in taken.values() if entries.get(entry.key) is not entry]
        self._catch_up(without=made, besides=donated)
        made = self._take_over(made, donated, same_line=False)
        # XLA allocates a call's results from the largest down.
        made.sort(key=lambda entry: -entry.origin.shard_bytes)
        for entry in made:
            if not entry.footprint.in_accelerator_memory:
                self._enter(entry)
        on_device = [[entry] for entry in made if id(entry) not in self._known]
        temporaries = launch.temporary_bytes
        self._request(
            MemoryRequest(launch.site, location.label, (), (), copied, temporaries, program), on_device
        )
        self._free(donated)

    def tuning(self, tuning: Tuning, site: Site, location: Location) -> None:
        """Log that XLA times a kernel now, beside whatever arrays are alive.

        A full log takes this too, as the autotuner's copies are counted nowhere else.
        """
        self._catch_up()
        self._request(MemoryRequest(site, location.label, tuning=tuning))

    def _is_novel(self, kind: Hashable, location: Location, arrays: int, nbytes: int) -> bool:
        """Return whether to log a request. If not, the log has fallen behind."""
        if not location.accelerator or not location.memories:
            return False
        if len(self.requests) < _MOST_REQUESTS and len(self._users) < _MOST_BLOCKS:
            memory = location.memories[0]
            level = self._ledger.level[memory]
            count = self._counts[kind]
            is_early = count < _FIRST_CALLS or (nbytes >= LARGE and count * arrays < _FIRST_LARGE_ARRAYS)
            if is_early or level > _NOTABLE_RISE * self._peaks[memory] + _LEAST_RISE:
                self._counts[kind] += 1
                self._peaks[memory] = max(self._peaks[memory], level)
                return True
        self._caught_up_at = None
        return False

    def _catch_up(self, without: Sequence[Entry] = (), besides: Sequence[Entry] = ()) -> None:
        """Log what the ledger has gained and lost since the last request.

        The arrays in `without` count as not made yet, and those in `besides` as still alive.
        """
        if self.is_caught_up:
            kept = set(map(id, besides))
            self._free([entry for key, entry in self._gone.items() if key not in kept])
            return
        self._caught_up_at = self._ledger.replayed
        self._gone.clear()
        live = {id(entry): entry for entry in (*self._ledger.entries.values(), *besides)}
        for entry in without:
            live.pop(id(entry), None)
        gone = [entry for key, (entry, _) in self._known.items() if key not in live]
        new = [entry for key, entry in live.items() if key not in self._known]
        new = self._take_over(new, gone, same_line=True)
        small: dict[Origin, list[Entry]] = collections.defaultdict(list)
        for entry in new:
            if entry.origin.shard_bytes < LARGE and not _is_shared(entry):
                small[entry.origin].append(entry)
        numerous = {origin: group for origin, group in small.items() if len(group) > _MOST_ALIKE}
        single = [entry for entry in new if entry.origin not in numerous or _is_shared(entry)]
        # The real order is not known. Spread the releases evenly, as a loop that converts arrays does.
        leaving = iter(gone)
        for position, entry in enumerate(single):
            self._enter(entry)
            share = (position + 1) * len(gone) // len(single) - position * len(gone) // len(single)
            self._free(itertools.islice(leaving, share))
        self._free(leaving)
        for origin, group in numerous.items():
            if origin.footprint.location.accelerator:
                self._request(_request_for(origin, origin.footprint.location), [group])

    def _take_over(self, new: Sequence[Entry], old: Sequence[Entry], same_line: bool) -> list[Entry]:
        """Put new arrays in the blocks of old ones of their size, and return those that are left."""

        def kind(entry: Entry) -> Hashable:
            origin = entry.origin
            return origin.footprint.location, origin.shard_bytes, same_line and origin.site.location

        vacant: dict[Hashable, list[Sequence[int]]] = collections.defaultdict(list)
        for entry in reversed(old):
            _, blocks = self._known.get(id(entry), (entry, ()))
            if blocks and all(self._users[block] == 1 for block in blocks):
                vacant[kind(entry)].append(blocks)
        left = []
        for entry in new:
            if (alike := vacant.get(kind(entry))) and not _is_shared(entry):
                self._hold(entry, alike.pop())
            else:
                left.append(entry)
        return left

    def _enter(self, entry: Entry) -> None:
        """Log one array. A view shares the blocks of the arrays that own its buffers."""
        location = entry.footprint.location
        if not location.accelerator:
            return
        shared: dict[int, None] = {}
        own = list(location.devices)
        for device, buffer in ((entry.history and entry.history.buffers) or {}).items():
            owners = (self._known.get(id(self._ledger.entries.get(key))) for key in buffer.owners)
            if lender := next(filter(None, owners), None):
                shared |= dict.fromkeys(lender[1])
                own.remove(device)
        self._hold(entry, list(shared))
        if own:
            self._request(_request_for(entry.origin, footprint.locate(tuple(own), False)), [[entry]])

    def _request(self, request: MemoryRequest, groups: Sequence[Sequence[Entry]] = ()) -> None:
        """Add a request, with one new block for each group of arrays."""
        sizes = []
        for group in groups:
            sizes.append(sum(entry.origin.shard_bytes for entry in group))
            self._users.append(0)
            for entry in group:
                self._hold(entry, [len(self._users) - 1])
        self.requests.append(request._replace(freed=tuple(self._freed), arrays=tuple(sizes)))
        self._freed.clear()

    def _hold(self, entry: Entry, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._users[block] += 1
        _, held = self._known.get(id(entry), (entry, ()))
        self._known[id(entry)] = entry, (*held, *blocks)

    def _free(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._gone.pop(id(entry), None)
            _, blocks = self._known.pop(id(entry), (entry, ()))
            for block in blocks:
                self._users[block] -= 1
                if not self._users[block]:
                    self._freed.append(block)


def _request_for(origin: Origin, devices: Location) -> MemoryRequest:
    return MemoryRequest(origin.site, devices.label, is_pinned=not origin.footprint.in_accelerator_memory)


def _is_shared(entry: Entry) -> bool:
    """Return whether another array lies in any of this one's buffers."""
    buffers = entry.history.buffers if entry.history else None
    return any(len(buffer.owners) > 1 for buffer in (buffers or {}).values())
