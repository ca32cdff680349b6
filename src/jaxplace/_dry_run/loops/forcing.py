"""Runs the branches that a loop would come to in the iterations that are about to be skipped."""

from collections.abc import Iterable, Iterator

from jaxplace._dry_run.loops import branches
from jaxplace._dry_run.loops.active import RunState, TermSample
from jaxplace._dry_run.loops.conditions import Condition, Side
from jaxplace._dry_run.state import dry_run
from jaxplace._model.reasons import BranchForced, BranchNotTaken

_SELDOM = 3  # Times. A side that has run less often has not shown whether it keeps memory each time.
_RARE = 0.25  # Of a test's outcomes.

Wanted = list[tuple[Condition, bool]]  # Terms, each with the side of its test that is to run.


def rare_sides(run: RunState, remaining: float | None, has_new_programs: bool) -> Wanted:
    """Return the sides with work that the rest of a run may come to, and that have not shown what they do.

    A side that has run is wanted too if programs have been compiled since, as it may now have other shapes.
    So is any rare one if another has never run, as the one may enclose the other.
    """
    possible = [
        (condition, side)
        for condition, side in _possible_sides(run, remaining)
        if condition.sides[side] is Side.DOES_WORK
        and condition.times_taken(side) < _RARE * condition.times_taken(not side) + 1
    ]
    fewest = min((condition.times_taken(side) for condition, side in possible), default=0)
    if has_new_programs or not fewest:
        return possible
    return [(condition, side) for condition, side in possible if condition.times_taken(side) < _SELDOM]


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


def force(wanted: Iterable[tuple[Condition, bool]]) -> None:
    """Have each term lead to its side, the next time that it is evaluated."""
    for condition, side in wanted:
        condition.forced = condition.outcome_for(side)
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
        if not condition.stays_forced:
            condition.forced = None
