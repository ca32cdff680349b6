"""Runs each loop to its end if the dry run can afford that, and otherwise cuts it short.

Every threshold counts iterations or the meter's work. None is a time, so a slow machine decides the same.
"""

import math
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from types import FrameType, GeneratorType
from typing import Self, cast

from jaxplace._dry_run.clock import clock
from jaxplace._dry_run.doubt import uses
from jaxplace._dry_run.loops import (
    active,
    branches,
    conditions,
    deadlines,
    forcing,
    producers,
    skipped,
)
from jaxplace._dry_run.loops.active import RunState, Snapshot, SourceLoop
from jaxplace._dry_run.meter import meter
from jaxplace._dry_run.program import lengths, runtime, syntax
from jaxplace._dry_run.program.syntax import Key
from jaxplace._dry_run.state import Accelerator, dry_run
from jaxplace._jax.internals import hide_frames
from jaxplace._model.reasons import LoopEndedByMadeUp

# The shares of the whole budget that one run may spend before it is cut short.
_SHARE_IF_TOO_LONG = 1 / 6
_SHARE_IF_ENDLESS = 1 / 2
_SHARE_IF_CUT_BEFORE = 1 / 3000  # As in later epochs. No run is looked at until it has spent this.
_SHARE_FOR_LATER_ITEMS = 1 / 30  # For items from the rest of a range or a list.
_MOST_LATER_ITEMS = 16
_FEW = 100  # Iterations. A shorter loop is more likely a sweep, or a model's layers, than its steps.
_WARM = 100  # Iterations. The first ones compile and are not replayed, so they overstate the work.
_FORCED_ROUNDS = 2  # The second shows whether a branch keeps memory each time.
_NOTHING: Iterator[object] = iter(())
hide_frames(__file__)


class _Loops(dict[Key, SourceLoop]):
    def __missing__(self, key: Key) -> SourceLoop:
        return self.setdefault(key, SourceLoop(key))


loops = _Loops()
_running: dict[tuple[FrameType, Key], "Run"] = {}


def run_of(key: Key) -> "Run | runtime.Run":
    """Return the run of the caller's loop. One that began before JAX was imported has none."""
    return _running.get((sys._getframe(1), key), runtime.IDLE)


