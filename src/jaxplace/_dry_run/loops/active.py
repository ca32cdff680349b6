"""Keeps what is known of the loops that are running: how far each has come, and what it saw on the way."""

import collections
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from jaxplace._dry_run.loops.conditions import Condition, Gap
from jaxplace._dry_run.program.syntax import Key
from jaxplace._model.events import SkippedCall
from jaxplace._model.sites import Line


@dataclass(eq=False)
class SourceLoop:
    """A loop in the source, with what its runs have in common."""

    key: Key
    iterations: int = 0  # Of its earlier runs, with those that were skipped.
    work: float = 0.0  # Of its earlier runs.
    was_cut: bool = False  # Whether it, or a loop inside it, has been cut short.
    programs_when_forced: int = -1
    longest: int = 0  # Of its runs, in iterations.
    rates: Mapping[SkippedCall, float] = field(default_factory=dict)  # Calls an iteration, in that run.


class Snapshot(NamedTuple):
    """How things stood between two iterations of a run."""

    ran: int
    work: float
    seconds: float
    peak: int
    programs: int
    calls: collections.Counter[SkippedCall]
    held: Mapping[Line, int]
    iterations: dict[SourceLoop, int]  # Of the loops that have been cut short.
    gaps: dict[Condition, Gap]  # How far each test is from ending this loop, or one around it.
    sizes: dict[str, int]  # The lengths of the lists and arrays in its frame.


class TermSample(NamedTuple):
    """What a term of a test depended on, in one iteration of a run."""

    ran: int
    evaluations: int
    fingerprint: Hashable
    gaps: dict[bool, Gap | None]  # For each outcome.


class RunState:
    """How far one run of a loop has come. Most runs are short, so all else has a default in the class."""

    loop: SourceLoop
    frame: FrameType
    is_generator = False
    ran = 0  # Iterations begun.
    length: int | None = None  # What its iterable has.
    is_ending = False  # It is being cut short.
    is_leaving = False  # It is in its last iteration, and should take a way out of its own.
    is_held_open = False  # A made-up value decides whether it ends.
    snapshots: list[Snapshot] = []  # noqa: RUF012  A run gets its own with its first snapshot, as it does `samples`.
    samples: dict[Condition, tuple[TermSample, TermSample]] = {}  # noqa: RUF012  The first and the latest.

    @property
    def is_in_last_iteration(self) -> bool:
        return self.is_leaving or self.ran == self.length


class _Thread(threading.local):
    def __init__(self) -> None:
        self.runs: list[RunState] = []  # Outermost first. A generator's stays here while it is suspended.


thread = _Thread()


def innermost(frame: FrameType) -> RunState | None:
    """Return the innermost run of the loops in a frame."""
    return next((run for run in reversed(thread.runs) if run.frame is frame), None)
