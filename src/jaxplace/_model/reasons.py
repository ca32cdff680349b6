"""Why a dry run cannot speak for the whole program, and what it did in place of the real thing.

Each is a type, and `_report/reasons.py` puts it into words. Those that a dry run records are events.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jaxplace._model.events import Event, event
from jaxplace._model.sites import Site


@dataclass(frozen=True)
class Obstacle(Event):
    """Something that rules out "fits"."""


@event
class ShapeFromMadeUp(Obstacle):
    """A value that was made up at `source` decided a size here, and a program was compiled afterwards."""

    kind = "made-up-shape"
    source: Site


@event
class BranchNotTaken(Obstacle):
    """A side of this branch never ran, and could not be shown to leave the accelerator alone."""

    kind = "not-taken"
    source: Site | None = None  # Of the made-up value that decided it. Otherwise a loop was cut short.


@event
class LoopEndedByMadeUp(Obstacle):
    """This loop's iterator ran out because of a value that was made up at `source`."""

    kind = "made-up-end"
    source: Site


@event
class ShapeFromSkipped(Obstacle):
    """A size here followed the number of iterations that ran of the loop at `loop`, and not its length."""

    kind = "skipped-shape"
    loop: Site


@event
class GrowsWithoutEnd(Obstacle):
    """This loop keeps so many bytes more at each iteration, and its length is not known."""

    kind = "endless-growth"
    rate: int
    full_at: int  # The iteration.


@dataclass(frozen=True)
class OutgrowsTheRun(Obstacle):
    """This line keeps so many bytes more at each step, which would fill the device before `--total-steps`."""

    rate: int
    full_at: int  # The step.


@event
class RareGrowth(Obstacle):
    """This line keeps more memory each time that a rare branch runs, which it does at no known rate."""

    kind = "rare-growth"


@event
class ShapesKeepGrowing(Obstacle):
    """This loop was still compiling larger programs when it was cut short."""

    kind = "growing-shapes"


@event
class WorkerDied(Obstacle):
    """A thread or a pool's task raised here. Its message is left out, as it may show the program's data."""

    kind = "worker-died"
    is_task: bool
    exception: str
    path: str = ""  # The file that an `OSError` names.


@event
class ChildFailed(Obstacle):
    """A process that this line started exited with this status."""

    kind = "child-failed"
    status: int


@dataclass(frozen=True)
class Override(Event):
    """A dry run chose a side of the branch on this line."""


@event
class CheckWaived(Override):
    """This check was taken to pass."""

    kind = "waived"
    source: Site | None = None  # Of the made-up value that it tests. Otherwise a loop was cut short.


@event
class ExitRefused(Override):
    """A value that was made up at `source` decides whether a loop ends here, so the loop went on."""

    kind = "exit-refused"
    source: Site


@event
class BranchForced(Override):
    """This branch was taken by force, as the iterations that come to it were skipped."""

    kind = "forced"


@event
class DoubtLost(Event):
    """A value that may have been made up, at `source` or later, came back here as if it were real."""

    kind = "doubt-lost"
    source: Site


class Interrupted(NamedTuple):
    """`fit` stopped the program."""

    by: str  # "--timeout", or a signal's name.


class NoTrace(NamedTuple):
    """The program ended before it could record anything."""


class NoAccelerator(NamedTuple):
    """The program never opened the accelerator."""


class NoRealWork(NamedTuple):
    """The program only set things up."""

    uncalled: tuple[str, ...]  # The functions that it jitted.


class Unfinished(NamedTuple):
    """A process crashed or was killed, or its trace is not whole."""

    excused: int  # How many of the crashes left no work undone.


class OffTheAccelerator(NamedTuple):
    """The program's main work ran on the CPU, though it did not ask for that."""


Reason = Event | Interrupted | NoTrace | NoAccelerator | NoRealWork | Unfinished | OffTheAccelerator


class Skipped(NamedTuple):
    """How much of the program a dry run left out."""

    ran: int
    others: int | None  # None if a loop is endless, or its length is not known.
    are_steps: bool  # Otherwise these count the iterations of a loop that makes no steps.
