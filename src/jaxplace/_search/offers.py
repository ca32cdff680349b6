"""Turns proposals, and what the search found of them, into the fixes that a verdict shows."""

import bisect
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping

from jaxplace import _fixes
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal
from jaxplace._model.fixes import Dropped, Fix, Patch
from jaxplace._model.verdict import Verdict
from jaxplace._report.fixes import why_dropped
from jaxplace._search.dry_runs import Outcome
from jaxplace._search.fixing import Choice, FixSearch, Patched
from jaxplace._source.project import Edited, Project
from jaxplace._source.source import SourceError

_MOST_ADVICE = 4


def untried(outcome: Outcome, project: Project) -> Outcome:
    """Return the outcome with the fixes that apply to it, none of them tried, unless it has its patch."""
    verdict = outcome.verdict
    if verdict.fits is None or verdict.patch:
        return outcome
    proposals = _fixes.propose(Case(verdict, project, outcome.candidate.command, {}))
    if verdict.fits is False:  # Those that could be enough by themselves come first.
        proposals.sort(key=lambda proposal: proposal.nbytes < verdict.peak_bytes - verdict.limit_bytes)
    fixes = [_in_cell(fix, project, {}) for fix in _listed(proposals, project)]
    return outcome._replace(verdict=dataclasses.replace(verdict, fixes=fixes))


def tried(search: FixSearch, project: Project, applied: bool) -> tuple[list[Fix], Patch]:
    """Return the chosen fixes in their order, then what else would help, and the patch of the chosen."""
    best = search.best
    fixes = [
        _measured(choice, search.adopted[choice][1], project)._replace(chosen=True, applied=applied)
        for choice in best.choices
    ]
    fixes += [_measured(each.choices[-1], each.verdict, project) for each in search.not_chosen]
    helped = {choice.proposal.place for each in [best, *search.not_chosen] for choice in each.choices}
    dropped = [each for each in search.dropped.values() if each.choice.proposal.place not in helped]
    rest = [p for p in search.proposals() if p.place not in helped and p.identity not in search.dropped]
    fixes += _listed([p for p in rest if not p.untried], project)  # That text would advise `--diff`.
    for (proposal, _), drawback, _ in dropped if not best.verdict.has_room else ():
        has_helped = any(fix.fix == proposal.fix and fix.tried for fix in fixes)
        if drawback.is_breakage and proposal.if_dropped and not has_helped:
            fixes = [fix for fix in fixes if fix.fix != proposal.fix]
            fixes.append(Fix(*proposal.place, proposal.if_dropped, code=proposal.code))
    if applied:
        fixes = [fix._replace(line=_moved(fix, best)) for fix in fixes]
    fixes = [_in_cell(fix, project, best.files if applied else {}) for fix in fixes]
    run_seconds, run_cost = _run(best.verdict)
    original = search.original.verdict
    patch = Patch(
        diff=_text(project.diff(best.files)),
        fits=best.verdict.fits,
        peak_bytes=best.verdict.peak_bytes,
        step_seconds=_step_seconds(best.verdict),
        run_seconds=run_seconds,
        run_cost=run_cost,
        trials=len(search.trials),
        near=best.verdict.near,
        limit_bytes=best.verdict.limit_bytes,
        condition=best.verdict.condition or None,
        run_steps=best.verdict.forecast.steps if best.verdict.forecast else None,
        original_fits=original.fits,
        original_peak_bytes=original.peak_bytes,
        original_step_seconds=_step_seconds(original),
        original_run_seconds=_run(original)[0],
        dropped=[
            Dropped(*choice.proposal.place, choice.variant.message, drawback, why_dropped(drawback, verdict))
            for choice, drawback, verdict in dropped
        ],
    )
    return fixes, patch


def _in_cell(fix: Fix, project: Project, written: Mapping[str, Edited]) -> Fix:
    """Give a fix in a notebook the line of its cell."""
    file, line = project.shown((fix.file, fix.line), written)
    return fix._replace(file=file, line=line)


def _moved(fix: Fix, patched: Patched) -> int:
    """Return a fix's line in the file as it has been rewritten."""
    edited = patched.files.get(fix.file)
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
    for proposal in sorted([*edits, *advice[:_MOST_ADVICE]], key=lambda p: p.is_last_resort):
        with contextlib.suppress(SourceError):
            fix = _fix(Choice(proposal, proposal.first), project)
            fix = Fix(*proposal.place, proposal.untried) if proposal.untried else fix
            fixes.append(fix._replace(cause_seconds=proposal.seconds or None))
    return fixes


def _fix(choice: Choice, project: Project) -> Fix:
    proposal = choice.proposal
    changes = choice.variant.changes
    if not changes:
        return Fix(*proposal.place, choice.variant.message, code=proposal.code)
    diff = _text(project.diff(project.apply(changes)))
    line = changes[0].edits[0].start[0]
    return Fix(proposal.fix, changes[0].file, line, choice.variant.message, diff, proposal.safe)


def _measured(choice: Choice, verdict: Verdict, project: Project) -> Fix:
    return _fix(choice, project)._replace(
        tried=True, fits=verdict.fits, peak_bytes=verdict.peak_bytes, step_seconds=_step_seconds(verdict)
    )


def _step_seconds(verdict: Verdict) -> float | None:
    return verdict.forecast.known_step if verdict.forecast else None


def _run(verdict: Verdict) -> tuple[float | None, float | None]:
    """Return the seconds and the cost of the whole run, if they are known."""
    forecast = verdict.forecast
    return (forecast.known_run, forecast.cost(forecast.known_run)) if forecast else (None, None)


def _text(diff: bytes) -> str:
    return diff.decode(errors="backslashreplace")
