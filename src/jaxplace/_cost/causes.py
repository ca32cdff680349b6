"""Completes a dry run's causes, so that they add up to the verdict's peak."""

from jaxplace._cost import grouping
from jaxplace._model import causes
from jaxplace._model.causes import Cause
from jaxplace._model.memory import Memory
from jaxplace._model.sites import UNKNOWN


def of_peak(memory: Memory, peak_bytes: int) -> list[Cause]:
    """Return the causes of a peak, largest first. `peak_bytes` includes what other processes hold."""
    found = grouping.at_most(memory.causes, memory.peak)
    if not found:  # A peak that is too small to be explained is still known by line.
        for site, nbytes, is_temporary in memory.holders:
            cause = causes.TEMPORARIES if is_temporary else causes.KEPT_ARRAYS
            found.append(Cause(cause, site, nbytes, arrays=0))
    # The causes are from a moment within 2% of the peak.
    rest = memory.peak - sum(cause.nbytes for cause in found)
    found.append(Cause(causes.KEPT_ARRAYS, UNKNOWN, rest, "other arrays", arrays=0))
    found.append(Cause(causes.KEPT_ARRAYS, UNKNOWN, peak_bytes - memory.peak, "other processes", arrays=0))
    return sorted((cause for cause in found if cause.nbytes), key=lambda cause: -cause.nbytes)
