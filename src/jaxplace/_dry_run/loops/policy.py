"""Decides whether a loop goes on, skips ahead or is left. It is a pure function of the loop's history.

Every threshold counts iterations, calls or bytes. None is a time, so a slow machine decides the same.
"""

from typing import NamedTuple

from jaxplace._dry_run.loops.history import BYTES, COMPILES, History, total
from jaxplace._dry_run.loops.keys import Key

STEADY_ITERATIONS = 20  # With nothing new. That is also enough for the findings about loops.
_FEWEST_STEADY = 3  # For an outer loop, or one that has settled before. A trend needs three samples.
_MUCH_WORK = 16  # Calls an iteration, from which a loop with a shortened loop inside counts as an outer one.
_MOST_UNSETTLED = 256  # Iterations, after which a loop that keeps doing new things is shortened anyway.
_SHORT = 100  # Iterations. A loop up to this length is run in full, if it is also cheap.
_CHEAP = 2_000  # The most calls that the rest of such a loop may take.
_MOST_WHILE_BUILDING = 2_048  # Iterations. A loop that builds something is run in full up to this length.
_MOST_WHILE_RESHAPING = 256  # The same, if each of them has to compile.
_PROBATION = 200  # Iterations of growth that are run before it is taken to go on. A buffer may fill first.
_NOTABLE_GROWTH = 2**14  # Bytes an iteration. A list of losses takes less.
_FIRINGS_WHILE_GROWING = 12  # Of a periodic condition whose branch keeps memory each time.
_MOST_VISITS = 2  # To the changes of one comparison.
LEAD = 2  # Iterations that are run ahead of a target, in which counters catch up.


class Run(NamedTuple):
    """The decision to run the next iteration."""


class SkipTo(NamedTuple):
    """The decision to skip to `LEAD` iterations before `target`, and to run on until just after it."""

    target: int
    condition: Key | None  # The one that changes there. None for the loop's last iteration.


class Leave(NamedTuple):
    """The decision to leave a loop that has nothing left to show, and whose end is not in sight."""


def decide(history: History, *, is_full: bool, is_varied: bool) -> Run | SkipTo | Leave:
    """Return what a loop should do next.

    Args:
        history: What it has done.
        is_full: Whether the accelerator has overflowed already, so that no care can change the verdict.
        is_varied: Whether it goes over a collection of things that cannot be told to be alike.
    """
    if not has_settled(history) or (not is_full and _is_worth_finishing(history, is_varied)):
        return Run()
    targets = [
        SkipTo(index, key) for key in history.conditions if (index := _next_visit(history, key)) is not None
    ]
    if history.length is not None:
        targets.append(SkipTo(history.length - 1, None))
    if not targets:
        return Leave()
    return min(targets, key=lambda skip: skip.target)


def has_settled(history: History) -> bool:
    """Return whether the loop has done nothing new for long enough."""
    steady = history.steady
    if len(steady) < _FEWEST_STEADY:
        return history.ran >= _MOST_UNSETTLED
    if any(
        0 < len(history.conditions[key].samples) < _FEWEST_STEADY
        for key in steady[-1].operands.keys() & steady[-2].operands
    ):
        return False  # A condition has only just begun to be evaluated, as the second half of an `and` may.
    is_outer = steady[-1].has_skipped or steady[-1].work >= _MUCH_WORK * STEADY_ITERATIONS
    is_known = history.last_skip >= 0 or (history.settled_before and not history.did_something_new)
    return is_outer or is_known or len(steady) >= STEADY_ITERATIONS or history.ran >= _MOST_UNSETTLED


def _is_worth_finishing(history: History, is_varied: bool) -> bool:
    """Return whether to run a settled loop on, as skipping would save little or might lose work."""
    remaining = None if history.length is None else history.length - history.index
    recent = history.steady[-_FEWEST_STEADY:]
    if remaining is not None and history.length is not None and not history.settled_before:
        is_short = history.length <= _SHORT and not any(iteration.has_skipped for iteration in recent)
        if is_short and remaining * history.work <= _CHEAP * history.ran:
            return True
    usual = history.usual()
    growth = total(usual, BYTES)
    most = _MOST_WHILE_RESHAPING if total(usual, COMPILES) else _MOST_WHILE_BUILDING
    # With no jitted step, even a little growth is likely to be a model's layers being made.
    is_building = growth >= _NOTABLE_GROWTH or (growth > 0 and not any(one.has_step for one in recent))
    if not is_building and not is_varied:
        return False
    if history.length is None:
        return (
            is_building and history.work < most * _MUCH_WORK and history.ran < most and history.last_skip < 0
        )
    if any(iteration.has_skipped for iteration in recent):
        most = _SHORT
    return history.length <= most or (is_building and history.ran < min(_PROBATION, most // 8))


def _next_visit(history: History, key: Key) -> int | None:
    """Return the next iteration at which a condition changes, unless that has been seen often enough."""
    condition = history.conditions[key]
    if not condition.is_periodic:
        most = len(condition.latest.right) if isinstance(condition.latest.right, tuple) else _MOST_VISITS
        return condition.next_change(history.index) if condition.visits < most else None
    if condition.period is None or condition.is_stuck:
        return None
    # Three firings give a trend to any condition inside this one's branch. Two show what each firing keeps.
    wanted = 2 if history.settled_before and not history.did_something_new else 3
    if total(history.extras(history.usual()).get(key, {}), BYTES) >= _NOTABLE_GROWTH:
        wanted = _FIRINGS_WHILE_GROWING
    if history.times_fired[key] >= wanted or condition.visits >= 2 * _FIRINGS_WHILE_GROWING:
        return None
    return condition.next_change(history.index)
