"""Keeps, for each kind of call, what can be worked out once, and counts the calls until they are reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from jaxplace._jax import settings
from jaxplace._jax.hooks.listener import Dispatch
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Entry
from jaxplace._model import events
from jaxplace._model.events import LARGE
from jaxplace._model.programs import Program
from jaxplace._model.sites import Line
from jaxplace._watch.recorder import Recorder
from jaxplace._watch.reuse import Followed
from jaxplace._watch.waits import FETCHING


class Echo(NamedTuple):
    """An event that comes with a call, such as the upload of its batch."""

    event: events.Event
    nbytes: int
    syncs: int


@dataclass(eq=False, slots=True)
class CallRecord:
    """What a watch knows of one `Launch`. A warm call only adds to its counts, which keeps it quick."""

    event: events.Call
    program: Program | None
    large_inputs: list[int]  # Positions.
    large_outputs: list[int]
    is_work: bool  # False for an operation that only prepares a read.
    only_memory: str  # Empty if the call touches several.
    line: Line
    first_inputs: tuple[object, object]  # The first and last input of its first call, as entries or numbers.
    next_sample: int = 0  # The run of its producer at which to sample a step next.
    made_peak: bool = False  # If so, its results get their names as the next call's arguments.
    on_cpu: events.StepOnCpu | None = None
    followed: Followed | None = None
    # For a dry run that replays it: the events that each call brings with it, and the most that one has held.
    echoes: Sequence[Echo] = ()
    highest: int = 0
    # What the recorders have not been told yet.
    unreported: int = 0
    first_time: float = 0.0
    last_time: float = 0.0
    visits: int = 0
    replays: int = 0
    repetitions: int = -1  # The first call counts itself, though it repeats nothing.

    @classmethod
    def of(
        cls, launch: Launch, program: Program | None, dispatch: Dispatch, entries: Sequence[Entry | None]
    ) -> Self:
        """Return the record of a call that has been made for the first time."""
        producer = launch.producer
        location = producer.location
        number = launch.executable.number if launch.executable and program else None
        is_scoped = settings.thread_default_device() is not None
        has_one_memory = len(location.memories) == 1 and location.label == location.memory_label
        return cls(
            events.Call(producer.site, producer.name, location.label, producer.jitted, number, is_scoped),
            program,
            large_inputs=[i for i, entry in enumerate(entries) if entry and entry.footprint.nbytes >= LARGE],
            large_outputs=[i for i, origin in enumerate(launch.origins) if origin.footprint.nbytes >= LARGE],
            is_work=producer.jitted or producer.name not in FETCHING,
            only_memory=location.label if has_one_memory else "",
            line=producer.site.location,
            first_inputs=(_identity(entries, dispatch, 0), _identity(entries, dispatch, -1)),
        )

    def report(self, recorders: Sequence[Recorder]) -> None:
        """Tell the recorders of the calls since the last report."""
        call = self.event
        for recorder in recorders:
            recorder.add_calls(call, self.program, self.first_time, self.unreported, self.last_time)
            for event, nbytes, syncs in self.echoes if self.replays else ():
                recorder.add(
                    event, self.last_time, self.replays, nbytes * self.replays, 0, syncs * self.replays
                )
            if self.visits:
                recorder.add(events.Visit(call.site), self.first_time, self.visits)
            if self.repetitions > 0:
                recorder.add(events.Repetition(call.site, call.function), self.first_time, self.repetitions)
        self.unreported = 0
        self.visits = 0
        self.replays = 0
        self.repetitions = min(self.repetitions, 0)


def _identity(entries: Sequence[Entry | None], dispatch: Dispatch, position: int) -> object:
    """Return something that `is` the same for the same input, and keeps no array alive."""
    if not any(entries):
        return None
    if entries[position] is not None:
        return entries[position]
    value = dispatch.inputs[position]
    return value if isinstance(value, int | float) else None
