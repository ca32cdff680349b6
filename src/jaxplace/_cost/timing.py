"""Predicts the time of one call, by walking its schedule.

Kernels run one after another. Collectives queue on a stream beside them, and so do copies to and from the
host. The host launches them meanwhile, a stretch of kernels at once as a CUDA graph. A loop goes back to the
host at every trip, so a trip takes the longer of its kernels and their launches.
"""

import collections
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from jaxplace._cost import collectives, host
from jaxplace._cost import kernels as models
from jaxplace._cost import schedule as schedules
from jaxplace._cost.kernels import limits, products
from jaxplace._hardware import rates
from jaxplace._hardware.chips import Hardware
from jaxplace._model import hlo, kernels, times
from jaxplace._model.kernels import Schedule, ScheduleEntry
from jaxplace._model.times import CompiledLoop, TimeGap, TimeShare, Timing

_NOTABLE = 0.01  # Of a program's time.
_SMALLEST_GRAPH = 5  # XLA's `xla_gpu_graph_min_graph_size`.
_NOT_IN_GRAPHS = (kernels.CONVOLUTION, kernels.FFT, kernels.SOLVER, kernels.OPAQUE)
TRANSFERS = {kernels.OFFLOAD, *hlo.COLLECTIVES}  # These run beside the kernels, on streams of their own.
# NCCL's kernels take multiprocessors and bandwidth, so those beside them lose this share of that time.
# It is an estimate: 24 channels, of a block each, are 18% of an H100.
_CONTENTION = 0.2

_Key = tuple[str, int, str, str]  # A `TimeShare`'s kind, site, link and work.


@dataclass
class _Spent:
    """The time and the arithmetic of one block, so far."""

    seconds: float = 0.0
    launching: float = 0.0  # The host's seconds.
    flops: int = 0
    useful_seconds: float = 0.0  # At the peak of the quick type.
    matrix_seconds: float = 0.0  # For which the matrix units would work at their peak.
    parts: dict[_Key, float] = field(default_factory=lambda: collections.defaultdict(float))
    loops: list[CompiledLoop] = field(default_factory=list)

    def add(self, kind: str, site: int, seconds: float, link: str = "", work: str = "") -> None:
        if seconds > 0:
            self.seconds += seconds
            self.parts[kind, site, link, work] += seconds

    def include(self, other: "_Spent", count: int, work: str = "") -> None:
        self.flops += count * other.flops
        self.useful_seconds += count * other.useful_seconds
        self.matrix_seconds += count * other.matrix_seconds
        for (kind, site, link, own_work), seconds in other.parts.items():
            self.add(kind, site, count * seconds, link, work or own_work)


def predict(schedule: Schedule, hardware: Hardware) -> Timing:
    """Return the time of one call on `hardware`, which need not be what the program was compiled for."""
    walk = _Timeline(schedule, hardware)
    whole = walk.blocks[-1]
    _throttle(whole, hardware)
    parts = (TimeShare(kind, schedule.sites[at], s, *rest) for (kind, at, *rest), s in whole.parts.items())
    loops = (loop for loop in whole.loops if loop.seconds * (loop.trips or 1) >= _NOTABLE * whole.seconds)
    gaps = list(walk.gaps(len(walk.blocks) - 1, 1))
    for (_, site, _, work), spent in whole.parts.items():
        if work == kernels.SCATTER and spent >= _NOTABLE * whole.seconds:
            gaps.append(TimeGap(schedule.sites[site], times.DEPENDS_ON_INDICES))
    return Timing(
        whole.seconds,
        whole.flops,
        whole.useful_seconds,
        merged(parts),
        tuple({(gap.site.location, *gap[1:]): gap for gap in gaps}.values()),
        tuple(loops),
        schedule.for_cpu,
        times.MODEL,
        max(whole.launching - rates.of("launch")["graph"], 0),  # A dispatch includes the first.
    )


def seconds(module: hlo.HloModule, hardware: Hardware) -> float | None:
    """Return the time of one call, or None if it has a loop of unknown length, or there is no HLO."""
    if not module.entry:
        return None
    found = predict(schedules.of(module, range(module.devices)), hardware)
    return None if found.is_floor else found.seconds


