"""Predicts the time of one call, by walking its schedule.

Kernels run one after another. Collectives queue on a stream beside them, and copies to the host on a third.
"""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field

from jaxplace._cost import rates
from jaxplace._cost import schedule as schedules
from jaxplace._hardware.chips import Hardware
from jaxplace._model import hlo, times
from jaxplace._model.times import Gap, Loop, Part, Schedule, Task, Timing

_NOTABLE = 0.01  # Of a program's time.


@dataclass
class _Spent:
    """The time and the arithmetic of one block, so far."""

    seconds: float = 0.0
    flops: int = 0
    peak_seconds: float = 0.0
    parts: dict[tuple[str, int, str], float] = field(default_factory=lambda: collections.defaultdict(float))
    loops: list[Loop] = field(default_factory=list)

    def add(self, kind: str, site: int, seconds: float, link: str = "") -> None:
        if seconds > 0:
            self.seconds += seconds
            self.parts[kind, site, link] += seconds

    def include(self, other: "_Spent", count: int) -> None:
        self.flops += count * other.flops
        self.peak_seconds += count * other.peak_seconds
        for (kind, site, link), seconds in other.parts.items():
            self.add(kind, site, count * seconds, link)


def predict(schedule: Schedule, hardware: Hardware) -> Timing:
    """Return the time of one call on `hardware`, which need not be what the program was compiled for."""
    blocks: list[_Spent] = []
    for tasks in schedule.blocks:  # Each comes after those that it calls.
        blocks.append(_walk(tasks, blocks, schedule, hardware))
    whole = blocks[-1]
    parts = (Part(kind, schedule.sites[site], s, link) for (kind, site, link), s in whole.parts.items())
    loops = (loop for loop in whole.loops if loop.seconds * (loop.trips or 1) >= _NOTABLE * whole.seconds)
    gaps = dict.fromkeys(_gaps(schedule, blocks, len(blocks) - 1, 1))
    return Timing(
        whole.seconds,
        whole.flops,
        whole.peak_seconds,
        merged(parts),
        tuple(gaps),
        tuple(loops),
        schedule.rough,
    )


def seconds(module: hlo.Module, hardware: Hardware) -> float | None:
    """Return the time of one call, or None if it has a loop of unknown length, or there is no HLO."""
    if not module.entry:
        return None
    found = predict(schedules.of(module, range(module.devices)), hardware)
    return None if found.is_floor else found.seconds


def merged(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Return one part for each kind, line and link, longest first."""
    sums: dict[object, Part] = {}
    for part in parts:
        key = part.kind, part.site.location, part.link
        before = sums[key].seconds if key in sums else 0.0
        sums[key] = part._replace(seconds=part.seconds + before)
    return tuple(sorted(sums.values(), key=lambda part: -part.seconds))


def _walk(tasks: tuple[Task, ...], blocks: list[_Spent], schedule: Schedule, hardware: Hardware) -> _Spent:
    """Return the time of one block's tasks. `blocks` has the times of those that it calls."""
    chip = hardware.chip
    spent = _Spent()
    free = {times.COLLECTIVES: 0.0, times.HOST: 0.0}  # When each stream beside the kernels' is next idle.
    pending: dict[int, tuple[str, str, float, float]] = {}  # The kind, link, length and end of each.

    def wait(position: int) -> None:
        kind, link, length, end = pending.pop(position)
        exposed = max(end - spent.seconds, 0)
        if kind == times.COLLECTIVES and chip.platform == "gpu":  # NCCL's kernels take multiprocessors.
            exposed += rates.CONTENTION * max(length - exposed, 0)
        spent.add(kind, tasks[position].site, exposed, link)

    for position, task in enumerate(tasks):
        if task.kind == times.WAIT:
            wait(task.links[0])
        elif task.kind == times.LOOP:
            trip = _Spent()
            for block in task.links:
                trip.include(blocks[block], 1)
            if task.repeats is None:  # The host reads the condition before each trip.
                trip.add(times.HOST, task.site, rates.ROUND_TRIP)
            spent.include(trip, 1 if task.repeats is None else task.repeats)
            if task.repeats == 1:
                spent.loops += [loop for block in task.links for loop in blocks[block].loops]
            else:
                spent.loops.append(Loop(schedule.sites[task.site], task.repeats, trip.seconds))
        elif task.kind == times.BRANCH:
            spent.include(max((blocks[block] for block in task.links), key=lambda each: each.seconds), 1)
            spent.add(times.HOST, task.site, rates.ROUND_TRIP)
        elif task.kind in hlo.COLLECTIVES or task.kind == times.OFFLOAD:
            if task.kind == times.OFFLOAD:
                kind = times.HOST
                link = ""
                length = rates.LAUNCH + rates.to_host(task.nbytes, chip)
            else:
                kind = times.COLLECTIVES
                link, length = rates.collective(task, schedule.groups[task.links[0]], hardware)
            free[kind] = max(free[kind], spent.seconds) + length
            pending[position] = kind, link, length, free[kind]
            if not task.overlaps:
                wait(position)
        else:
            limit, seconds = rates.kernel(task, chip)
            spent.add(limit, task.site, seconds)
            spent.add(times.LAUNCHES, task.site, rates.LAUNCH * (task.repeats or 1))
            spent.flops += task.flops
            spent.peak_seconds += task.flops / rates.peak(chip, task.precision)
    for position in list(pending):
        wait(position)
    return spent


def _gaps(schedule: Schedule, blocks: list[_Spent], index: int, runs: int) -> Iterable[Gap]:
    """Yield what the prediction leaves out of a block that is run so many times."""
    notable = _NOTABLE * blocks[-1].seconds
    for task in schedule.blocks[index]:
        site = schedule.sites[task.site]
        if task.unknown:
            yield Gap(site, f"Only the memory traffic of {task.unknown} is timed, as its work is not known.")
        if task.kind == times.SOLVER:
            yield Gap(site, "A solver is timed by a textbook's count, and may take several times as long.")
        if task.kind not in (times.LOOP, times.BRANCH):
            continue
        lengths = [runs * blocks[block].seconds for block in task.links]
        if task.repeats is None:
            message = "This loop is timed for one trip, as its length is not known until it runs."
            yield Gap(site, message, unbounded=sum(lengths) >= notable)
        elif task.kind == times.BRANCH and max(lengths) - min(lengths) >= notable:
            yield Gap(site, "This is timed by its slowest branch.")
        for block in task.links:
            yield from _gaps(schedule, blocks, block, runs * (task.repeats or 1))
