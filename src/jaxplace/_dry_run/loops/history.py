"""Records what one run of a loop has done, and predicts what its skipped iterations would have done."""

import collections
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxplace._dry_run.loops import keys
from jaxplace._dry_run.loops.conditions import Condition, Operands
from jaxplace._dry_run.loops.keys import Key

_MOST_KEPT = 64  # Iterations.

# The kinds of effect.
CALLS = "calls"  # How often a `Call` event happened.
BYTES = "bytes"  # How much more a line holds on the fullest device.
CATCH_UP = "catch up"  # What was added to a counter, or how many items to a list.
COMPILES = "compiles"  # Of a function that had been compiled before, for other shapes.


class Effect(NamedTuple):
    """A quantity that adds up over iterations, such as the calls of one function or the bytes of one line."""

    kind: str
    subject: Hashable = None


Effects = dict[Effect, float]


@dataclass
class Iteration:
    """What one iteration did, with its inner loops, and with what their skipped iterations would have."""

    index: int = 0
    work: int = 0  # The accelerator's calls that were really made.
    has_step: bool = False  # Whether any was of a jitted function.
    carries_state: bool = False  # Whether such a function took its own earlier result.
    is_new: bool = False  # Whether it did something that the program had not done before.
    has_skipped: bool = False  # Whether an inner loop was shortened.
    is_unusual: bool = False  # Counters caught up in it, or a branch was forced. It is no sample of the rest.
    operands: dict[Key, Operands] = field(default_factory=dict)
    inner_conditions: set[Key] = field(default_factory=set)
    branches: dict[Key, tuple[Key, ...]] = field(
        default_factory=dict
    )  # With the conditions in each one's test.
    counters: dict[Key, float] = field(default_factory=dict)  # Their values, and the lengths of lists.
    bounds: dict[Key, tuple[int, int]] = field(default_factory=dict)  # A deque's room, and an item's bytes.
    inputs: set[int] = field(default_factory=set)  # The large arrays that its calls took.
    following: Effects = field(
        default_factory=dict
    )  # Those of the next iteration, if a condition fired in this.
    effects: Effects = field(default_factory=lambda: collections.defaultdict(float))

    def absorb(self, inner: "Iteration") -> None:
        """Add an iteration of an inner loop. Memory is left out, as each loop measures it for itself."""
        self.work += inner.work
        self.has_step |= inner.has_step
        self.carries_state |= inner.carries_state
        self.is_new |= inner.is_new
        self.has_skipped |= inner.has_skipped
        self.operands.update(inner.operands)
        self.inner_conditions.update(inner.operands)
        self.branches.update(inner.branches)
        self.counters.update(inner.counters)
        self.bounds.update(inner.bounds)
        self.inputs |= inner.inputs
        for effect, amount in inner.effects.items():
            if effect.kind != BYTES:
                self.effects[effect] += amount


