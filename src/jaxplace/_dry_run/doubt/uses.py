"""Notes when the program computes with a doubtful value, tests one, or makes a size of one."""

import sys
import threading
from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from jaxplace._dry_run.doubt import checks
from jaxplace._dry_run.program import loading
from jaxplace._dry_run.state import dry_run
from jaxplace._model.reasons import CheckWaived, ShapeFromMadeUp
from jaxplace._model.sites import UNKNOWN, Site
from jaxplace._runtime import stack


class _Decision(NamedTuple):
    """Where the program last took a doubtful value to be true or false."""

    frame: int  # Its id.
    line: int
    instruction: int
    source: Site


class _Thread(threading.local):
    count = 0  # Of uses. If it has risen during a call, the call's result is doubtful.
    source = UNKNOWN  # The line that read the made-up value behind the latest use.
    decision: _Decision | None = None


thread = _Thread()


def note(source: Site) -> None:
    """Note that the program is computing with a value that was made up at `source`."""
    thread.count += 1
    thread.source = source


def convert(source: Site) -> None:
    """Note that a doubtful value is being made a plain one. Only rewritten code gives it its doubt back."""
    note(source)
    loading.rewrite_for_later_calls(next(callers()))


def decide(outcome: bool, source: Site) -> bool:
    """Note that a doubtful value is being tested, and return the outcome that the test should have."""
    note(source)
    tester = next(callers())
    frame = tester
    while stack.owner(frame.f_code.co_filename) is stack.Owner.PLUMBING and frame.f_back:
        frame = frame.f_back
    thread.decision = _Decision(id(frame), frame.f_lineno, frame.f_lasti, source)
    if loading.is_rewritten(tester.f_code):
        return outcome
    loading.rewrite_for_later_calls(frame)
    if checks.fails(tester, outcome):
        dry_run.record(CheckWaived(stack.here(), source))
        return not outcome
    return outcome


def decided_in(frame: FrameType) -> Site | None:
    """Return the source of a doubtful value, if the expression that a frame has just evaluated tested one."""
    decision = thread.decision
    thread.decision = None
    # The frame is now at the call that rewriting put around the expression, and so on its first line.
    if decision and decision.frame == id(frame) and decision.line >= frame.f_lineno:
        return decision.source if decision.instruction <= frame.f_lasti else None
    return None


def size(source: Site) -> None:
    """Note that a doubtful value has decided a size, which matters if a program is compiled afterwards."""
    dry_run.doubtful_sizes.add(ShapeFromMadeUp(stack.here(), source))


def index(source: Site) -> None:
    """Note that a doubtful value was asked for `__index__`, as sizes are, but also a tokeniser's tokens."""
    note(source)
    asker = next(callers())
    if stack.owner(asker.f_code.co_filename) is not stack.Owner.LIBRARY or loading.uses_jax(asker.f_globals):
        size(source)


def callers() -> Iterator[FrameType]:
    """Yield the frames on this thread's stack that are not jaxplace's, innermost first."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
    return (frame for frame in frames if not stack.is_ours(frame.f_code.co_filename))
