"""Finds the cheapest hardware that a program fits, in few dry runs.

A program's memory and schedule depend far more on the number of devices than on the chip. So each count gets
one dry run, on the roomiest chip, which is then costed for every other chip. Only the rows that someone would
act on get dry runs of their own, and only those are said to fit.
"""

import dataclasses
from collections.abc import Sequence

from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._model.verdict import Remark, Verdict
from jaxplace._search import ranking
from jaxplace._search.dry_runs import Candidate, DryRuns, Outcome

_COUNTS = tuple(2**power for power in range(11))
_ALWAYS_TRIED = 8  # Devices. More are tried only while they might be cheaper.
_MOST_WHILE_CRASHING = 64  # Devices. A script may need a mesh of just so many.
_SHRUNK = 0.9  # Twice the devices must leave at most this share of the peak, for still more to be tried.
_CONFIRMED = 2  # How many of the cheapest rows get a dry run of their own, besides the fastest.
_FEW = 4  # If no more chips than this may fit, each of them gets a dry run.
_MOST_CONFIRMATIONS = 8


def search(runs: DryRuns, program: Candidate, chips: Sequence[Chip]) -> list[Outcome]:
    """Return each chip at its cheapest count, the fastest hardware, and the chips that do not fit."""
    found = _Survey(runs, program)
    for platform in dict.fromkeys(chip.platform for chip in chips):
        found.count_up([chip for chip in chips if chip.platform == platform])
    found.confirm(_CONFIRMED, with_fastest=True)
    return found.table()


def cheaper(
    runs: DryRuns, outcome: Outcome, chips: Sequence[Chip], at_any_count: bool
) -> tuple[str, float | None]:
    """Return the name of the cheapest other hardware that fits, and its cost over the present one, or None.

    The name is empty if the present hardware could be as cheap.
    Unless `at_any_count`, only as many of another chip are tried, which takes a dry run or two.
    """
    own = outcome.verdict.hardware
    found = _Survey(runs, outcome.candidate)
    alike = [chip for chip in chips if chip.platform == own.chip.platform]
    found.add(outcome, alike)
    if at_any_count:
        found.count_up(alike)
    found.confirm(1)
    present, *others = found.rows()
    best = min((row for row in others if row.fits), key=ranking.cost, default=None)
    if best is None or not present.fits:
        return best.hardware.name if best else "", None
    if not (best.forecast and best.work and best.work.cost and present.work and present.work.cost):
        return "", None
    share = best.work.cost / present.work.cost
    return (best.hardware.name, share) if share * max(best.forecast.spread) < 1 else ("", None)


