"""Weighs a dry run's peak against what the device has room for, and says how sure that is.

docs/fit-accuracy.md has the measurements behind the range.
"""

import math
import os
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._hardware import allocator
from jaxplace._hardware.allocator import Pool
from jaxplace._hardware.chips import Hardware
from jaxplace._model.labels import on_accelerator
from jaxplace._model.memory import Memory
from jaxplace._model.recording import Process, Recording, Scratch
from jaxplace._sizes import format_size
from jaxplace._text import plural

# The least and the most that a real run's temporaries are taken to be, for each byte that a compiler planned.
_TEMPORARIES = {"cuda": (0.85, 1.15), "tpu": (0.95, 1.05), "cpu": (0.5, 2.0)}
_FRAGMENTATION = 0.02  # Of the peak. An allowance, which has not been measured.


class Margin(NamedTuple):
    """The device that has the least room to spare. Sizes are bytes."""

    process: Process  # The one that holds the most of it.
    memory: Memory  # That process's.
    peak: int  # With what other processes hold of the same device.
    limit: int
    least: int  # The range of the peak.
    most: int
    shown: int | None  # What nvidia-smi would show at the peak. None for a TPU.
    outside: int  # What the device must keep free of this process's pool, besides its context.
    remarks: list[str]

    @property
    def near(self) -> bool:
        """Whether the limit is inside the peak's range."""
        return self.least <= self.limit < self.most


class _Tenant(NamedTuple):
    """One process's use of one device."""

    process: Process
    device: int  # Among its host's.
    memory: Memory
    pool: Pool


def measure(hardware: Hardware, recording: Recording) -> Margin:
    """Return the margin on the fullest device."""
    tenants = list(_tenants(hardware, recording))
    if not tenants:
        process = next(iter(recording.processes), Process())
        tenants = [_Tenant(process, 0, Memory(), _pool(hardware, process))]
    margins = (_margin(hardware, tenant, _neighbours(tenant, tenants)) for tenant in tenants)
    return min(margins, key=lambda margin: (margin.limit - margin.peak, -margin.memory.peak))


def _pool(hardware: Hardware, process: Process) -> Pool:
    return process.pool or allocator.pool(hardware.chip, os.environ)


def _tenants(hardware: Hardware, recording: Recording) -> Iterator[_Tenant]:
    for process in recording.processes:
        # A process reserves its pool on every device that it opens, used or not.
        for label in dict.fromkeys([*filter(on_accelerator, process.memory), *process.accelerators]):
            number = int(label.partition(":")[2].split()[0])
            device = process.visible[number % len(process.visible)] if process.visible else number
            yield _Tenant(process, device, process.memory.get(label, Memory()), _pool(hardware, process))


def _neighbours(tenant: _Tenant, tenants: list[_Tenant]) -> list[_Tenant]:
    """Return the other processes that were on its device with it, at the most crowded moment."""
    others = [t for t in tenants if t.device == tenant.device and t.process is not tenant.process]

    def at(moment: float) -> list[_Tenant]:
        return [other for other in others if _is_running(other.process, moment)]

    moments = (t.process.started for t in [tenant, *others] if _is_running(tenant.process, t.process.started))
    return max(map(at, moments), key=lambda found: sum(t.pool.footprint(t.memory.peak) for t in found))


def _is_running(process: Process, moment: float) -> bool:
    return process.started <= moment <= max(process.started, process.updated)


def _margin(hardware: Hardware, tenant: _Tenant, neighbours: list[_Tenant]) -> Margin:
    process, _, memory, pool = tenant
    nccl = allocator.nccl_bytes(hardware.chip, process.communicators)
    theirs = sum(other.memory.peak for other in neighbours)
    # One that starts later makes do with what is left. One that started earlier has its whole reservation.
    taken = sum(
        other.pool.footprint(other.memory.peak)
        if other.process.started < process.started
        else other.memory.peak + other.pool.context
        for other in neighbours
    )
    below, above = _doubt(process, memory)
    peak = memory.peak + theirs
    most = peak + above + int(_FRAGMENTATION * peak)
    limit = pool.limit(nccl + taken) + theirs
    remarks = []
    shown = None
    if hardware.chip.platform == "gpu":
        shown = sum(t.pool.footprint(t.memory.peak) for t in [tenant, *neighbours]) + nccl
        shown = min(shown, pool.memory)
        remarks.append(_describe_pool(pool, nccl, shown, peak <= limit))
    if nccl and pool.reserved + pool.context + nccl > pool.memory:
        most = max(most, limit + 1)
        remarks.append(
            f"The pool reserves {format_size(pool.reserved)} at the start, which may leave NCCL too little, "
            "however little of it the program uses."
        )
    if neighbours:
        remarks.append(
            f"The peak includes {format_size(theirs)} of {plural(len(neighbours), 'other program')} on the "
            "same device. Each has a context and a pool of its own, which the limit leaves room for."
        )
    return Margin(process, memory, peak, limit, peak - below, most, shown, nccl + taken, remarks)


def _doubt(process: Process, memory: Memory) -> tuple[int, int]:
    """Return how far below and above the dry run's peak a real run's may be."""
    low, high = _TEMPORARIES.get(process.compiler, _TEMPORARIES["cpu"])
    below = 0
    above = 0
    for number, program in process.programs.items():
        scratch = process.scratch.get(number, Scratch())
        planned = program.temporary_bytes - scratch.estimate
        more = int(planned * (high - 1)) + scratch.most - scratch.estimate
        if number == memory.peak_program:
            below = int(planned * (1 - low)) + scratch.estimate - scratch.least
        else:  # It might overtake the peak. All that is known of the level then is its own arrays.
            own = program.argument_bytes + program.output_bytes - program.aliased_bytes
            more -= max(0, memory.peak - own - program.temporary_bytes)
        above = max(above, more)
    return below, above if memory.peak else 0


def _describe_pool(pool: Pool, nccl: int, shown: int, fits: bool) -> str:
    outside = f"{format_size(pool.context)} for CUDA's context"
    if nccl:
        outside += f" and {format_size(nccl)} for NCCL"
    if pool.limit(nccl) == pool.cap:
        share = pool.cap / pool.memory
        text = f"The limit is the {share:.0%} of {format_size(pool.memory)} that JAX may take."
    else:
        text = f"The limit is the GPU's {format_size(pool.memory)}, less an estimated {outside}."
    return f"{text} nvidia-smi would show about {format_size(shown)}." if fits else text


def advice(hardware: Hardware, margin: Margin) -> Iterator[str]:
    """Yield a setting of the allocator under which the peak would fit, if there is one."""
    pool = _pool(hardware, margin.process)
    whole = pool._replace(cap=pool.memory).limit(margin.outside)
    if hardware.chip.platform != "gpu" or not pool.cap < margin.memory.peak <= whole:
        return
    fraction = math.ceil(100 * margin.memory.peak / pool.memory + 1) / 100
    name = next((name for name in allocator.FRACTIONS if os.environ.get(name)), allocator.FRACTIONS[1])
    if allocator.grows_by_default():
        yield (
            f"With no memory fraction set, and preallocation on, this JAX lets its pool grow to "
            f"{format_size(whole)}."
        )
    if fraction * pool.memory <= whole:
        yield f"{name}={fraction} would raise the limit to {format_size(fraction * pool.memory)}."
