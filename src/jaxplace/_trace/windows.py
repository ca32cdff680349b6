"""Cuts a recording to a range of its main loop's steps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxplace._errors import TraceError
from jaxplace._model.events import Call, Event
from jaxplace._model.memory import Memory
from jaxplace._model.programs import Step, merged
from jaxplace._model.recording import Process, Recording, Tally
from jaxplace._model.steps import main_loop

WARM_UP = 2  # Steps. The first compiles, and the second often does, for the first one's results.


class Steady(NamedTuple):
    """The steps after the warm-up, up to the last that was sampled. What follows the loop is left out."""

    start_up: Recording
    recording: Recording
    first: int
    last: int
    seconds: float

    @property
    def steps(self) -> int:
        return self.last - self.first + 1


def marks(process: Process) -> dict[int, int]:
    """Return the number of each sampled step of the main loop, with its index in `process.steps`."""
    loop = main_loop(process)
    found: dict[int, int] = {}
    for index, step in enumerate(process.steps):
        call = process.tallies[step.tally].event
        if loop and step.changes and isinstance(call, Call) and loop.makes(call):
            found.setdefault(step.number, index)
    return found


def steady(recording: Recording) -> Steady | None:
    """Split a run into its start-up and its steady state. Return None if it has too few steps."""
    sampled = _sampled(recording)
    numbers = sorted(number for number in _common_steps(sampled) if number >= WARM_UP)
    if len(numbers) < 2:
        return None
    before = numbers[0]
    last = numbers[-1]
    process, indices = next(iter(sampled.items()))
    seconds = process.steps[indices[last]].time - process.steps[indices[before]].time
    return Steady(_between(sampled, 0, before), _between(sampled, before, last), before + 1, last, seconds)


def window(recording: Recording, first: int, last: int | None) -> Recording:
    """Return the part of a run from step `first` to step `last`, or to its end if that is None.

    A step lasts from just after the call of the one before it to its own call. The part is widened to the
    nearest steps that were sampled.
    """
    sampled = _sampled(recording)
    numbers = _common_steps(sampled)
    if not numbers:
        raise TraceError(
            "This trace has no steps: it is of format version 1, or no jitted function was called in a loop. "
            "Leave out --steps."
        )
    steps = max(loop.steps for loop in map(main_loop, sampled) if loop)
    if first > steps:
        raise TraceError(f"This run has only {steps:,} steps. Give --steps a range within 1:{steps}.")
    before = max((number for number in numbers if number < first), default=0)
    end = min((number for number in numbers if last is not None and number >= last), default=None)
    note = f"This is steps {before + 1:,} to {end or steps:,}"
    if before + 1 != first or (end or steps) != min(last or steps, steps):
        note += ", the nearest that were sampled"
    note += "."
    if len(sampled) < len(recording.processes):
        note += " Processes that take no steps, such as workers, are left out."
    part = _between(sampled, before, end)
    part.notes = [*recording.notes, note]
    return part


def _sampled(recording: Recording) -> dict[Process, dict[int, int]]:
    """Return the `marks` of each process that takes steps."""
    return {
        process: found for process in recording.processes if not process.worker and (found := marks(process))
    }


def _common_steps(sampled: dict[Process, dict[int, int]]) -> set[int]:
    """Return the numbers of the steps that every process sampled."""
    return set.intersection(*map(set, sampled.values())) if sampled else set()


def _between(sampled: dict[Process, dict[int, int]], before: int, last: int | None) -> Recording:
    """Return what happened after step `before`, up to step `last` or the end. Step 0 is the run's start."""
    processes = []
    for process, indices in sampled.items():
        start = indices[before] + 1 if before in indices else 0
        stop = indices[last] + 1 if last else None
        processes.append(_cut(process, start, stop))
    return Recording(processes)


def _cut(process: Process, start: int, stop: int | None) -> Process:
    """Return what a process did in `process.steps[start:stop]`."""
    begun = process.steps[start - 1].time if start else process.started
    ended = process.steps[stop - 1].time if stop else math.inf
    before = _sums(process, process.steps[:start])
    after = _sums(process, process.steps[:stop]) if stop else process.tallies
    tallies = {}
    for number, tally in after.items():
        old = before.get(number) or Tally(tally.event, 0)
        tallies[number] = Tally(
            tally.event,
            count=tally.count - old.count,
            nbytes=tally.nbytes - old.nbytes,
            syncs=tally.syncs - old.syncs,
            seconds=tally.seconds - old.seconds,
            first=max(tally.first, begun),
            last=min(tally.last, ended),
        )
    steps = [step for step in process.steps[start:stop] if step.tally in tallies]
    return dataclasses.replace(
        process,
        started=begun,
        tallies=tallies,
        steps=steps,
        spans=[span for span in process.spans if begun < span.time <= ended and span.tally in tallies],
        memory={name: _memory(memory, begun, ended) for name, memory in process.memory.items()},
    )


def _sums(process: Process, steps: Sequence[Step]) -> dict[int, Tally[Event]]:
    """Return the tallies as they stood after `steps`, which start with the process's first sample."""
    return {
        number: dataclasses.replace(tally, count=count, nbytes=nbytes, syncs=syncs, seconds=seconds)
        for number, count, nbytes, syncs, seconds in merged(step.changes for step in steps)
        if (tally := process.tallies.get(number))
    }


def _memory(memory: Memory, begun: float, ended: float) -> Memory:
    """Return a device's memory between two times. Its holders are known only for the run's own peak."""
    series = [point for point in memory.series if begun < point[0] <= ended]
    series = series or [point for point in memory.series if point[0] <= begun][-1:]
    if begun < memory.peak_time <= ended:
        return dataclasses.replace(memory, series=series)
    time, peak = max(series, key=lambda point: point[1], default=(begun, 0))
    if peak >= memory.peak:  # A loop comes back to its peak at every step.
        return dataclasses.replace(memory, series=series, peak_time=time)
    live = series[-1][1] if series else 0
    return Memory(live, peak, time, series=series)
