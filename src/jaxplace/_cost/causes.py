"""Completes a dry run's causes, so that they add up to the verdict's peak."""

from collections.abc import Iterable, Iterator

from jaxplace._cost import grouping
from jaxplace._cost.margins import Margin
from jaxplace._model import causes
from jaxplace._model.causes import Cause
from jaxplace._model.events import Broadcast
from jaxplace._model.memory import Bottleneck, BottleneckKind, Holder, Memory
from jaxplace._model.sites import UNKNOWN

_SAME_MOMENT = 0.98  # Of the peak. The dry run's own causes are from a level no lower than this.
_STATE = (causes.PARAMETERS, causes.OPTIMISER_STATE, causes.CACHE, causes.BATCH, causes.WEIGHTS_COPY)
_BETWEEN_CALLS = (*_STATE, causes.KEPT_ARRAYS, causes.EQUAL_ARRAYS)


def of_peak(margin: Margin) -> list[Cause]:
    """Return the causes of a verdict's peak, largest first."""
    memory = margin.use.memory
    of_others = max(0, margin.in_use - memory.peak)
    if margin.bottleneck and margin.peak != margin.in_use:
        found = _at_bottleneck(margin.bottleneck, memory, margin.peak - of_others)
    else:
        found = _in_use(memory)
    found.append(Cause(causes.KEPT_ARRAYS, UNKNOWN, of_others, "other processes", arrays=0))
    return sorted((cause for cause in found if cause.nbytes), key=lambda cause: -cause.nbytes)


def with_accidents(found: list[Cause], broadcasts: Iterable[Broadcast]) -> list[Cause]:
    """Return the causes, largest first, with each (N, N) array of an accidental broadcast blamed on it."""
    for broadcast in broadcasts:
        found = grouping.by_layer(_blamed_on(broadcast, cause) for cause in found)
    return sorted(found, key=lambda cause: -cause.nbytes)


def _blamed_on(broadcast: Broadcast, cause: Cause) -> Cause:
    if cause.dimensions[-2:] != [broadcast.length] * 2 or cause.cause in _STATE:
        return cause
    return Cause(causes.BROADCAST, broadcast.site, cause.nbytes, "", cause.shape, cause.arrays)


def _in_use(memory: Memory) -> list[Cause]:
    """Return the causes of the most that was in use."""
    found = grouping.at_most(memory.causes, memory.peak)
    if not found:  # A peak that is too small to be explained is still known by line.
        for site, nbytes, is_temporary in memory.holders:
            cause = causes.TEMPORARIES if is_temporary else causes.KEPT_ARRAYS
            found.append(Cause(cause, site, nbytes, arrays=0))
    rest = memory.peak - sum(cause.nbytes for cause in found)
    return [*found, Cause(causes.KEPT_ARRAYS, UNKNOWN, rest, "other arrays", arrays=0)]


def _at_bottleneck(bottleneck: Bottleneck, memory: Memory, total: int) -> list[Cause]:
    """Return the causes at a bottleneck. The part of `total` that no array holds is fragmentation."""
    site = bottleneck.site
    level = bottleneck.in_use + bottleneck.nbytes
    if tuning := bottleneck.tuning:
        copies = Cause(
            causes.AUTOTUNING, bottleneck.source, bottleneck.nbytes, tuning.operation, tuning.shape
        )
        found = [*_held(bottleneck, memory), copies._replace(arrays=len(tuning.sizes))]
    elif bottleneck.kind == BottleneckKind.PINNED:
        holders = [*bottleneck.holders, Holder(site, bottleneck.nbytes)]
        found = grouping.by_layer(Cause(causes.PINNED, each.site, each.nbytes, arrays=0) for each in holders)
    elif level >= _SAME_MOMENT * memory.peak:
        found = _in_use(memory)
    else:
        found = [*_held(bottleneck, memory), Cause(causes.KEPT_ARRAYS, site, bottleneck.nbytes, arrays=0)]
    found = grouping.at_most(found, total)
    rest = total - sum(cause.nbytes for cause in found)
    source = UNKNOWN if tuning else bottleneck.source
    return [*found, Cause(causes.FRAGMENTATION, source, rest, arrays=0)]


def _held(bottleneck: Bottleneck, memory: Memory) -> Iterator[Cause]:
    """Yield what each line holds, under the cause and name that its arrays have at the peak."""
    known = {
        cause.site.location: cause
        for cause in sorted(memory.causes, key=lambda cause: cause.nbytes)
        if cause.cause in _BETWEEN_CALLS
    }
    for site, nbytes, _ in bottleneck.holders:
        like = known.get(site.location, Cause(causes.KEPT_ARRAYS, site, 0))
        yield Cause(like.cause, site, nbytes, like.name, arrays=0)
