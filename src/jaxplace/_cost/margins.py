"""Weighs what a dry run asked of each device against what that has room for, and says how sure that is."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._cost.allocations import Allocations, Space
from jaxplace._cost.outlooks import Outlook
from jaxplace._hardware import allocator
from jaxplace._hardware.allocator import Pool, PoolLayout
from jaxplace._hardware.chips import Hardware
from jaxplace._model import labels
from jaxplace._model.memory import Bottleneck, Memory, Squeeze
from jaxplace._model.recording import Planned, Process, Recording
from jaxplace._model.sites import Site
from jaxplace._sizes import format_size
from jaxplace._text import plural

_NOTICEABLE = 0.005  # Of the limit. A bottleneck that adds less to the peak is not named.


class Tenant(NamedTuple):
    """One process's use of one device."""

    process: Process
    label: str
    device: int  # Among its host's.
    memory: Memory
    pool: Pool

    def allocations(self, outside: int, outlook: Outlook = Outlook.LIKELY) -> Allocations:
        """Return its requests in its pool, if others need `outside` bytes of the device."""
        limit = self.pool.limit(outside)
        size = limit
        # How a pool grows is known only from XLA's source, so at best it is all of one piece.
        if self.pool.layout == PoolLayout.PARTITIONED and outlook != Outlook.LEAST:
            size = min(self.pool.reserved, limit)
        return Allocations(self.process, Space(self.label, self.pool.layout, size, limit - size), outlook)

    def pinned_allocations(self) -> Allocations:
        """Return its requests for the device's pinned memory on the host."""
        return Allocations(
            self.process, Space(self.label, PoolLayout.REGIONS, self.pool.pinned, is_pinned=True)
        )

    def peak(self, outlook: Outlook) -> int:
        """Return the most that its arrays and temporaries take together."""
        number = self.memory.peak_program or 0
        program = self.process.programs.get(number)
        planned = program.temporary_bytes if program else 0
        plan = self.process.plans.get(number, Planned())
        return self.memory.peak + outlook.temporaries(planned, plan) - planned

    def has_room(self, outside: int, outlook: Outlook = Outlook.LIKELY) -> bool:
        """Return whether every request for the device's memory succeeds."""
        is_within = self.peak(outlook) <= self.pool.limit(outside)
        return is_within and self.allocations(outside, outlook).failure() is None


class Margin(NamedTuple):
    """The memory that has the least room to spare. Sizes are bytes, with what other processes hold of it."""

    tenant: Tenant  # The process that holds the most of it.
    in_use: int  # The most that arrays and temporaries take together.
    needed: int  # The size of pool that it takes.
    limit: int
    least: int  # The range of that.
    most: int
    near: bool  # Whether the verdict would differ at the two ends of the range.
    bottleneck: Bottleneck | None  # Why more is needed than is ever in use.
    failure: Site | None  # Of the first request that fails.
    shown: int | None  # What nvidia-smi would show at the peak. None for a TPU.
    outside: int  # What the device must keep free of this process's pool, besides its context.
    remarks: list[str]

    @property
    def peak(self) -> int:
        """The figure that decides the verdict. It is what is in use, unless only a bottleneck overflows."""
        return self.needed if self.in_use <= self.limit < self.needed else self.in_use


def measure(hardware: Hardware, recording: Recording) -> Margin:
    """Return the margin on the fullest device, or that of its pinned memory if only that overflows."""
    tenants = list(_tenants(hardware, recording))
    if not tenants:
        process = next(iter(recording.processes), Process())
        tenants = [Tenant(process, "", 0, Memory(), _pool(hardware, process))]
    crowds: dict[object, tuple[Tenant, list[Tenant]]] = {}
    for tenant, neighbours in _with_neighbours(tenants):
        crowds.setdefault(_use(tenant, neighbours), (tenant, neighbours))
    margins = [_margin(hardware, *crowd) for crowd in crowds.values()]
    tightest = min(margins, key=lambda margin: (margin.limit - margin.needed, -margin.tenant.memory.peak))
    if tightest.needed > tightest.limit:
        return tightest
    return next(filter(None, map(_pinned_overflow, margins)), tightest)


def _pool(hardware: Hardware, process: Process) -> Pool:
    return process.pool or allocator.pool(hardware.chip, os.environ)


def _tenants(hardware: Hardware, recording: Recording) -> Iterator[Tenant]:
    for process in recording.processes:
        pool = _pool(hardware, process)
        # A process reserves its pool on every device that it opens, used or not.
        for label in dict.fromkeys([*filter(labels.on_accelerator, process.memory), *process.accelerators]):
            number = int(label.partition(":")[2].split()[0])
            device = process.visible[number % len(process.visible)] if process.visible else number
            yield Tenant(process, label, device, process.memory.get(label, Memory()), pool)


def _use(tenant: Tenant, neighbours: list[Tenant]) -> tuple[object, ...]:
    """Return what is equal for devices that are used alike, of which only one need be costed."""
    places = sorted({request.memory for request in tenant.process.requests})
    shares = tuple(labels.includes(place, tenant.label) for place in places)
    return tenant.process, tenant.memory.peak, shares, tuple((t.process, t.memory.peak) for t in neighbours)


