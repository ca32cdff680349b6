"""Places blocks in a device's memory as XLA's allocator does.

A request takes the smallest hole that is large enough, and a released block merges with the holes beside it.
Nothing is ever moved, so a request can fail with most of the pool free. The rules are those of XLA's
`bfc_allocator.cc` and `docs/gpu_bfc_growth.md`. The `PoolLayout` says what happens when no hole will do.
"""

import bisect
from typing import NamedTuple

from jaxplace._hardware.allocator import PoolLayout

_UNIT = 256  # These three are from `bfc_allocator.cc`.
_MOST_PADDING = 128 * 2**20  # A hole is split if it is twice the request, or if this much would be left.
_FIRST_REGION = 2 * 2**20
_REGION_SPACING = 2**60  # Each region starts at a multiple of this, so that none touches another.


class Block(NamedTuple):
    start: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.start + self.nbytes


class Arena:
    """One pool. The "gap" is its unused end, taken to be endless so that a replay goes on after a failure.

    Args:
        size: What the pool has, or for `REGIONS` what it may take.
        growth: What a `PARTITIONED` pool may add. That lies beyond its oldest blocks, and not beside the gap.
    """

    def __init__(self, layout: PoolLayout, size: int, growth: int = 0) -> None:
        self.in_use = 0
        self._layout = layout
        self._size = size
        self._unclaimed = size if layout != PoolLayout.PARTITIONED else growth
        self._region = _FIRST_REGION if layout == PoolLayout.REGIONS else size
        self._regions = 0
        self._gap = 0  # The address at which the gap starts.
        self._holes: list[tuple[int, int]] = []  # Their sizes and starts, in order.
        self._starting: dict[int, Block] = {}
        self._ending: dict[int, Block] = {}

    @property
    def largest_hole(self) -> Block:
        """The largest free block between others, or at the end of a region."""
        nbytes, start = self._holes[-1] if self._holes else (0, 0)
        return Block(start, nbytes)

    @property
    def largest_free(self) -> int:
        """The largest free block, as `memory_stats()` gives it."""
        if self._layout == PoolLayout.NO_POOL:
            return max(0, self._size - self.in_use)
        gap = self._size - self._gap if self._layout == PoolLayout.PARTITIONED else 0
        return max(gap, self.largest_hole.nbytes)

    def allocate(self, nbytes: int, is_collective: bool = False) -> tuple[Block, int]:
        """Return a new block, and the size of pool that placing it takes. On failure that exceeds the pool.

        A `PARTITIONED` pool serves collectives' memory from the far end of its gap, and never from a hole.
        """
        nbytes = -(-nbytes // _UNIT) * _UNIT
        if self._layout == PoolLayout.NO_POOL or not nbytes:
            self.in_use += nbytes
            return Block(0, nbytes), self.in_use
        if is_collective:
            return self._from_gap(nbytes)
        self.make_room(nbytes)
        if self.largest_hole.nbytes < nbytes:
            return self._from_gap(nbytes)
        hole = self._starting[self._holes[bisect.bisect_left(self._holes, (nbytes, -_REGION_SPACING))][1]]
        self._remove(hole)
        if hole.nbytes >= 2 * nbytes or hole.nbytes - nbytes >= _MOST_PADDING:
            self._add(Block(hole.start + nbytes, hole.nbytes - nbytes))
            hole = Block(hole.start, nbytes)
        self.in_use += hole.nbytes
        return hole, 0 if self._layout == PoolLayout.PARTITIONED else min(self.in_use, self._size)

    def release(self, block: Block) -> None:
        """Give a block back."""
        self.in_use -= block.nbytes
        if self._layout != PoolLayout.NO_POOL and block.nbytes:
            self._merge(block)

    def _from_gap(self, nbytes: int) -> tuple[Block, int]:
        if self._layout == PoolLayout.PARTITIONED:
            needed = self._gap + nbytes
        else:  # Such a pool has no gap, so this is a failure.
            needed = nbytes + max(self.in_use, self._size - max(self.largest_hole.nbytes, self._unclaimed))
        block = Block(self._gap, nbytes)
        self._gap = block.end
        self.in_use += nbytes
        return block, needed

    def make_room(self, nbytes: int) -> None:
        """Claim more of the device, if no free block has so many bytes and the layout allows it."""
        if self._layout == PoolLayout.NO_POOL or self.largest_free >= nbytes:
            return
        if self._layout == PoolLayout.PARTITIONED:
            if self._unclaimed:
                self._merge(Block(-self._unclaimed, self._unclaimed))
                self._unclaimed = 0
        elif nbytes <= self._unclaimed:
            # Each region is twice the one before. One that had to be doubled for its request is repeated.
            was_large_enough = self._region >= nbytes
            while self._region < nbytes:
                self._region *= 2
            self._regions += 1
            region = Block(self._regions * _REGION_SPACING, min(self._region, self._unclaimed))
            self._add(region)
            self._unclaimed -= region.nbytes
            self._region *= 2 if was_large_enough else 1

    def _merge(self, block: Block) -> None:
        """Make a hole of a block and the holes beside it, or add them to the gap."""
        start = block.start
        end = block.end
        if before := self._ending.get(start):
            self._remove(before)
            start = before.start
        if after := self._starting.get(end):
            self._remove(after)
            end = after.end
        if end == self._gap:
            self._gap = start
        else:
            self._add(Block(start, end - start))

    def _add(self, hole: Block) -> None:
        bisect.insort(self._holes, (hole.nbytes, hole.start))
        self._starting[hole.start] = self._ending[hole.end] = hole

    def _remove(self, hole: Block) -> None:
        del self._holes[bisect.bisect_left(self._holes, (hole.nbytes, hole.start))]
        del self._starting[hole.start], self._ending[hole.end]
