"""Decides which of a run's calls are its steps. Every part of jaxplace goes by this."""

import collections
from typing import NamedTuple

from jaxplace._model.events import Call, SkippedCall, TotalSteps
from jaxplace._model.labels import on_accelerator
from jaxplace._model.recording import Process, Recording
from jaxplace._model.sites import Line


class Loop(NamedTuple):
    """A jitted function that one line calls again and again."""

    function: str
    location: Line
    steps: int

    def makes(self, call: Call | SkippedCall) -> bool:
        """Return whether a call is one of this loop's steps."""
        return (call.function, call.site.location) == (self.function, self.location)


def may_be_step(call: Call, has_accelerator: bool = True) -> bool:
    """Return whether a call would be a step if it were repeated: a jitted call on the accelerator."""
    return call.jitted and (on_accelerator(call.devices) or not has_accelerator)


def main_loop(process: Process) -> Loop | None:
    """Return the jitted call that does most of the work, by how often it runs and how much it touches."""
    calls: collections.Counter[tuple[str, Line]] = collections.Counter()
    sizes: collections.Counter[tuple[str, Line]] = collections.Counter()
    for tally in process.of(Call):
        call = tally.event
        if may_be_step(call, bool(process.accelerators)):
            key = call.function, call.site.location
            program = process.programs.get(call.program or 0)
            if program and not program.arguments and tally.count == 1:
                continue  # An initialiser. Keras calls one for each variable, all by one name and line.
            calls[key] += tally.count
            sizes[key] = max(sizes[key], program.touched_bytes if program else 0, 1)
    skipped: collections.Counter[tuple[str, Line]] = collections.Counter()
    for more in process.of(SkippedCall):
        skipped[more.event.function, more.site.location] += more.count
    work = {key: (count + skipped[key]) * sizes[key] for key, count in calls.items() if count > 1}
    # An update that is jitted leaf by leaf does as much in all as the step, but far less in each call.
    most = max(work.values(), default=0)
    heavy = [key for key in work if 4 * work[key] >= most]
    if not heavy:
        return None
    step = max(heavy, key=lambda key: (sizes[key], calls[key]))
    return Loop(*step, calls[step])


def total_steps(process: Process) -> int | None:
    """Return the real run's number of steps, if `--total-steps` gave it."""
    return next((tally.event.steps for tally in process.of(TotalSteps)), None)


def count_steps(recording: Recording) -> int:
    """Return the most steps that any process took. The processes of a job take each step together."""
    return max((loop.steps for loop in map(main_loop, recording.processes) if loop), default=0)
