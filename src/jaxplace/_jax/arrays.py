"""Looks inside a `jax.Array` for its buffers, and makes one on given host memory."""

import ctypes
import importlib.util
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding

from jaxplace._jax import private
from jaxplace._jax.internals import hide_frames
from jaxplace._jax.private import Internal
from jaxplace._types import Device, HostArray

T = TypeVar("T")

_PRNG_MODULE = "prng" if importlib.util.find_spec("jax._src.prng") else "random.prng"  # It has moved.
_KeyArray = private.lookup(_PRNG_MODULE, "PRNGKeyArray")
_WRAPPERS = (_KeyArray, private.lookup("core", "Ref"))
_put = private.lookup("lib", "xla_client.batched_device_put")
_with_sharding = private.lookup("core", "update_aval_with_sharding")
_physical_aval = private.lookup("core", "physical_aval")
_physical_sharding = private.lookup("sharding_impls", "physical_sharding")
hide_frames(__file__)

# `block_until_ready` as it is before a watch hooks it.
unwatched_wait: Callable[[jax.Array], jax.Array] = private.lookup("array", "ArrayImpl.block_until_ready")
# Like `jax.typeof`, but it also takes whatever else has a shape and a dtype.
abstract_value: Callable[[object], ShapedArray] = private.lookup("core", "shaped_abstractify")
# Returns the two objects whose identities settle an array's shape, dtype and sharding, and is quick.
layout_key: Callable[[jax.Array], tuple[ShapedArray, Sharding]] = operator.attrgetter("aval", "_sharding")


def physical(value: T) -> T:
    """Return the array behind a PRNG key or a `jax.Ref`, and any other value as it is."""
    if type(value) not in _WRAPPERS:
        return value
    wrapper: Internal = value
    if type(wrapper) is _KeyArray:
        return cast(T, wrapper._base_array)
    return cast(T, physical(getattr(wrapper._refs, "_buf", None)))


def key_data_type(key: ShapedArray, sharding: Sharding) -> tuple[ShapedArray, Sharding]:
    """Return the type and the sharding of the data behind PRNG keys of this type and sharding."""
    return _physical_aval(key), _physical_sharding(key, sharding)


def wrap_key_data(data: jax.Array, key: ShapedArray) -> jax.Array:
    """Return PRNG keys of the type `key`, made from their data."""
    dtype: Internal = key.dtype
    keys: jax.Array = jax.random.wrap_key_data(data, impl=dtype._impl)
    return keys


def from_one_shard(
    aval: ShapedArray, sharding: Sharding, committed: bool
) -> Callable[[HostArray], jax.Array]:
    """Return a function that makes an array of this type, whose local shards are all one NumPy array.

    It passes no hook. XLA's CPU client adopts the NumPy array's memory if that is aligned.
    """
    devices: Sequence[Device] = list(sharding._addressable_device_assignment)
    placed = _with_sharding(aval, sharding)
    return lambda shard: _put(placed, sharding, [shard] * len(devices), devices, committed, enable_x64=True)


def pinned_bytes(count: int, device: Device) -> HostArray:
    """Return a writable NumPy array of bytes in a GPU's pinned host memory. It passes no hook.

    JAX has no call for this, so the memory is that of a `jax.Array` which nothing else can reach.
    """
    sharding = jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host")
    zeros = np.zeros(count, np.uint8)
    owner = from_one_shard(ShapedArray(zeros.shape, zeros.dtype), sharding, True)(zeros)
    memory: Internal = (ctypes.c_uint8 * count).from_address(*shard_pointers(owner))
    memory.owner = owner
    return np.frombuffer(memory, np.uint8)


def shard_pointers(array: Internal) -> list[int]:
    """Wait for an array, and return the address of each of its local buffers."""
    unwatched_wait(array)  # This raises the array's error, if it holds one. Asked for a pointer, XLA aborts.
    # For one device, `_arrays` would tie the array into a reference cycle, and so delay its release.
    shards = [array] if array.sharding.num_devices == 1 else array._arrays
    return [shard.unsafe_buffer_pointer() for shard in shards]


def ready_pointers(array: jax.Array) -> list[int] | None:
    """Return an array's addresses, [] if it is not ready, or None if it is deleted or holds an error."""
    if array.is_deleted():
        return None
    return _if_ready(shard_pointers, array, otherwise=list[int]())


def is_poisoned(array: jax.Array) -> bool:
    """Return whether the array holds an error in place of a value. This never waits."""
    return not array.is_deleted() and _if_ready(unwatched_wait, array, otherwise=array) is None


def _if_ready(wait: Callable[[jax.Array], T], array: Internal, otherwise: T) -> T | None:
    """Return `wait(array)` if that would not block, or None if the array's computation has failed."""
    try:
        return wait(array) if array.is_ready() else otherwise
    except jax.errors.JaxRuntimeError:
        return None
