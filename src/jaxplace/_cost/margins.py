"""Compares the memory that a dry run needs with each device's limit, and gives that need a range."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._cost.allocations import Allocations, Space
from jaxplace._cost.outlooks import Outlook
from jaxplace._hardware import allocator
from jaxplace._hardware.allocator import Pool, PoolLayout
from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._model import labels
from jaxplace._model.memory import Bottleneck, BottleneckKind, Memory
from jaxplace._model.recording import Planned, Process, Recording
from jaxplace._model.sites import Site
from jaxplace._sizes import format_size
from jaxplace._text import plural

_NOTICEABLE = 0.005  # Of the limit. A bottleneck that adds less to the peak is not named.


class DeviceUse(NamedTuple):
    """One process's use of one device."""

    process: Process
    label: str
    device: int  # Its index among its host's GPUs.
    memory: Memory
    pool: Pool

    def allocations(self, outside: int, outlook: Outlook = Outlook.LIKELY) -> Allocations:
        """Return its requests in its pool, if others need `outside` bytes of the device."""
        limit = self.pool.limit(outside)
        size = limit
        # No GPU has confirmed that what a pool adds is a separate piece, so the best case has one piece.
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

    def nccl_bytes(self, chip: Chip) -> int:
        """Estimate the buffers that NCCL keeps outside the pool, for this process's collectives."""
        kinds = {each.kind for program in self.process.programs.values() for each in program.collectives}
        return allocator.nccl_bytes(chip, self.process.communicators, "all-to-all" in kinds)

    def has_room(self, outside: int, outlook: Outlook = Outlook.LIKELY) -> bool:
        """Return whether every request for the device's memory succeeds."""
        is_within = self.peak(outlook) <= self.pool.limit(outside)
        return is_within and self.allocations(outside, outlook).failure() is None


class Margin(NamedTuple):
    """What one device needs, against its limit. Sizes are bytes, and include other processes' arrays."""

    use: DeviceUse  # The process whose pool is judged.
    in_use: int  # The most that arrays and temporaries take together.
    needed: int  # The size of pool that it takes.
    limit: int
    least: int  # The range of `needed`.
    most: int
    near: bool  # Whether the verdict would differ at the two ends of the range.
    bottleneck: Bottleneck | None  # Why more is needed than is ever in use.
    failure: Site | None  # Of the first request that fails.
    nvidia_smi: int | None  # What nvidia-smi would show at the peak. None for a TPU.
    outside: int  # What the device must keep free of this process's pool, besides its context.
    remarks: list[str]

    @property
    def peak(self) -> int:
        """The figure that decides the verdict. It is what is in use, unless only a bottleneck overflows."""
        return self.needed if self.in_use <= self.limit < self.needed else self.in_use


def measure(hardware: Hardware, recording: Recording) -> Margin:
    """Return the margin on the fullest device, or that of its pinned memory if only that overflows."""
    uses = list(_device_uses(hardware, recording))
    if not uses:
        process = next(iter(recording.processes), Process())
        uses = [DeviceUse(process, "", 0, Memory(), _pool(hardware, process))]
    alike: dict[object, tuple[DeviceUse, list[DeviceUse]]] = {}
    for use, neighbours in _with_neighbours(uses):
        alike.setdefault(_likeness(use, neighbours), (use, neighbours))
    margins = [_margin(hardware, *pair) for pair in alike.values()]
    tightest = min(margins, key=lambda margin: (margin.limit - margin.needed, -margin.use.memory.peak))
    if tightest.needed > tightest.limit:
        return tightest
    return next(filter(None, map(_pinned_overflow, margins)), tightest)


def _pool(hardware: Hardware, process: Process) -> Pool:
    return process.pool or allocator.pool(hardware.chip, os.environ)


def _device_uses(hardware: Hardware, recording: Recording) -> Iterator[DeviceUse]:
    for process in recording.processes:
        pool = _pool(hardware, process)
        # A process reserves its pool on every device that it opens, used or not.
        for label in dict.fromkeys([*filter(labels.on_accelerator, process.memory), *process.accelerators]):
            number = int(label.partition(":")[2].split()[0])
            device = process.visible[number % len(process.visible)] if process.visible else number
            yield DeviceUse(process, label, device, process.memory.get(label, Memory()), pool)


def _likeness(use: DeviceUse, neighbours: list[DeviceUse]) -> tuple[object, ...]:
    """Return a key that is equal for devices that are used alike, so that only one is costed."""
    places = sorted({request.memory for request in use.process.requests})
    shares = tuple(labels.includes(place, use.label) for place in places)
    return shares, *((each.process, each.memory.peak) for each in [use, *neighbours])


