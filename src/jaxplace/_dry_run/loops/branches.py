"""Hears each test in rewritten code, and decides those that a made-up value or a skipped iteration would."""

import ast
import functools
import sys
from collections.abc import Sequence
from types import FrameType

from jaxplace._dry_run import meter
from jaxplace._dry_run.doubt import calls, uses
from jaxplace._dry_run.loops import active
from jaxplace._dry_run.loops.active import TermSample
from jaxplace._dry_run.loops.conditions import Condition, Side, conditions
from jaxplace._dry_run.program import peeking, syntax
from jaxplace._dry_run.program.harmless import collects, is_harmless
from jaxplace._dry_run.program.syntax import Key
from jaxplace._dry_run.state import dry_run
from jaxplace._jax.internals import at_top_level, hide_frames
from jaxplace._model.reasons import BranchNotTaken, CheckWaived, ExitRefused
from jaxplace._model.sites import Site
from jaxplace._runtime import stack
from jaxplace._source.tree import last_name

_uses = uses.thread
hide_frames(__file__)


class _Branches:
    """What is known of all the program's tests."""

    def __init__(self) -> None:
        self.generation = 0  # It is raised to have every term sampled again.
        self.doubtful: dict[Key, Site] = {}  # The tests whose latest outcome a made-up value decided.
        self.sides_to_run: dict[tuple[Condition, bool], BranchNotTaken] = {}
        self.keeping: set[tuple[Condition, bool]] = set()  # Those that keep more memory each time.
        self.left_short: set[str] = set()  # The variables and attributes that loops cut short change.
        self.reported: set[Condition] = set()


state = _Branches()


def test(key: Key, value: object) -> bool:
    """Return the outcome of one term of a test. Every `if` comes here, so it is written for speed."""
    condition = conditions[key]
    outcome = bool(value)
    if _uses.decision is not None or condition.generation != state.generation or state.doubtful:
        outcome = _look_closer(condition, outcome, sys._getframe(1))
    condition.counts[outcome] += 1
    return outcome


def flag(key: Key, value: object) -> object:
    """Return the value of a comparison that is kept for later. A plain one can be forced, as a test can."""
    if type(value) is not bool:
        return value
    condition = conditions[key]
    if condition.generation != state.generation:
        value = _sample(condition, value, sys._getframe(1), is_doubtful=False)
    condition.counts[value] += 1
    return value


def under(tests: Sequence[Key], value: object) -> object:
    """Return what is assigned or returned under these tests. A number is doubtful if one of them is."""
    if state.doubtful:
        for key in tests:
            if source := state.doubtful.get(key):
                return calls.doubt_number(value, source)
    return value


def is_waived(key: Key) -> bool:
    """Return whether a failed assertion should pass, as it is about what skipped iterations would change."""
    file, position = syntax.find(key)
    named = set(map(last_name, ast.walk(file.tests[position])))
    if is_about_a_cut_loop := not named.isdisjoint(state.left_short):
        dry_run.record(CheckWaived(syntax.site(key)))
    return is_about_a_cut_loop


def _look_closer(condition: Condition, outcome: bool, frame: FrameType) -> bool:
    if not condition.position:
        state.doubtful.pop(condition.test_key, None)
    source = uses.decided_in(frame) if _uses.decision is not None else None
    if source is not None:
        state.doubtful[condition.test_key] = source
        outcome = _choose(condition, outcome, source, frame)
    if condition.generation != state.generation:
        return _sample(condition, outcome, frame, source is not None)
    return outcome


def _sample(condition: Condition, outcome: bool, frame: FrameType, is_doubtful: bool) -> bool:
    """Look at a term once in this generation, and return its outcome, which may be forced."""
    condition.generation = state.generation
    if not is_doubtful:
        _note_sample(condition, frame)
        if state.left_short and not any(run.loop.was_cut or run.is_ending for run in active.thread.runs):
            _note_short_count(condition, outcome, frame)
    if condition.forced is not None:
        outcome = condition.forced
        condition.times_to_force -= 1
        if condition.times_to_force > 0:
            condition.generation = -1
        else:
            condition.stop_forcing()
    return outcome


