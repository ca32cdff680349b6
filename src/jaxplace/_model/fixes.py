"""Defines the changes to a program that `fit` offers."""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Fix(NamedTuple):
    """An edit of the user's source that answers a cause, or advice where no edit is plain."""

    fix: str  # Its kind, such as "checkpoint".
    file: str
    line: int
    message: str
    diff: str = ""  # A unified diff of this edit alone. Empty for advice.
    safe: bool = False
    tried: bool = False
    applied: bool = False  # `--fix` wrote it.
    peak_bytes: int | None = None  # From a dry run with this fix and those chosen until then.
    step_seconds: float | None = None
    chosen: bool = False  # It is part of the patch.
    code: str = ""  # What to write, for advice.
    cause_seconds: float | None = None  # Of an untried fix for time: what its cause takes of a step or a run.
    fits: bool | None = None  # The verdict of that dry run, if it was tried.


class Drawback(enum.StrEnum):
    """Why a fix that was tried is not in the patch."""

    CLASH = "clash"
    CRASH = "crash"
    ONE_HOST = "one-host"
    UNSIZED = "unsized"
    CONSTANTS = "constants"
    MORE_ARRAYS = "more-arrays"
    RECOMPILES = "recompiles"
    OTHER_BATCH = "other-batch"
    NO_SAVING = "no-saving"
    OVERFLOWS = "overflows"
    SLOWER = "slower"
    NO_GAIN = "no-gain"
    WITHIN_ERROR = "within-error"
    NEEDLESS = "needless"

    @property
    def is_breakage(self) -> bool:
        """Whether the edited program does not work, so that no other fix could make this one help."""
        failures = self.CLASH, self.CRASH, self.ONE_HOST, self.UNSIZED
        return self in (*failures, self.CONSTANTS, self.MORE_ARRAYS, self.RECOMPILES)


class Dropped(NamedTuple):
    """A fix that was tried, and is not in the patch."""

    fix: str
    file: str
    line: int
    message: str
    drawback: Drawback
    reason: str  # The drawback in words, with its figures.


class Patch(NamedTuple):
    """The chosen fixes together, and what a dry run of the patched program showed."""

    diff: str
    fits: bool | None
    peak_bytes: int
    step_seconds: float | None
    run_seconds: float | None
    run_cost: float | None
    trials: int  # The edited programs that the search looked at.
    near: bool
    original_peak_bytes: int
    original_step_seconds: float | None
    limit_bytes: int | None = None  # The patched program's, which may not be the original's.
    cheapest: str = ""  # If the patched program does not fit: the cheapest hardware that it does fit.
    cheaper: str = ""  # If it does fit: other hardware on which it surely costs less.
    cheaper_share: float | None = None  # What the same work costs there, as a share of its cost here.
    original_run_seconds: float | None = None
    dropped: Sequence[Dropped] = ()
    original_fits: bool | None = None
    condition: str | None = None  # What `fits` rests on, if a loop was cut short.
    run_steps: int | None = None
    unsafe_allowed: bool = False  # By `--unsafe-fixes`.
    stopped_by: str | None = None  # "--timeout" or a signal's name, if the search did not come to its end.