def _with_neighbours(uses: list[DeviceUse]) -> Iterator[tuple[DeviceUse, list[DeviceUse]]]:
    """Yield each use with those of other processes on its device, at the moment when they take most."""
    for use in uses:
        others = [each for each in uses if each.device == use.device and each.process is not use.process]
        moments = (each.process.started for each in [use, *others] if _is_running(use, each.process.started))
        overlaps = ([other for other in others if _is_running(other, moment)] for moment in moments)
        yield use, max(overlaps, key=_footprint)


def _footprint(uses: list[DeviceUse]) -> int:
    """Return what nvidia-smi would show for these processes together, less NCCL's buffers."""
    return sum(use.pool.footprint(use.memory.peak) for use in uses)


def _is_running(use: DeviceUse, moment: float) -> bool:
    process = use.process
    return process.started <= moment <= max(process.started, process.updated)


def _margin(hardware: Hardware, use: DeviceUse, neighbours: list[DeviceUse]) -> Margin:
    """Return one device's margin, given the other processes that are on it at the same time."""
    process, _, _, memory, pool = use
    nccl = use.nccl_bytes(hardware.chip)
    of_others = sum(other.memory.peak for other in neighbours)
    # A process that started earlier holds its whole reservation. A later one needs only its peak.
    outside = nccl + sum(
        other.pool.footprint(other.memory.peak)
        if other.process.started < process.started
        else other.memory.peak + other.pool.context
        for other in neighbours
    )
    judged = use  # With the pool that the verdict goes by, which may be only the part that JAX reserves.
    if _cannot_grow(use, outside):
        judged = use._replace(pool=pool._replace(cap=pool.reserved))
    limit = judged.pool.limit(outside)
    likely = judged.allocations(outside)
    needed = max(memory.peak, likely.needed())
    least = use.peak(Outlook.LEAST)
    if needed > limit:
        least = max(least, use.allocations(outside, Outlook.LEAST).needed())
    most = max(needed, use.peak(Outlook.MOST), judged.allocations(outside, Outlook.MOST).needed())
    near = most > limit if needed <= limit else use.has_room(outside, Outlook.LEAST)
    near |= needed <= limit and not judged.has_room(outside, Outlook.MOST)
    has_bottleneck = needed - memory.peak > _NOTICEABLE * limit or memory.peak <= limit < needed
    remarks = []
    nvidia_smi = None
    if hardware.chip.platform == "gpu":
        nvidia_smi = min(_footprint([use, *neighbours]) + nccl, pool.memory)
        remarks.append(_describe_pool(pool, limit, nccl, nvidia_smi if needed <= limit else 0))
    if nccl and pool.reserved + pool.context + nccl > pool.memory:
        most = max(most, limit + 1)
        near |= needed <= limit
        remarks.append(
            f"The pool reserves {format_size(pool.reserved)} at the start, which may leave NCCL too little, "
            "however little of it the program uses."
        )
    if neighbours:
        remarks.append(
            f"The peak includes {format_size(of_others)} of {plural(len(neighbours), 'other program')} on "
            "the same device. Each has a context and a pool of its own, which the limit leaves room for."
        )
    bottleneck = likely.bottleneck() if has_bottleneck else None
    failure = likely.failure()
    if failure and judged is not use and memory.peak > limit:
        bottleneck = Bottleneck(BottleneckKind.GROWTH, failure, needed, 0, (), 0)
    return Margin(
        use=use,
        in_use=memory.peak + of_others,
        needed=needed + of_others,
        limit=limit + of_others,
        least=min(least, needed) + of_others,
        most=most + of_others,
        near=near,
        bottleneck=bottleneck,
        failure=failure,
        nvidia_smi=nvidia_smi,
        outside=outside,
        remarks=remarks,
    )


def _cannot_grow(use: DeviceUse, outside: int) -> bool:
    """Return whether a pool that may grow is of no more use to this program than one that may not."""
    pool = use.pool
    if pool.layout != PoolLayout.PARTITIONED or pool.reserved >= pool.limit(outside):
        return False
    if use.memory.peak > pool.limit(outside):
        return False  # Even the whole is too small, which is the plainer thing to say.
    if any(plan.is_collective for plan in use.process.plans.values()) or not use.has_room(outside):
        return True
    return use.memory.peak <= pool.reserved and not use.has_room(outside, Outlook.MOST)


def _pinned_overflow(margin: Margin) -> Margin | None:
    """Return the margin of a device's pinned memory on the host, if a request for it fails."""
    limit = margin.use.pool.pinned
    pinned = margin.use.pinned_allocations()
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


def _describe_pool(pool: Pool, limit: int, nccl: int, nvidia_smi: int) -> str:
    """Return the remark on where the limit comes from, and on what nvidia-smi shows unless that is 0."""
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
    if not nvidia_smi:
        return text
    why = f", as JAX preallocates {format_size(pool.reserved)}" if pool.reserved else ""
    return f"{text} nvidia-smi would show about {format_size(nvidia_smi)}{why}."
