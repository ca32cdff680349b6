"""Runs the branches that a loop would come to in the iterations that are about to be skipped."""

import itertools
import math
from collections.abc import Iterable, Iterator

from jaxplace._dry_run.loops import branches
from jaxplace._dry_run.loops.active import RunState, TermSample
from jaxplace._dry_run.loops.conditions import Condition, Side
from jaxplace._dry_run.program import peeking, syntax
from jaxplace._dry_run.program.harmless import is_harmless
from jaxplace._dry_run.state import dry_run
from jaxplace._model.reasons import BranchForced, BranchNotTaken
from jaxplace._runtime import stack

_SELDOM = 3  # Times. A side that has run less often has not shown whether it keeps memory each time.
_MOST_USERS = 16
_RARE = 0.25  # Of a test's outcomes.

Wanted = list[tuple[Condition, bool]]  # Terms, each with the side of its test that is to run.


def rare_sides(run: RunState, remaining: float | None, has_new_programs: bool) -> Wanted:
    """Return the sides with work that the rest of a run may come to, and that have not shown what they do.

    A side that has run is wanted too if programs have been compiled since, as it may now have other shapes.
    So is any rare one if another has never run, as the one may enclose the other.
    """
    sides = list(_possible_sides(run, remaining))
    # What one user of a shared test does, and how often, says nothing of the others.
    shared = [
        (condition, side)
        for condition, side in sides
        if side and _users(condition, run) > 1 and condition.sides[side] in (Side.DOES_WORK, Side.HARMLESS)
    ]
    possible = [
        (condition, side)
        for condition, side in sides
        if condition.sides[side] is Side.DOES_WORK
        and condition.times_taken(side) < _RARE * condition.times_taken(not side) + 1
    ]
    fewest = min((condition.times_taken(side) for condition, side in possible), default=0)
    if has_new_programs or not fewest:
        return possible + shared
    return [pair for pair in possible if pair[0].times_taken(pair[1]) < _SELDOM] + shared


def exits_with_work(run: RunState, remaining: float | None) -> Wanted:
    """Return the ways out that the rest of a run may take, and that use the accelerator as they leave."""
    sides = _possible_sides(run, remaining)
    return [
        (condition, side) for condition, side in sides if condition.sides[side] is Side.DOES_WORK_AND_LEAVES
    ]


def _possible_sides(run: RunState, remaining: float | None) -> Iterator[tuple[Condition, bool]]:
    for condition, (first, latest) in run.samples.items():
        for side in (True, False):
            if condition.is_a_flag and first is latest:
                continue
            if _may_change(first, latest, condition.outcome_for(side), remaining):
                yield condition, side


def _may_change(first: TermSample, latest: TermSample, outcome: bool, remaining: float | None) -> bool:
    """Return whether a term may yet have this outcome: its inputs change, and may get there in time."""
    if first is latest:  # It is under a rare branch.
        return True
    if first.fingerprint == latest.fingerprint:
        return False
    before = first.gaps[outcome]
    now = latest.gaps[outcome]
    if before is None or now is None or first.ran == latest.ran or type(now.amount) is not int:
        return True
    speed, uneven = divmod(before.amount - now.amount, latest.ran - first.ran)
    if uneven or not speed:
        return True
    return speed > 0 and (remaining is None or now.amount <= speed * (remaining + 1))


def _users(condition: Condition, run: RunState) -> int:
    """Return how many objects share a term, as callbacks of one class do, going by its evaluations."""
    first, latest = run.samples.get(condition, (None, None))
    if not first or not latest or first.ran == latest.ran or condition.is_inside(run.loop.key):
        return 1
    count = round((latest.evaluations - first.evaluations) / (latest.ran - first.ran))
    return count if 1 < count <= _MOST_USERS and condition.is_an_if else 1


def force(wanted: Iterable[tuple[Condition, bool]], run: RunState) -> None:
    """Have each term lead to its side, the next time that it is evaluated by each of its users."""
    for condition, side in wanted:
        condition.forced = condition.outcome_for(side)
        condition.times_to_force = max(condition.times_to_force, _users(condition, run))
    branches.state.generation += 1


def never_taken(wanted: Wanted) -> Wanted:
    return [(condition, side) for condition, side in wanted if not condition.times_taken(side)]


def report(unseen: Wanted) -> None:
    """Record what became of sides that had never run until they were forced."""
    for condition, side in unseen:
        if condition.times_taken(side):
            dry_run.record(BranchForced(condition.site))
        # Still forced, it was not reached. Otherwise a setting in its test rules it out.
        elif condition.forced is not None and not condition.is_a_flag:
            branches.state.sides_to_run.setdefault((condition, side), BranchNotTaken(condition.site))


def release(wanted: Wanted) -> None:
    """Stop forcing the terms that were not reached."""
    for condition, _ in wanted:
        if condition.times_to_force < math.inf:
            condition.stop_forcing()


def report_handlers(run: RunState) -> None:
    """Record the work in the `except` blocks around an endless loop, as an exception may be what ends it."""
    frames = itertools.dropwhile(lambda frame: frame is not run.frame, stack.frames(stack.Owner.USER))
    for frame in frames:
        file = syntax.of_file(frame.f_code.co_filename)
        around = file.around(file.running(frame) or file.root)
        handlers = (
            each for node, field in around if field == "body" for each in getattr(node, "handlers", ())
        )
        for handler in handlers:
            caught = peeking.value(handler.type, frame)
            is_for_a_fault = caught in (KeyboardInterrupt, Exception, BaseException, peeking.UNKNOWN)
            if not is_for_a_fault and not is_harmless(handler.body, peeking.names(frame)):
                dry_run.record(BranchNotTaken(stack.at(frame.f_code.co_filename, handler.lineno)))
