"""Evaluates candidates, each at most once."""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from jaxplace._cost import projection, verdicts
from jaxplace._hardware.chips import Hardware
from jaxplace._hardware.prices import Price
from jaxplace._model.recording import Trial
from jaxplace._model.verdict import Verdict
from jaxplace._report import fixes, reasons, wording
from jaxplace._text import printable

NUMBER = ""  # The name of the value that `--largest` searches for, which stands in for `{}`.


class Candidate(NamedTuple):
    """One program on one hardware."""

    hardware: Hardware
    template: tuple[str, ...]  # The command, with a `{NAME}` for each value.
    values: tuple[tuple[str, str], ...] = ()
    sources: tuple[tuple[str, bytes], ...] = ()  # Content to run in place of some of its files.

    @property
    def command(self) -> list[str]:
        texts = {f"{{{name}}}": text for name, text in self.values}
        filled = (re.sub(r"\{[^{}]*\}", lambda m: texts.get(m[0], m[0]), word) for word in self.template[2:])
        return [*self.template[:2], *filled]

    @property
    def variant(self) -> dict[str, str]:
        return {name: text for name, text in self.values if name != NUMBER}

    @property
    def name(self) -> str:
        values = " ".join(f"{name}={text}" if name else text for name, text in self.values)
        return f"{values} on {self.hardware.name}" if values else self.hardware.name

    def at(self, number: int) -> "Candidate":
        return self._replace(values=(*self.variant.items(), (NUMBER, str(number))))


class Job(NamedTuple):
    """A dry run to make."""

    candidate: Candidate
    is_brief: bool


class Outcome(NamedTuple):
    """A candidate's verdict, and the dry run that it was read from."""

    candidate: Candidate
    verdict: Verdict
    trial: Trial


# Makes the first of the dry runs, and as many of the next as this machine has room for beside it.
Launch = Callable[[Iterator[Job]], Mapping[Job, Trial]]


class DryRuns:
    """The dry runs of one command. Unless it is quiet, it tells the user of each."""

    def __init__(self, launch: Launch, prices: Mapping[str, Price], is_quiet: bool = False) -> None:
        self.interruption = ""
        self._launch = launch
        self._prices = prices
        self._is_quiet = is_quiet
        self._trials: dict[Job, Trial] = {}
        self._outcomes: dict[Job, Outcome] = {}  # Of the trials that a goal has asked for.

    def brief(self, candidate: Candidate, ahead: Iterable[Candidate] = (), label: str = "") -> Outcome:
        """Return an outcome that is good enough to compare. `ahead` may be asked for next."""
        outcome = self._outcome(Job(candidate, True), ahead, label or candidate.name)
        is_cut_too_soon = outcome.verdict.fits is None and outcome.verdict.loops
        return self.whole(candidate, label=label) if is_cut_too_soon else outcome

    def whole(self, candidate: Candidate, ahead: Iterable[Candidate] = (), label: str = "") -> Outcome:
        """Return the outcome that plain `fit` would give, or the brief one if there is no time left."""
        label = label or candidate.name
        brief = self._outcomes.get(Job(candidate, True))
        if brief is None:
            return self._outcome(Job(candidate, False), ahead, label)
        if not brief.verdict.loops:
            return brief
        outcome = self._outcome(Job(candidate, False), (), f"{label}, to its end")
        return brief if outcome.trial.interruption else outcome

    def is_cut_short(self, outcome: Outcome) -> bool:
        """Return whether an outcome is from a brief run that did not finish its loops."""
        return bool(outcome.verdict.loops) and outcome is self._outcomes.get(Job(outcome.candidate, True))

    def projected(self, outcome: Outcome, hardware: Hardware) -> Outcome:
        """Cost a recorded run for as many of another chip. With no dry run there, `fits` stays unknown."""
        price = self._prices.get(hardware.chip.name)
        verdict = projection.project(outcome.verdict, outcome.trial.recording, hardware, price)
        return Outcome(outcome.candidate._replace(hardware=hardware), verdict, outcome.trial)

    def tell(self, message: str) -> None:
        if not self._is_quiet and not self.interruption:
            print(f"jaxplace: {printable(message)}", file=sys.stderr, flush=True)

    def _outcome(self, job: Job, ahead: Iterable[Candidate], label: str) -> Outcome:
        if job not in self._outcomes:
            self.tell(f"trying {label}")
            if job not in self._trials:
                others = (Job(candidate, job.is_brief) for candidate in ahead)
                new = (other for other in others if other != job and other not in self._trials)
                self._trials |= self._launch(itertools.chain([job], new))
            trial = self._trials[job]
            self.interruption = self.interruption or trial.interruption
            sys.stderr.write(trial.output.decode(errors="replace"))
            verdict = self._judge(job.candidate, trial)
            step = verdict.forecast.known_step if verdict.fits and verdict.forecast else None
            self.tell(
                f"  {wording.answer(verdict.fits, verdict.near)}: {fixes.figures(verdict.peak_bytes, step)}"
            )
            self._outcomes[job] = Outcome(job.candidate, verdict, trial)
        return self._outcomes[job]

    def _judge(self, candidate: Candidate, trial: Trial) -> Verdict:
        price = self._prices.get(candidate.hardware.chip.name)
        return reasons.explained(verdicts.judge(candidate.hardware, trial, price), trial)
