"""Finds among the arrays at a peak those that only repeat others: equal arrays, and a copy of the weights."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxplace._ledger.ledger import Origin
from jaxplace._model import causes
from jaxplace._model.causes import Cause

_FEWEST = 3  # Arrays. Fewer may be alike by chance.
_MOST_OF_THE_WEIGHTS = 0.9


class Explained(NamedTuple):
    """One array, with its cause."""

    cause: Cause
    has_path: bool  # Whether the cause's name is a pytree path.
    origin: Origin
    fingerprint: int | None
    is_updated: bool  # Whether a step returned it in place of an argument.


def named(arrays: Sequence[Explained]) -> list[Explained]:
    """Return the arrays, with a cause that says so for those that repeat others."""
    found = list(arrays)
    for find, cause in (
        (_equal, causes.EQUAL_ARRAYS),
        (_first_weights, causes.WEIGHTS_COPY),
        (_unused_weights, causes.WEIGHTS_COPY),
    ):
        for index in list(find(found)):
            found[index] = found[index]._replace(cause=found[index].cause._replace(cause=cause))
    return found


def _equal(arrays: Sequence[Explained]) -> Iterator[int]:
    """Yield the arrays of each line that has made nothing but equal ones, such as a mask for each layer.

    A step's arguments only count if they are masks: any others may be state that starts out equal.
    """
    by_origin = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        if array.cause.shape.startswith("pred") or (
            array.cause.cause == causes.KEPT_ARRAYS and not array.has_path
        ):
            by_origin[array.origin].append(index)
    for indices in by_origin.values():
        known = [arrays[index].fingerprint for index in indices if arrays[index].fingerprint is not None]
        if len(known) >= _FEWEST and len(set(known)) == 1:
            yield from indices


def _first_weights(arrays: Sequence[Explained]) -> Iterator[int]:
    """Yield the weights that the first step took, if the program still has them beside the updated ones."""
    weights = [(index, array) for index, array in enumerate(arrays) if array.cause.cause == causes.PARAMETERS]
    updated = {(array.cause.name, array.origin.footprint.shape) for _, array in weights if array.is_updated}
    first = collections.defaultdict(list)
    for index, array in weights:
        if not array.is_updated:
            first[array.cause.name, array.origin.footprint.shape].append(index)
    # Several of one name are layers, which take turns as a function's argument.
    yield from (indices[0] for key, indices in first.items() if key in updated and len(indices) == 1)


def _unused_weights(arrays: Sequence[Explained]) -> Iterator[int]:
    """Yield unused arrays that match nearly all the weights in shape, such as the originals of a cast."""
    weights = [each.origin.footprint for each in arrays if each.cause.cause == causes.PARAMETERS]
    wanted = collections.Counter(footprint.shape for footprint in weights)
    alive = collections.Counter(each.origin.producer for each in arrays)
    copies = []
    for index, array in enumerate(arrays):
        producer = array.origin.producer
        shape = array.origin.footprint.shape
        # An optimiser outside `jit` has such arrays too. They start as zeros, and are made anew at each step.
        is_state = producer and (producer.name == "broadcast_in_dim" or producer.runs > alive[producer])
        if array.cause.cause == causes.KEPT_ARRAYS and not array.has_path and not is_state and wanted[shape]:
            wanted[shape] -= 1
            copies.append(index)
    elements = sum(math.prod(arrays[index].origin.footprint.shape) for index in copies)
    if len(copies) >= _FEWEST and elements >= _MOST_OF_THE_WEIGHTS * sum(
        math.prod(each.shape) for each in weights
    ):
        yield from copies