def _with_neighbours(tenants: list[Tenant]) -> Iterator[tuple[Tenant, list[Tenant]]]:
    """Yield each with the other processes that were on its device, at the most crowded moment."""
    for tenant in tenants:
        others = [t for t in tenants if t.device == tenant.device and t.process is not tenant.process]
        moments = (t.process.started for t in [tenant, *others] if _is_running(tenant, t.process.started))
        crowds = ([other for other in others if _is_running(other, moment)] for moment in moments)
        yield tenant, max(crowds, key=lambda found: sum(t.pool.footprint(t.memory.peak) for t in found))


def _is_running(tenant: Tenant, moment: float) -> bool:
    process = tenant.process
    return process.started <= moment <= max(process.started, process.updated)


def _margin(hardware: Hardware, tenant: Tenant, neighbours: list[Tenant]) -> Margin:
    process, _, _, memory, pool = tenant
    kinds = {collective.kind for program in process.programs.values() for collective in program.collectives}
    nccl = allocator.nccl_bytes(hardware.chip, process.communicators, "all-to-all" in kinds)
    theirs = sum(other.memory.peak for other in neighbours)
    # One that starts later makes do with what is left. One that started earlier has its whole reservation.
    outside = nccl + sum(
        other.pool.footprint(other.memory.peak)
        if other.process.started < process.started
        else other.memory.peak + other.pool.context
        for other in neighbours
    )
    judged = tenant
    if _cannot_grow(tenant, outside):
        judged = tenant._replace(pool=pool._replace(cap=pool.reserved))
    limit = judged.pool.limit(outside)
    likely = judged.allocations(outside)
    needed = max(memory.peak, likely.needed())
    least = tenant.peak(Outlook.LEAST)
    if needed > limit:
        least = max(least, tenant.allocations(outside, Outlook.LEAST).needed())
    most = max(needed, tenant.peak(Outlook.MOST), judged.allocations(outside, Outlook.MOST).needed())
    near = most > limit if needed <= limit else tenant.has_room(outside, Outlook.LEAST)
    near |= needed <= limit and not judged.has_room(outside, Outlook.MOST)
    is_hidden = needed - memory.peak > _NOTICEABLE * limit or memory.peak <= limit < needed
    remarks = []
    shown = None
    if hardware.chip.platform == "gpu":
        shown = min(sum(t.pool.footprint(t.memory.peak) for t in [tenant, *neighbours]) + nccl, pool.memory)
        remarks.append(_describe_pool(pool, limit, nccl, shown if needed <= limit else 0))
    if nccl and pool.reserved + pool.context + nccl > pool.memory:
        most = max(most, limit + 1)
        near |= needed <= limit
        remarks.append(
            f"The pool reserves {format_size(pool.reserved)} at the start, which may leave NCCL too little, "
            "however little of it the program uses."
        )
    if neighbours:
        remarks.append(
            f"The peak includes {format_size(theirs)} of {plural(len(neighbours), 'other program')} on the "
            "same device. Each has a context and a pool of its own, which the limit leaves room for."
        )
    bottleneck = likely.bottleneck() if is_hidden else None
    failure = likely.failure()
    if failure and judged is not tenant and memory.peak > limit:
        bottleneck = Bottleneck(Squeeze.GROWTH, failure, needed, 0, (), 0)
    return Margin(
        tenant=tenant,
        in_use=memory.peak + theirs,
        needed=needed + theirs,
        limit=limit + theirs,
        least=min(least, needed) + theirs,
        most=most + theirs,
        near=near,
        bottleneck=bottleneck,
        failure=failure,
        shown=shown,
        outside=outside,
        remarks=remarks,
    )


def _cannot_grow(tenant: Tenant, outside: int) -> bool:
    """Return whether a pool that may grow is of no more use to this program than one that may not."""
    pool = tenant.pool
    if pool.layout != PoolLayout.PARTITIONED or pool.reserved >= pool.limit(outside):
        return False
    if tenant.memory.peak > pool.limit(outside):
        return False  # Even the whole is too small, which is the plainer thing to say.
    if any(plan.is_collective for plan in tenant.process.plans.values()) or not tenant.has_room(outside):
        return True
    return tenant.memory.peak <= pool.reserved and not tenant.has_room(outside, Outlook.MOST)


def _pinned_overflow(margin: Margin) -> Margin | None:
    """Return the margin of a device's pinned memory on the host, if a request for it fails."""
    limit = margin.tenant.pool.pinned
    pinned = margin.tenant.pinned_allocations()
    if not limit or pinned.failure() is None:
        return None
    needed = pinned.needed()
    return margin._replace(
        in_use=0,
        needed=needed,
        limit=limit,
        least=needed,
        most=needed,
        near=False,
        bottleneck=pinned.bottleneck(),
        failure=pinned.failure(),
    )


def _describe_pool(pool: Pool, limit: int, nccl: int, shown: int) -> str:
    outside = f"{format_size(pool.context)} for CUDA's context"
    if nccl:
        outside += f" and {format_size(nccl)} for NCCL"
    if limit == pool.reserved < pool.cap:
        share = f"{limit / pool.memory:.0%} of {format_size(pool.memory)}"
        text = f"The limit is the {share} that JAX reserves. This program could not use what it adds later."
    elif pool.limit(nccl) == pool.cap:
        text = (
            f"The limit is the {pool.cap / pool.memory:.0%} of {format_size(pool.memory)} that JAX may take."
        )
    else:
        text = f"The limit is the GPU's {format_size(pool.memory)}, less an estimated {outside}."
    if not shown:
        return text
    why = f", as JAX preallocates {format_size(pool.reserved)}" if pool.reserved else ""
    return f"{text} nvidia-smi would show about {format_size(shown)}{why}."
