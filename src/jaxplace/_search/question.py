"""What `fit` was asked, and the goals that answer it, one after another."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._model.verdict import Remark
from jaxplace._search import cheapest, fixing, largest, offers, ranking
from jaxplace._search.dry_runs import Candidate, DryRuns, Outcome
from jaxplace._source.project import Edited, Project


class Question(NamedTuple):
    command: tuple[str, ...]
    hardware: Sequence[Hardware]
    varied: Mapping[str, Sequence[str]] = {}  # The values of each name of `--vary`.
    numbers: range | None = None  # Of `--largest`.
    is_cheapest: bool = False  # The chips of `hardware` are then searched, at any count.

    @property
    def is_choice(self) -> bool:
        """Whether it asks for one row that fits. Otherwise every row has to."""
        return self.is_cheapest or bool(self.varied)

    @property
    def chips(self) -> list[Chip]:
        return list(dict.fromkeys(hardware.chip for hardware in self.hardware))


def answer(runs: DryRuns, question: Question, sources: tuple[tuple[str, bytes], ...] = ()) -> list[Outcome]:
    """Return a row for each variant on each hardware."""
    variants = [
        tuple(zip(question.varied, v, strict=True)) for v in itertools.product(*question.varied.values())
    ]
    targets = question.hardware[:1] if question.is_cheapest else question.hardware
    starts = [
        Candidate(hardware, question.command, values, sources) for values in variants for hardware in targets
    ]
    numbers = question.numbers
    if question.is_cheapest:
        starts = [start.at(numbers[0]) for start in starts] if numbers else starts
        rows = [row for start in starts for row in cheapest.search(runs, start, question.chips)]
        if numbers:  # A projection is for the smallest number, so it could not be compared with the others.
            rows = [row for row in rows if row.verdict.is_ruled_out or not row.verdict.projected_from]
            rows = [largest.search(runs, row.candidate, numbers) if row.verdict.fits else row for row in rows]
    elif numbers:
        rows = [largest.search(runs, start, numbers) for start in starts]
    else:
        rows = [runs.whole(start, starts) for start in starts]
    verdicts = [dataclasses.replace(row.verdict, variant=row.candidate.variant) for row in rows]
    if numbers or len(starts) > 1 or not question.is_cheapest:  # One search has compared its own rows.
        verdicts = ranking.compared(verdicts)
    rows = [row._replace(verdict=verdict) for row, verdict in zip(rows, verdicts, strict=True)]
    if question.is_cheapest:
        rows = [row._replace(verdict=ranking.for_equal_work(row.verdict)) for row in rows]
        rows.sort(key=lambda row: (0, ranking.cost(row.verdict)) if row.verdict.may_fit else (1,))
    return rows


def status(question: Question, rows: Sequence[Outcome]) -> int:
    """Return 0 if the answer is that it fits, 1 if it is that it does not, and 2 if that is not known."""
    # A projection that is past the limit counts as not fitting, but none counts as fitting.
    fits = {v.fits if v.may_fit or not v.projected_from else False for v in (row.verdict for row in rows)}
    if question.is_choice and True in fits:
        return 0
    if not question.is_choice and False in fits:
        return 1
    return 2 if None in fits else int(False in fits)


def patch(
    runs: DryRuns,
    question: Question,
    rows: list[Outcome],
    project: Project,
    chips: Sequence[Chip],
    allow_unsafe: bool,
    applies: bool,
) -> tuple[list[Outcome], dict[str, Edited]]:
    """Search for a patch for the row that matters most, and return the rows with it, and the edited files.

    If it `applies`, the rows are the patched program's. `chips` are searched for cheaper hardware.
    """
    sized = [row for row in rows if row.verdict.fits is not None]
    if not sized:
        runs.tell("no fix was tried, as the program could not be sized.")
        return rows, {}
    sized.sort(key=lambda row: row.verdict.fullness)
    target = (
        next((row for row in sized if row.verdict.is_best), sized[0]) if question.is_choice else sized[-1]
    )
    search = fixing.search(runs, runs.whole(target.candidate), project, allow_unsafe)
    best = search.best
    # After Ctrl-C nobody expects their files to change.
    applies = applies and bool(best.files) and runs.interruption in ("", "--timeout")
    fixes, found = offers.tried(search, project, applies)
    found = found._replace(unsafe_allowed=allow_unsafe, stopped_by=runs.interruption or None)
    remarks = []
    if runs.interruption:
        remarks = [Remark("", 0, f"The search for fixes was stopped by {runs.interruption}.")]
    elif best.choices or best.verdict.fits is False:
        goes_far = bool(best.choices) and (question.is_cheapest or not best.verdict.fits)
        chips = question.chips if question.is_cheapest else chips
        name, share = cheapest.cheaper(runs, best.outcome, chips, at_any_count=goes_far)
        found = found._replace(cheaper=name, cheaper_share=share) if share else found._replace(cheapest=name)
    if applies:
        rows = answer(runs, question, best.outcome.candidate.sources)
        alike = (row for row in rows if _is_same_row(row, target) and not row.verdict.projected_from)
        target = next(alike, min(rows, key=lambda row: bool(row.verdict.projected_from)))
    assumptions = [*remarks, *target.verdict.assumptions]
    verdict = dataclasses.replace(target.verdict, fixes=fixes, patch=found, assumptions=assumptions)
    return [row._replace(verdict=verdict) if row is target else row for row in rows], best.files


def _is_same_row(row: Outcome, other: Outcome) -> bool:
    return (row.verdict.hardware, row.verdict.variant) == (other.verdict.hardware, other.verdict.variant)
