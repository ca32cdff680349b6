"""Searches for the set of fixes under which a program fits with the least loss of speed.

A dry run is slow, so the search is greedy. It adds the fix that could save most of the present peak until the
program fits, and then takes back or softens whatever cost time and is no longer needed. Every edit is one of
the user's original text, so any subset of them can be applied.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxplace import _fixes
from jaxplace._fixes import checkpoint, smaller_batch
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model.verdict import Verdict
from jaxplace._report import wording
from jaxplace._search import largest
from jaxplace._sizes import format_size
from jaxplace._source.project import Edited, Project
from jaxplace._source.source import SourceError
from jaxplace._text import printable

MOST_TRIALS = 24
_NOTICEABLE = 0.01  # A smaller share of the memory or the time counts as no change.
_WORTH_KEEPING = 0.1  # Of the limit: what a fix must save in some function, if it leaves the peak as it is.
_SLOWER = 0.03  # A fix that costs this share of the time is worth a trial to soften or to do without.
_OVERLAP = 2  # Fixes may save the same bytes. One is surely needed if it saved this many times the room left.
_MUCH_FASTER = 0.1  # A rival must save this share of the time, to be worth the change of plan.

DryRun = Callable[[list[str], Mapping[str, bytes]], Verdict]  # From a command, and the edited files.


class Choice(NamedTuple):
    proposal: Proposal
    position: int  # Among the proposal's variants.

    @property
    def variant(self) -> Variant:
        return self.proposal.variants[self.position]


class Outcome(NamedTuple):
    """A dry run of the program with some fixes."""

    choices: tuple[Choice, ...]
    verdict: Verdict
    files: dict[str, Edited]
    command: list[str]

    @property
    def has_room(self) -> bool:
        """Whether it is clear of the limit. So is a run that ended early, as far as it got."""
        return self.verdict.fits is not False and not self.verdict.near

    @property
    def seconds(self) -> float:
        """The time of a step, or else of the run. It is NaN if unknown, so that no comparison holds."""
        forecast = self.verdict.forecast
        return (forecast and (forecast.step or forecast.run)) or math.nan

    def without(self, proposal: Proposal) -> tuple[Choice, ...]:
        return tuple(choice for choice in self.choices if choice.proposal.place != proposal.place)


class FixSearch:
    """Holds the best outcome so far, and what each trial showed."""

    def __init__(
        self, verdict: Verdict, command: list[str], project: Project, dry_run: DryRun, allow_unsafe: bool
    ) -> None:
        self.original = Outcome((), verdict, {}, command)
        self.best = self.original
        self.trials = 0
        self.interruption = ""
        self.adopted: dict[Choice, tuple[Outcome, Outcome]] = {}  # The outcomes before and after each.
        self.not_chosen: list[
            Outcome
        ] = []  # Their last fix helps, but is not allowed or is no edit of a file.
        self.crashed: list[Proposal] = []
        self._project = project
        self._dry_run = dry_run
        self._allow_unsafe = allow_unsafe
        self._no_gain: dict[tuple[object, ...], int] = {}  # How many were chosen when each was tried.
        self._rivals: dict[Proposal, list[Proposal]] = {}

    def run(self) -> None:
        self._add_fixes()
        self._strengthen()
        self._add_fixes()  # A stronger fix may have uncovered another peak.
        if self.best.has_room:
            self._drop_needless()
            self._soften()
            self._swap()
        self._try_unsafe()
        if self.best.verdict.fits is False:
            self._shrink_batch()

    def proposals(self) -> list[Proposal]:
        """Return what applies to the best outcome, and is neither chosen nor known to fail."""
        case = Case(self.best.verdict, self._project, self.best.command, self.best.files)
        chosen = {choice.proposal.place for choice in self.best.choices}
        failed = {_identity(proposal) for proposal in self.crashed}
        return [
            proposal
            for proposal in _fixes.propose(case)
            if (proposal.costs_no_time or not self.best.has_room)
            and proposal.place not in chosen
            and _identity(proposal) not in failed
            and not self._gained_nothing(proposal)
        ]

    def _gained_nothing(self, proposal: Proposal) -> bool:
        """Return whether a fix saved nothing beside the present ones. Another fix may move the peak to it."""
        return self._no_gain.get(_identity(proposal)) == len(self.best.choices)

    def _edits(self, permitted: bool) -> list[Proposal]:
        """Return the edits that the flags permit, or else those that need `--unsafe-fixes`."""
        found = [
            proposal
            for proposal in self.proposals()
            if proposal.is_edit
            and proposal.fix != smaller_batch.FIX
            and (proposal.safe or self._allow_unsafe) == permitted
        ]
        return sorted(found, key=lambda proposal: _identity(proposal) in self._no_gain)

    @property
    def _can_try(self) -> bool:
        return self.trials < MOST_TRIALS and not self.interruption

    def _add_fixes(self) -> None:
        while self._can_try and (proposals := self._edits(permitted=True)):
            if outcome := self._try_adding(proposals[0]):
                self._rivals[proposals[0]] = [each for each in proposals if each.fix != proposals[0].fix]
                self._adopt(outcome)

    def _try_adding(self, proposal: Proposal) -> Outcome | None:
        """Return the outcome with one more fix, if its first variant or its strongest helps."""
        for position in dict.fromkeys((proposal.first, len(proposal.variants) - 1)):
            outcome = self._try((*self.best.choices, Choice(proposal, position)))
            if outcome is None:
                if self._can_try:
                    self.crashed.append(proposal)
                return None
            if _is_free_win(self.best, outcome) if self.best.has_room else _saves(self.best, outcome):
                return outcome
        self._no_gain[_identity(proposal)] = len(self.best.choices)
        return None

    def _strengthen(self) -> None:
        for proposal, position in self.best.choices:
            for stronger in range(position + 1, len(proposal.variants)):
                if self.best.has_room:
                    return
                outcome = self._try((*self.best.without(proposal), Choice(proposal, stronger)))
                if outcome is None or not _saves(self.best, outcome):
                    break
                self._adopt(outcome)

    def _costly(self) -> Iterator[tuple[Choice, Outcome, Outcome]]:
        """Yield the chosen fixes that may have slowed the program, with the outcomes before and after."""
        for choice in self.best.choices:
            before, after = self.adopted[choice]
            # XLA rematerialises by itself when a program is too large, which hides what a fix costs.
            is_hidden = not before.has_room and choice.proposal.fix == checkpoint.FIX
            if is_hidden or after.seconds > (1 + _SLOWER) * before.seconds:
                yield choice, before, after

    def _drop_needless(self) -> None:
        for choice in self.best.choices[:-1]:
            before, after = self.adopted[choice]
            spare = self.best.verdict.limit_bytes - self.best.verdict.peak_bytes
            if (
                choice.proposal.costs_no_time
                or before.verdict.peak_bytes - after.verdict.peak_bytes > _OVERLAP * spare
            ):
                continue
            outcome = self._try(self.best.without(choice.proposal), f"without {_describe(choice)}")
            if outcome and outcome.has_room and not _is_faster(self.best, outcome, _NOTICEABLE):
                self._adopt(outcome)

    def _soften(self) -> None:
        """Bisect each costly fix's variants for the gentlest that still fits."""
        for (proposal, fitting), _, _ in list(self._costly()):
            too_gentle = -1
            while fitting - too_gentle > 1:
                middle = (too_gentle + fitting + 1) // 2
                outcome = self._try((*self.best.without(proposal), Choice(proposal, middle)))
                if not (outcome and outcome.has_room):
                    too_gentle = middle
                elif _is_faster(outcome, self.best, _NOTICEABLE):
                    self._adopt(outcome)
                    fitting = middle
                else:
                    break

    def _swap(self) -> None:
        """Try, in place of a fix that cost much time, another kind that could have been enough by itself."""
        for choice, before, after in list(self._costly()):
            if not _is_faster(before, after, _MUCH_FASTER):
                continue
            excess = before.verdict.peak_bytes - before.verdict.limit_bytes
            chosen = {each.proposal.place for each in self.best.choices}
            rivals = self._rivals.get(choice.proposal, [])
            for rival in [
                r for r in rivals if r.nbytes > excess and not r.fallback and r.place not in chosen
            ][:1]:
                outcome = self._try((*self.best.without(choice.proposal), Choice(rival, rival.first)))
                if outcome and outcome.has_room and _is_faster(outcome, self.best, _MUCH_FASTER):
                    self._adopt(outcome)

    def _try_unsafe(self) -> None:
        """Try what needs `--unsafe-fixes`, so that the user sees what it would gain."""
        for proposal in self._edits(permitted=False):
            is_known = any(each.choices[-1].proposal.place == proposal.place for each in self.not_chosen)
            if not is_known and (outcome := self._try_adding(proposal)):
                self.not_chosen.append(outcome)

    def _shrink_batch(self) -> None:
        proposal = next((p for p in self.proposals() if p.fix == smaller_batch.FIX and p.is_edit), None)
        if proposal is None or any(outcome.has_room for outcome in self.not_chosen):
            return
        count = len(proposal.variants)
        outcomes: dict[int, Outcome] = {}

        def attempt(number: int) -> Verdict:  # 1 is the smallest batch, which is the last variant.
            outcome = self._try((*self.best.choices, Choice(proposal, count - number)))
            if outcome is None:
                return dataclasses.replace(self.best.verdict, fits=None)
            if outcome.verdict.fits and outcome.has_room:
                outcomes[number] = outcome
            verdict = outcome.verdict
            return dataclasses.replace(verdict, fits=number in outcomes, peak_bytes=verdict.most_bytes)

        largest.search(range(1, count + 1), attempt)
        if not outcomes:
            self._no_gain[_identity(proposal)] = len(self.best.choices)
        elif self._allow_unsafe and proposal.variants[0].changes:
            self._adopt(outcomes[max(outcomes)])
        else:
            self.not_chosen.append(outcomes[max(outcomes)])

    def _adopt(self, outcome: Outcome) -> None:
        if outcome.choices:
            last = outcome.choices[-1]
            replaced = (each for each in self.best.choices if each.proposal.place == last.proposal.place)
            before = next((self.adopted[each][0] for each in replaced), self.best)
            self.adopted[last] = before, outcome
        self.best = outcome

    def _try(self, choices: Sequence[Choice], description: str = "") -> Outcome | None:
        """Return the outcome of a dry run with these fixes, or `None` if they clash or the program fails."""
        if not self._can_try:
            return None
        try:
            files = self._project.apply(change for choice in choices for change in choice.variant.changes)
        except SourceError:
            return None
        command = list(self.original.command)
        for position, word in (argument for choice in choices for argument in choice.variant.arguments):
            command[position] = word
        self.trials += 1
        _tell(f"trying {description or _describe(choices[-1])}")
        verdict = self._dry_run(command, {file: edited.content for file, edited in files.items()})
        self.interruption = verdict.interruption
        if problem := self.interruption or _new_problem(self.original.verdict, verdict):
            _tell(f"  dropped: {problem}")
            return None
        _tell(f"  {wording.answer(verdict.fits, verdict.near)}: {format_size(verdict.peak_bytes)}")
        return Outcome(tuple(choices), verdict, files, command)


