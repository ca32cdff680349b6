"""Finds the cheapest hardware that a program fits, in few dry runs.

A program's memory and schedule depend far more on the number of devices than on the chip. So each count gets
one dry run, on the roomiest chip, and every other chip is timed from that run's schedules. Only the rows that
someone would act on then get dry runs of their own, and only those are said to fit.
"""

import dataclasses
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence

from jaxplace._cost import runs
from jaxplace._hardware import allocator
from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._hardware.prices import Price
from jaxplace._model.times import REMATERIALISED
from jaxplace._model.verdict import Remark, Verdict
from jaxplace._sizes import format_size

_COUNTS = tuple(2**power for power in range(11))
_ALWAYS_TRIED = 8  # Devices. More are tried only while they might be cheaper.
_MOST_WHILE_CRASHING = 64  # Devices. A script may need a mesh of just so many.
_CONFIRMED = 2  # How many of the cheapest rows get a dry run of their own, besides the fastest.
_FEW = 4  # If no more chips than this may fit, each of them gets a dry run.
_MOST_CONFIRMATIONS = 8
# The most that NCCL takes off a limit. A larger difference means that the script set a memory fraction.
_MOST_OUTSIDE_POOL = 8 * 2**30
_SECONDS = operator.attrgetter("work_seconds")


def search(
    chips: Sequence[Chip], prices: Mapping[str, Price], trial: Callable[[Hardware], Verdict]
) -> list[Verdict]:
    """Return a verdict for each chip at its cheapest count, and for the fastest hardware, cheapest first."""
    found = _Search(prices, trial)
    for platform in dict.fromkeys(chip.platform for chip in chips):
        found.survey([chip for chip in chips if chip.platform == platform])
    for _ in range(_MOST_CONFIRMATIONS):
        doubtful = next((row for row in found.leaders() if row.projected_from), None)
        if doubtful is None or not found.confirm(doubtful.hardware):
            break
    rows = found.table()
    for index, row in enumerate(rows):
        if row.fits:
            rows[index] = dataclasses.replace(row, assumptions=[*found.gaps, *row.assumptions])
    return rows


def _cost_then_time(verdict: Verdict) -> tuple[float, float]:
    """Return the key that sorts verdicts by cost, and then by time. An unknown cost comes last."""
    cost = verdict.forecast.cost(verdict.work_seconds) if verdict.forecast else None
    if cost is None or math.isnan(cost):
        cost = math.inf
    return cost, verdict.work_seconds


