"""Finds the largest number that fits, in few trials: memory is nearly a straight line in a batch size."""

import bisect
import dataclasses

from jaxplace._model.verdict import Search, Verdict
from jaxplace._search import ranking
from jaxplace._search.dry_runs import Candidate, DryRuns, Outcome


def search(runs: DryRuns, program: Candidate, numbers: range, is_brief: bool = True) -> Outcome:
    """Return the outcome at the largest number that fits, the first if none does, or one that is unclear."""
    evaluate = runs.brief if is_brief else runs.whole
    verdicts: dict[int, Verdict] = {}
    low = -1  # The last position that is known to fit.
    high = len(numbers)  # The first that is known not to.
    unclear = None
    while high - low > 1 and unclear is None:
        position = min(max(_guess(numbers, verdicts, low, high), low + 1), high - 1)
        # Once a line is drawn the guess is good, and the number after it settles the question.
        ahead = numbers[position + 1 : high][:1] if len(verdicts) > 1 else ()
        verdict = evaluate(program.at(numbers[position]), map(program.at, ahead)).verdict
        verdicts[numbers[position]] = verdict
        if verdict.fits is None:
            unclear = numbers[position]
        low, high = (position, high) if verdict.fits else (low, position)
    shown = numbers[max(low, 0)] if unclear is None else unclear
    outcome = runs.whole(program.at(shown))
    if is_brief and outcome.verdict.fits != verdicts[shown].fits:
        return search(runs, program, numbers, is_brief=False)
    verdicts[shown] = outcome.verdict
    found = _concluded(numbers, verdicts, shown)
    return outcome._replace(verdict=dataclasses.replace(outcome.verdict, search=found))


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
    """Return the fixed bytes and the bytes for each item, from the two trials nearest to the limit."""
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


def _concluded(numbers: range, verdicts: dict[int, Verdict], shown: int) -> Search:
    clear = {number: verdict for number, verdict in verdicts.items() if verdict.fits is not None}
    fitting = sorted(number for number, verdict in clear.items() if verdict.fits)
    # Past the limit XLA rematerialises, which bends the line. So draw it through the trials that fit.
    ends = {number: clear[number] for number in (fitting[0], fitting[-1])} if len(fitting) > 1 else clear
    fixed, item = map(round, _line(ends)) if len(ends) > 1 else (None, None)
    largest = shown if verdicts[shown].fits else None
    safe = None if largest is None else _safe(numbers, clear, largest)
    trials = dict(zip(clear, ranking.compared(clear.values()), strict=True))
    return Search(largest, shown, trials, fixed, item, safe)
