"""What the fixes for time go by: the forecast's seconds, by line of the user's files and by kernel."""

import ast
import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxplace._cost import kernels as models
from jaxplace._cost.timing import TRANSFERS
from jaxplace._fixes import purity
from jaxplace._fixes.case import Case, Frame
from jaxplace._model import kernels
from jaxplace._model.kernels import Schedule, ScheduleEntry, Work
from jaxplace._model.times import TimeShare
from jaxplace._source.tree import end


class TimedKernel(NamedTuple):
    """The runs of one kernel of a schedule."""

    frame: Frame
    work: Work
    seconds: float  # Its part of the forecast.
    runs: int  # In one call of its program.
    is_recomputed: bool


def parts(case: Case) -> Iterator[tuple[Frame, TimeShare]]:
    """Yield the parts of the forecast that are on lines of the user's, longest first."""
    for part in case.verdict.forecast.parts if case.verdict.forecast else ():
        if frame := case.frame(part.site.location):
            yield frame, part


def schedules(case: Case) -> list[Schedule]:
    return [program.kernels for program in case.verdict.programs if program.kernels]


def entries(schedule: Schedule, block: int = -1, runs: int = 1) -> Iterator[tuple[ScheduleEntry, int]]:
    """Yield the entries of a block and of those inside it, each with how often it runs."""
    for entry in schedule.blocks[block]:
        yield entry, runs
        if entry.kind in (kernels.COUNTED_LOOP, kernels.WHILE_LOOP, kernels.BRANCH):
            for inner in entry.links:
                yield from entries(schedule, inner, runs * (entry.trips or 1))


def kernels_of(case: Case) -> list[TimedKernel]:
    """Share out each line's time for each kind of work among its kernels, by what each takes alone."""
    spent: dict[tuple[Frame, str], float] = collections.defaultdict(float)
    for frame, part in parts(case):
        spent[frame, part.work] += part.seconds
    found = []
    alone: dict[tuple[Frame, str], float] = collections.defaultdict(float)
    for schedule in schedules(case):
        frames = [case.frame(site.location) for site in schedule.sites]
        each = {w: seconds_alone(case, w) for w in schedule.works if w.kind not in TRANSFERS}
        for entry, runs in entries(schedule):
            work = schedule.works[entry.links[0]] if entry.kind == kernels.RUN else None
            if work in each and (home := frames[entry.site]):
                found.append(TimedKernel(home, work, runs * each[work], runs, entry.is_recomputed))
                alone[home, work.kind] += runs * each[work]
    scales = {key: spent[key] / seconds for key, seconds in alone.items() if seconds}
    return [k._replace(seconds=k.seconds * scales.get((k.frame, k.work.kind), 0)) for k in found]


def seconds_alone(case: Case, work: Work) -> float:
    latency, busy, _ = models.time(work, case.verdict.hardware.chip)
    return latency + busy


def frames_of(code: Iterable[purity.Code]) -> set[Frame]:
    """Return the lines that some code stands on."""
    return {
        Frame(module, line)
        for module, node in code
        if isinstance(node, ast.stmt | ast.expr)
        for line in range(node.lineno, end(node)[0] + 1)
    }