def least() -> float:
    """Return the time of the smallest kernel, which is all that an eager operation on small arrays takes."""
    return rates.of("fusion")["latency"]


def merged(parts: Iterable[TimeShare]) -> tuple[TimeShare, ...]:
    """Return one part for each kind, line, link and kind of work, longest first."""
    sums: dict[object, TimeShare] = {}
    for part in parts:
        key = part.kind, part.site.location, part.link, part.work
        before = sums[key].seconds if key in sums else 0.0
        sums[key] = part._replace(seconds=part.seconds + before)
    return tuple(sorted(sums.values(), key=lambda part: -part.seconds))


def _throttle(spent: _Spent, hardware: Hardware) -> None:
    """Slow a call's kernels down as far as the chip's limit of power would."""
    lost = products.throttled(spent.seconds, spent.matrix_seconds, hardware.chip) - spent.seconds
    kernel_parts = {key: s for key, s in spent.parts.items() if key[0] in (times.ARITHMETIC, times.MEMORY)}
    total = sum(kernel_parts.values())
    if (
        len(kernel_parts) > 1
    ):  # A whole program's clock falls even below that limit. A lone kernel's is fitted.
        computing = sum(seconds for key, seconds in kernel_parts.items() if key[0] == times.ARITHMETIC)
        lost = max(lost, computing * rates.of("launch")["slowing"])
    for (kind, site, link, work), part in kernel_parts.items():
        spent.add(kind, site, lost * part / total, link, work)


