"""Turns proposals, and what the search found of them, into the fixes that a verdict shows."""

import bisect
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from jaxplace import _fixes
from jaxplace._fixes import smaller_batch
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal
from jaxplace._model.fixes import Fix, Patch
from jaxplace._model.verdict import Verdict
from jaxplace._search.fixing import Choice, FixSearch, Outcome
from jaxplace._source.project import Edited, Project
from jaxplace._source.source import SourceError

_MOST_ADVICE = 4


def untried(verdict: Verdict, command: Sequence[str]) -> Verdict:
    """Return the verdict with the fixes that apply to it, none of them tried."""
    if verdict.projected_from or verdict.fits is None:
        return verdict
    project = Project(command[1])
    proposals = _fixes.propose(Case(verdict, project, command, {}))
    needs_room = verdict.fits is False or verdict.near
    fixes = _listed([p for p in proposals if needs_room or p.costs_no_time], project)
    return dataclasses.replace(verdict, fixes=[_in_cell(fix, project, {}) for fix in fixes])


def tried(search: FixSearch, project: Project, applied: bool) -> tuple[list[Fix], Patch]:
    """Return the chosen fixes in their order, then what else would help, and the patch of the chosen."""
    best = search.best
    fixes = [
        _measured(choice, search.adopted[choice][1], project)._replace(chosen=True, applied=applied)
        for choice in best.choices
    ]
    fixes += [_measured(outcome.choices[-1], outcome, project) for outcome in search.not_chosen]
    shown = {outcome.choices[-1].proposal.place for outcome in search.not_chosen}
    fixes += _listed([proposal for proposal in search.proposals() if proposal.place not in shown], project)
    for proposal in search.crashed if not best.has_room else ():
        if proposal.if_dropped and not any(fix.fix == proposal.fix and fix.tried for fix in fixes):
            fixes = [fix for fix in fixes if fix.fix != proposal.fix]
            fixes.append(Fix(*proposal.place, proposal.if_dropped, code=proposal.code))
    if applied:
        fixes = [fix._replace(line=_moved(fix, best)) for fix in fixes]
    fixes = [_in_cell(fix, project, best.files if applied else {}) for fix in fixes]
    forecast = best.verdict.forecast
    run_seconds = forecast.known_run if forecast else None
    patch = Patch(
        diff=_text(project.diff(best.files)),
        fits=best.verdict.fits,
        peak_bytes=best.verdict.peak_bytes,
        step_seconds=_step_seconds(best.verdict),
        run_seconds=run_seconds,
        run_cost=forecast.cost(run_seconds) if forecast else None,
        trials=search.trials,
        near=best.verdict.near,
        limit_bytes=best.verdict.limit_bytes,
        original_peak_bytes=search.original.verdict.peak_bytes,
        original_step_seconds=_step_seconds(search.original.verdict),
    )
    return fixes, patch


def _in_cell(fix: Fix, project: Project, written: Mapping[str, Edited]) -> Fix:
    """Give a fix in a notebook the line of its cell."""
    file, line = project.shown((fix.file, fix.line), written)
    return fix._replace(file=file, line=line)


def _moved(fix: Fix, outcome: Outcome) -> int:
    """Return a fix's line in the file as it has been rewritten."""
    edited = outcome.files.get(fix.file)
    return bisect.bisect_left(edited.origins, fix.line) if edited else fix.line


def _listed(proposals: Iterable[Proposal], project: Project) -> list[Fix]:
    """Return a fix for each place that has an edit, and then the advice that could save most."""
    by_place: dict[tuple[str, str, int], Proposal] = {}
    for proposal in proposals:
        by_place.setdefault(proposal.place, proposal)
    edits = [proposal for proposal in by_place.values() if proposal.is_edit]
    edits = [proposal for proposal in edits if not proposal.fallback] or edits[:1]
    advice = [p for p in by_place.values() if not p.is_edit and all(p.fix != edit.fix for edit in edits)]
    fixes = []
    for proposal in sorted([*edits, *advice[:_MOST_ADVICE]], key=lambda p: p.fix == smaller_batch.FIX):
        if proposal.fix == smaller_batch.FIX and proposal.is_edit:  # A size is named only once it is tried.
            fixes.append(Fix(*proposal.place, "Use a smaller batch. `--diff` finds the largest that fits."))
            continue
        try:
            fixes.append(_fix(Choice(proposal, proposal.first), project))
        except SourceError:
            continue
    return fixes


def _fix(choice: Choice, project: Project) -> Fix:
    proposal = choice.proposal
    changes = choice.variant.changes
    if not changes:
        return Fix(*proposal.place, choice.variant.message, code=proposal.code)
    diff = _text(project.diff(project.apply(changes)))
    line = changes[0].edits[0].start[0]
    return Fix(proposal.fix, changes[0].file, line, choice.variant.message, diff, proposal.safe)


def _measured(choice: Choice, outcome: Outcome, project: Project) -> Fix:
    verdict = outcome.verdict
    return _fix(choice, project)._replace(
        tried=True, peak_bytes=verdict.peak_bytes, step_seconds=_step_seconds(verdict)
    )


def _step_seconds(verdict: Verdict) -> float | None:
    return verdict.forecast.known_step if verdict.forecast else None


def _text(diff: bytes) -> str:
    return diff.decode(errors="backslashreplace")