class _Survey:
    """An outcome for each hardware so far. It is from a dry run, or is projected from one on another chip."""

    def __init__(self, runs: DryRuns, program: Candidate) -> None:
        self._runs = runs
        self._program = program
        self._outcomes: dict[Hardware, Outcome] = {}
        self._gaps: list[Remark] = []  # One for each count that could not be sized.

    def count_up(self, chips: list[Chip]) -> None:
        """Run the program once at each count that is worth it."""
        by_count = [[Hardware(chip, n) for chip in chips if Hardware(chip, n).exists] for n in _COUNTS]
        roomiest = [self._on(max(each, key=lambda h: h.chip.memory)) for each in by_count if each]
        previous: Verdict | None = None
        for index, candidate in enumerate(roomiest):
            count = candidate.hardware.devices
            ahead = [each for each in roomiest[index:] if each.hardware.devices <= _ALWAYS_TRIED]
            outcome = self._runs.brief(candidate, ahead)
            verdict = outcome.verdict
            if verdict.fits is None:
                message = f"The search could not tell for {verdict.hardware.name}. {verdict.reason}"
                self._gaps.append(Remark("", 0, message))
                if previous is None:
                    self._outcomes[verdict.hardware] = outcome
                if previous or not verdict.has_crashed or count >= _MOST_WHILE_CRASHING:
                    return
                continue
            if previous and max((program.devices for program in verdict.programs), default=1) < count:
                return  # It has no use for more devices.
            self.add(outcome, chips)
            has_shrunk = previous is None or verdict.peak_bytes < _SHRUNK * previous.peak_bytes
            if count >= _ALWAYS_TRIED and not (has_shrunk and self._is_worth_doubling(count)):
                return
            previous = verdict

    def add(self, outcome: Outcome, chips: Sequence[Chip]) -> None:
        """Take a dry run for its own hardware, and for as many of each of these chips."""
        self._outcomes[outcome.verdict.hardware] = outcome
        for other in (Hardware(chip, outcome.verdict.hardware.devices) for chip in chips):
            if other.exists and (other not in self._outcomes or self._outcomes[other].verdict.projected_from):
                self._outcomes[other] = self._runs.projected(outcome, other)

    def confirm(self, cheapest: int, with_fastest: bool = False) -> None:
        """Give the best rows whole dry runs, ranking again after each, until all the best have had one."""
        confirmed: set[Hardware] = set()
        while len(confirmed) < _MOST_CONFIRMATIONS and not self._runs.interruption:
            hopeful = [
                row for row in self.rows() if row.fits or (row.projected_from and not row.is_ruled_out)
            ]
            leaders = _best_of_each_chip(hopeful)
            if not with_fastest or len(leaders) > _FEW:
                leaders = leaders[:cheapest]
            leaders += sorted(hopeful, key=ranking.seconds)[:with_fastest]
            waiting = [self._on(row.hardware) for row in leaders if row.hardware not in confirmed]
            if not waiting:
                return
            outcome = self._runs.whole(waiting[0], waiting[1:])
            chip = outcome.verdict.hardware.chip
            confirmed.add(outcome.verdict.hardware)
            if not outcome.trial.interruption:
                # XLA has now planned for less memory, so this run is the better guide to smaller chips.
                smaller = [each.chip for each in self._outcomes if each.chip.memory <= chip.memory]
                alike = [each for each in dict.fromkeys(smaller) if each.platform == chip.platform]
                self.add(outcome, [] if outcome.verdict.fits is None else alike)

    def rows(self) -> list[Verdict]:
        return ranking.compared(outcome.verdict for outcome in self._outcomes.values())

    def table(self) -> list[Outcome]:
        for hardware, outcome in self._outcomes.items():
            if outcome.verdict.fits and self._runs.is_cut_short(outcome):  # Its peak may come later.
                self._outcomes[hardware] = self._runs.projected(outcome, hardware)
        rows = self.rows()
        shown = _best_of_each_chip([row for row in rows if row.may_fit])
        shown += [row for row in rows if row.is_fastest and row not in shown]
        shown.sort(key=ranking.cost)
        # A chip that never fits is shown at the count that came nearest.
        rows.sort(key=lambda v: (v.fits is None and not v.projected_from, v.fullness))
        for row in rows:
            if all(row.hardware.chip != other.hardware.chip for other in shown):
                shown.append(row)
        return [self._outcomes[row.hardware]._replace(verdict=self._for_table(row)) for row in shown]

    def _for_table(self, row: Verdict) -> Verdict:
        return dataclasses.replace(row, assumptions=[*self._gaps, *row.assumptions]) if row.fits else row

    def _on(self, hardware: Hardware) -> Candidate:
        return self._program._replace(hardware=hardware)

    def _is_worth_doubling(self, count: int) -> bool:
        """Return whether more of some chip might fit and be the cheapest. More devices never cost less."""
        rows = self.rows()
        best = min((ranking.cost(row) for row in rows if row.may_fit), default=None)
        for row in rows:
            doubled = Hardware(row.hardware.chip, 2 * count)
            is_slow_to_join = doubled.hosts > row.hardware.hosts and doubled.chip.link == "PCIe"
            is_too_small = row.hardware.devices == count and not row.may_fit
            if best is None or (is_too_small and not is_slow_to_join and ranking.cost(row) < best):
                return True
        return False


def _best_of_each_chip(rows: Sequence[Verdict]) -> list[Verdict]:
    """Return each chip's cheapest, cheapest first."""
    best: dict[Chip, Verdict] = {}
    for row in sorted(rows, key=ranking.cost):
        best.setdefault(row.hardware.chip, row)
    return list(best.values())