class Run(RunState):
    """One run of a loop. Rewritten code enters it, and asks it before each iteration."""

    _policy: Iterator[None] | None = None  # It is resumed at each look, and ends when the loop should.
    _iterable: Sequence[object] | None = None
    _iterator = _NOTHING
    _items: "GeneratorType[object, None, None] | None" = None
    _delegates = False  # Whether the loops of the generator that feeds it may cut themselves short.
    _has_cut_inside = False
    _inner_factor = 1.0  # How many times longer than they ran the loops inside it are, at most.
    _true_length: float | None = None

    def __init__(self, key: Key, is_generator: bool) -> None:
        self.loop = loops[key]
        self.is_generator = is_generator
        self.frame = sys._getframe(1)
        self._started = self._since = meter.spent
        self._next_look = meter.spent + _SHARE_IF_CUT_BEFORE * meter.budget

    def __enter__(self) -> Self:
        self._runs = active.thread.runs
        self._runs.append(self)
        _running[self.frame, self.loop.key] = self
        dry_run.running_loops += 1
        return self

    def __exit__(self, *error: object) -> None:
        if self.snapshots and dry_run.accelerator is not None:
            self._conclude(dry_run.accelerator)
        else:
            self._runs.remove(self)
            self.loop.iterations += self.ran
        dry_run.running_loops -= 1
        self.loop.work += meter.spent - self._started
        del _running[self.frame, self.loop.key], self.frame  # These would keep the program's arrays alive.
        self._iterable = self._items = None
        self._iterator = _NOTHING

    def goes_on(self) -> bool:
        """Return whether the loop is to have another iteration."""
        if meter.spent >= self._next_look and not self._look():
            return False
        self.ran += 1
        return True

    def over(self, iterable: Iterable[object]) -> Iterator[object]:
        """Stand in for the iterable of a `for` loop."""
        self.length = lengths.of(iterable)
        self._iterable = lengths.sequence_in(iterable)
        self._iterator = iter(iterable)
        self._items = cast("GeneratorType[object, None, None]", self._take_items())
        return self._items

    def _take_items(self) -> Iterator[object]:
        try:
            while self.goes_on():
                yield next(self._iterator)  # No variable may keep the item alive.
        except StopIteration:
            self.ran -= 1
            if source := uses.decided_in(self.frame):  # As in `takewhile`. It cannot be held open.
                dry_run.record(LoopEndedByMadeUp(syntax.site(self.loop.key), source))

    async def over_async(self, iterable: AsyncIterable[object]) -> AsyncIterator[object]:
        """Stand in for the iterable of an `async for` loop."""
        self.length = lengths.of(iterable)
        async for item in iterable:
            if not self.goes_on():
                return
            yield item

    def _look(self) -> bool:
        """Let the policy see how the run stands, and return whether it should go on."""
        if dry_run.accelerator is None or self.ran == self.length:
            return True
        self._policy = self._policy or self._decide(dry_run.accelerator)
        return next(self._policy, False) is None  # It yields None for each further iteration.

    def _decide(self, accelerator: Accelerator) -> Iterator[None]:
        """Yield for as long as the loop should go on. Looks grow further apart, until it is cut short."""
        self.snapshots = []
        self.samples = {}
        while True:
            if not self.snapshots or self.ran > self.snapshots[-1].ran:
                self.snapshots.append(self._snapshot(accelerator))
                branches.state.generation += 1
            if len(self.snapshots) > 1 and self._must_be_cut(accelerator):
                break
            spent = meter.spent - self._since
            self._next_look = meter.spent + min(spent, _SHARE_IF_TOO_LONG * meter.budget / 2)
            yield
        self._next_look = -math.inf
        self.is_ending = True
        remaining = self._remaining()
        self._true_length = None if remaining is None else self.ran + remaining
        if remaining != 0:
            yield from self._force_rare_branches(accelerator, remaining)
            yield from self._run_later_items()
            yield from self._leave(remaining)

    def _snapshot(self, accelerator: Accelerator) -> Snapshot:
        return Snapshot(
            self.ran,
            meter.spent,
            clock.now,
            accelerator.peak,
            accelerator.programs,
            accelerator.calls(),
            accelerator.held(),
            {loop: loop.iterations for loop in loops.values() if loop.was_cut},
            deadlines.gaps(),
            skipped.sizes(self.frame),
        )

    def _remaining(self) -> float | None:
        """Return how many iterations are left, by the iterable or by a test, or None if that is not known."""
        known = [deadlines.remaining(self), None if self.length is None else max(0, self.length - self.ran)]
        return min((count for count in known if count is not None), default=None)

    def _must_be_cut(self, accelerator: Accelerator) -> bool:
        first, last = self.snapshots[0], self.snapshots[-1]
        # Its test would have ended it by now, had the inner loop's skipped iterations moved the counter.
        if deadlines.remaining(self) == 0 and self._has_cut_inside:
            return True
        spent = meter.spent - self._since
        has_no_allowance = self.loop.was_cut or (
            meter.spent > meter.budget and self.loop.work > meter.budget / 6
        )
        if not has_no_allowance and spent < _SHARE_IF_TOO_LONG * meter.budget:
            return False
        calls = last.calls - first.calls
        if not (calls or self.is_held_open) or not accelerator.may_skip(calls) or not self._may_end():
            return False
        estimated = deadlines.estimate(self)
        is_hopeless = self._is_hopeless(self._remaining(), spent, has_no_allowance)
        if not is_hopeless:
            deadlines.withdraw(estimated)
        return is_hopeless

    def _is_hopeless(self, remaining: float | None, spent: float, has_no_allowance: bool) -> bool:
        """Return whether a run that has used up its allowance should still not be finished."""
        first, last = self.snapshots[0], self.snapshots[-1]
        most_calls = max((last.calls - first.calls).values(), default=0)
        is_over_epochs = most_calls > _FEW + 10 * (last.ran - first.ran)  # And not over steps, or layers.
        if (self.ran if remaining is None else remaining) < _FEW:
            if spent < meter.budget or not (is_over_epochs or remaining is None):
                return False
        elif self.ran < _WARM and not (is_over_epochs or has_no_allowance or spent > meter.budget):
            return False
        if remaining is not None:
            return meter.spent + remaining * self._work_per_iteration() > meter.budget
        if self.is_generator or self._delegate_to_a_generator():
            return False
        waits_longer = self._delegates or not (has_no_allowance or self.is_held_open)
        return not waits_longer or spent >= _SHARE_IF_ENDLESS * meter.budget

    def _work_per_iteration(self) -> float:
        first, last = self.snapshots[-3:][0], self.snapshots[-1]
        return (last.work - first.work) / (last.ran - first.ran)

    def _may_end(self) -> bool:
        """Return whether this loop may end itself. Another loop may count on a generator's items."""
        if not self.is_generator:
            return True
        others = [run for run in self._runs if isinstance(run, Run) and run is not self]
        is_asked = any(run._delegates and run._items and run._items.gi_running for run in others)
        return is_asked and not any(
            run.is_generator and run.is_ending and run.frame is not self.frame for run in others
        )

    def _delegate_to_a_generator(self) -> bool:
        """Leave the skipping to a generator that feeds this loop, as that may know how many are left."""
        inside = self._runs[self._runs.index(self) + 1 :]
        feeders = [run for run in inside if isinstance(run, Run) and run.is_generator]
        if self._delegates or self._items is None or not feeders:
            return False
        self._delegates = True
        self._since = meter.spent
        for run in feeders:
            run._next_look = -math.inf
        return True

    def _force_rare_branches(self, accelerator: Accelerator, remaining: float | None) -> Iterator[None]:
        """Yield for the iterations in which rare branches are forced. After each comes a plain one."""
        branches.state.generation += 1
        yield
        has_new_programs = 0 <= self.loop.programs_when_forced < accelerator.programs
        snapshots = [self._snapshot(accelerator)]
        for _ in range(_FORCED_ROUNDS):
            wanted = forcing.rare_sides(self, remaining, has_new_programs)
            if not wanted:
                break
            unseen = forcing.never_taken(wanted)
            forcing.force(wanted, self)
            yield
            forcing.report(unseen)
            forcing.release(wanted)
            yield  # An array that a branch keeps shows only when its variable has moved on.
            snapshots.append(self._snapshot(accelerator))
        else:
            skipped.report_rare_growth(self.snapshots, snapshots)
        self.loop.programs_when_forced = accelerator.programs

    def _run_later_items(self) -> Iterator[None]:
        """Yield for a few items from the rest of a range or a list, evenly spread, up to its last."""
        if self._iterable is None or self._true_length is None:
            return
        left = int(self._true_length) - self.ran
        count = (
            1
            if self.loop.was_cut
            else int(_SHARE_FOR_LATER_ITEMS * meter.budget / max(self._work_per_iteration(), 1)) + 1
        )
        count = min(count, _MOST_LATER_ITEMS, left)
        items = [self._iterable[self.ran + left * (n + 1) // count - 1] for n in range(count)]
        self._iterator = iter([*items, *items[-1:]])  # The last may be needed again, to take a way out.
        for _ in items:
            yield

    def _leave(self, remaining: float | None) -> Iterator[None]:
        """Yield for a last iteration if the loop has a way out of its own, which may set a result."""
        wanted = forcing.exits_with_work(self, remaining)
        unseen = forcing.never_taken(wanted)
        if not wanted and (self.length is None or self._true_length != self.length):
            ifs = (each for each in conditions.in_loop(self.loop.key) if each.is_an_if)
            exits = ((each, each.exit_side) for each in ifs)
            wanted = [*deadlines.ending(self)][:1] or [
                (each, side) for each, side in exits if side is not None
            ]
        if self._true_length is None and not wanted:
            forcing.report_handlers(self)
        if wanted or self.is_held_open:
            self.is_leaving = True
            forcing.force(wanted, self)
            try:
                yield
            finally:
                forcing.report(unseen)
                forcing.release(wanted)

    def _conclude(self, accelerator: Accelerator) -> None:
        """Count what was skipped, and tell the loops around this one."""
        self._policy = None  # Closes it.
        total = self.ran
        if self.is_ending or self._has_cut_inside:
            end = self._snapshot(accelerator)
            length = self._true_length or (self.ran if not self.is_ending else skipped.LONG_RUN)
            skipped.note_short_lengths(self, end, self._inner_factor * length / max(self.ran, 1))
        if self.is_ending:
            producers.note_cut()
            branches.state.left_short |= conditions.changed_by(self.loop.key)
            if self._true_length != self.snapshots[-1].ran:
                skipped.account(accelerator, self, end, self._true_length)
            total = round(self._true_length or self.ran)
        self._runs.remove(self)
        self.loop.iterations += total
        deadlines.release(self)
        if self.is_ending or self._has_cut_inside:
            for run in self._runs:
                if isinstance(run, Run) and not run.is_ending:
                    run._note_cut_inside(
                        not self.loop.was_cut, self._inner_factor * length / max(self.ran, 1)
                    )
            self.loop.was_cut = True
            deadlines.force_those_due()
        deadlines.forget_if_outermost()

    def _note_cut_inside(self, is_first: bool, factor: float) -> None:
        """Have this run look at its tests after this iteration. A first cut renews its allowance."""
        self._has_cut_inside = True
        self._inner_factor = max(self._inner_factor, factor)
        if len(self.snapshots) < 2:
            self._next_look = -math.inf
        if is_first:
            self._since = meter.spent
