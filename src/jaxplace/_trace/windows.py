"""Parts of a run, by the steps of its main loop."""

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
    """The sampled steps of the main loop: each one's number, and its place in `process.steps`."""
    loop, found = main_loop(process), dict[int, int]()
    for index, step in enumerate(process.steps):
        call = process.tallies[step.tally].event
        if loop and step.changes and isinstance(call, Call) and loop.makes(call):
            found.setdefault(step.number, index)
    return found


def steady(recording: Recording) -> Steady | None:
    sampled = _sampled(recording)
    numbers = sorted(number for number in _in_all(sampled) if number >= WARM_UP)
    if len(numbers) < 2:
        return None
    before, last = numbers[0], numbers[-1]
    process, places = next(iter(sampled.items()))
    seconds = process.steps[places[last]].time - process.steps[places[before]].time
    return Steady(_between(sampled, 0, before), _between(sampled, before, last), before + 1, last, seconds)


def window(recording: Recording, first: int, last: int | None) -> Recording:
    """From just after the call of the step before `first`, to the call of `last` or the end of the run."""
    sampled = _sampled(recording)
    numbers = _in_all(sampled)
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
    part, shown = _between(sampled, before, end), f"steps {before + 1:,} to {end or steps:,}"
    is_wider = before + 1 != first or (end or steps) != min(last or steps, steps)
    part.notes = [
        *recording.notes,
        f"This is {shown}{', the nearest that were sampled' * is_wider}."
        + " Processes that take no steps, such as workers, are left out."
        * (len(sampled) < len(recording.processes)),
    ]
    return part


def _sampled(recording: Recording) -> dict[Process, dict[int, int]]:
    return {
        process: found for process in recording.processes if not process.worker and (found := marks(process))
    }


def _in_all(sampled: dict[Process, dict[int, int]]) -> set[int]:
    return set.intersection(*map(set, sampled.values())) if sampled else set()


def _between(sampled: dict[Process, dict[int, int]], before: int, last: int | None) -> Recording:
    return Recording(
        [_cut(p, places.get(before, -1) + 1, last and places[last] + 1) for p, places in sampled.items()]
    )


def _cut(process: Process, start: int, stop: int | None) -> Process:
    begun = process.steps[start - 1].time if start else process.started
    ended = process.steps[stop - 1].time if stop else math.inf
    after = _sums(process, process.steps[:stop]) if stop else process.tallies
    before, tallies = _sums(process, process.steps[:start]), {}
    for number, tally in after.items():
        old = before.get(number) or Tally(tally.event, 0)
        sums = tally.count - old.count, tally.nbytes - old.nbytes, tally.syncs - old.syncs
        times = max(tally.first, begun), min(tally.last, ended)
        tallies[number] = Tally(tally.event, *sums, tally.seconds - old.seconds, *times)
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
    return {
        number: dataclasses.replace(tally, count=count, nbytes=nbytes, syncs=syncs, seconds=seconds)
        for number, count, nbytes, syncs, seconds in merged(step.changes for step in steps)
        if (tally := process.tallies.get(number))
    }


def _memory(memory: Memory, begun: float, ended: float) -> Memory:
    series = [point for point in memory.series if begun < point[0] <= ended]
    series = series or [point for point in memory.series if point[0] <= begun][-1:]
    if begun < memory.peak_time <= ended:
        return dataclasses.replace(memory, series=series)
    time, peak = max(series, key=lambda point: point[1], default=(begun, 0))
    if peak >= memory.peak:  # A loop comes back to its peak at every step.
        return dataclasses.replace(memory, series=series, peak_time=time)
    return Memory(series[-1][1] if series else 0, peak, time, series=series)
