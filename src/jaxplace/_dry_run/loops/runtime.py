"""The functions that rewritten code calls. They do little outside a loop that uses the accelerator."""

import collections
import itertools
import numbers
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar, cast

from jaxplace._dry_run.loops import branches, items, keys, padding
from jaxplace._dry_run.loops.conditions import Number, Operands
from jaxplace._dry_run.loops.cursor import Cursor
from jaxplace._dry_run.loops.doubts import doubts
from jaxplace._dry_run.loops.history import CATCH_UP, Effect
from jaxplace._dry_run.loops.items import measuring as measuring
from jaxplace._dry_run.loops.keys import Key
from jaxplace._dry_run.loops.running import RunningLoop
from jaxplace._dry_run.loops.state import process, thread

T = TypeVar("T")

_MOST_MEMBERS = 64  # Of a collection on the right of `in`.
_MOST_MODULI = 8
_IDLE_ITERATIONS = 100  # After which a `while` loop with no work may be waiting for a made-up value.

discarded = None  # The target of the `for` loop that a `while` loop becomes.


def iterate(key: Key, iterable: Iterable[object]) -> Iterator[object]:
    """Stand in for the iterable of a `for` loop."""
    description = items.describe(iterable)
    cursor = Cursor(iter(iterable), description)
    return _run(key, cursor)


def repeat(key: Key) -> Iterator[object]:
    """Stand in for `while`: go on until `ends` says that the test has failed."""
    cursor = Cursor(iter(_has_ended, True), items.Description(None), is_while=True)
    return _run(key, cursor)


def _run(key: Key, cursor: Cursor) -> Iterator[object]:
    return cursor.feed() if key.startswith(keys.GENERATOR_LOOP) else _drive(key, cursor)


def _has_ended() -> bool:
    """Return whether a `while` loop's test has just failed, and clear that flag."""
    has_ended = thread.is_ending
    thread.is_ending = False
    return has_ended


def _drive(key: Key, cursor: Cursor) -> Iterator[object]:
    """Pass items on until an iteration has used the accelerator, and then hand the loop to `RunningLoop`.

    No variable here may hold an item: that would keep a batch alive for longer than the program does.
    """
    calls = thread.calls
    iterator = cursor.iterator
    while thread.calls == calls:
        if cursor.is_while and cursor.index == _IDLE_ITERATIONS and doubts.waits_in_vain(key):
            return
        cursor.index += 1
        try:
            yield next(iterator)
        except StopIteration:
            return
    yield from RunningLoop(key, cursor).run()


def mark() -> int:
    """Return how many conditions have been seen, so that `branch` can tell which belong to its test."""
    return thread.conditions_seen


def branch(key: Key, mark: int, test: object) -> bool:
    """Return the side that an `if` takes."""
    side = bool(test)
    if doubts.tests:
        side = doubts.side_to_take(key, side, sys._getframe(1))
    if thread.depth:
        if key in thread.forced:
            side = branches.force(key, side, sys._getframe(1))
        if key not in thread.iteration.branches:
            own = min(thread.conditions_seen - mark, len(thread.latest_conditions))
            thread.iteration.branches[key] = tuple(itertools.islice(reversed(thread.latest_conditions), own))
    if (key, side) not in process.sides_taken:
        process.sides_taken.add((key, side))
        thread.iteration.is_new = True
    return side


def ends(key: Key, mark: int, test: object) -> bool:
    """Return whether a `while` loop is over."""
    thread.is_ending = not branch(key, mark, test)
    return thread.is_ending


def holds(key: Key, test: object) -> bool:
    """Return whether an `assert` passes. It does if only a doubtful value makes it fail."""
    return bool(test) or doubts.waives(key)


def left_operand(key: Key, value: T) -> T:
    """Note the left operand of a comparison, `%` or `//`, if it is a number."""
    if thread.depth and (isinstance(value, numbers.Real) or _is_device_scalar(value)):
        thread.lefts[key] = _number(value)
    return value


