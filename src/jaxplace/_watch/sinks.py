"""Hands each event to every open watch and budget."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from jaxplace._model.events import Callback, Event
from jaxplace._runtime.context import current
from jaxplace._watch.allowance import Allowance
from jaxplace._watch.recorder import Recorder


class Emit(Protocol):
    """Reports one event, with what was measured of it."""

    def __call__(self, event: Event, nbytes: int = 0, seconds: float = 0.0, syncs: int = 0) -> None: ...


class Sinks:
    """The recorders of the open watches, and the allowances of the open budgets."""

    def __init__(self) -> None:
        self.recorders: list[Recorder] = []
        self.allowances: list[Allowance] = []
        self.on_event: Callable[[Event, int, int], None] | None = None  # Also given the bytes and the syncs.
        self.urgent = False  # Whether something should be written before the program goes on.

    def emit(self, event: Event, nbytes: int = 0, seconds: float = 0.0, syncs: int = 0) -> None:
        """Count an event in every watch, and charge it to the budgets that cover this thread."""
        now = time.time()
        for recorder in self.recorders:
            recorder.add(event, now, 1, nbytes, seconds, syncs)
            self.urgent |= recorder.urgent
        if self.on_event is not None:
            self.on_event(event, nbytes, syncs)
        if self.allowances:
            # A callback runs on a thread of the runtime's, which has no context.
            charged = self.allowances if isinstance(event, Callback) else self.own_allowances()
            for allowance in charged:
                allowance.add(event, nbytes, syncs)

    def own_allowances(self) -> Sequence[Allowance]:
        """Return the allowances of the budgets that cover this thread or task."""
        if not self.allowances:
            return ()
        return cast(Sequence[Allowance], current.get().budgets)

    def has_worker(self) -> bool:
        """Return whether this process is recorded as a worker, which may be killed at any moment."""
        return any(recorder.process.worker for recorder in self.recorders)

    def write_urgent(self) -> None:
        """Write what a crash should not lose. A worker writes everything."""
        self.urgent = self.has_worker()
        for recorder in self.recorders:
            if recorder.urgent or recorder.process.worker:
                recorder.write()

    def note_problem(self, error: Exception) -> None:
        """Tell every watch and budget that it has missed an event."""
        problem = f"an event could not be recorded: {type(error).__name__}: {error}"[:300]
        for recorder in self.recorders:
            recorder.note_problem(problem)
        for allowance in self.allowances:
            allowance.problem = problem
