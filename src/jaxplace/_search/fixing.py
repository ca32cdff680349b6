"""Searches for the set of fixes under which a program fits at the least cost.

A dry run is slow, so the search is greedy. While the program does not fit, it adds the fix that could save
most of the present peak. Once it fits, it adds the fix for the largest cause of its time, and then takes back
or softens whatever is no longer needed. It knows a fix only by its `Proposal`. Every edit is one of the
user's original text, so any subset of them can be applied.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxplace import _fixes
from jaxplace._fixes.case import Case
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model.fixes import Drawback
from jaxplace._model.verdict import Verdict
from jaxplace._report import fixes as wording
from jaxplace._search import drawbacks
from jaxplace._search.drawbacks import is_faster
from jaxplace._search.dry_runs import Candidate, DryRuns, Outcome
from jaxplace._source.project import Edited, Project
from jaxplace._source.source import SourceError

_MOST_TRIALS = 24  # After so many, no other fix is begun.
_MUCH_FASTER = 0.1  # A fix that cost this share of the time is worth a trial of a rival in its place.


class Choice(NamedTuple):
    proposal: Proposal
    position: int  # Among the proposal's variants.

    @property
    def variant(self) -> Variant:
        return self.proposal.variants[self.position]


class Patched(NamedTuple):
    """A dry run of the program with some fixes, of which the last is the one that was being tried."""

    choices: tuple[Choice, ...]
    outcome: Outcome
    files: dict[str, Edited]

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict

    def without(self, proposal: Proposal) -> tuple[Choice, ...]:
        return tuple(choice for choice in self.choices if choice.proposal.place != proposal.place)


class Rejection(NamedTuple):
    choice: Choice
    drawback: Drawback
    verdict: Verdict | None = None  # Of its dry run, if it had one.


def search(runs: DryRuns, original: Outcome, project: Project, allow_unsafe: bool) -> "FixSearch":
    """Search by brief dry runs, and again by whole ones if the winner's whole run tells another story."""
    for is_brief in (True, False):
        found = FixSearch(runs, original, project, allow_unsafe, is_brief)
        found.run()
        brief = found.best.verdict
        found.best = found.best._replace(outcome=runs.whole(found.best.outcome.candidate))
        if drawbacks.risk(found.best.verdict) == drawbacks.risk(brief):
            break
    return found


