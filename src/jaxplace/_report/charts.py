"""The geometry of the HTML report's timeline and memory charts, in percent of a chart's width and height."""

import collections
from typing import NamedTuple

from jaxplace._model.events import Traffic
from jaxplace._model.labels import direction, on_accelerator
from jaxplace._model.memory import Memory
from jaxplace._model.recording import Process, Recording, Span
from jaxplace._report import wording
from jaxplace._sizes import format_size
from jaxplace._trace import windows

_MOST_LANES = 40
_MOST_STEP_MARKS = 128
_MOST_MEMORIES = 8
_COLUMNS = 400  # Events of one line that start within one column are drawn once.


class Mark(NamedTuple):
    left: float
    width: float
    style: str
    title: str


class Lane(NamedTuple):
    name: str
    marks: list[Mark]


class MemoryChart(NamedTuple):
    name: str
    memory: Memory
    outline: str
    peak_left: float
    capacity: int | None
    top: int  # The bytes at 90% of the height: the peak, or the limit if that is not far above.
    steps: list[tuple[float, int, bool]]  # Where each is, its number, and whether that is written.


class Charts:
    """All charts share one time axis, from the first event to the last."""

    def __init__(self, recording: Recording) -> None:
        self._processes = recording.processes
        times = [t for p in self._processes for s in p.spans for t in (s.time - s.seconds, s.time)]
        times += [time for p in self._processes for memory in p.memory.values() for time, _ in memory.series]
        self._start = min(times, default=0.0)
        self.seconds = max(max(times, default=0.0) - self._start, 1e-6)
        self.sampled = any(
            len(p.spans) < sum(t.count for t in p.of(Traffic) if t.nbytes or t.syncs) for p in self._processes
        )

    def _left(self, time: float) -> float:
        return round(100 * (time - self._start) / self.seconds, 3)

    def lanes(self) -> tuple[list[Lane], int]:
        """One lane for each process and thread, and how many quieter ones were left out."""
        lanes = []
        for process in self._processes:
            threads: dict[str, dict[tuple[int, int], Span]] = {}
            for span in sorted(process.spans, key=lambda span: span.seconds):  # The longest wins its column.
                column = int(self._left(span.time - span.seconds) * _COLUMNS / 100)
                threads.setdefault(span.thread, {})[span.tally, column] = span
            for thread in sorted(threads, key=lambda name: (name != "MainThread", len(name), name)):
                marks = [self._mark(process, span) for span in threads[thread].values()]
                lanes.append(Lane(f"{process.label} · {thread}", sorted(marks, key=lambda mark: -mark.width)))
        busiest = {id(lane) for lane in sorted(lanes, key=lambda lane: -len(lane.marks))[:_MOST_LANES]}
        return [lane for lane in lanes if id(lane) in busiest], len(lanes) - len(busiest)

    def _mark(self, process: Process, span: Span) -> Mark:
        tally = process.tallies[span.tally]
        ends = wording.ends(tally.event)
        style = direction(*ends) or "wait" if isinstance(tally.event, Traffic) else "backend"
        facts = [
            f"{tally.event.kind} {' to '.join(filter(None, ends))}",
            format_size(span.nbytes) if span.nbytes else "",
            wording.duration(span.seconds) if span.seconds else "",
            wording.location(tally.site.file, tally.site.line),
        ]
        width = round(100 * span.seconds / self.seconds, 3)
        return Mark(self._left(span.time - span.seconds), width, style, ", ".join(filter(None, facts)))

    def memories(self) -> list[MemoryChart]:
        charts = []
        for process in self._processes:
            steps = self._steps(process)
            alike = collections.defaultdict(list)  # The devices of a mesh mostly are.
            for device, memory in process.memory.items():
                alike[on_accelerator(device), memory.peak, memory.live].append((device, memory))
            for (device, memory), *others in alike.values():
                if memory.peak > 0 and memory.series:
                    device += f" and {len(others)} like it" if others else ""
                    capacity = process.capacity if on_accelerator(device) else None
                    name, left = f"{device} · {process.label}", self._left(memory.peak_time)
                    top = max(memory.peak, capacity if capacity and capacity < 4 * memory.peak else 0)
                    charts.append(
                        MemoryChart(name, memory, self._outline(memory, top), left, capacity, top, steps)
                    )
        return sorted(charts, key=lambda chart: (not on_accelerator(chart.name), -chart.memory.peak))[
            :_MOST_MEMORIES
        ]

    def _steps(self, process: Process) -> list[tuple[float, int, bool]]:
        marks, found, written = list(windows.marks(process).items()), [], -100.0
        for number, index in marks[:: len(marks) // _MOST_STEP_MARKS + 1]:
            left = self._left(process.steps[index].time)
            found.append((left, number, left - written > 12))
            written = left if found[-1][2] else written
        return found

    def _outline(self, memory: Memory, top: int) -> str:
        steps = "".join(
            f"H{self._left(time)}V{round(100 - 90 * nbytes / top, 2)}" for time, nbytes in memory.series
        )
        return f"M{self._left(memory.series[0][0])} 100{steps}V100Z"
