"""Makes hollow arrays: true `jax.Array`s whose shards all lie on one read-only mapping of zeros.

They cost no memory at any size. Each has a recipe, which says how its value would be computed.
"""

import contextlib
import functools
import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding

from jaxplace._devices.large import is_large
from jaxplace._dry_run.recipes import Recipe
from jaxplace._jax import arrays, internals
from jaxplace._jax.arrays import physical, shard_pointers
from jaxplace._jax.backends import ArrayImpl
from jaxplace._jax.hooks.listener import thread
from jaxplace._types import DType, HostArray, Shape

_MAPPED_BYTES = 2**42
_ALIGNMENT = 64  # XLA's CPU client adopts memory that starts on this boundary.
_RECIPE = "_jaxplace_recipe"  # An attribute of an array. It is None once the array is known to be real.

_arrays_made = itertools.count()


class _Mapping(NamedTuple):
    """The read-only mapping of zeros, which takes address space and no memory."""

    zeros: HostArray
    addresses: range


class _Shard(np.ndarray):
    """The memory of one hollow array. XLA keeps it for as long as any `jax.Array` is a view of it."""

    recipe: Recipe


_shards: weakref.WeakValueDictionary[int, _Shard] = weakref.WeakValueDictionary()  # By address.


@functools.cache
def _mapping() -> _Mapping:
    memory = mmap.mmap(-1, _MAPPED_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=mmap.PROT_READ)
    zeros = np.frombuffer(memory, np.uint8)
    return _Mapping(zeros, range(zeros.ctypes.data, zeros.ctypes.data + _MAPPED_BYTES))


def zeros(shape: Shape, dtype: DType) -> HostArray:
    """Return a read-only NumPy array that takes no memory."""
    is_too_large = math.prod(shape) * np.dtype(dtype).itemsize > _MAPPED_BYTES // 2
    strides = [0] * len(shape) if is_too_large else None
    return np.ndarray(shape, dtype, _mapping().zeros, _next_offset(), strides)


def _next_offset() -> int:
    return next(_arrays_made) % 2**30 * _ALIGNMENT  # Arrays with one address would seem to share a buffer.


def is_zeros(value: HostArray) -> bool:
    """Return whether a NumPy array is one that `zeros` returned, or a view of one."""
    return value.ctypes.data in _mapping().addresses


def maker(aval: ShapedArray, sharding: Sharding, committed: bool = True) -> Callable[..., object]:
    """Return a function that makes hollow arrays of one kind, each with the recipe given or an empty one."""
    if not hasattr(aval, "dtype"):
        return jax.lax.create_token
    if aval.dtype == jax.dtypes.float0:
        return lambda recipe=None: np.zeros(aval.shape, aval.dtype)
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        make_data = _plain_maker(*arrays.key_data_type(aval, sharding), committed)
        return lambda recipe=None: arrays.wrap_key_data(make_data(recipe), aval)
    return _plain_maker(aval, sharding, committed)


def _plain_maker(aval: ShapedArray, sharding: Sharding, committed: bool) -> Callable[..., jax.Array]:
    """Do what `maker` does, for a dtype that NumPy has."""
    shard_shape = sharding.shard_shape(aval.shape)
    from_one_shard = arrays.from_one_shard(aval, sharding, committed)

    def make(recipe: Recipe | None = None) -> jax.Array:
        start = _next_offset()
        shard = _Shard(shard_shape, aval.dtype, _mapping().zeros, start)
        shard.recipe = recipe or Recipe(aval.shape, aval.dtype)
        _shards[_mapping().addresses[start]] = shard
        array = from_one_shard(shard)
        set_recipe(array, shard.recipe)
        return array

    return make


def set_recipe(array: object, recipe: Recipe | None) -> None:
    """Give an array a recipe or, with None, mark it as real."""
    physical(array).__dict__[_RECIPE] = recipe


def recipe_of(value: object) -> Recipe | None:
    """Return the recipe of a hollow array, and None for anything else."""
    array = physical(value)
    if type(array) is not ArrayImpl:
        return None
    known: dict[str, Recipe | None] = array.__dict__
    if _RECIPE not in known:  # JAX made this one, perhaps as a view of a hollow array's shards.
        known[_RECIPE] = _recipe_of_view(array)
    return known[_RECIPE]


def unwatched_value(array: jax.Array) -> HostArray | None:
    """Return a real array's value, unheard by any watch, or None if it is deleted or on other hosts."""
    with unwatched(), contextlib.suppress(RuntimeError):
        return np.asarray(array)
    return None


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hide the reads in this block from a watch and from the program's transfer guard."""
    was_quiet = thread.quiet
    thread.quiet = True
    try:
        with jax.transfer_guard("allow"):
            yield
    finally:
        thread.quiet = was_quiet


def is_hollow(value: object) -> bool:
    return recipe_of(value) is not None


def _recipe_of_view(array: jax.Array) -> Recipe | None:
    """Return the recipe of an array that lies on the mapping of zeros, and None for a real one."""
    if array.is_deleted() or not array.size or not _mapping.cache_info().currsize:
        return None
    unknown = Recipe(array.shape, array.dtype)
    if jax.dtypes.itemsize_bits(array.dtype) < 8:  # XLA packs those, and so copies them. Go by the size.
        if is_large(array.size, internals.device_order(array.sharding)):
            return unknown
        return None
    pointers = set(shard_pointers(array))
    if not any(pointer in _mapping().addresses for pointer in pointers):
        return None
    shard = _shards.get(pointers.pop())
    if shard is not None and not pointers and shard.recipe.shape == array.shape:  # It is the whole array.
        return shard.recipe
    return unknown
