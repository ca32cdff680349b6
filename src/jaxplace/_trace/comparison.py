"""What changed between two runs, and whether that is a regression."""

import collections
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxplace._model.sites import tokens_of
from jaxplace._trace.summary import PEAK, RATES, STEP_SECONDS, Entry, Summary
from jaxplace._trace.windows import WARM_UP

TOLERANCE = 5.0  # Percent.
PEAK_WITHOUT_LEAKS = "peak_without_leaks_bytes"
_FLOORS = {PEAK: 2**20, "syncs": 0.01, "compiles": 0.01, STEP_SECONDS: 5e-6}  # A smaller change is none.
_FLOOR_OF_BYTES = 1024
_BURSTS = 3  # By which two runs may differ. A loader's queue is that far ahead when a run ends.
_MOST_LINES = 3
_PLANNED = (
    PEAK,
    PEAK_WITHOUT_LEAKS,
    "collective_bytes",
    STEP_SECONDS,
)  # The figures that a compiler decides.

Pair = tuple[Entry | None, Entry | None]  # A line in the old run and in the new.


def _file(entry: Entry) -> str:
    return entry.path.rpartition("/")[2]


def _code(entry: Entry) -> Hashable:
    return tokens_of(entry.code) if entry.code else id(entry)  # Lines with no source are not all alike.


# Ways to tell that two entries are one line, from the surest to the loosest.
_MATCHING_KEYS: list[Callable[[Entry], Hashable]] = [
    lambda e: (e.path, e.function, tokens_of(e.code), e.occurrence),
    lambda e: (_file(e), e.function, tokens_of(e.code)),  # A version 1 trace has only a file's name.
    lambda e: (_file(e), _code(e)),  # The function was renamed.
    lambda e: (e.function, _code(e)),  # The file was.
    _code,  # Both were.
    lambda e: (_file(e), e.function, re.sub(r"\w+|\s", "", e.code) or id(e)),  # A name in the line was.
    lambda e: (_file(e), e.function),  # The line was edited.
]


class Share(NamedTuple):
    """One line's part in the change of a figure."""

    entry: Entry
    change: float


class Figure(NamedTuple):
    """One figure in both runs, with the lines that explain its change."""

    name: str
    old: float
    new: float
    per: str  # "step" or "run".
    verdict: str  # "worse", "better", "same", or "unjudged".
    lines: list[Share]


@dataclass(frozen=True)
class Comparison:
    """The findings that appeared, went and stayed, and each figure's change."""

    hardware: str
    new: list[Entry]
    gone: list[Entry]
    kept: list[Entry]
    figures: list[Figure]
    warnings: list[str]
    doubts: list[str]

    @property
    def status(self) -> int:
        """The exit status: 1 for a regression, or else 2 if a run was not whole, or else 0."""
        if self.new or any(figure.verdict == "worse" for figure in self.figures):
            return 1
        return 2 if self.doubts else 0


def compare(old: Summary, new: Summary, tolerance: float = TOLERANCE) -> Comparison:
    """Compare two runs. A figure may rise by `tolerance` percent."""
    pairs = list(_match(old.findings, new.findings))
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
    lines = list(_match(old.lines, new.lines))
    warnings += [
        f"`{entry.code}` in {entry.path} does not count: the old run ended before the step that runs it."
        for entry in _unreached_lines(old, lines)
        if entry.figures.keys() - {PEAK}
    ]
    figures = _peaks(old, new, lines, [pair for pair in pairs if all(pair)], tolerance)
    if bool(old.steps) == bool(new.steps):
        for name in RATES:
            rate = _rate(name, old, new, lines, tolerance)
            figures.append(rate if old.steps else _unjudged(rate))
    if STEP_SECONDS in old.figures and STEP_SECONDS in new.figures:
        time = _rate(STEP_SECONDS, old, new, lines, tolerance)
        is_comparable = old.hardware == new.hardware and old.time_model == new.time_model
        figures.append(time if is_comparable else _unjudged(time))
        if old.time_model != new.time_model:
            warnings.append(
                f"The predicted step time does not count: it was from time model {old.time_model}, and is "
                f"now from {new.time_model}. Record the old run again."
            )
    elif STEP_SECONDS in new.figures:
        warnings.append("The predicted step time does not count: the old run has none.")
    if change := _change_of_compiler(old, new):
        figures = [_unjudged(figure) if figure.name in _PLANNED else figure for figure in figures]
        warnings.append(
            f"The peak, the collectives and the time do not count: {change}. Record the old run again."
        )
    return Comparison(
        hardware=new.hardware,
        new=[entry for entry in appeared if entry.rule in old.checked],
        gone=[before for before, after in pairs if before and not after and before.rule in new.checked],
        kept=kept,
        figures=figures,
        warnings=warnings,
        doubts=[f"{which} run: {doubt}" for which, s in (("Old", old), ("New", new)) for doubt in s.doubts],
    )


def _change_of_compiler(old: Summary, new: Summary) -> str:
    """Return how the two runs' programs were planned differently, as a clause, or nothing."""
    before, after = (each.hardware.partition("sized by the ")[2] for each in (old, new))
    if before and after and before != after:
        return f"they were the {before}'s, and are now the {after}'s"
    if old.compiler and new.compiler and old.compiler != new.compiler:
        return f"their compiler was {old.compiler}, and is now {new.compiler}"
    if after.startswith("cuda") and before and old.time_model == 1 < new.time_model:
        return "jaxplace 0.3 and earlier planned no products for cuBLAS"
    return ""


