"""Finds the largest number that fits, in few trials: memory is nearly a straight line in a batch size."""

import bisect
import dataclasses
from collections.abc import Callable

from jaxplace._model.verdict import Search, Verdict


def search(numbers: range, trial: Callable[[int], Verdict]) -> Verdict:
    """The verdict at the largest number that fits, at the first if none does, or where one is unclear."""
    verdicts: dict[int, Verdict] = {}
    low = -1  # The last position that is known to fit.
    high = len(numbers)  # The first that is known not to.
    while high - low > 1:
        position = min(max(_guess(numbers, verdicts, low, high), low + 1), high - 1)
        verdict = verdicts[numbers[position]] = trial(numbers[position])
        if verdict.fits is None:
            return _concluded(numbers, verdicts, None, numbers[position])
        low, high = (position, high) if verdict.fits else (low, position)
    return _concluded(numbers, verdicts, numbers[low] if low >= 0 else None, numbers[max(low, 0)])


def _guess(numbers: range, verdicts: dict[int, Verdict], low: int, high: int) -> int:
    if len(verdicts) < 2:
        # Start low, where a trial is quick and XLA does not yet rematerialise, which bends the line.
        if not verdicts or low < 0:
            return 0 if verdicts else len(numbers) // 8
        ((number, verdict),) = verdicts.items()
        return bisect.bisect_right(numbers, number * verdict.limit_bytes / max(verdict.peak_bytes, 1))
    fixed, item = _line(verdicts)
    if item <= 0 or (len(verdicts) > 5 and len(verdicts) % 2 == 0):  # The line is no guide.
        return high - 1 if item <= 0 and high == len(numbers) else (low + high) // 2
    limit = min(verdict.limit_bytes for verdict in verdicts.values())
    return bisect.bisect_right(numbers, (limit - fixed) / item) - 1


def _line(verdicts: dict[int, Verdict]) -> tuple[float, float]:
    """Through the two trials that came nearest to the limit."""
    nearest = sorted(verdicts.items(), key=lambda pair: abs(pair[1].peak_bytes - pair[1].limit_bytes))
    (a, first), (b, second) = nearest[:2]
    item = (first.peak_bytes - second.peak_bytes) / (a - b)
    return first.peak_bytes - a * item, item


def _safe(numbers: range, verdicts: dict[int, Verdict], largest: int) -> int | None:
    """Return the largest number whose whole range is within the limit, by a line between the trials."""
    spare = {n: verdict.limit_bytes - verdict.most_bytes for n, verdict in sorted(verdicts.items())}
    above = next((number for number in spare if spare[number] < 0), None)
    if above is None or above > largest:
        return largest
    below = max((number for number in spare if number < above), default=None)
    if below is None:  # No trial was safe, so go down from the first by the slope that the others show.
        last = max(spare)
        if spare[last] >= spare[above]:
            return None
        below = last
    crossing = above + (below - above) * spare[above] / (spare[above] - spare[below])
    position = bisect.bisect_right(numbers, crossing) - 1
    return numbers[position] if position >= 0 else None


def _concluded(numbers: range, verdicts: dict[int, Verdict], found: int | None, shown: int) -> Verdict:
    clear = {number: verdict for number, verdict in verdicts.items() if verdict.fits is not None}
    fitting = sorted(number for number, verdict in clear.items() if verdict.fits)
    # The widest span that is not bent gives the steadiest line.
    ends = {number: clear[number] for number in (fitting[0], fitting[-1])} if len(fitting) > 1 else clear
    fixed, item = map(round, _line(ends)) if len(ends) > 1 else (None, None)
    peaks = {number: verdict.peak_bytes for number, verdict in clear.items()}
    safe = None if found is None else _safe(numbers, clear, found)
    return dataclasses.replace(verdicts[shown], search=Search(found, shown, peaks, fixed, item, safe))
