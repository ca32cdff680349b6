"""Works out where a counter or a clock would end a loop, as in `while step < 100_000`.

A counter does not move in skipped iterations. So a test's deadline is kept as a number of iterations of the
loop that was first cut short under it, skipped ones included. The test is forced when that is reached.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from jaxplace._dry_run.loops import active, branches, conditions
from jaxplace._dry_run.loops.active import RunState, Snapshot, SourceLoop
from jaxplace._dry_run.loops.conditions import Condition, Gap
from jaxplace._dry_run.program import peeking


@dataclass
class _Deadline:
    """When one test ends its loop."""

    run: RunState  # The one that it ends.
    counted_in: SourceLoop
    iterations: int  # Of that loop, over all its runs.
    gap: Gap  # When this was worked out.
    side: bool
    is_lasting: bool = False  # Whether its counter goes on from one run of its loop to the next.


deadlines: dict[Condition, _Deadline] = {}


def _exits() -> Iterator[tuple[RunState, Condition, bool, peeking.Names]]:
    """Yield each term that ends one of this thread's loops, with that run, its side, and what it can see."""
    for run in active.thread.runs:
        visible = peeking.names(run.frame)
        tests = conditions.in_loop(run.loop.key)
        if run is active.innermost(run.frame):  # An inner loop that ran in full has worked out no deadline.
            nested = conditions.in_loop(run.loop.key, nested=True)
            tests = tests + [each for each in nested if each not in deadlines or deadlines[each].run is run]
        for condition in tests:
            for side in (True, False):
                ends = side is condition.exit_side or condition.ends_program(side, visible)
                if ends and side in condition.syntax.term.settles:
                    yield run, condition, side, visible


def gaps() -> dict[Condition, Gap]:
    """Return how far each test is from ending its loop."""
    found = {}
    for run, condition, side, visible in _exits():
        if gap := condition.gap(condition.outcome_for(side), visible):
            found[condition] = gap
            if (known := deadlines.get(condition)) and known.run not in active.thread.runs:
                _carry_over(condition, known, run, gap)
    return found


def _carry_over(condition: Condition, known: _Deadline, run: RunState, gap: Gap) -> None:
    """Keep a deadline for a new run of its loop if the counter has gone on, and otherwise drop it."""
    has_the_same_limit = not gap.operands.isdisjoint(known.gap.operands)
    if has_the_same_limit and gap.amount < known.gap.amount:
        known.run = run
        known.is_lasting = True
        force_those_due()
    else:
        del deadlines[condition]


def estimate(run: RunState) -> list[Condition]:
    """Give a deadline to each test that lacks one and has drawn steadily nearer, and return those tests."""
    estimated = []
    first, middle, last = run.snapshots[0], run.snapshots[-2], run.snapshots[-1]
    for owner, condition, side, _ in _exits():
        if condition in deadlines or not all(
            condition in snapshot.gaps for snapshot in (first, middle, last)
        ):
            continue
        gap = last.gaps[condition]
        speed = (first.gaps[condition].amount - gap.amount) / (last.ran - first.ran)
        lately = (middle.gaps[condition].amount - gap.amount) / (last.ran - middle.ran)
        if speed > 0 and math.isclose(speed, lately, rel_tol=0.2) and math.isfinite(gap.amount):
            exactly = round(gap.amount / speed, 6)
            left = math.floor(exactly) + 1 if gap.is_strict else math.ceil(exactly)
            left -= owner is run and condition.is_tested_first
            iterations = run.loop.iterations + last.ran + left
            deadlines[condition] = _Deadline(owner, run.loop, iterations, gap, side)
            estimated.append(condition)
    return estimated


def withdraw(estimated: list[Condition]) -> None:
    """Drop deadlines, because the run goes on and nothing is skipped."""
    for condition in estimated:
        del deadlines[condition]


def remaining(run: RunState) -> float | None:
    """Return how many more iterations a run has before a test ends it, or None if none is known to."""
    first, last = run.snapshots[0], run.snapshots[-1]
    found: list[float] = []
    for deadline in deadlines.values():
        loop = deadline.counted_in
        if deadline.run is not run and not deadline.is_lasting:
            continue
        if loop is run.loop:
            found.append(deadline.iterations - loop.iterations - last.ran)
        elif (inside := _iterations_between(first, last, loop)) > 0:
            left = (deadline.iterations - loop.iterations) / inside
            # Unless the inner loop can end by itself, its last run is a whole one.
            ends_midway = any(other.run.loop is loop for other in deadlines.values())
            found.append(left if ends_midway else math.ceil(round(left, 6)))
    return max(0, min(found)) if found else None


def _iterations_between(first: Snapshot, last: Snapshot, loop: SourceLoop) -> float:
    """Return the iterations of an inner loop for each of a run's own."""
    if loop not in first.iterations:
        return 0
    return (last.iterations[loop] - first.iterations[loop]) / (last.ran - first.ran)


def ending(run: RunState) -> Iterator[tuple[Condition, bool]]:
    """Yield the terms that are known to end a run, soonest first, each with its side."""
    own = [(condition, deadline) for condition, deadline in deadlines.items() if deadline.run is run]
    for condition, deadline in sorted(own, key=lambda pair: pair[1].iterations):
        yield condition, deadline.side


def force_those_due() -> None:
    """Have each test whose deadline has come end its loop."""
    for condition, deadline in deadlines.items():
        if deadline.counted_in.iterations >= deadline.iterations and deadline.run in active.thread.runs:
            condition.forced = condition.outcome_for(deadline.side)
            condition.times_to_force = math.inf
            branches.state.generation += 1


def release(run: RunState) -> None:
    """Stop forcing the tests of a run that has ended, unless their counters go on into its next."""
    for condition, deadline in deadlines.items():
        if deadline.run is run and not deadline.is_lasting:
            condition.stop_forcing()


def forget_if_outermost() -> None:
    """Drop every deadline once no loop is running, since a later call may start its counters again."""
    if not active.thread.runs:
        for condition in deadlines:
            condition.stop_forcing()
        deadlines.clear()
