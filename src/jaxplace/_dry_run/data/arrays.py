"""The made-up NumPy arrays of declared data. They are doubtful, so none decides a shape unnoticed.

Floats lie between 0 and 1. Integers are 0 or 1, which is in range for any vocabulary and any set of classes.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from jaxplace._dry_run import hollow
from jaxplace._dry_run.data import unread
from jaxplace._dry_run.data.unread import Array, Function
from jaxplace._dry_run.doubt import numbers, uses
from jaxplace._model.events import LARGE
from jaxplace._model.sites import Site

_STARTS = 65_521  # Offsets into the pattern, taken in turn so that batches differ. It is a prime.
_SAMPLE = 8  # Elements along each axis, from which a large array's statistics are taken.
_made = itertools.count()


def make(shape: tuple[int, ...], dtype: DTypeLike, source: Site) -> Array:
    """Return a made-up array. A large one takes no memory."""
    dtype = np.dtype(dtype)
    size = math.prod(shape)
    array: Small
    if size * dtype.itemsize >= LARGE:
        array = unread.of(hollow.zeros(shape, dtype)).view(Large)
    else:
        start = next(_made) % _STARTS
        array = _pattern(dtype)[start : start + size].reshape(shape).copy().view(Small)
    array.source = source
    return array


@functools.cache
def _pattern(dtype: np.dtype[np.generic]) -> Array:
    """Return the seeded values of which every small array of this type is a slice."""
    numbers.KINDS.update((Small, Large))
    drawn = np.random.default_rng(0).uniform(0.01, 0.99, LARGE // dtype.itemsize + _STARTS)
    return (drawn if unread.is_floating(dtype) else drawn > 0.5).astype(dtype)


class Small(numbers.DoubtfulArray):
    """A declared array. It also passes for a tensor of TensorFlow's or PyTorch's, as loaders give those."""

    def numpy(self) -> Self:
        return self

    _numpy = numpy


def _reduction(name: str) -> Function:
    """Return a method such as `mean`, which looks at a sample in place of all the elements."""

    def reduce(self: "Large", axis: Any = None, *args: object, **kwargs: Any) -> object:
        result = getattr(self.sample(), name)(axis, *args, **kwargs)
        if np.ndim(result) == 0:
            return result
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        kept = [1 if position in axes else size for position, size in enumerate(self.shape)]
        if not kwargs.get("keepdims"):
            kept = [size for position, size in enumerate(kept) if position not in axes]
        return self.stand_in(tuple(kept), result.dtype)

    return reduce


class Large(unread.Unread, Small):
    """A declared array that takes no memory. Operations on it give made-up arrays of the right shape."""

    element: bool | None = None  # What all its elements are, if that is known.

    def __array_finalize__(self, parent: object) -> None:
        self.is_made_up = True
        self.source = getattr(parent, "source", self.source)

    def stand_in(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        array = make(shape, dtype, self.source)
        if self.element is not None:
            array.fill(self.element)
        return array

    def sample(self) -> Array:
        """Return a small array with as many axes."""
        return self.stand_in(tuple(min(size, _SAMPLE) for size in self.shape), self.dtype)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not slice and np.result_type(getattr(index, "dtype", int)) == np.bool_:
            uses.size(self.source)
            return self.copy()  # The most that a mask could select.
        part = super().__getitem__(index)
        if isinstance(part, Large) and part.nbytes >= LARGE:
            return part
        made = self.stand_in(part.shape, part.dtype)
        return made if made.ndim else made[()]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        result = super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        if ufunc in (np.isnan, np.isinf, np.isfinite) and isinstance(result, Large):
            result.element = ufunc is np.isfinite
        return numbers.doubt(result, self.source)

    def __array_function__(
        self, function: Function, types: Any, args: Any, kwargs: Mapping[str, Any]
    ) -> object:
        if function in numbers.SELECTING or (function is np.where and len(args) == 1):
            return function(*(each.sample() if each is self else each for each in args), **kwargs)
        if function is np.where:
            dtype = np.result_type(*numbers.plain(args[1:]))
            return self.stand_in(np.broadcast_shapes(*map(np.shape, args)), dtype)
        if function is np.pad and len(args) > 1:
            widths = np.broadcast_to(args[1], (self.ndim, 2)).sum(axis=1)
            return self.stand_in(tuple((widths + self.shape).tolist()), self.dtype)
        if function in (np.concatenate, np.copy):
            return super().__array_function__(function, types, args, kwargs)
        # NumPy implements most other functions with the methods above, so they copy nothing.
        result = np.ndarray.__array_function__(self, function, (np.ndarray,), args, kwargs)
        return result if function in numbers.OF_SHAPES else numbers.doubt(result, self.source)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return make, (self.shape, self.dtype, self.source)  # As a loader's worker sends it.


for _name in ("min", "max", "sum", "mean", "std", "var", "any", "all", "argmin", "argmax"):
    setattr(Large, _name, _reduction(_name))
