"""Counts the calls, the time and the memory that a loop's skipped iterations would have added."""

import collections
import itertools
from collections.abc import Mapping, Sequence, Sized
from types import FrameType
from typing import cast

import numpy as np

from jaxplace._dry_run.clock import clock
from jaxplace._dry_run.loops.active import RunState, Snapshot
from jaxplace._dry_run.program import syntax
from jaxplace._dry_run.state import Accelerator, dry_run
from jaxplace._model import reasons
from jaxplace._model.events import LARGE, ShortenedLoop, SkippedCall
from jaxplace._model.sites import Line
from jaxplace._runtime import stack

LONG_RUN = 1_000_000  # Iterations. A loop of unknown length that would fill the device in these may not fit.
_NOTABLE_RISE = 1.01  # Of the peak.
_DISTINCTIVE = 50  # A smaller count divides too many sizes by chance.


def account(accelerator: Accelerator, run: RunState, end: Snapshot, length: float | None) -> None:
    """Record a run that was cut short. Its own snapshots are from before the cut, and `end` is from after."""
    site = syntax.site(run.loop.key)
    snapshots = run.snapshots
    first, last = snapshots[0], snapshots[-1]
    growth = _growth(snapshots)
    held = 0
    if length is None:
        room = accelerator.limit - accelerator.peak
        if 0 <= room < (rate := sum(growth.values())) * LONG_RUN:
            accelerator.record(reasons.GrowsWithoutEnd(site, round(rate), end.ran + round(room / rate)))
    elif length > end.ran:
        for call, rate in _rates(run, first, last).items():
            missing = round(rate * (length - last.ran)) - (end.calls[call] - last.calls[call])
            if missing > 0:
                accelerator.record(call, missing)
        clock.wait((last.seconds - first.seconds) / (last.ran - first.ran) * (length - end.ran))
        held = sum(accelerator.hold(line, round(rate * (length - end.ran))) for line, rate in growth.items())
    halfway = snapshots[-2]
    if last.programs > halfway.programs > first.programs and last.peak > _NOTABLE_RISE * halfway.peak:
        accelerator.record(reasons.ShapesKeepGrowing(site))
    if length is None or length > end.ran:
        accelerator.record(ShortenedLoop(site, None if length is None else round(length), end.ran, held))


def _rates(run: RunState, first: Snapshot, last: Snapshot) -> Mapping[SkippedCall, float]:
    """Return an iteration's calls, on average. A short run takes the rare ones from the longest run."""
    iterations = last.ran - first.ran
    rates = {call: count / iterations for call, count in (last.calls - first.calls).items()}
    loop = run.loop
    if iterations > loop.longest:
        loop.longest = iterations
        loop.rates = rates
        return rates
    rare = {call: rate for call, rate in loop.rates.items() if rate < 1}
    return {call: rate for call, rate in rates.items() if rate >= 1 and call not in rare} | rare


def _growth(snapshots: Sequence[Snapshot]) -> dict[Line, float]:
    """Return the bytes that each line keeps an iteration, if they rose at each of the last two snapshots."""
    recent = snapshots[-3:]
    first, last = recent[0], recent[-1]
    return {
        line: (last.held[line] - first.held.get(line, 0)) / (last.ran - first.ran)
        for line in last.held
        if len(recent) == 3 and _rises(line, recent)
    }


def _rises(line: Line, snapshots: Sequence[Snapshot], by: int = 1) -> bool:
    return all(b.held.get(line, 0) - a.held.get(line, 0) >= by for a, b in itertools.pairwise(snapshots))


def report_rare_growth(steady: Sequence[Snapshot], forced: Sequence[Snapshot]) -> None:
    """Record each line that kept more memory whenever rare branches were forced, and only then."""
    for line in forced[-1].held.keys() - _growth(steady).keys():
        if _rises(line, forced, by=LARGE):
            dry_run.record(reasons.RareGrowth(stack.at(*line)))


def sizes(frame: FrameType) -> dict[str, int]:
    """Return the lengths of the lists and arrays that a frame's variables are, or hold."""
    found = {}
    for name, value in stack.visible(frame).items():
        members = value if type(value) is dict else getattr(value, "__dict__", {}) if name == "self" else {}
        for key, member in itertools.chain([("", value)], itertools.islice(members.items(), 100)):
            if type(member) in (list, collections.deque) or (isinstance(member, np.ndarray) and member.ndim):
                found[f"{name}.{key}"] = len(cast(Sized, member))
    return found


def note_short_lengths(run: RunState, end: Snapshot, factor: float) -> None:
    """Remember the lengths that a run left too short by this factor, in case a later shape follows one."""
    before = run.snapshots[0].sizes
    counts = {size for name, size in end.sizes.items() if size > before.get(name, 0)}
    if not run.loop.was_cut:
        counts.add(end.ran)
    dry_run.short_lengths[syntax.site(run.loop.key)] = {n for n in counts if n >= _DISTINCTIVE}, factor
