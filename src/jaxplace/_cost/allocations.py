"""Puts a dry run's requests for one memory through the allocator, and finds the one that needs most."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._cost.arena import Arena, Block
from jaxplace._cost.outlooks import Outlook
from jaxplace._hardware.allocator import PoolLayout
from jaxplace._model import labels
from jaxplace._model.memory import Bottleneck, BottleneckKind, Holder, MemoryRequest
from jaxplace._model.recording import Planned, Process
from jaxplace._model.sites import UNKNOWN, Site

_GUARD = 16 * 2**20  # The autotuner pads each array by this, to catch a kernel that writes out of bounds.
_TEMPORARIES = -2  # The number of a call's block of temporaries. That of the inputs that it copied is -1.


class Space(NamedTuple):
    """One device's own memory, or its pinned memory on the host, with the arguments of an `Arena`."""

    device: str
    layout: PoolLayout
    size: int
    growth: int = 0
    is_pinned: bool = False


class Allocations:
    """One pass over a process's requests."""

    def __init__(self, process: Process, space: Space, outlook: Outlook = Outlook.LIKELY) -> None:
        self.arena = Arena(space.layout, space.size, space.growth)
        self._process = process
        self._space = space
        self._outlook = outlook
        self._needs: list[tuple[int, Site]] = []  # The size of pool that each allocation took.
        self._live: dict[int, tuple[Block, Site]] = {}  # What lasts only for a request is numbered below 0.
        self._first_at: dict[int, Site] = {}  # The line that first allocated at each address.

    def needed(self) -> int:
        """Return the size of pool that the requests take. It is more than there is if one fails."""
        if not self._needs:
            collections.deque(self.steps(), maxlen=0)
        return max((nbytes for nbytes, _ in self._needs), default=0)

    def failure(self) -> Site | None:
        """Return the line of the first request that fails."""
        self.needed()
        return next((site for nbytes, site in self._needs if nbytes > self._space.size), None)

    def bottleneck(self) -> Bottleneck | None:
        """Describe the request that needs the largest pool. The requests are replayed up to that one."""
        needed = self.needed()
        if not needed:
            return None
        position = [nbytes for nbytes, _ in self._needs].index(needed)
        again = Allocations(self._process, self._space, self._outlook)
        return again._describe(needed, *next(itertools.islice(again.steps(), position, None)))

    def _describe(self, needed: int, request: MemoryRequest, nbytes: int, is_collective: bool) -> Bottleneck:
        """Describe the allocation that is about to be made, which takes a pool of `needed` bytes."""
        tuning = request.tuning
        held = collections.Counter[Site]()
        for number, (block, site) in self._live.items():
            if number >= 0 or tuning is None:
                held[site] += block.nbytes
        holders = tuple(itertools.starmap(Holder, held.most_common()))
        free = self.arena.largest_free
        if self._space.is_pinned:
            return Bottleneck(BottleneckKind.PINNED, request.site, needed, nbytes, holders, free)
        if tuning:
            copies = sum(self._transient(request)[1])
            source = tuning.site if tuning.site.file else request.site
            return Bottleneck(
                BottleneckKind.AUTOTUNING, request.site, needed, copies, holders, free, source, tuning
            )
        # Blame the array just after the largest hole or, at a region's end, the first that lay in the hole.
        hole = self.arena.largest_hole
        beyond = (site for block, site in self._live.values() if block.start == hole.end)
        source = next(beyond, self._first_at.get(hole.start, UNKNOWN))
        found = Bottleneck(BottleneckKind.FRAGMENTATION, request.site, needed, nbytes, holders, free, source)
        return found._replace(largest_hole=hole.nbytes, is_collective=is_collective)

    def steps(self) -> Iterator[tuple[MemoryRequest, int, bool]]:
        """Make the allocations. Before each, yield its request, its bytes and whether it is collective."""
        numbers = itertools.count()
        for request in self._process.requests:
            self._release(request.freed)
            arrays = [(next(numbers), nbytes) for nbytes in request.arrays]
            if not labels.includes(request.memory, self._space.device):
                continue
            before, after = self._transient(request)
            transient = [(-index, nbytes) for index, nbytes in enumerate([before, *after], 1)]
            kept = arrays if request.is_pinned == self._space.is_pinned else []
            for number, nbytes in [*transient[:1], *kept, *transient[1:]]:
                if nbytes:
                    is_collective = number == _TEMPORARIES and self._is_collective(request)
                    yield request, nbytes, is_collective
                    block, needed = self.arena.allocate(nbytes, is_collective)
                    self._live[number] = block, request.site
                    self._first_at.setdefault(block.start, request.site)
                    self._needs.append((needed, request.site))
            if request.tuning and after and not self._space.is_pinned:
                # The autotuner takes a second result if there is room, and the pool keeps any new region.
                self.arena.make_room(after[-1])
            self._release(tuple(number for number, _ in transient))

    def _release(self, numbers: tuple[int, ...]) -> None:
        for number in numbers:
            if number in self._live:
                self.arena.release(self._live.pop(number)[0])

    def _transient(self, request: MemoryRequest) -> tuple[int, list[int]]:
        """Return the bytes that a request frees as it ends: those allocated before its arrays, and after."""
        plan = self._process.plans.get(request.program, Planned())
        if self._space.is_pinned:
            return 0, [plan.on_host]
        if request.tuning is None:
            return request.copied, [self._outlook.temporaries(request.temporaries, plan)]
        is_tuned = request.tuning.is_certain or self._outlook != Outlook.LEAST
        return 0, [nbytes + _GUARD for nbytes in request.tuning.sizes if is_tuned]

    def _is_collective(self, request: MemoryRequest) -> bool:
        plan = self._process.plans.get(request.program, Planned())
        is_partitioned = self._space.layout == PoolLayout.PARTITIONED
        return plan.is_collective and is_partitioned and self._outlook != Outlook.LEAST
