"""The geometry of the HTML report's timeline and memory charts, in percent of a chart's width and height."""

from typing import NamedTuple

from jaxplace._model.events import Traffic
from jaxplace._model.labels import direction, on_accelerator
from jaxplace._model.memory import Memory
from jaxplace._model.recording import Process, Recording, Span
from jaxplace._report import wording
from jaxplace._sizes import format_size

_MOST_LANES = 40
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


class Charts:
    """All charts share one time axis, from the first event to the last."""

    def __init__(self, recording: Recording) -> None:
        self._processes = recording.processes
        times = [t for p in self._processes for s in p.spans for t in (s.time - s.seconds, s.time)]
        times += [time for p in self._processes for memory in p.memory.values() for time, _ in memory.series]
        self._start = min(times, default=0.0)
        self._length = max(max(times, default=0.0) - self._start, 1e-6)
        self.ticks = [wording.duration(self._length * quarter / 4) for quarter in range(5)]
        self.sampled = any(
            len(p.spans) < sum(t.count for t in p.of(Traffic) if t.nbytes or t.syncs) for p in self._processes
        )

    def _left(self, time: float) -> float:
        return round(100 * (time - self._start) / self._length, 3)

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
        width = round(100 * span.seconds / self._length, 3)
        return Mark(self._left(span.time - span.seconds), width, style, ", ".join(filter(None, facts)))

    def memories(self) -> list[MemoryChart]:
        charts = []
        for process in self._processes:
            for device, memory in process.memory.items():
                if memory.peak > 0 and memory.series:
                    capacity = process.capacity if on_accelerator(device) else None
                    name, left = f"{device} · {process.label}", self._left(memory.peak_time)
                    charts.append(MemoryChart(name, memory, self._outline(memory), left, capacity))
        return sorted(charts, key=lambda chart: (not on_accelerator(chart.name), -chart.memory.peak))

    def _outline(self, memory: Memory) -> str:
        steps = "".join(
            f"H{self._left(time)}V{round(100 - 90 * nbytes / memory.peak, 2)}"
            for time, nbytes in memory.series
        )
        return f"M{self._left(memory.series[0][0])} 100{steps}V100Z"