def _note_short_count(condition: Condition, outcome: bool, frame: FrameType) -> None:
    """Note the other side of a test after a cut loop, if it compares a count that the loop left short."""
    if stack.owner(frame.f_code.co_filename) is not stack.Owner.USER:
        return
    if not state.left_short.isdisjoint(map(last_name, ast.walk(condition.syntax.term.node))):
        visible = peeking.names(frame)
        side = not condition.outcome_for(outcome)
        if condition.gap(not outcome, visible) and not is_harmless(condition.code(side), visible):
            state.sides_to_run.setdefault((condition, side), BranchNotTaken(condition.site))


def _note_sample(condition: Condition, frame: FrameType) -> None:
    """Tell the long runs around a test what it depends on, if it has a side that they may have to force."""
    runs = [run for run in active.thread.runs if run.snapshots]
    if not runs or stack.owner(frame.f_code.co_filename) is not stack.Owner.USER:
        return
    visible = peeking.names(frame)
    condition.sides = {side: _kind_of_side(condition, side, visible) for side in (True, False)}
    for run in runs:
        gaps = {outcome: condition.gap(outcome, visible) for outcome in (True, False)}
        recomputed = condition.recomputed_in(run.loop.key)
        fingerprint = tuple(peeking.fingerprint(condition.syntax.term.node, visible, recomputed))
        sample = TermSample(run.ran, sum(condition.counts), fingerprint, gaps)
        # Two equal samples mark a setting. So does one in a function that is traced, as that runs only once.
        first = sample if at_top_level() else TermSample(*sample)
        run.samples[condition] = run.samples.get(condition, (first,))[0], sample


def _kind_of_side(condition: Condition, side: bool, visible: peeking.Names) -> Side:
    if condition.is_a_flag:
        return Side.DOES_WORK
    if condition.raises(side):
        return Side.FAILS
    is_harmless_side = is_harmless(condition.code(side), visible)
    if side is condition.exit_side or condition.ends_program(side, visible):
        return Side.LEAVES if is_harmless_side else Side.DOES_WORK_AND_LEAVES
    assigns = any(
        isinstance(getattr(node, "ctx", None), ast.Store)
        for each in condition.code(side)
        for node in ast.walk(each)
    )
    return Side.HARMLESS if is_harmless_side and not assigns else Side.DOES_WORK


def _choose(condition: Condition, outcome: bool, source: Site, frame: FrameType) -> bool:
    """Return the outcome for a term that a made-up value has decided."""
    meter.meter.spent += meter.DOUBTFUL_TEST
    if isinstance(condition.syntax.branch, ast.comprehension):
        uses.size(source)
        return outcome
    if condition not in state.reported:
        state.reported.add(condition)
        _note_sides_to_run(condition, source, frame)
    for target in condition.assigned:  # They are doubtful whichever side runs.
        peeking.replace(target, frame, functools.partial(calls.doubt_number, source=source))
    side = condition.outcome_for(outcome)
    if side in condition.fatal_sides:
        dry_run.record(CheckWaived(condition.site, source))
        return not outcome
    if condition.exit_side is None or (run := active.innermost(frame)) is None:
        return outcome
    if not run.is_held_open:
        run.is_held_open = True
        dry_run.record(ExitRefused(condition.site, source))
    if not run.is_in_last_iteration:
        return condition.outcome_for(not condition.exit_side)
    # Leaving now loses no iteration, and the way out may have work of its own, or set a result.
    if run.is_leaving or state.sides_to_run.get((condition, condition.exit_side)):
        return condition.outcome_for(condition.exit_side)
    return outcome


def _note_sides_to_run(condition: Condition, source: Site, frame: FrameType) -> None:
    """Note the sides of a doubtful test that would leave the verdict open if they never ran."""
    visible = peeking.names(frame)
    condition.fatal_sides = {side for side in (True, False) if condition.ends_program(side, visible)}
    if stack.owner(frame.f_code.co_filename) is stack.Owner.USER:
        for side in (True, False):
            if not condition.raises(side) and not is_harmless(condition.code(side), visible):
                state.sides_to_run[condition, side] = BranchNotTaken(condition.site, source)
                if collects(condition.code(side), visible):
                    state.keeping.add((condition, side))


def conclude() -> None:
    """Record the sides that never ran, and those that would have kept more by running more often."""
    for (condition, side), reason in state.sides_to_run.items():
        could_keep_more = (condition, side) in state.keeping and condition.times_taken(not side)
        if could_keep_more or not condition.times_taken(side):
            dry_run.record(reason)