def _identity(proposal: Proposal) -> tuple[object, ...]:
    return *proposal.place, proposal.alternative


def _describe(choice: Choice) -> str:
    return f"{choice.proposal.fix}: {choice.variant.message}"


def _tell(message: str) -> None:
    print(f"jaxplace: {printable(message)}", file=sys.stderr, flush=True)


def _new_problem(original: Verdict, edited: Verdict) -> str:
    """Return what the edits broke, if anything."""
    if _crash(edited) not in ("", _crash(original)):
        return _crash(edited)
    if edited.fits is None and len(edited.unsized) > len(original.unsized):
        return edited.reason
    # Weights that are loaded under `jit` become part of the program, which then may never compile.
    if _captures_constants(edited) and not _captures_constants(original):
        return "it made large arrays into constants of a compiled program"
    # `jax.tree.map` makes two leaves of a weight that an NNX model shares, which would then train apart.
    before = _leaf_counts(original)
    if any(count > before.get(function, count) for function, count in _leaf_counts(edited).items()):
        return "it gave a step more arrays than it had"
    return ""


def _leaf_counts(verdict: Verdict) -> dict[tuple[str, str], int]:
    """Return the most arguments that each function was called with, from each line."""
    programs = sorted(verdict.programs, key=lambda program: len(program.arguments))
    return {(program.function, program.site.source): len(program.arguments) for program in programs}


