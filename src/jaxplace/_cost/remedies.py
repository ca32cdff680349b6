"""Finds the allocator settings under which a program would fit, by replaying its requests under each."""

import bisect
import dataclasses
import math
from collections.abc import Iterator

from jaxplace._cost.margins import DeviceUse, Margin
from jaxplace._cost.outlooks import Outlook
from jaxplace._hardware import allocator
from jaxplace._hardware.allocator import PoolLayout
from jaxplace._hardware.chips import Chip
from jaxplace._model.memory import BottleneckKind, Remedy, RemedyKind

_GIB = 2**30


def of(chip: Chip, margin: Margin) -> Iterator[Remedy]:
    """Yield each remedy under which no request fails, for a program that does not fit."""
    use = margin.use
    bottleneck = margin.bottleneck and margin.bottleneck.kind
    if bottleneck == BottleneckKind.PINNED:
        yield from _pinned_limit(use)
        return
    if chip.platform != "gpu":
        return

    def under(environment: dict[str, str]) -> DeviceUse:
        return use._replace(pool=allocator.pool(chip, environment))

    if bottleneck == BottleneckKind.AUTOTUNING and _compiling_first(use).has_room(margin.outside):
        yield Remedy(RemedyKind.COMPILE_FIRST)
    # The least share at which the whole range fits or, failing that, the most that the GPU has room for.
    whole = use.pool._replace(cap=use.pool.memory).limit(margin.outside)
    least = max(use.memory.peak, use.pool.reserved or use.pool.cap)
    percents = range(math.ceil(100 * least / chip.memory), 100 * whole // chip.memory + 1)
    shares = [str(percent / 100) for percent in percents]

    def is_enough(share: str) -> bool:
        return under({allocator.FRACTION: share}).has_room(margin.outside, Outlook.MOST)

    first_enough = bisect.bisect_left(shares, True, key=is_enough)
    share = shares[min(first_enough, len(shares) - 1)] if shares else ""
    if share and (fixed := under({allocator.FRACTION: share})).has_room(margin.outside):
        kind = RemedyKind.PREALLOCATE if use.pool.layout == PoolLayout.REGIONS else RemedyKind.FRACTION
        yield Remedy(kind, share, fixed.pool.cap)
    elif bottleneck == BottleneckKind.FRAGMENTATION:
        unpooled = under({allocator.KIND: "cuda_async"})
        if unpooled.has_room(margin.outside):
            yield Remedy(RemedyKind.NO_POOL, "cuda_async", unpooled.pool.limit(margin.outside))


def _compiling_first(use: DeviceUse) -> DeviceUse:
    """Return the same use of a device, with every program compiled before any array is made."""
    requests = use.process.requests
    first = [request._replace(freed=()) for request in requests if request.tuning]
    rest = [request._replace(tuning=None) for request in requests]
    return use._replace(process=dataclasses.replace(use.process, requests=first + rest))


def _pinned_limit(use: DeviceUse) -> Iterator[Remedy]:
    """Yield a limit on pinned memory that is enough. Its regions are powers of two, so try those."""
    for power in range(1, 21):
        limit = 2**power * _GIB
        larger = use._replace(pool=use.pool._replace(pinned=limit))
        if limit > use.pool.pinned and larger.pinned_allocations().failure() is None:
            yield Remedy(RemedyKind.PINNED_LIMIT, str(limit // _GIB), limit)
            return