class FixSearch:
    """Holds the best set of fixes so far, and what each trial showed."""

    def __init__(
        self, runs: DryRuns, original: Outcome, project: Project, allow_unsafe: bool, is_brief: bool
    ) -> None:
        self.original = original
        self.best = Patched((), original, {})
        self.trials: set[Candidate] = set()
        self.adopted: dict[Choice, tuple[Verdict, Verdict]] = {}  # The verdicts before and after each.
        self.not_chosen: list[Patched] = []  # Their last fix helps, but is not allowed or edits no file.
        self.dropped: dict[tuple[object, ...], Rejection] = {}  # By the proposal's identity.
        self._runs = runs
        self._evaluate = runs.brief if is_brief else runs.whole
        self._project = project
        self._allow_unsafe = allow_unsafe
        self._rivals: dict[Proposal, list[Proposal]] = {}

    def run(self) -> None:
        edits = [proposal for proposal in self.proposals() if proposal.is_edit]
        if not edits:
            return
        # A brief run leaves out some of the time, so it is compared only with another.
        ahead = self._candidates([(Choice(edits[0], edits[0].first),)])
        self.best = Patched(
            (), self._evaluate(self.original.candidate, ahead, "it unchanged, to compare"), {}
        )
        self._add_fixes()
        for proposal, position in self.best.choices:
            if not self.best.verdict.has_room:
                stronger = self._weakest_with_room(proposal, position, len(proposal.variants))
                if stronger and drawbacks.saves(self.best.verdict, stronger.verdict):
                    self._adopt(stronger)
        self._add_fixes()  # A stronger fix may have uncovered another peak.
        if self.best.verdict.has_room:
            for choice in self.best.choices:
                self._relax(choice)
        self._try_the_rest()

    def proposals(self) -> list[Proposal]:
        """Return what applies to the best program, and is neither chosen nor known to break it."""
        case = Case(self.best.verdict, self._project, self.best.outcome.candidate.command, self.best.files)
        chosen = {choice.proposal.place for choice in self.best.choices}
        broken = {identity for identity, each in self.dropped.items() if each.drawback.is_breakage}
        return [p for p in _fixes.propose(case) if p.place not in chosen and p.identity not in broken]

    def _add_fixes(self) -> None:
        """Add fixes until none helps. One that did not is tried again, last, once another has been added."""
        while True:
            edits = [p for p in self.proposals() if self._is_allowed(p) and not p.is_last_resort]
            edits.sort(key=lambda proposal: proposal.identity in self.dropped)
            for index, proposal in enumerate(edits):
                if patched := self._try_adding(proposal, edits[index + 1 :]):
                    self._rivals[proposal] = [each for each in edits if each.fix != proposal.fix]
                    self._adopt(patched)
                    break
            else:
                return

    def _try_the_rest(self) -> None:
        """Show what the edits that are not allowed would gain, and then turn to a last resort."""
        edits = [proposal for proposal in self.proposals() if proposal.is_edit]
        for proposal in sorted(edits, key=lambda proposal: proposal.is_last_resort):
            known = [each for each in self.not_chosen if each.choices[-1].proposal.place == proposal.place]
            if not proposal.is_last_resort:
                if not (known or self._is_allowed(proposal)) and (patched := self._try_adding(proposal)):
                    self.not_chosen.append(patched)
            elif all(each.verdict.fits is False for each in [self.best, *self.not_chosen]):
                patched = self._weakest_with_room(proposal, -1, len(proposal.variants))
                if patched and not (patched.verdict.fits and patched.verdict.has_room):
                    self._drop(Rejection(patched.choices[-1], Drawback.OVERFLOWS, patched.verdict))
                elif patched and self._is_allowed(proposal):
                    self._adopt(patched)
                    self._add_fixes()
                elif patched:
                    self.not_chosen.append(patched)

    def _is_allowed(self, proposal: Proposal) -> bool:
        return bool(proposal.variants[0].changes) and (proposal.safe or self._allow_unsafe)

    def _try_adding(self, proposal: Proposal, later: Sequence[Proposal] = ()) -> Patched | None:
        """Return the best program with one more fix, in the variant that suits it, if that helps."""
        if len(self.trials) >= _MOST_TRIALS + sum(len(c.proposal.variants) for c in self._unordered()):
            return None
        before = self.best.verdict
        positions = range(len(proposal.variants)) if proposal.is_unordered else [proposal.first]
        plans = [(*self.best.choices, Choice(proposal, position)) for position in positions]
        # The next trial is probably of the next fix, on top of this one.
        hopes = [(*plans[0], Choice(p, p.first)) for p in later if p.place != proposal.place][:1]
        ahead = plans if proposal.is_unordered else hopes
        tried = list(filter(None, [self._try(plan, ahead) for plan in plans]))
        if not tried:
            return None
        tried.sort(key=lambda each: drawbacks.rank(each.verdict))
        patched = next(
            (p for p in tried if not drawbacks.reason_to_reject(proposal, before, p.verdict)), tried[0]
        )
        drawback = drawbacks.reason_to_reject(proposal, before, patched.verdict)
        if drawback in (Drawback.OVERFLOWS, Drawback.NO_SAVING) and not proposal.is_unordered:
            patched = self._weakest_with_room(proposal, proposal.first, len(proposal.variants)) or patched
            drawback = drawbacks.reason_to_reject(proposal, before, patched.verdict)
        if drawback:
            self._drop(Rejection(patched.choices[-1], drawback, patched.verdict))
            return None
        self.dropped.pop(proposal.identity, None)
        return patched

    def _unordered(self) -> list[Choice]:
        """Return the fixes whose variants have all been tried. Those trials do not count to the limit."""
        seen = [*self.adopted, *(each.choice for each in self.dropped.values())]
        return [choice for choice in seen if choice.proposal.is_unordered]

    def _weakest_with_room(self, proposal: Proposal, low: int, high: int) -> Patched | None:
        """Bisect the variants strictly between two positions. If none has room, return the last one tried."""
        found = None
        while high - low > 1:
            middle = (low + high + 1) // 2
            patched = self._try((*self.best.without(proposal), Choice(proposal, middle)))
            if patched and patched.verdict.has_room:
                found, high = patched, middle
            else:
                low = middle
                found = found if found and found.verdict.has_room else patched
        return found

    def _relax(self, choice: Choice) -> None:
        """Do without a fix for memory if the program still fits, or else make it cost less time."""
        proposal = choice.proposal
        if proposal.costs_no_time or proposal.seconds or proposal.is_unordered:
            return
        before, after = self.adopted[choice]
        others = self.best.without(proposal)
        patched = self._try(others, without=proposal.fix) if others else None
        if patched and patched.verdict.has_room and not is_faster(self.best.verdict, patched.verdict):
            self._drop(Rejection(choice, Drawback.NEEDLESS, after))
            self.best = patched
            return
        self._adopt_if_faster(self._weakest_with_room(proposal, -1, choice.position))
        chosen = {each.proposal.place for each in self.best.choices}
        rivals = (r for r in self._rivals.get(proposal, []) if r.place not in chosen and not r.fallback)
        rival = next((each for each in rivals if each.nbytes > before.peak_bytes - before.limit_bytes), None)
        is_costly = is_faster(before, after, _MUCH_FASTER)
        if rival and is_costly and self._adopt_if_faster(self._try((*others, Choice(rival, rival.first)))):
            self._drop(Rejection(choice, Drawback.NEEDLESS, after))

    def _adopt_if_faster(self, patched: Patched | None) -> bool:
        if patched and patched.verdict.has_room and is_faster(patched.verdict, self.best.verdict):
            self._adopt(patched)
            return True
        return False

    def _adopt(self, patched: Patched) -> None:
        last = patched.choices[-1]
        replaced = (each for each in self.best.choices if each.proposal.place == last.proposal.place)
        before = next((self.adopted[each][0] for each in replaced), self.best.verdict)
        self.adopted[last] = before, patched.verdict
        self.best = patched

    def _drop(self, rejection: Rejection) -> None:
        if self.dropped.get(rejection.choice.proposal.identity) != rejection:
            self._runs.tell(
                f"  dropped {rejection.choice.proposal.fix}: {wording.why_dropped(*rejection[1:])}"
            )
        self.dropped[rejection.choice.proposal.identity] = rejection

    def _try(
        self, choices: tuple[Choice, ...], ahead: Iterable[tuple[Choice, ...]] = (), without: str = ""
    ) -> Patched | None:
        """Return a dry run with these fixes, or None if they clash or break the program.

        The last is the one on trial. If `without` names a fix, its removal is, and no choice is blamed.
        """
        if self._runs.interruption:
            return None
        last = choices[-1]
        candidate = next(self._candidates([choices]), None)
        if candidate is None:
            self._drop(Rejection(last, Drawback.CLASH))
            return None
        self.trials.add(candidate)
        label = f"without {without}" if without else f"{last.proposal.fix}: {last.variant.message}"
        outcome = self._evaluate(candidate, self._candidates(ahead), label)
        if outcome.trial.interruption:
            return None
        if breakage := drawbacks.breakage(self.original.verdict, outcome.verdict):
            if not without:
                self._drop(Rejection(last, breakage, outcome.verdict))
            return None
        return Patched(choices, outcome, self._files(choices))

    def _files(self, choices: Sequence[Choice]) -> dict[str, Edited]:
        return self._project.apply(change for choice in choices for change in choice.variant.changes)

    def _candidates(self, plans: Iterable[Sequence[Choice]]) -> Iterator[Candidate]:
        """Yield the candidate for each set of fixes that combine."""
        program = self.original.candidate
        for choices in plans:
            words = dict(argument for choice in choices for argument in choice.variant.arguments)
            template = tuple(words.get(position, word) for position, word in enumerate(program.template))
            with contextlib.suppress(SourceError):
                sources = tuple((file, edited.content) for file, edited in self._files(choices).items())
                yield program._replace(template=template, sources=sources)