class _Timeline:
    """The time of each block of a schedule on some hardware."""

    def __init__(self, schedule: Schedule, hardware: Hardware) -> None:
        self._schedule = schedule
        self._hardware = hardware
        self._launch = rates.of("launch")
        self.blocks: list[_Spent] = []
        for entries in schedule.blocks:  # Each comes after those that it calls.
            self.blocks.append(self._block(entries))

    def _block(self, entries: tuple[ScheduleEntry, ...]) -> _Spent:
        chip = self._hardware.chip
        spent = _Spent()
        running = {i: e for i, e in enumerate(entries) if e.kind in (kernels.RUN, kernels.START)}
        works = {position: self._schedule.works[entry.links[0]] for position, entry in running.items()}
        footprint = sum(work.read + work.written for work in works.values())
        known = {
            work: models.time(work, chip, footprint)
            for work in {*works.values()}
            if work.kind not in TRANSFERS
        }
        free: dict[str, float] = collections.defaultdict(float)  # When each stream is next idle.
        pending: dict[int, tuple[str, str, float, float]] = {}  # The kind, link, length and end of each.

        def wait(position: int) -> None:
            kind, link, length, end = pending.pop(position)
            exposed = max(end - spent.seconds, 0)
            if kind == times.COLLECTIVES and chip.platform == "gpu":
                exposed += _CONTENTION * max(length - exposed, 0)
            spent.add(kind, entries[position].site, exposed, link, "" if link else kernels.OFFLOAD)

        for position, entry in enumerate(entries):
            work = works.get(position)
            if entry.kind == kernels.WAIT:
                if entry.links[0] in pending:
                    wait(entry.links[0])
            elif work is None:
                self._control_flow(entry, spent)
            elif work in known:
                latency, busy, waits_for_memory = known[work]
                spent.add(
                    times.MEMORY if waits_for_memory else times.ARITHMETIC, entry.site, busy, work=work.kind
                )
                if entry.kind == kernels.RUN:  # A copy that goes on beside others only takes their bandwidth.
                    spent.add(times.LAUNCHES, entry.site, latency, work=work.kind)
                if work.flops:
                    spent.flops += work.flops
                    spent.matrix_seconds += products.matrix_seconds(work, chip)
                    if not entry.is_recomputed:
                        spent.useful_seconds += work.flops / limits.quick_peak(chip, work.dtype)
            else:
                kind, link, length = times.HOST, "", host.pinned(work.read, chip)
                if work.kind != kernels.OFFLOAD:
                    kind = times.COLLECTIVES
                    link, length = collectives.time(
                        work, self._schedule.groups[entry.links[1]], self._hardware
                    )
                free[work.form] = max(free[work.form], spent.seconds) + length
                pending[position] = kind, link, length, free[work.form]
                if entry.kind == kernels.RUN:
                    wait(position)
        for position in list(pending):
            wait(position)
        if entries and chip.platform == "gpu":  # A TPU runs a whole program by itself.
            launches = self._launches(entries)
            spent.launching += sum(launches)
            spent.add(times.LAUNCHES, entries[0].site, self._launch["gap"] * (len(launches) - 1))
        return spent

    def _launches(self, entries: tuple[ScheduleEntry, ...]) -> list[float]:
        """Return the host's seconds for each launch of a block's kernels and graphs."""

        def cost(entry: ScheduleEntry) -> str:
            started = entries[entry.links[0]] if entry.kind == kernels.WAIT else entry
            if started.kind not in (kernels.RUN, kernels.START):
                return "loop"
            kind = self._schedule.works[started.links[0]].kind
            return "library" if kind in _NOT_IN_GRAPHS or kind in TRANSFERS else "kernel"

        launches = []
        for name, group in itertools.groupby(entries, cost):
            stretch = list(group)
            if name == "kernel" and len(stretch) >= _SMALLEST_GRAPH:
                launches.append(self._launch["graph"])
            elif name != "loop":
                launches += [self._launch[name] for entry in stretch if entry.kind != kernels.WAIT]
        return launches

    def _control_flow(self, entry: ScheduleEntry, spent: _Spent) -> None:
        """Add the time of a loop, a conditional or a call."""
        blocks = [self.blocks[block] for block in entry.links]
        may_be_passed_over = False
        if entry.kind == kernels.BRANCH:
            slowest = max(blocks, key=lambda block: block.seconds)
            may_be_passed_over = any(block.seconds < slowest.seconds / 2 for block in blocks)
            blocks = [slowest]
        trip = _Spent()
        for block in blocks:
            trip.include(block, 1, times.POSSIBLE_TRIPS if may_be_passed_over else "")
        trips = 1 if entry.trips is None else entry.trips
        if self._hardware.chip.platform == "gpu":
            launching = sum(block.launching for block in blocks)
            if entry.kind == kernels.COUNTED_LOOP:
                trip.add(times.LAUNCHES, entry.site, max(launching - trip.seconds, self._launch["gap"]))
            else:  # The host waits for the condition, and the device then waits for the first launch.
                idle = max(launching - trip.seconds, self._launch["graph"]) + self._launch["condition"]
                trip.add(times.LAUNCHES, entry.site, idle)
                launching = (
                    trip.seconds
                    if entry.kind == kernels.WHILE_LOOP
                    else launching + self._launch["condition"]
                )
            spent.launching += trips * launching
        certain = min(trips, 1) if entry.may_stop_early else trips
        spent.include(trip, certain)
        spent.include(trip, trips - certain, times.POSSIBLE_TRIPS)
        if entry.trips == 1:
            spent.loops += [loop for block in blocks for loop in block.loops]
        else:
            spent.loops.append(CompiledLoop(self._schedule.sites[entry.site], entry.trips, trip.seconds))

    def gaps(self, index: int, runs: int) -> Iterable[TimeGap]:
        """Yield what the prediction leaves out of a block that is run so many times."""
        notable = _NOTABLE * self.blocks[-1].seconds
        for entry in self._schedule.blocks[index]:
            site = self._schedule.sites[entry.site]
            if entry.kind in (kernels.RUN, kernels.START, kernels.WAIT):
                if (
                    entry.kind != kernels.WAIT
                    and (work := self._schedule.works[entry.links[0]]).kind == kernels.OPAQUE
                ):
                    yield TimeGap(site, times.UNKNOWN_WORK, detail=work.form)
                continue
            lengths = [runs * self.blocks[block].seconds for block in entry.links]
            if entry.trips is None:
                yield TimeGap(site, times.UNKNOWN_TRIPS, unbounded=sum(lengths) >= notable)
            elif entry.may_stop_early and entry.trips * sum(lengths) >= notable:
                yield TimeGap(site, times.BOUNDED_TRIPS, detail=str(entry.trips))
            elif entry.kind == kernels.BRANCH and max(lengths) - min(lengths) >= notable:
                yield TimeGap(site, times.UNEVEN_BRANCHES)
            for block in entry.links:
                yield from self.gaps(block, runs * (entry.trips or 1))
