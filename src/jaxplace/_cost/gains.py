"""Decides whether an edit makes a program faster by more than the time model could be wrong."""

import collections
import math
from collections.abc import Sequence

from jaxplace._cost import ranges
from jaxplace._model import kernels, times
from jaxplace._model.sites import UNKNOWN
from jaxplace._model.times import Forecast, TimeShare

_UNCHANGED = 0.02  # Work on a line whose time moves by less than this share is taken to be the same work.
_PYTHON_NOISE = 0.3  # Roughly the share by which two dry runs of one program differ, on a busy machine.
_WORTH_AN_EDIT = 0.02  # Of the time.


def alike(first: Forecast | None, second: Forecast | None) -> tuple[list[TimeShare], list[TimeShare]]:
    """Return the parts of two forecasts for the same span: the whole run if both know it, or else a step."""
    if first and second and first.run and second.run:
        return first.run_parts, second.run_parts
    if first and second and first.step and second.step:
        return first.parts, second.parts
    return [], []


def totals(first: Forecast | None, second: Forecast | None) -> tuple[float, float]:
    """Return both forecasts' seconds. Their Python is measured, so a small difference in it is left out."""
    spans = alike(first, second)
    ours, theirs = (sum(part.seconds for part in parts) for parts in spans)
    our_python, their_python = (sum(p.seconds for p in parts if p.work == times.PYTHON) for parts in spans)
    if math.isclose(our_python, their_python, rel_tol=_PYTHON_NOISE, abs_tol=_PYTHON_NOISE**2 * theirs):
        ours += their_python - our_python
    return ours, theirs


def is_sure(before: Forecast | None, after: Forecast | None) -> bool:
    """Return whether time is saved even if the model is as wrong as it has been measured to be.

    Work that the edit left alone has the same error in both, which cancels. Of the rest, a kind of work that
    shrank saves only what lies beyond its error, and one that grew costs its growth with its error on top.
    Products that are no longer computed at all, as under a gentler checkpoint, save their least time.
    """
    old_parts, new_parts = alike(before, after)
    if not (before and after and old_parts):
        return False
    old, new = _by_line(old_parts), _by_line(new_parts)
    changed: dict[TimeShare, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    for key in dict.fromkeys([*old, *new]):
        if not math.isclose(old[key], new[key], rel_tol=_UNCHANGED):
            changed[key[0]][0] += old[key]
            changed[key[0]][1] += new[key]
    left_out = max(1 - after.flops / before.flops, 0) if before.flops else 0
    saved = 0.0
    for work, (was, now) in changed.items():
        error = ranges.error(work, rough=before.rough)
        gone = min(was - now, left_out * was) if work.work == kernels.PRODUCT else 0
        saved += max(was / error - now, gone / error) if now < was else (was - now) * error
    return saved > _WORTH_AN_EDIT * sum(old.values())


def _by_line(parts: Sequence[TimeShare]) -> dict[tuple[TimeShare, str], float]:
    """Return the seconds by kind of work and by a line's text, which stays as it is if the line moves."""
    seconds: dict[tuple[TimeShare, str], float] = collections.defaultdict(float)
    for part in parts:
        seconds[part._replace(site=UNKNOWN, seconds=0.0), part.site.source] += part.seconds
    return seconds
