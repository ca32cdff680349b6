"""Defines the changes to a program that `fit` offers."""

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


class Patch(NamedTuple):
    """The chosen fixes together, and what a dry run of the patched program showed."""

    diff: str
    fits: bool | None
    peak_bytes: int
    step_seconds: float | None
    run_seconds: float | None
    run_cost: float | None
    trials: int  # The dry runs that the search made, after the one of the program as it is.
    near: bool
    original_peak_bytes: int
    original_step_seconds: float | None
    limit_bytes: int | None = None  # The patched program's, which may not be the original's.
    cheapest: str = ""  # If the patched program does not fit: the cheapest hardware that it does fit.
