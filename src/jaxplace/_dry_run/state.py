"""What the parts of a dry run share in one process, and what they need of the accelerator."""

import collections
from collections.abc import Callable, Mapping
from typing import Protocol

from jaxplace._model.events import Event, SkippedCall
from jaxplace._model.reasons import ShapeFromMadeUp
from jaxplace._model.sites import Line, Site


class Accelerator(Protocol):
    """The dry run's view of the stand-in."""

    @property
    def limit(self) -> int: ...
    @property
    def peak(self) -> int: ...
    @property
    def programs(self) -> int:
        """How many large programs have been compiled."""

    def calls(self) -> collections.Counter[SkippedCall]:
        """Return how often each call has been made or skipped, as the event that would skip it."""

    def held(self) -> Mapping[Line, int]:
        """Return what each line holds on the fullest device."""

    def hold(self, line: Line, nbytes: int) -> int:
        """Count what skipped iterations would have kept, while the line's arrays live. Return how much."""

    def may_skip(self, calls: Mapping[SkippedCall, int]) -> bool:
        """Return whether this thread may now skip iterations that make these calls."""

    def record(self, event: Event, count: int = 1) -> None: ...


class _DryRun:
    def __init__(self) -> None:
        self.accelerator: Accelerator | None = None  # It is there once the program has imported JAX.
        self.running_loops = 0  # In rewritten code.
        self.doubtful_sizes: set[ShapeFromMadeUp] = set()  # Since the last program was compiled.
        # For each loop that was cut short: the counts that it left too low, and by what factor.
        self.short_lengths: dict[Site, tuple[set[int], float]] = {}
        # Given a file and a function in it, this returns the name by which `--data` declares that, if any.
        self.declared_name: Callable[[str, str], str | None] = lambda file, function: None

    def record(self, event: Event, count: int = 1) -> None:
        if self.accelerator is not None:
            self.accelerator.record(event, count)


dry_run = _DryRun()
DOUBTFUL_KINDS: set[type] = set()  # The classes of doubtful values. It is empty until the program has one.
