"""The geometry of the HTML report's charts, in percent of a chart's width and height."""

import bisect
import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxplace._model.events import BackendStart, Compile, Traffic
from jaxplace._model.labels import direction, on_accelerator
from jaxplace._model.memory import Memory
from jaxplace._model.recording import Process, Recording, Span
from jaxplace._report import wording
from jaxplace._report.times import time_unit
from jaxplace._sizes import format_size
from jaxplace._trace import windows
from jaxplace._trace.answers import Answer

_MOST_LANES = 40
_MOST_MARKS = 20_000  # In all the lanes. A browser slows down with more.
_MOST_STEP_MARKS = 128  # On a memory chart.
_MOST_MEMORIES = 8
_MOST_COLUMNS = 64  # Of a memory chart, outside the loop.
_MOST_TICKS = 4  # On a scale, besides its zero.
_WIDTH_BEFORE_STEPS = 20.0  # In a dry run.
_WIDTH_AFTER_STEPS = 10.0


class EventMark(NamedTuple):
    """One event on the timeline. `style` has its CSS classes."""

    left: float
    width: float
    style: str
    title: str


class Lane(NamedTuple):
    """The events of one thread."""

    name: str
    marks: list[EventMark]


class StepMark(NamedTuple):
    left: float
    number: int


class MemoryChart(NamedTuple):
    name: str
    memory: Memory
    outline: str
    peak_left: float
    capacity: int | None
    top: int  # The bytes at 90% of the height: the peak, or the limit if that is not far above.
    steps: list[StepMark]

    @property
    def scale(self) -> list[tuple[float, str]]:
        """The height and the label of each of its grid lines."""
        unit = 1024 ** (max(self.top.bit_length() - 1, 0) // 10)
        return [(90 * size / self.top, format_size(size)) for size in ticks(self.top, unit)]


class Scatter(NamedTuple):
    """Cost against time, with both axes from 0."""

    measure: str  # What the height stands for.
    points: dict[int, tuple[float, float]]  # The left and the height of each row, by its index.
    times: list[tuple[float, str]]  # The place and the label of each grid line.
    heights: list[tuple[float, str]]


class Charts:
    """The charts of one page. They share one axis, which is time, or steps in a dry run.

    A dry run's time goes on compiling, so its steps would be a sliver.
    """

    def __init__(self, recording: Recording) -> None:
        self._processes = recording.processes
        times = {t for p in self._processes for s in p.spans for t in (s.time - s.seconds, s.time)}
        times |= {time for p in self._processes for memory in p.memory.values() for time, _ in memory.series}
        steps = max(map(_step_times, self._processes), key=len, default={})
        ordered = sorted(times | set(steps.values())) or [0.0]
        self.by_step = not wording.is_timed(recording)
        self.seconds = max(ordered[-1] - ordered[0], 1e-6)
        if self.by_step:
            self._anchors = _anchors_by_step(ordered, sorted(steps.values()))
        else:
            self._anchors = [(ordered[0], 0.0), (ordered[0] + self.seconds, 100.0)]
        self.steps = [StepMark(self._left(time), number) for number, time in steps.items()]
        self.events = sum(
            tally.count
            for process in self._processes
            for tally in process.tallies.values()
            if isinstance(tally.event, Traffic | Compile | BackendStart)
            and (tally.nbytes or tally.syncs or tally.seconds)
        )

    def _left(self, time: float) -> float:
        """Return the position of `time` on the axis, by interpolating between the nearest anchors."""
        after = bisect.bisect_right(self._anchors, time, key=lambda anchor: anchor[0])
        if after == 0:
            return self._anchors[0][1]
        if after == len(self._anchors):
            return self._anchors[-1][1]
        (start, left), (end, right) = self._anchors[after - 1 : after + 1]
        return round(left + (right - left) * (time - start) / (end - start), 4)

    def lanes(self) -> tuple[list[Lane], int]:
        """Return a lane for each process and thread, and how many quieter ones were left out."""
        stride = sum(len(process.spans) for process in self._processes) // _MOST_MARKS + 1
        lanes = []
        for process in self._processes:
            threads = collections.defaultdict(list)
            for span in process.spans[::stride]:
                threads[span.thread].append(self._mark(process, span))
            for thread in sorted(threads, key=lambda name: (name != "MainThread", len(name), name)):
                marks = sorted(threads[thread], key=lambda mark: -mark.width)  # Narrow ones go on top.
                lanes.append(Lane(f"{process.label} · {thread}", marks))
        busiest = {id(lane) for lane in sorted(lanes, key=lambda lane: -len(lane.marks))[:_MOST_LANES]}
        return [lane for lane in lanes if id(lane) in busiest], len(lanes) - len(busiest)

    def _mark(self, process: Process, span: Span) -> EventMark:
        tally = process.tallies[span.tally]
        ends = wording.source_and_target(tally.event)
        styles: list[str] = []
        if not isinstance(tally.event, Traffic):
            styles.append("backend")
        else:
            if span.nbytes and (way := direction(*ends)):
                styles.append(way)
            if tally.syncs:
                styles.append("wait")
        facts = [f"{tally.event.kind} {' to '.join(filter(None, ends))}"]
        if span.nbytes:
            facts.append(format_size(span.nbytes))
        if span.seconds and not self.by_step:
            facts.append(wording.duration(span.seconds))
        facts.append(wording.location(*tally.site.location))
        left = self._left(span.time - span.seconds)
        width = round(self._left(span.time) - left, 4)
        return EventMark(left, width, " ".join(styles), ", ".join(facts))

    def memories(self) -> list[MemoryChart]:
        """Return a chart for each of the fullest devices. Devices that are alike share one."""
        charts = []
        for process in self._processes:
            steps = [StepMark(self._left(time), number) for number, time in _step_times(process).items()]
            step_times = sorted(_step_times(process).values())
            steps = steps[:: len(steps) // _MOST_STEP_MARKS + 1]
            alike = collections.defaultdict(list)  # The devices of a mesh mostly are.
            for device, memory in process.memory.items():
                alike[on_accelerator(device), memory.peak, memory.live].append((device, memory))
            for (device, memory), *others in alike.values():
                if memory.peak > 0 and memory.series:
                    if others:
                        device += f" and {len(others)} like it"
                    capacity = process.capacity if on_accelerator(device) else None
                    name = f"{device} · {process.label}"
                    top = memory.peak
                    if capacity and memory.peak < capacity < 4 * memory.peak:
                        top = capacity
                    outline = self._outline(_highest(memory.series, step_times), top)
                    left = self._left(memory.peak_time)
                    charts.append(MemoryChart(name, memory, outline, left, capacity, top, steps))
        charts.sort(key=lambda chart: (not on_accelerator(chart.name), -chart.memory.peak))
        return charts[:_MOST_MEMORIES]

    def _outline(self, levels: Sequence[tuple[float, int]], top: int) -> str:
        """Return the SVG path of a device's memory over the run."""
        path = "".join(f"H{self._left(time)}V{round(100 - 90 * nbytes / top, 2)}" for time, nbytes in levels)
        return f"M{self._left(levels[0][0])} 100{path}H100V100Z"


def scatter(rows: Sequence[Answer]) -> Scatter:
    """Plot the rows that have a time and a cost, or device-hours if they have no prices."""
    seconds = {index: row.compared_seconds for index, row in enumerate(rows) if row.compared_seconds}
    costs = {index: cost for index in seconds if (cost := rows[index].cost(seconds[index]))}
    is_priced = len(costs) > 1
    if not is_priced:
        costs = {index: seconds[index] / 3600 * rows[index].devices for index in seconds}
    if len(costs) < 2:
        return Scatter("", {}, [], [])
    right = 1.1 * max(seconds[index] for index in costs)  # The margin keeps the points inside.
    top = 1.1 * max(costs.values())
    name, length = time_unit(right)
    return Scatter(
        "Cost" if is_priced else "Device-hours",
        {index: (100 * seconds[index] / right, 100 * cost / top) for index, cost in costs.items()},
        [
            (100 * tick / right, f"{tick / length:,g} {name}".replace("1 days", "1 day"))
            for tick in [0, *ticks(right, length)]
        ],
        [(100 * tick / top, "$" * is_priced + f"{tick:,.10g}") for tick in ticks(top)],
    )


def ticks(top: float, unit: float = 1) -> list[float]:
    """Return a few evenly spaced values above 0 and up to `top`, which are round numbers of `unit`."""
    least = top / unit / (_MOST_TICKS + 1)
    power = 10.0 ** math.floor(math.log10(least))
    gap = unit * next(factor * power for factor in (2, 5, 10) if factor * power > least)
    return [gap * number for number in range(1, int(top / gap) + 1)]


def _highest(series: Sequence[tuple[float, int]], steps: Sequence[float]) -> list[tuple[float, int]]:
    """Return the highest level in each step, and in each of a few columns outside the loop.

    The level falls between any two calls, but only some samples land there. Drawn as they are, those would
    look like steps that took less memory.
    """
    times = [time for time, _ in series]
    outside = [time for time in times if not steps or not steps[0] <= time <= steps[-1]]
    edges = {times[0], times[-1], *steps, *outside[:: len(outside) // _MOST_COLUMNS + 1]}
    levels = []
    for start, end in itertools.pairwise([*sorted(edge for edge in edges if edge >= times[0]), math.inf]):
        # A sample lasts until the next, so the one before `start` counts too.
        during = series[bisect.bisect_right(times, start) - 1 : bisect.bisect_left(times, end)]
        levels.append((start, max(nbytes for _, nbytes in during)))
    return levels


def _step_times(process: Process) -> dict[int, float]:
    return {number: process.steps[index].time for number, index in windows.marks(process).items()}


def _anchors_by_step(times: Sequence[float], steps: Sequence[float]) -> list[tuple[float, float]]:
    """Pair times with positions, so that all steps are equally wide, as are events outside the loop."""

    def spread(part: Sequence[float], left: float, right: float) -> list[tuple[float, float]]:
        return [(time, left + (right - left) * index / len(part)) for index, time in enumerate(part)]

    if not steps:
        return spread(times, 0, 100)
    before = times[: bisect.bisect_left(times, steps[0])]
    after = times[bisect.bisect_right(times, steps[-1]) :]
    start = _WIDTH_BEFORE_STEPS
    end = 100 - _WIDTH_AFTER_STEPS
    return spread(before, 0, start) + spread(steps, start, end) + spread(after, end, 100)