@dataclass
class History:
    """The record of one run of one loop. It starts after the first iteration that used the accelerator."""

    index: int  # Of the next iteration, counting those that were skipped.
    length: int | None = None
    settled_before: bool = False  # In an earlier run of the same loop.
    ran: int = 0
    work: int = 0
    did_something_new: bool = False
    steady: list[Iteration] = field(default_factory=list)  # The latest, since anything new happened.
    conditions: dict[Key, Condition] = field(default_factory=dict)
    firings: dict[Key, list[Iteration]] = field(
        default_factory=dict
    )  # The latest of each periodic condition.
    times_fired: collections.Counter[Key] = field(default_factory=collections.Counter)
    branches: dict[Key, tuple[Key, ...]] = field(default_factory=dict)
    counters: dict[Key, list[float]] = field(default_factory=dict)  # The latest values of each.
    reset_counters: set[Key] = field(default_factory=set)
    last_skip: int = -1  # The iteration that the latest skip went to.

    def add(self, iteration: Iteration) -> None:
        """Record an iteration that has just ended, and update the trends of its counters and conditions."""
        self.index = iteration.index + 1
        self.ran += 1
        self.work += iteration.work
        self.did_something_new |= iteration.is_new
        self.branches.update(iteration.branches)
        if iteration.is_unusual:
            return
        for key, value in iteration.counters.items():
            values = self.counters[key] = [*self.counters.get(key, [])[-2:], value]
            if len(values) == 3 and (values[1] - values[0]) * (values[2] - values[1]) <= 0:
                self.reset_counters.add(key)
        for key, operands in iteration.operands.items():
            condition = self.conditions.setdefault(key, Condition(keys.parse(key).kind))
            condition.in_inner_loop = key in iteration.inner_conditions
            is_first_since_skip = bool(condition.samples) and condition.samples[-1][0] < self.last_skip
            condition.observe(iteration.index, operands, is_first_since_skip)
        for firings in self.firings.values():
            if firings[-1].index == iteration.index - 1:
                firings[-1].following = iteration.effects
        fired = self.fired_in(iteration.index)
        longest = max((self.conditions[key].period or 0 for key in fired), default=0)
        for key in fired:
            self.times_fired[key] += 1
            # If a rarer condition fired too, its work would be mistaken for this one's.
            if self.conditions[key].period == longest:
                self.firings[key] = [*self.firings.get(key, [])[-1:], iteration]
        if not iteration.is_new:
            self.steady = [*self.steady[1 - _MOST_KEPT :], iteration]
        elif not fired:
            self.steady = []

    def skip(self, count: int) -> None:
        self.index += count
        self.last_skip = self.index

    def keeps_counting(self, key: Key) -> bool:
        """Return whether a counter, or the length of a list, has only ever moved one way in this loop."""
        values = self.counters.get(key, [])
        return len(values) > 1 and values[-1] != values[-2] and key not in self.reset_counters

    def note_visit(self, key: Key) -> None:
        """Note that the loop is being taken to where a condition changes."""
        condition = self.conditions[key]
        condition.visits += 1
        if not condition.is_periodic and condition.visits == 1:
            # Past this point a periodic condition may open another branch, as in `i % 100 == 0 and i > 5000`.
            self.times_fired.clear()

    def fired_in(self, index: int) -> list[Key]:
        """Return the periodic conditions that fire in an iteration."""
        return [
            key
            for key, condition in self.conditions.items()
            if condition.period and condition.next_change(index) == index
        ]

    def usual(self) -> Effects:
        """Return the mean effects of an iteration in which no periodic condition fires or just fired."""
        by_firings = collections.defaultdict(list)
        for iteration in self.steady:
            fired_now = len(self.fired_in(iteration.index))
            fired_before = len(self.fired_in(iteration.index - 1))
            by_firings[fired_now, fired_before].append(iteration)
        plain = by_firings[min(by_firings)] if by_firings else []
        sums: Effects = collections.defaultdict(float)
        for iteration in plain:
            for effect, amount in iteration.effects.items():
                sums[effect] += amount
        return {e: total / len(plain) for e, total in sums.items() if e.kind != BYTES or _grows(e, plain)}

    def extras(self, usual: Mapping[Effect, float]) -> dict[Key, Effects]:
        """Return what each periodic condition adds to an iteration in which it fires."""
        found: dict[Key, Effects] = {}
        periodic = [key for key in self.firings if self.conditions[key].period]
        # A rare condition often fires together with a frequent one, so work out the frequent ones first.
        for key in sorted(periodic, key=lambda key: self.conditions[key].period or 0):
            samples = [self._unexplained(iteration, usual, found) for iteration in self.firings[key]]
            extra = dict(samples[-1])
            for effect in [effect for effect in extra if effect.kind == BYTES]:
                # What is allocated once, such as a copy of the best weights, is no growth.
                amounts = [sample.get(effect, 0.0) for sample in samples]
                extra[effect] = min(amounts) if len(amounts) > 1 else min(0.0, *amounts)
            found[key] = extra
        return found

    def _unexplained(
        self, iteration: Iteration, usual: Mapping[Effect, float], known: dict[Key, Effects]
    ) -> Effects:
        """Return an iteration's effects less the usual ones, and less those of the `known` conditions."""
        rest: Effects = collections.defaultdict(float, iteration.effects)
        # An array that a firing keeps shows only in the next iteration, when its variable moves on.
        if iteration.following:
            for effect in iteration.following.keys() | usual.keys():
                if effect.kind == BYTES:
                    rest[effect] += iteration.following.get(effect, 0.0) - usual.get(effect, 0.0)
        for explained in (usual, *(known[key] for key in self.fired_in(iteration.index) if key in known)):
            for effect, amount in explained.items():
                rest[effect] -= amount
        return rest

    def expected(self, stop: int) -> Effects:
        """Return what the iterations from the next one up to `stop` would add up to."""
        usual = self.usual()
        totals: Effects = collections.defaultdict(float)
        for effect, amount in usual.items():
            totals[effect] += amount * (stop - self.index)
        for key, extra in self.extras(usual).items():
            firings = self.conditions[key].firings(self.index, stop)
            for effect, amount in extra.items():
                totals[effect] += amount * firings
        return {effect: total for effect, total in totals.items() if total > 0 or effect.kind == CATCH_UP}


def _grows(effect: Effect, iterations: list[Iteration]) -> bool:
    """Return whether a line's memory rose more than once and never fell. One rise is only a new variable."""
    amounts = [iteration.effects.get(effect, 0.0) for iteration in iterations]
    return min(amounts) >= 0 and sum(amount > 0 for amount in amounts) > 1


def total(effects: Mapping[Effect, float], kind: str) -> float:
    """Return the sum of the positive effects of one kind."""
    return sum(amount for effect, amount in effects.items() if effect.kind == kind and amount > 0)
