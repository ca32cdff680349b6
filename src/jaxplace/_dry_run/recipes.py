"""Remembers how each hollow array would have been computed, so that it can be if the program reads it.

A recipe refers to other recipes and to copies on the host, never to a `jax.Array`. Keeping one of those alive
would raise the peak.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxplace._jax.jaxprs import Jaxpr
from jaxplace._model.events import LARGE
from jaxplace._types import DType, HostArray, Shape

LARGEST_COPY = 256 * 2**20  # Bytes.
_MOST_KEPT = 512 * 2**20
_TOO_SMALL_TO_COUNT = 1024
_LONGEST_CHAIN = 4096  # Calls. A longer history could not be replayed in a few seconds anyway.
_LONGEST_COMPARED = 30  # Calls. A mask or a table of positions takes about ten.


@dataclass(eq=False, slots=True)
class Demand:
    """How many more calls of one program are to write recipes, before its calls may be replayed."""

    calls: int
    after_a_read: int  # What `calls` goes back to when a value is computed from one of them.


@dataclass(eq=False, slots=True)
class DeferredCall:
    """One call that was not run."""

    jaxpr: Callable[[], Jaxpr | None]  # Returns None once JAX has dropped a jaxpr that closes over arrays.
    inputs: Sequence["Recipe | None"]
    depth: int  # The number of calls in the longest chain that leads to it.
    demand: Demand

    @classmethod
    def of(
        cls, jaxpr: Callable[[], Jaxpr | None], inputs: Sequence["Recipe | None"], demand: Demand
    ) -> "DeferredCall | None":
        """Return the record of a call, or None if its history has become too long to keep."""
        depth = 1 + max((x.computation.depth for x in inputs if x and x.computation), default=0)
        return cls(jaxpr, inputs, depth, demand) if depth <= _LONGEST_CHAIN else None


@dataclass(eq=False, slots=True, weakref_slot=True)
class Recipe:
    """An array's value, the call that would give it, or neither. A PRNG key is described by its data."""

    shape: Shape
    dtype: DType
    computation: DeferredCall | None = None
    position: int = 0  # Among that call's outputs.
    value: HostArray | None = None
    is_made_up: bool = False
    is_replayed: bool = False  # Then `computation` is an earlier call, which only shows what is believable.


class _Store:
    """Bounds the host memory that recipes' values take, by forgetting the oldest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: collections.deque[tuple[weakref.ref[Recipe], int]] = collections.deque()
        self._nbytes = 0

    def cache_value(self, recipe: Recipe, value: HostArray) -> None:
        """Set `recipe.value`, which may be evicted later."""
        value.flags.writeable = False  # As JAX's own values are.
        recipe.value = value
        if value.nbytes < _TOO_SMALL_TO_COUNT:
            return
        with self._lock:
            if self._nbytes + value.nbytes > _MOST_KEPT:
                self._kept = collections.deque(pair for pair in self._kept if pair[0]() is not None)
                self._nbytes = sum(nbytes for _, nbytes in self._kept)
            while self._kept and self._nbytes + value.nbytes > _MOST_KEPT:
                reference, nbytes = self._kept.popleft()
                self._nbytes -= nbytes
                if (oldest := reference()) is not None:
                    oldest.value = None
            self._kept.append((weakref.ref(recipe), value.nbytes))
            self._nbytes += value.nbytes


cache_value = _Store().cache_value


def fingerprint(recipe: Recipe | None) -> int | None:
    """Return a number that is the same for arrays which were computed alike, from the same small values.

    It is None if that is not known, and for a plain fill, which is the start of some state as a rule.
    """

    @functools.cache
    def of(recipe: Recipe | None) -> int | None:
        if recipe is None or recipe.is_made_up or recipe.is_replayed:
            return None
        if (computation := recipe.computation) and computation.depth <= _LONGEST_COMPARED:
            inputs = tuple(map(of, computation.inputs))
            return None if None in inputs else hash((computation.demand, recipe.position, inputs))
        if recipe.value is not None and recipe.value.nbytes <= LARGE:
            return hash((recipe.shape, recipe.value.tobytes()))
        return None

    computation = recipe.computation if recipe else None
    is_fill = computation is None or not any(each and each.shape for each in computation.inputs)
    return None if is_fill else of(recipe)


def of_copy(value: object, dtype: DType) -> Recipe:
    """Return the recipe of a value on the host. It holds a copy, as the program may change it."""
    copy = np.array(value, dtype)
    recipe = Recipe(copy.shape, copy.dtype)
    cache_value(recipe, copy)
    return recipe
