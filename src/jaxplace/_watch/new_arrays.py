"""Follows a large array that was made from nothing, until it is used or moved."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxplace._ledger.footprint import Footprint
from jaxplace._ledger.ledger import Entry, History, Producer
from jaxplace._model.events import LARGE, MovedArrayUsed, NewArrayMoved
from jaxplace._model.sites import Site
from jaxplace._watch.sinks import Emit
from jaxplace._watch.waits import FETCHING

_LONGEST_INITIALISER = 16  # Eager operations. What takes more is the result of real work.
_ADJUSTING = FETCHING | {"multiply", "true_divide", "add", "subtract", "transpose"}


@dataclass(slots=True)
class _New:
    """What is known of an array that was made from nothing."""

    site: Site
    operations: int  # That made it, or 0 once it has been used or moved.
    jitted: bool = False
    uploaded: bool = False  # Whether it began as a NumPy array.
    moved: NewArrayMoved | None = None
    nbytes: int = 0


class NewArrays:
    """Reports a new array that is moved before it is used, as it could have been made in place."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._states: weakref.WeakKeyDictionary[History, _New] = weakref.WeakKeyDictionary()

    def _state(self, entry: Entry) -> _New | None:
        """Return what is known of an array, or of the array that it is a view of."""
        history = entry.history
        if history is None:
            return None
        return self._states.get(history) or self._states.get(history.original or history)

    def uploaded(self, entry: Entry) -> None:
        """Start to follow an array that has come from NumPy."""
        self._states[entry.details()] = _New(entry.origin.site, 1, uploaded=True)

    def computed(
        self, producer: Producer, inputs: Sequence[object], large: list[Entry], made: list[Entry]
    ) -> None:
        """Note a call's large inputs as used, and follow its large outputs if they are still new."""
        states = list(map(self._state, large))
        operations = 0
        if made and producer.location.accelerator:
            operations = _operations(producer, inputs, states)
        for entry in large:
            self.used(entry)
        if operations:
            uploaded = any(state and state.uploaded for state in states) or _uploads(inputs)
            for entry in made:
                self._states[entry.details()] = _New(producer.site, operations, producer.jitted, uploaded)

    def used(self, entry: Entry) -> None:
        """Stop following an array. If it had been moved, report that the original was needed too."""
        if state := self._state(entry):
            if state.moved:
                self._emit(MovedArrayUsed(state.site, state.moved), state.nbytes)
            state.operations = 0
            state.moved = None

    def moved(self, entry: Entry, target: Footprint, site: Site) -> None:
        """Note that an array was moved or split, and that the result shares nothing with it."""
        source = entry.footprint
        state = self._state(entry)
        if state and state.operations and len(source.location.devices) == 1 and source.nbytes >= LARGE:
            labels = source.location.label, target.location.memory_label
            state.operations = 0
            state.nbytes = source.nbytes
            state.moved = NewArrayMoved(state.site, site, *labels, state.jitted, state.uploaded)
            self._emit(state.moved, state.nbytes)


def _uploads(inputs: Sequence[object]) -> bool:
    """Return whether a call has a large NumPy array among its inputs."""
    return any(isinstance(x, np.ndarray) and x.nbytes >= LARGE for x in inputs)


def _operations(producer: Producer, inputs: Sequence[object], states: list[_New | None]) -> int:
    """Return how many operations built a call's results from nothing, or 0 if they come of real work."""
    depth = 0
    for state in states:
        if not state or not 0 < state.operations < _LONGEST_INITIALISER or producer.jitted:
            return 0
        if producer.name not in _ADJUSTING and state.site.location != producer.site.location:
            return 0
        depth = max(depth, state.operations)
    if producer.name not in FETCHING and _uploads(inputs):
        return 0
    return _LONGEST_INITIALISER if producer.jitted else depth + 1
