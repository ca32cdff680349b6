"""What changed between two runs, and whether that is a regression."""

import collections
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxplace._model.sites import tokens_of
from jaxplace._trace.summary import PEAK, RATES, Entry, Summary

TOLERANCE = 5.0  # Percent.
_FLOORS = {PEAK: 2**20, "syncs": 0.01, "compiles": 0.01}  # A smaller change is none.
_FLOOR_OF_BYTES = 1024
_BURSTS = 3  # By which two runs may differ. A loader's queue is that far ahead when a run ends.
_MOST_LINES = 3
# From the surest to the loosest. A version 1 trace has only a file's name, and a line may have been edited.
_KEYS: list[Callable[[Entry], Hashable]] = [
    lambda e: (e.path, e.function, tokens_of(e.code), e.occurrence),
    lambda e: (e.path.rpartition("/")[2], e.function, tokens_of(e.code)),
    lambda e: (e.path.rpartition("/")[2], e.function),
]


class Share(NamedTuple):
    entry: Entry
    change: float


class Figure(NamedTuple):
    name: str
    old: float
    new: float
    per: str  # "step" or "run".
    verdict: str  # "worse", "better", "same", or "unjudged".
    lines: list[Share]


@dataclass(frozen=True)
class Comparison:
    hardware: str
    new: list[Entry]
    gone: list[Entry]
    kept: list[Entry]
    figures: list[Figure]
    warnings: list[str]
    doubts: list[str]

    @property
    def status(self) -> int:
        """1 for a regression, or else 2 if a run was not whole."""
        if self.new or any(figure.verdict == "worse" for figure in self.figures):
            return 1
        return 2 if self.doubts else 0


def compare(old: Summary, new: Summary, tolerance: float = TOLERANCE) -> Comparison:
    pairs = list(_pair(old.findings, new.findings))
    appeared = [after for before, after in pairs if after and not before]
    kept = [after for before, after in pairs if after and before]
    warnings = [
        f"{entry.rule} at {entry.path} does not count: the old run was never checked for that."
        for entry in appeared
        if entry.rule not in old.checked
    ]
    if old.hardware != new.hardware:
        warnings.append(f"The hardware differs: {old.hardware}, and now {new.hardware}.")
    if not (old.steps and new.steps):
        warnings.append("Only findings and the peak count, as a run has no steps to take figures from.")
    # A leak's peak says only how long the run was.
    names = [PEAK, *(RATES if bool(old.steps) == bool(new.steps) else ())]
    unjudged = {*([] if old.steps else RATES), *[PEAK] * any(e.rule == "growing-memory" for e in kept)}
    lines = list(_pair(old.lines, new.lines))
    return Comparison(
        hardware=new.hardware,
        new=[entry for entry in appeared if entry.rule in old.checked],
        gone=[before for before, after in pairs if before and not after and before.rule in new.checked],
        kept=kept,
        figures=[_figure(name, old, new, lines, None if name in unjudged else tolerance) for name in names],
        warnings=warnings,
        doubts=[f"{which} run: {doubt}" for which, s in (("Old", old), ("New", new)) for doubt in s.doubts],
    )


def _pair(old: Sequence[Entry], new: Sequence[Entry]) -> Iterator[tuple[Entry | None, Entry | None]]:
    for key in _KEYS:
        groups = collections.defaultdict[Hashable, tuple[list[Entry], list[Entry]]](lambda: ([], []))
        for side, entries in enumerate((old, new)):
            for entry in entries:
                groups[entry.rule, key(entry)][side].append(entry)
        old, new = [], []
        for before, after in groups.values():
            common = min(len(before), len(after))
            common *= key is not _KEYS[-1] or len(before) == len(after) == 1
            yield from zip(before[:common], after[:common], strict=True)
            old += before[common:]
            new += after[common:]
    yield from ((entry, None) for entry in old)
    yield from ((None, entry) for entry in new)


def _figure(
    name: str,
    old: Summary,
    new: Summary,
    lines: Sequence[tuple[Entry | None, Entry | None]],
    tolerance: float | None,
) -> Figure:
    before, after = old.figures[name], new.figures[name]
    chance = _BURSTS * max(s.bursts.get(name, 0) for s in (old, new)) / max(1, min(old.steps, new.steps))
    margin = max(before * (tolerance or 0) / 100, _FLOORS.get(name, _FLOOR_OF_BYTES)) + chance
    verdict = "same" if abs(after - before) <= margin else "worse" if after > before else "better"
    shares = [
        Share(entry, (b.figures.get(name, 0) if b else 0) - (a.figures.get(name, 0) if a else 0))
        for a, b in (lines if verdict != "same" else ())
        if (entry := b or a)
    ]
    behind = [share for share in shares if share.change / (after - before) >= 0.05]
    behind.sort(key=lambda share: -abs(share.change))
    per = "step" if new.steps and name != PEAK else "run"
    verdict = "unjudged" if tolerance is None and verdict != "same" else verdict
    return Figure(name, before, after, per, verdict, behind[:_MOST_LINES])
