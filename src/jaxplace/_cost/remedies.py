"""Finds the remedies that need no change to a program's arrays, by putting its requests through each."""

import bisect
import dataclasses
import math
from collections.abc import Iterator

from jaxplace._cost.margins import Margin, Tenant
from jaxplace._cost.outlooks import Outlook
from jaxplace._hardware import allocator
from jaxplace._hardware.allocator import PoolLayout
from jaxplace._hardware.chips import Chip
from jaxplace._model.memory import Remedy, RemedyKind, Squeeze

_GIB = 2**30


def of(chip: Chip, margin: Margin) -> Iterator[Remedy]:
    """Yield each remedy under which no request fails, for a program that does not fit."""
    tenant = margin.tenant
    squeeze = margin.bottleneck and margin.bottleneck.kind
    if squeeze == Squeeze.PINNED:
        yield from _pinned_limit(tenant)
        return
    if chip.platform != "gpu":
        return

    def under(environment: dict[str, str]) -> Tenant:
        return tenant._replace(pool=allocator.pool(chip, environment))

    if squeeze == Squeeze.AUTOTUNING and _compiling_first(tenant).has_room(margin.outside):
        yield Remedy(RemedyKind.COMPILE_FIRST)
    # The least share at which the whole range fits or, failing that, the most that the GPU has room for.
    whole = tenant.pool._replace(cap=tenant.pool.memory).limit(margin.outside)
    least = max(tenant.memory.peak, tenant.pool.reserved or tenant.pool.cap)
    percents = range(math.ceil(100 * least / chip.memory), 100 * whole // chip.memory + 1)
    shares = [str(percent / 100) for percent in percents]

    def is_enough(share: str) -> bool:
        return under({allocator.FRACTION: share}).has_room(margin.outside, Outlook.MOST)

    share = shares[min(bisect.bisect_left(shares, True, key=is_enough), len(shares) - 1)] if shares else ""
    if share and (fixed := under({allocator.FRACTION: share})).has_room(margin.outside):
        kind = RemedyKind.PREALLOCATE if tenant.pool.layout == PoolLayout.REGIONS else RemedyKind.FRACTION
        yield Remedy(kind, share, fixed.pool.cap)
    elif squeeze == Squeeze.FRAGMENTATION:
        unpooled = under({allocator.KIND: "cuda_async"})
        if unpooled.has_room(margin.outside):
            yield Remedy(RemedyKind.NO_POOL, "cuda_async", unpooled.pool.limit(margin.outside))


def _compiling_first(tenant: Tenant) -> Tenant:
    """Return the same use of a device, with every program compiled before any array is made."""
    requests = tenant.process.requests
    first = [request._replace(freed=()) for request in requests if request.tuning]
    rest = [request._replace(tuning=None) for request in requests]
    return tenant._replace(process=dataclasses.replace(tenant.process, requests=first + rest))


def _pinned_limit(tenant: Tenant) -> Iterator[Remedy]:
    """Yield a limit on pinned memory that is enough. Its regions are powers of two, so try those."""
    for power in range(1, 21):
        limit = 2**power * _GIB
        larger = tenant._replace(pool=tenant.pool._replace(pinned=limit))
        if limit > tenant.pool.pinned and larger.pinned_allocations().failure() is None:
            yield Remedy(RemedyKind.PINNED_LIMIT, str(limit // _GIB), limit)
            return
