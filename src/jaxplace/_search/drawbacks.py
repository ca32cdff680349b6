"""Decides from two verdicts whether a fix helped, and if not, why."""

import math

from jaxplace._cost import gains
from jaxplace._fixes.proposal import Proposal
from jaxplace._model.fixes import Drawback
from jaxplace._model.verdict import Verdict

_NOTICEABLE = 0.01  # A smaller share of the memory or the time counts as no change.
_WORTH_KEEPING = 0.1  # Of the limit: what a fix must save in some function, if it leaves the peak as it is.


def reason_to_reject(proposal: Proposal, before: Verdict, after: Verdict) -> Drawback | None:
    """Return why a fix that broke nothing is not worth having, or None if it is."""
    if _changes_the_batch(before, after):
        return Drawback.OTHER_BATCH
    if before.fits and after.fits is False:
        return Drawback.OVERFLOWS
    if not before.has_room and saves(before, after):
        return None
    if before.fits is False:
        return Drawback.NO_SAVING
    if risk(after) > risk(before):
        return Drawback.OVERFLOWS
    if gains.is_sure(before.forecast, after.forecast):
        return None
    if is_faster(before, after):
        return Drawback.SLOWER
    if proposal.costs_no_time and after.peak_bytes < (1 - _NOTICEABLE) * before.peak_bytes:
        return None
    if is_faster(after, before):
        return Drawback.WITHIN_ERROR
    return Drawback.NO_GAIN if proposal.seconds else Drawback.NO_SAVING


def breakage(original: Verdict, edited: Verdict) -> Drawback | None:
    """Return what the edits broke, if anything. The peak and the time then say nothing about them."""
    if edited.process is None or _ending(edited) not in (None, _ending(original)):
        return Drawback.CRASH
    if original.process and edited.process.hosts < original.process.hosts:
        return Drawback.ONE_HOST
    if edited.fits is None and len(edited.unsized) > len(original.unsized):
        return Drawback.UNSIZED
    # Weights that are loaded under `jit` become part of the program, which then may never compile.
    if _has_finding(edited, "captured-constant") and not _has_finding(original, "captured-constant"):
        return Drawback.CONSTANTS
    # A predicted time leaves compiling out.
    if _has_finding(edited, "recompile") and not _has_finding(original, "recompile"):
        return Drawback.RECOMPILES
    # `jax.tree.map` makes two leaves of a weight that an NNX model shares, which would then train apart.
    before = _leaf_counts(original)
    if any(count > before.get(key, count) for key, count in _leaf_counts(edited).items()):
        return Drawback.MORE_ARRAYS
    return None


def saves(before: Verdict, after: Verdict) -> bool:
    """Return whether a fix brought a program that has no room nearer to having some."""
    least = _NOTICEABLE * min(before.peak_bytes, before.limit_bytes)
    saved = max(before.peak_bytes - after.peak_bytes, before.in_use_bytes - after.in_use_bytes)
    if saved >= least or (after.fits and after.has_room):
        return True
    elsewhere = _large_programs_bytes(before) - _large_programs_bytes(after)
    return after.peak_bytes <= before.peak_bytes + least and elsewhere >= _WORTH_KEEPING * before.limit_bytes


def is_faster(verdict: Verdict, other: Verdict, share: float = _NOTICEABLE) -> bool:
    ours, theirs = gains.totals(verdict.forecast, other.forecast)
    return ours < (1 - share) * theirs


def risk(verdict: Verdict) -> int:
    """Return a number that is higher the further a verdict is from a clear "fits"."""
    return 3 if verdict.fits is False else 2 if verdict.near else int(verdict.fits is None)


def rank(verdict: Verdict) -> tuple[int, float]:
    """Return the key that sorts the fastest that fits first, and those that do not fit by their peaks."""
    forecast = verdict.forecast
    seconds = (forecast and (forecast.run or forecast.step)) or math.inf
    return risk(verdict), verdict.peak_bytes if verdict.fits is False else seconds


def _changes_the_batch(before: Verdict, after: Verdict) -> bool:
    """Return whether a step then does other work, as when a script takes its batch's size from its mesh."""
    old, new = before.forecast, after.forecast
    return bool(old and new and old.examples_from == new.examples_from and old.examples != new.examples)


def _ending(verdict: Verdict) -> object:
    """Return how the program failed, in a form that an edit elsewhere leaves the same, or else None."""
    failure = verdict.process and verdict.process.failure
    return (failure.exception, failure.site.source) if failure else verdict.has_crashed or None


def _leaf_counts(verdict: Verdict) -> dict[tuple[str, str], int]:
    """Return the most arguments that each function was called with, from each line."""
    programs = sorted(verdict.programs, key=lambda program: len(program.arguments))
    return {(program.function, program.site.source): len(program.arguments) for program in programs}


def _has_finding(verdict: Verdict, rule: str) -> bool:
    return any(finding.rule == rule for finding in verdict.findings)


def _large_programs_bytes(verdict: Verdict) -> int:
    """Return the sum of what each function needs, which falls even if another function sets the peak."""
    needs: dict[tuple[str, str], int] = {}
    for program in verdict.programs:
        need = program.argument_bytes + program.output_bytes - program.aliased_bytes + program.temporary_bytes
        if need > verdict.limit_bytes / 2:
            key = program.function, program.site.source
            needs[key] = max(need, needs.get(key, 0))
    return sum(needs.values())
