"""Finds the arguments of a step that are still needed after the call, and so must not be donated.

The source says what any path would need. The run adds what it cannot show, such as what a library keeps.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxplace._findings.rule import WORTH_FREEING
from jaxplace._ledger.ledger import Entry, History, Producer
from jaxplace._model.events import ArgumentNeeded, Call
from jaxplace._model.programs import Program
from jaxplace._watch import code
from jaxplace._watch.sinks import Emit

_WORTH_FOLLOWING = 2**20  # Bytes on each device, in the arguments that could be donated.


@dataclass(eq=False)
class Followed:
    """One program's arguments, as one line passes them."""

    events: list[ArgumentNeeded | None]  # For each array. None if it is donated already.
    candidates: set[ArgumentNeeded]  # Of the parameters that results could take over.
    carried: list[tuple[ArgumentNeeded, Entry]] = field(default_factory=list)  # Into the latest call.


class Reuse:
    """Marks each array that is passed to a step, and reports it if it is used again or kept."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._followed: dict[Call, Followed] = {}
        self._needed: set[ArgumentNeeded] = set()
        self.is_active = False  # Whether any array has been marked.

    def follow(self, call: Call, program: Program) -> Followed | None:
        """Start to follow a line's calls of a program, if donation could save anything there."""
        if call in self._followed:
            return self._followed[call]
        events: list[ArgumentNeeded | None] = []
        for argument in program.arguments:
            if argument.donated:
                events.append(None)
            else:
                events.append(ArgumentNeeded(call.site, call.function, call.program or 0, argument.parameter))
        savings = collections.Counter[ArgumentNeeded]()
        for event, argument in zip(events, program.arguments, strict=True):
            if event and argument.matches:
                savings[event] += argument.nbytes
        if savings.total() < _WORTH_FOLLOWING:
            return None
        is_worth_reading = savings.total() >= WORTH_FREEING
        needed = code.needed_on_some_path(call.site.location, program) if is_worth_reading else set()
        for event in filter(None, events):
            if event.parameter in needed:
                self._report(event)
        self.is_active = True
        followed = self._followed[call] = Followed(events, set(savings))
        return followed

    def forget(self) -> None:
        """Start afresh, so that a watch that has just begun hears of every argument too."""
        self._followed.clear()
        self._needed.clear()

    def used(self, entries: Sequence[Entry | None]) -> None:
        """Report the arrays among these that a step has taken before."""
        for entry in entries:
            if entry is not None and entry.history is not None:
                history = entry.history.original or entry.history
                if history.passed_as is not None:
                    self._report(history.passed_as)
                    history.passed_as = None

    def called(self, followed: Followed, producer: Producer, entries: Sequence[Entry | None]) -> None:
        """Check that the previous call's state is gone, and mark this call's arguments."""
        for event, entry in followed.carried:
            if entry() is not None:
                self._report(event)
        followed.carried.clear()
        if followed.candidates <= self._needed:
            return
        # A call through C++ lacks the closed-over arrays, which come first.
        for passed, given in zip(reversed(followed.events), reversed(entries), strict=False):
            if passed is None or given is None:
                continue
            history = _of_buffer(given)
            if history.passed_as is not None:  # XLA refuses to donate a buffer that a call has twice.
                self._report(history.passed_as)
                self._report(passed)
            history.passed_as = passed
            # The first call's argument often has another name too, which is harmless unless it is used.
            if given.is_carried_by(producer):
                followed.carried.append((passed, given))

    def _report(self, event: ArgumentNeeded) -> None:
        if event not in self._needed:
            self._needed.add(event)
            self._emit(event)


def _of_buffer(entry: Entry) -> History:
    """Return the history that an array has in common with its views, which donation would delete too."""
    history = entry.details()
    return history.original or history