def right_operand(key: Key, value: T) -> T:
    """Note the other operand, which makes the two a sample of that condition."""
    if thread.depth and key in thread.lefts:
        operand = _members(value) if key.startswith("in|") else _number(value)
        operands = Operands(thread.lefts.pop(key), operand)
        if key.startswith(keys.PERIODIC):
            moduli = process.moduli[key]
            if operand not in moduli and len(moduli) < _MOST_MODULI:
                moduli[operand] = keys.variant(key, operand)
            key = moduli.get(operand, key)
        _note_condition(key, operands)
    return value


def matched(key: Key, subject: T, cases: tuple[int, ...]) -> T:
    """Note the subject of a `match` statement, as if it were tested with `in`."""
    left_operand(key, subject)
    right_operand(key, cases)
    return subject


def nonzero(key: Key, value: T) -> T:
    """Note the number, or the length of the collection, that a `while` loop counts down."""
    if thread.depth and type(value) in (int, list, collections.deque):
        amount = len(value) if isinstance(value, Sized) else _number(value)
        _note_condition(key, Operands(amount, 0))
    return value


def _note_condition(key: Key, operands: Operands) -> None:
    thread.iteration.operands[key] = operands
    thread.latest_conditions.append(key)
    thread.conditions_seen += 1


def remainder(key: Key, value: T) -> T:
    """Note the `c` of `a % b == c`."""
    latest = thread.latest_conditions[-1] if thread.depth and thread.latest_conditions else ""
    if latest.startswith(key) and (operands := thread.iteration.operands.get(latest)):
        thread.iteration.operands[latest] = operands._replace(remainder=_number(value) or 0)
    return value


def _is_device_scalar(value: object) -> bool:
    return type(value).__name__ == "ArrayImpl" and getattr(value, "shape", None) == ()


def _number(value: object) -> Number | None:
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _members(value: object) -> tuple[Number, ...]:
    """Return the first numbers in the collection on the right of `in`."""
    if not isinstance(value, list | tuple | set | frozenset | dict | range):
        return ()
    members = map(_number, itertools.islice(value, _MOST_MEMBERS))
    return tuple(member for member in members if member is not None)


def count(key: Key, counter: object, amount: object) -> object:
    """Return what to add to a counter: the amount given, and after a skip what was missed as well."""
    if not thread.depth or (value := _number(counter)) is None or (step := _number(amount)) is None:
        return amount
    missed = thread.owed.pop(key, 0)
    missed = round(missed) if isinstance(step, int) else missed
    thread.iteration.counters[key] = value
    thread.iteration.effects[Effect(CATCH_UP, key)] += step
    return cast(Number, amount) + missed if missed else amount


def appended(key: Key, container: object) -> None:
    """Note that a list has grown. After a skip, pad it with its last item to its true length."""
    if not isinstance(container, list | collections.deque) or not container:
        return
    previous = thread.lengths.get(key, 0)
    thread.lengths[key] = len(container)
    if not thread.depth:
        return
    iteration = thread.iteration
    if isinstance(container, collections.deque) and container.maxlen is not None:
        if len(container) < container.maxlen:
            iteration.bounds[key] = container.maxlen - len(container), items.device_bytes(container[-1])
        return
    added = max(len(container) - previous, 1)
    iteration.effects[Effect(CATCH_UP, key)] += added
    padding.extend(container, round(thread.owed.pop(key, 0)))
    iteration.counters[key] = thread.lengths[key] = len(container)
    if previous < len(container):
        thread.lists[key] = container
    else:  # It is a new list each time, which must not be kept alive.
        thread.lists.pop(key, None)


def stored(key: Key, container: object, index: object) -> None:
    """Note `container[index] = ...`. After a skip, fill the places that were missed with the same item."""
    if thread.depth and type(index) is int and (type(container) is list or type(container) is dict):
        if missed := round(thread.owed.pop(key, 0)):
            padding.fill(container, thread.lengths[key], index, missed)
        thread.iteration.effects[Effect(CATCH_UP, key)] += 1
        thread.iteration.counters[key] = thread.lengths[key] = index
