"""Runs one loop that uses the accelerator: keeps its history, asks the policy, and does the skipping."""

import gc
import sys
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import cast

from jaxplace._dry_run.loops import branches, keys, padding, policy
from jaxplace._dry_run.loops.cursor import MOST_SEARCHED, Cursor, Feed
from jaxplace._dry_run.loops.doubts import doubts, reach_of_loop
from jaxplace._dry_run.loops.history import (
    BYTES,
    CALLS,
    CATCH_UP,
    COMPILES,
    Effect,
    History,
    Iteration,
    total,
)
from jaxplace._dry_run.loops.items import Items
from jaxplace._dry_run.loops.keys import Key
from jaxplace._dry_run.loops.state import process, thread
from jaxplace._model.events import Call, ShortenedLoop, SkippedCall, Unsized
from jaxplace._model.sites import Line
from jaxplace._sizes import format_size

_LONG_RUN = 1_000_000  # Iterations. A loop of unknown length that would fill the device in these may not fit.
_COLLECT_AT = 16  # The iteration at which garbage is collected, so that it is not taken for growth.
_RUN_PAST = 2  # Iterations: a target's own, and the next, which shows what it has kept.
_NEGLIGIBLE = 0.001  # Of the limit.


class RunningLoop:
    """One run of a loop, from the first iteration after it has used the accelerator."""

    def __init__(self, key: Key, cursor: Cursor) -> None:
        assert process.accelerator is not None
        self._accelerator = process.accelerator
        self._key = key
        self._cursor = cursor
        self._items = cursor.items = Items()
        self._feed = Feed()
        self._history = History(cursor.index, settled_before=key in process.settled)
        self._outer = thread.iteration  # Of the loop around this one.
        self._held = self._accelerator.held()
        self._unused = self._accelerator.large_arrays()  # Those that no iteration has taken yet.
        self._run_until = 0  # The policy is not asked again before this iteration.
        self._skipped = 0
        self._has_just_skipped = False
        self._forced: set[Key] = set()
        self._is_leaving = False
        self._has_known_end = True
        self._decides_shapes: bool | None = None
        self._growth_owed: dict[Line, int] = {}  # What the latest skip would have added to each line.
        self._is_reshaping = False  # Whether the skipped iterations would have compiled for new shapes.
        self._growth = 0  # Bytes that have been counted for skipped iterations.
        self._overrun = 0  # Iterations that were run after the loop's true end.

    def run(self) -> Iterator[object]:
        """Yield the loop's items, and between them skip ahead or stop when the policy says so."""
        thread.depth += 1
        iteration = None
        try:
            while self._goes_on():
                iteration = thread.iteration = Iteration(
                    self._cursor.index, is_unusual=self._has_just_skipped
                )
                self._has_just_skipped = False
                try:
                    yield self._take()
                except StopIteration:
                    return
                self._complete(iteration)
                iteration = None
        finally:
            thread.depth -= 1
            thread.iteration = self._outer
            if iteration is not None:  # The loop was left in the middle of it.
                self._outer.absorb(iteration)
            self._finish()

    def _take(self) -> object:
        """Return the next item, and note which generators' loops produced it."""
        outer_feeders = thread.feeders
        advanced: list[Cursor] = []
        thread.feeders = advanced
        try:
            return self._cursor.take()
        finally:
            thread.feeders = outer_feeders
            self._feed.note(advanced)

    def _complete(self, iteration: Iteration) -> None:
        """Enter an iteration that has just ended into the history."""
        if self._history.ran == _COLLECT_AT and total(self._history.usual(), BYTES) > self._negligible:
            gc.collect()
        held = self._accelerator.held()
        for line in held.keys() | self._held.keys():
            if change := held.get(line, 0) - self._held.get(line, 0):
                iteration.effects[Effect(BYTES, line)] = change
        self._held = held
        self._outer.absorb(iteration)
        # A loop over layers looks like one over steps, but takes other weights each time.
        iteration.is_new |= bool(self._history.ran and self._unused & iteration.inputs)
        self._unused -= iteration.inputs
        iteration.inputs = set()
        self._history.add(iteration)
        if self._growth_owed:
            self._carry_growth(iteration.effects)

    @property
    def _negligible(self) -> float:
        return _NEGLIGIBLE * self._accelerator.limit

    def _goes_on(self) -> bool:
        """Skip ahead if the policy says so, and return whether the loop is to have another iteration."""
        history = self._history
        if self._is_leaving:
            return False
        if self._skipped and self._cursor.remaining == 1:
            exits = branches.unreachable_exits(self._key, history, _frame_of_loop())
            self._forced.update(exits)
            thread.forced.update(exits)
        if self._cursor.index < self._run_until or thread.is_ending or self._feed.is_changing:
            return True
        history.length = self._length()
        if not policy.has_settled(history) or not self._accelerator.may_shorten(history):
            return True
        is_full = self._accelerator.peak > self._accelerator.limit
        decision = policy.decide(history, is_full=is_full, is_varied=self._is_varied())
        if isinstance(decision, policy.Run) or self._forces_a_branch():
            return True
        process.settled.add(self._key)
        if isinstance(decision, policy.Leave):
            return self._leave()
        if decision.condition is not None:
            history.note_visit(decision.condition)
        self._run_until = decision.target + _RUN_PAST
        self._skip(decision.target - policy.LEAD - self._cursor.index)
        return True

    def _length(self) -> int | None:
        """Return the loop's number of iterations, from its iterable or its generator, or None if unknown."""
        cursor = self._cursor
        if cursor.remaining is not None:
            return cursor.description.length
        remaining = self._feed.remaining()
        if remaining is None:
            return None
        if self._feed.has_seen_enough:
            cursor.description = cursor.description._replace(length=cursor.index + remaining)
        return cursor.index + remaining

    def _is_varied(self) -> bool:
        """Return whether the iterations may differ in ways that skipping would miss."""
        if self._decides_shapes is None:
            self._decides_shapes = bool(reach_of_loop(self._key, _frame_of_loop()).shapes)
        return self._decides_shapes or (self._cursor.description.in_memory and self._items.are_opaque)

    def _forces_a_branch(self) -> bool:
        """Mark the branches that skipping cannot reach to be forced, and return whether any is new."""
        wanted = branches.unreachable(self._key, self._history)
        for key, side in self._exits().items():
            conditions = map(self._history.conditions.get, self._history.branches[key])
            if (
                any(condition and condition.is_stuck and condition.visits for condition in conditions)
                and wanted.keys() <= self._forced
            ):
                wanted[key] = side  # The loop is where it would end, but its counter is not.
                self._overrun = _RUN_PAST
        new = {key: side for key, side in wanted.items() if key not in self._forced}
        self._forced.update(new)
        thread.forced.update(new)
        return bool(new)

    def _exits(self) -> dict[Key, bool]:
        """Return the branches that leave this loop, each with the side that does."""
        sides = {key: branches.exit_side(self._key, key) for key in self._history.branches}
        return {key: side for key, side in sides.items() if side is not None}

    def _skip(self, count: int) -> None:
        """Skip `count` iterations, or fewer if a search of their items finds a larger one."""
        cursor = self._cursor
        if count <= 0:
            return
        self._begin_shortening()
        if cursor.may_search:
            count = cursor.search(count)
            self._run_until = cursor.index + policy.LEAD + _RUN_PAST if count else cursor.index + 1
        else:
            if cursor.remaining is None:
                self._feed.jump(count)
            cursor.jump(count)
            self._note_unsearched()
        if count:
            self._account_for(count)

    def _account_for(self, count: int) -> None:
        """Add the calls, counts and memory that `count` skipped iterations would have added."""
        history = self._history
        effects = history.expected(history.index + count)
        self._is_reshaping = total(effects, COMPILES) > 0
        for effect, amount in effects.items():
            if effect.kind == BYTES:
                self._growth_owed[cast(Line, effect.subject)] = round(self._within_bounds(amount, count))
                continue
            self._outer.effects[effect] += amount
            if effect.kind == CALLS and round(amount):
                call = cast(Call, effect.subject)
                skipped = SkippedCall(call.site, call.function, call.devices, call.jitted, call.program)
                self._accelerator.record(skipped, round(amount))
            elif effect.kind == CATCH_UP and history.keeps_counting(key := cast(Key, effect.subject)):
                _catch_up(key, amount)
        history.skip(count)
        self._skipped += count
        self._has_just_skipped = True
        self._outer.has_skipped = True

    def _within_bounds(self, growth: float, count: int) -> float:
        """Return `growth`, cut down to the room in a `deque(maxlen=...)` if its items account for it."""
        if not self._history.steady:
            return growth
        for room, item_bytes in self._history.steady[-1].bounds.values():
            if growth <= item_bytes * count:
                return growth * min(1, max(0, room - self._skipped) / count)
        return growth

    def _carry_growth(self, since_skip: Mapping[Effect, float]) -> None:
        """Count the memory that the latest skip left out, unless the program has since allocated it."""
        owed = self._growth_owed
        self._growth_owed = {}
        for line, nbytes in owed.items():
            # If a size follows the loop's counter, the first iteration after the skip has really grown.
            if nbytes > 0 and since_skip.get(Effect(BYTES, line), 0) < nbytes / 2:
                self._accelerator.hold(line, nbytes, permanently=self._is_reshaping)
                self._growth += nbytes
                if self._is_reshaping and nbytes > self._negligible:
                    self._note_unsized(
                        "The arrays in this loop get larger as it goes on, so its later programs were not "
                        "sized. Allocate them at their final size, or start the run at that size."
                    )
        self._held = self._accelerator.held()

    def _leave(self) -> bool:
        """Prepare to leave a loop of unknown length, and return whether one more iteration must run first."""
        if self._cursor.may_search:
            self._skip(MOST_SEARCHED)
            return True
        self._begin_shortening()
        self._note_unsearched()
        self._is_leaving = True
        self._outer.has_skipped = True
        self._has_known_end = False
        history = self._history
        effects = history.expected(history.index + _LONG_RUN)
        growth = sum(
            self._within_bounds(n, _LONG_RUN) for effect, n in effects.items() if effect.kind == BYTES
        )
        room = self._accelerator.limit - self._accelerator.peak
        if 0 <= room < growth:
            rate = growth / _LONG_RUN
            self._note_unsized(
                f"This loop keeps {format_size(rate)} more at each iteration, and its length is not known. "
                f"The device would be full at iteration {history.index + round(room / rate):,}. "
                "Give it a length, or use --steps."
            )
        # The program's own way out may set a result that the code after the loop needs.
        exits = {key: side for key, side in self._exits().items() if keys.parse(key).kind == keys.BRANCH}
        thread.forced.update(exits)
        self._forced.update(exits)
        return bool(exits)

    def _note_unsearched(self) -> None:
        """Report that batches of varying size are being skipped without a search for the largest."""
        if self._items.are_ragged and self._cursor.searched:
            self._note_unsized(
                f"This loop's batches differ in size, and only the first {self._cursor.searched:,} were "
                "searched for the largest. Put that first, or pad them all to one size.",
                decisive=2 * self._accelerator.peak > self._accelerator.limit,
            )

    def _note_unsized(self, message: str, decisive: bool = True) -> None:
        self._accelerator.record(Unsized(keys.site(self._key), message, decisive))

    def _begin_shortening(self) -> None:
        process.shortening_thread = threading.current_thread()
        doubts.note_shortened(self._key, _frame_of_loop())

    def _finish(self) -> None:
        """Clear this loop's state from the thread, and record how far it was shortened."""
        self._carry_growth({})
        thread.lists.clear()
        for key in self._forced:
            thread.forced.pop(key, None)
        if self._skipped:
            for key in self._history.counters:
                thread.owed.pop(key, None)
        if self._skipped or self._is_leaving:
            iterations = self._cursor.index
            if self._cursor.is_while and self._history.index >= self._cursor.index:
                iterations -= 1  # The last one only found the test false.
            length = iterations - self._overrun if self._has_known_end else None
            event = ShortenedLoop(keys.site(self._key), length, iterations - self._skipped, self._growth)
            self._accelerator.record(event)


def _catch_up(key: Key, missed: float) -> None:
    """Give a list or a counter what skipped iterations would have added.

    A list is padded now, as the next iteration may index it. A counter catches up when it is next added to.
    """
    if (container := thread.lists.get(key)) is None:
        thread.owed[key] = thread.owed.get(key, 0) + missed
    else:
        padding.extend(container, round(missed))
        thread.lengths[key] = len(container)


def _frame_of_loop() -> FrameType:
    """Return the frame whose loop is asking for its next item."""
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(__package__ or __name__) and frame.f_back:
        frame = frame.f_back
    return frame