class _Search:
    """The verdicts so far, by hardware. Each is from a dry run, or is projected from one on another chip."""

    def __init__(self, prices: Mapping[str, Price], trial: Callable[[Hardware], Verdict]) -> None:
        self._prices = prices
        self._trial = trial
        self._verdicts: dict[Hardware, Verdict] = {}
        self._first: Verdict | None = None  # Its work is what the others are compared on.
        self.gaps: list[Remark] = []  # One for each dry run that could not tell.

    def survey(self, chips: list[Chip]) -> None:
        """Run the program once at each count that is worth it, and project that onto all the chips."""
        previous: Verdict | None = None
        for count in _COUNTS:
            existing = [Hardware(chip, count) for chip in chips if Hardware(chip, count).exists]
            if not existing:
                continue
            roomiest = max(existing, key=lambda each: each.chip.memory)
            verdict = self._run(roomiest)
            if verdict.fits is None:
                if previous is None:
                    self._verdicts[roomiest] = verdict
                has_crashed = verdict.process and (verdict.process.failure or verdict.process.status > 0)
                if previous or not has_crashed or count >= _MOST_WHILE_CRASHING:
                    return
                continue
            if previous and max((program.devices for program in verdict.programs), default=1) < count:
                return  # It has no use for more devices.
            self._verdicts |= {each: self._project(verdict, each) for each in existing}
            self._verdicts[roomiest] = verdict
            has_shrunk = previous is None or verdict.peak_bytes < 0.9 * previous.peak_bytes
            if count >= _ALWAYS_TRIED and not (has_shrunk and any(map(self._is_promising, existing))):
                return
            previous = verdict

    def _is_promising(self, hardware: Hardware) -> bool:
        """Return whether more of this chip might fit and be the cheapest. More devices never cost less."""
        verdict = self._verdicts[hardware]
        best = min(map(_cost_then_time, filter(Verdict.may_fit, self._verdicts.values())), default=None)
        if best is None:
            return True
        doubled = Hardware(hardware.chip, 2 * hardware.devices)
        is_slow_to_join = doubled.hosts > hardware.hosts and hardware.chip.link == "PCIe"
        return not verdict.may_fit() and not is_slow_to_join and _cost_then_time(verdict)[0] < best[0]

    def confirm(self, hardware: Hardware) -> bool:
        """Replace a projection with a dry run. Return False if there was none, as after an interruption."""
        verdict = self._run(hardware)
        if verdict.process is None:
            return False
        self._verdicts[hardware] = verdict
        for other, known in self._verdicts.items():
            if not known.projected_from or other.devices != hardware.devices:
                continue
            if verdict.fits is False and known.limit_bytes <= verdict.limit_bytes:
                # It has no more room, so it fails too, however much XLA rematerialises.
                peak = max(known.peak_bytes, math.ceil(REMATERIALISED * known.limit_bytes) + 1)
                self._verdicts[other] = dataclasses.replace(known, peak_bytes=peak)
            elif verdict.fits and known.peak_bytes > max(known.limit_bytes, verdict.peak_bytes):
                self._verdicts[other] = self._project(verdict, other)  # XLA has found a leaner plan.
        return True

    def leaders(self) -> list[Verdict]:
        """Return the cheapest few chips that may fit, and the fastest."""
        feasible = [verdict for verdict in self._verdicts.values() if verdict.may_fit(REMATERIALISED)]
        cheapest = _best_of_each_chip(feasible)
        few = cheapest if len(cheapest) <= _FEW else cheapest[:_CONFIRMED]
        return [*few[:1], *sorted(feasible, key=_SECONDS)[:1], *few[1:]]

    def table(self) -> list[Verdict]:
        """Return each chip's cheapest count and the fastest hardware, and then the chips that do not fit."""
        feasible = list(filter(Verdict.may_fit, self._verdicts.values()))
        rows = _best_of_each_chip(feasible)
        fastest = min(feasible, key=_SECONDS, default=None)
        if fastest and all(row is not fastest for row in rows):
            rows = sorted([*rows, fastest], key=_cost_then_time)
        # A chip that never fits is shown at the count that came nearest.
        others = [v for v in self._verdicts.values() if all(v.hardware.chip != r.hardware.chip for r in rows)]
        others.sort(
            key=lambda v: (bool(v.fits is None and not v.projected_from), v.peak_bytes / v.limit_bytes)
        )
        nearest = {v.hardware.chip: v for v in reversed(others)}  # The last one for a chip stays.
        return [*rows, *reversed(nearest.values())]

    def _run(self, hardware: Hardware) -> Verdict:
        verdict = self._trial(hardware)
        if verdict.fits is None:
            self.gaps.append(
                Remark("", 0, f"The search could not tell for {hardware.name}. {verdict.reason}")
            )
        elif self._first is None:
            self._first = verdict
        return self._for_equal_work(verdict)

    def _project(self, verdict: Verdict, hardware: Hardware) -> Verdict:
        """Return an unconfirmed verdict for `hardware`, from a dry run on as many of another chip."""
        forecast = None
        if verdict.process and verdict.forecast:
            forecast = runs.forecast(verdict.process, hardware, self._prices.get(hardware.chip.name))
            if verdict.forecast.run is None:
                forecast = dataclasses.replace(forecast, steps=None, run=None)
        limit = _limit(hardware, verdict)
        source = verdict.hardware.name
        reason = (
            f"It had no dry run of its own. On {source} the peak was {format_size(verdict.peak_bytes)}, and "
            f"this allows about {format_size(limit)}. To be sure, run fit --as {hardware.name}."
        )
        projected = Verdict(
            hardware=hardware,
            compiler=verdict.compiler,
            fits=None,
            reason=reason,
            peak_bytes=verdict.peak_bytes,
            limit_bytes=limit,
            forecast=forecast,
            projected_from=source,
        )
        return self._for_equal_work(projected)

    def _for_equal_work(self, verdict: Verdict) -> Verdict:
        """Scale the run to as many examples as the first had, if the batch grows with the devices."""
        ours = verdict.forecast
        first = self._first and self._first.forecast
        if not (ours and first and ours.examples and first.examples) or ours.examples == first.examples:
            return verdict
        wanted = first.examples
        done = ours.examples
        if first.steps and ours.steps:
            wanted *= first.steps
            done *= ours.steps
        message = (
            f"The batch grows with the devices, so times and costs are for equal work: {wanted:,} examples."
        )
        forecast = dataclasses.replace(ours, scale=wanted / done, run=ours.run and ours.run * wanted / done)
        return dataclasses.replace(
            verdict, forecast=forecast, assumptions=[Remark("", 0, message), *verdict.assumptions]
        )


def _limit(hardware: Hardware, other: Verdict) -> int:
    """Return the limit that a dry run on `hardware` would have, from one on another chip."""
    outside = allocator.pool(other.hardware.chip, os.environ).limit() - other.limit_bytes
    if 0 <= outside <= _MOST_OUTSIDE_POOL:
        return max(allocator.pool(hardware.chip, os.environ).limit() - outside, 1)
    return other.limit_bytes * hardware.chip.memory // other.hardware.chip.memory


def _best_of_each_chip(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Return each chip's cheapest, cheapest first. Without a price, that is the fewest device-hours."""
    best: dict[Chip, Verdict] = {}
    for verdict in sorted(verdicts, key=lambda each: each.work_seconds * each.hardware.devices):
        best.setdefault(verdict.hardware.chip, verdict)
    return sorted(best.values(), key=_cost_then_time)


def status(verdicts: Sequence[Verdict]) -> int:
    """Return 0 if a dry run showed that some hardware fits, 1 if none does, and 2 if that is not known."""
    if any(verdict.fits for verdict in verdicts):
        return 0
    for verdict in verdicts:
        is_undecided = verdict.may_fit() if verdict.projected_from else verdict.fits is None
        if is_undecided:
            return 2
    return 1