def _captures_constants(verdict: Verdict) -> bool:
    return any(finding.rule == "captured-constant" for finding in verdict.findings)


def _crash(verdict: Verdict) -> str:
    """Return how the program failed, if it did. Its peak until then says nothing about a fix."""
    process = verdict.process
    if process and process.failure:
        return f"the program raised {process.failure.exception} at `{process.failure.site.source}`"
    return "the program failed" if process is None or process.status else ""


def _large_programs_bytes(verdict: Verdict) -> int:
    """Return the sum of what each function needs, which falls even if another function sets the peak."""
    needs: dict[tuple[str, str], int] = {}
    for program in verdict.programs:
        need = program.argument_bytes + program.output_bytes - program.aliased_bytes + program.temporary_bytes
        if need > verdict.limit_bytes / 2:
            key = program.function, program.site.source
            needs[key] = max(need, needs.get(key, 0))
    return sum(needs.values())


def _saves(before: Outcome, after: Outcome) -> bool:
    old = before.verdict
    new = after.verdict
    least = _NOTICEABLE * min(old.peak_bytes, old.limit_bytes)
    saved = max(old.peak_bytes - new.peak_bytes, old.in_use_bytes - new.in_use_bytes)
    if saved >= least or (new.fits and after.has_room and not before.has_room):
        return True
    elsewhere = _large_programs_bytes(old) - _large_programs_bytes(new)
    return new.peak_bytes <= old.peak_bytes + least and elsewhere >= _WORTH_KEEPING * old.limit_bytes


def _is_faster(outcome: Outcome, other: Outcome, share: float) -> bool:
    return outcome.seconds < (1 - share) * other.seconds


def _is_free_win(before: Outcome, after: Outcome) -> bool:
    is_smaller = after.verdict.peak_bytes < (1 - _NOTICEABLE) * before.verdict.peak_bytes
    is_better = is_smaller or _is_faster(after, before, _NOTICEABLE)
    is_as_sure = after.verdict.fits or not before.verdict.fits
    return bool(after.has_room and is_as_sure and is_better and not _is_faster(before, after, _NOTICEABLE))