def _match(old: Sequence[Entry], new: Sequence[Entry]) -> Iterator[Pair]:
    """Pair each old entry with the new one that is the same line. An entry with no match gets None."""
    for key in _MATCHING_KEYS:
        groups = collections.defaultdict[Hashable, tuple[list[Entry], list[Entry]]](lambda: ([], []))
        for side, entries in enumerate((old, new)):
            for entry in entries:
                groups[entry.rule, key(entry)][side].append(entry)
        old = []
        new = []
        for before, after in groups.values():
            common = min(len(before), len(after))
            if key is _MATCHING_KEYS[-1] and max(len(before), len(after)) > 1:
                common = 0  # The loosest key is trusted only where it leaves no choice.
            yield from zip(before[:common], after[:common], strict=True)
            old += before[common:]
            new += after[common:]
    yield from ((entry, None) for entry in old)
    yield from ((None, entry) for entry in new)


def _amount(entry: Entry | None, name: str) -> float:
    return entry.figures.get(name, 0) if entry else 0


def _margin(name: str, before: float, tolerance: float) -> float:
    """Return the largest change of a figure that counts as none."""
    return max(before * tolerance / 100, _FLOORS.get(name, _FLOOR_OF_BYTES))


def _verdict(change: float, margin: float) -> str:
    if abs(change) <= margin:
        return "same"
    return "worse" if change > 0 else "better"


def _unjudged(figure: Figure) -> Figure:
    """Return `figure` so that it is shown, but cannot be a regression."""
    return figure if figure.verdict == "same" else figure._replace(verdict="unjudged")


def _explaining_lines(name: str, lines: Sequence[Pair], verdict: str, change: float) -> list[Share]:
    """Return the lines that do most to explain a figure's change."""
    if verdict == "same":
        return []
    shares = [Share(entry, _amount(b, name) - _amount(a, name)) for a, b in lines if (entry := b or a)]
    behind = [share for share in shares if share.change / change >= 0.05]
    return sorted(behind, key=lambda share: -abs(share.change))[:_MOST_LINES]


def _peaks(
    old: Summary, new: Summary, lines: Sequence[Pair], known: Sequence[Pair], tolerance: float
) -> list[Figure]:
    """Return the peak and, if both runs have a leak, what the other lines hold of it."""

    def peak(name: str, before: float, after: float, lines: Sequence[Pair]) -> Figure:
        verdict = _verdict(after - before, _margin(PEAK, before, tolerance))
        return Figure(
            name, before, after, "run", verdict, _explaining_lines(PEAK, lines, verdict, after - before)
        )

    def place(entry: Entry | None) -> Hashable:
        return entry and (entry.path, entry.function, entry.code, entry.occurrence)

    whole = peak(PEAK, old.figures[PEAK], new.figures[PEAK], lines)
    leaks = [(place(a), place(b)) for a, b in known if b and b.rule == "growing-memory"]
    if not leaks:
        return [whole]
    old_leaks, new_leaks = zip(*leaks, strict=True)
    before = whole.old - sum(_amount(a, PEAK) for a, _ in lines if place(a) in old_leaks)
    after = whole.new - sum(_amount(b, PEAK) for _, b in lines if place(b) in new_leaks)
    others = [(a, b) for a, b in lines if place(a) not in old_leaks and place(b) not in new_leaks]
    # A leak raises the peak of a longer run, and that is no regression.
    is_judged = old.steps == new.steps or (new.steps < old.steps and whole.verdict == "worse")
    if not is_judged:
        whole = _unjudged(whole)
    return [whole, peak(PEAK_WITHOUT_LEAKS, before, after, others)]


def _unreached_lines(old: Summary, lines: Sequence[Pair]) -> list[Entry]:
    """Return the new run's lines that the old one was too short to reach."""
    return [b for a, b in lines if b and not a and b.first_step > old.steps + WARM_UP]


def _rate(name: str, old: Summary, new: Summary, lines: Sequence[Pair], tolerance: float) -> Figure:
    """Compare a figure that is counted for each step, such as the syncs."""
    before = old.figures[name]
    after = new.figures[name]
    unreached = sum(_amount(entry, name) for entry in _unreached_lines(old, lines))
    change = after - unreached - before
    if name == "compiles":  # An occasional line compiles when it first runs. `recompile` judges any more.
        change -= sum(_amount(b, name) - _amount(a, name) for a, b in lines if a and b and a.first_step)
    margin = _margin(name, before, tolerance)
    # Only the old run's occasional lines earn an allowance, and it does not cover lines that are new.
    added = sum(_amount(b, name) - _amount(a, name) for a, b in lines if not (a and b)) - unreached
    if added <= margin:
        margin += _BURSTS * old.bursts.get(name, 0) / max(1, min(old.steps, new.steps))
    verdict = _verdict(change, margin)
    per = "step" if new.steps else "run"
    return Figure(name, before, after, per, verdict, _explaining_lines(name, lines, verdict, change))
