"""Predicts at which iteration a comparison such as `step % 1000 == 0` or `step > warmup` will change."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from jaxplace._dry_run.loops.keys import PERIODIC

Number = int | float
_COMPARE: dict[str, Callable[[Fraction, int], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Operands(NamedTuple):
    """What a condition was given in one iteration. `left` is None for anything but a number on the host."""

    left: Number | None
    right: Number | tuple[Number, ...] | None  # For `in`, the members.
    remainder: Number = 0  # What the result of a `%` is compared with.


_UNKNOWN = Operands(None, None)


class Trend(NamedTuple):
    """A value that changes by the same amount at each iteration."""

    origin: int  # The iteration in which it has `value`.
    value: Fraction
    slope: Fraction

    def at(self, index: int) -> Fraction:
        return self.value + self.slope * (index - self.origin)

    def reaches(self, value: Number | Fraction) -> Fraction:
        """Return the iteration, perhaps between two, at which it has this value."""
        return self.origin + (Fraction(value) - self.value) / self.slope


def fit_trend(samples: Sequence[tuple[int, Number]]) -> Trend | None:
    """Return the line through three samples, or None if there are fewer or they do not lie on one."""
    if len(samples) < 3 or not all(math.isfinite(value) for _, value in samples):
        return None
    (first, a), (second, b), (third, c) = ((index, Fraction(value)) for index, value in samples[-3:])
    earlier = (b - a) / (second - first)
    later = (c - b) / (third - second)
    return Trend(third, c, later) if math.isclose(earlier, later, rel_tol=1e-6) else None


@dataclass
class Condition:
    """One comparison, `%` or `//` that a loop evaluates, and what has been seen of it."""

    kind: str
    in_inner_loop: bool = False  # Then it takes many values in one iteration, of which only the last is seen.
    latest: Operands = _UNKNOWN
    samples: list[tuple[int, Number]] = field(default_factory=list)
    trend: Trend | None = None  # Of its left operand or, for a comparison, of left minus right.
    regularity: int = 0  # How often three samples have lain on a line, less how often they have not.
    is_stuck: bool = False  # It did not move when iterations were skipped, as a counter on the device cannot.
    visits: int = 0  # How often the loop has been taken to a place where it changes.

    @property
    def is_periodic(self) -> bool:
        """Return whether this is a `%` or a `//`, which fires again and again."""
        return self.kind in PERIODIC

    @property
    def period(self) -> Fraction | None:
        """Return the iterations between two firings, or None unless it is periodic and skips some."""
        modulus = self.latest.right
        if (
            not self.is_periodic
            or not self.trend
            or not self.trend.slope
            or not isinstance(modulus, int | float)
        ):
            return None
        period = abs(Fraction(modulus) / self.trend.slope)
        if self._must_match() and self.trend.value.denominator == self.trend.slope.denominator == 1:
            period = Fraction(abs(int(modulus)) // math.gcd(int(self.trend.slope), int(modulus)))
        return period if period > 1 else None

    def _must_match(self) -> bool:
        """Return whether it fires only on an exact remainder, and not whenever it passes a multiple."""
        return self.kind == "%" and not self.in_inner_loop and isinstance(self.latest.right, int)

    def observe(self, index: int, operands: Operands, after_skip: bool) -> None:
        """Update the trend with one iteration's operands. `after_skip` marks the first since a skip."""
        self.latest = operands
        value = self._value(operands)
        if value is None or self.is_stuck:
            return
        if after_skip and self.trend and self.trend.slope:
            moved = (Fraction(value) - self.trend.value) / (self.trend.at(index) - self.trend.value)
            if moved < 0.5:  # As a share of how far the trend says that it should have.
                self.is_stuck = True
                return
        self.samples = [*self.samples[-2:], (index, value)]
        self.trend = fit_trend(self.samples)
        if len(self.samples) == 3:
            self.regularity += 1 if self.trend else -1

    def _value(self, operands: Operands) -> Number | None:
        """Return the number whose trend is followed, or None if the operands are not finite numbers."""
        left, right, _ = operands
        if left is None or not math.isfinite(left):
            return None
        if self.is_periodic or self.kind == "in":
            return left
        return left - right if isinstance(right, int | float) and math.isfinite(right) else None

    def next_change(self, start: int) -> int | None:
        """Return the first iteration from `start` on at which it fires, or its outcome changes."""
        trend = self.trend
        if trend is None or not trend.slope:
            return None
        if self.is_periodic:
            return self._next_firing(trend, start)
        if self.kind in _COMPARE:
            crossing = math.ceil(trend.reaches(0))
            holds = _COMPARE[self.kind]
            changes = (k for k in (crossing, crossing + 1) if holds(trend.at(k), 0) != holds(trend.value, 0))
            return next((index for index in changes if index >= start and index > trend.origin), None)
        members = self.latest.right if isinstance(self.latest.right, tuple) else (0,)
        crossings = (math.ceil(trend.reaches(member)) for member in members)
        return min((index for index in crossings if index >= start), default=None)

    def _next_firing(self, trend: Trend, start: int) -> int | None:
        """Return the first iteration from `start` on in which a periodic condition fires, if there is one."""
        period = self.period
        _, modulus, remainder = self.latest
        if period is None or not isinstance(modulus, int | float):
            return None
        before = (trend.at(start - 1) - Fraction(remainder)) / Fraction(modulus)
        is_rising = trend.slope * Fraction(modulus) > 0
        multiple = math.floor(before) + 1 if is_rising else math.ceil(before) - 1
        if not self._must_match() or trend.value.denominator != 1 or trend.slope.denominator != 1:
            return math.ceil(trend.reaches(multiple * Fraction(modulus) + Fraction(remainder)))
        # Solve value + slope * n = remainder (mod modulus) for the smallest n.
        slope = int(trend.slope)
        missing = int(remainder - trend.at(start))
        divisor = math.gcd(slope, int(modulus))
        if missing % divisor:
            return None
        return start + missing // divisor * pow(slope // divisor, -1, int(period)) % int(period)

    def firings(self, start: int, stop: int) -> int:
        """Count the iterations from `start` up to `stop` in which a periodic condition fires."""
        first = self.next_change(start)
        period = self.period
        if first is None or period is None or first >= stop:
            return 0
        return 1 + math.floor((stop - 1 - first) / period)
