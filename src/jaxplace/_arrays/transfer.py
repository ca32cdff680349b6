"""Moves one array.

`jax.device_put` decides for itself which buffers to share, and lets the stand-in share the host's. So each
route here is one on which the sharing is known.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxplace._arrays import shardings
from jaxplace._arrays.leaves import HostArray, device_dtype, is_key
from jaxplace._arrays.planning import ALIGNMENT
from jaxplace._jax import arrays, backends
from jaxplace._place.places import Device


def move(array: jax.Array, target: Sharding, *, share: bool = True) -> jax.Array:
    """`array` at `target`. With `share`, it keeps each buffer that is in place; without, none."""
    with arrays.eagerly(), _keeping_64_bits(array):
        if is_key(array):
            data = move(jax.random.key_data(array), target, share=share)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        moved = _move(array, target, share)
        if moved.weak_type == array.weak_type and moved.sharding == target:
            return moved
        return _assemble(array, target, shards(moved))


def upload(value: HostArray, target: Sharding, *, detach: bool) -> jax.Array:
    """A NumPy array at `target`. With `detach`, JAX never sees `value`'s memory, so later writes are safe."""
    dtype = device_dtype(value)

    @functools.cache
    def part(region: shardings.Region) -> HostArray:
        view = shardings.cut(value, region)
        return snapshot(view, dtype) if detach or view.dtype != dtype else view

    with arrays.eagerly():
        if target.is_fully_addressable:
            whole: jax.Array = jax.device_put(part(tuple((0, size) for size in value.shape)), target)
            return whole
        # Across hosts, device_put would gather the whole value on the accelerator to compare it.
        return jax.make_array_from_callback(
            value.shape, target, lambda index: part(shardings.region_of(index or (), value.shape))
        )


def download(array: jax.Array) -> HostArray:
    """The whole value. If other processes hold part of it, they must all ask at the same point."""
    if not (array.is_fully_addressable or array.is_fully_replicated):
        array = move(array, shardings.replicated(array.sharding))
    return np.asarray(jax.device_get(array))  # An explicit transfer, which jax.transfer_guard allows.


def snapshot(value: HostArray, dtype: Any) -> HostArray:
    """A copy that XLA's CPU client adopts, so that it is the only copy made."""
    nbytes = value.size * dtype.itemsize
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    copy: HostArray = block[start : start + nbytes].view(dtype).reshape(value.shape)
    np.copyto(copy, value, casting="unsafe")
    return copy


def shards(array: jax.Array) -> dict[Device, jax.Array]:
    """This process's buffers of `array`, each as an array."""
    if array.sharding.num_devices == 1:  # Its addressable_shards would tie it into a reference cycle.
        return {shardings.first_device(array.sharding): array}
    return {shard.device: shard.data for shard in array.addressable_shards}


def adopts_numpy(sharding: Sharding) -> bool:
    """Whether these devices' memory is really the host's, as the stand-in's is."""
    return bool(shardings.first_device(sharding).platform == "cpu")


def relabel(array: jax.Array, *, weak_type: bool, committed: bool = True) -> jax.Array:
    """The same buffers as another array."""
    if is_key(array):
        data = relabel(jax.random.key_data(array), weak_type=False, committed=committed)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    buffers = list(shards(array).values())
    return arrays.assemble(array.shape, array.sharding, buffers, weak_type=weak_type, committed=committed)


def mended(output: jax.Array, target: Sharding) -> jax.Array:
    """An output of `jit`. XLA replicates an empty one, whatever sharding it is said to have."""
    if output.size or isinstance(output, jax.core.Tracer):
        return output
    return move(output, target)


def _move(array: jax.Array, target: Sharding, share: bool) -> jax.Array:
    source = array.sharding
    if not array.size:
        return upload(np.empty(array.shape, array.dtype), target, detach=False)
    same_backend = shardings.first_device(source).client is shardings.first_device(target).client
    if same_backend and (target.is_fully_addressable or not source.is_fully_addressable):
        common = shardings.overlap(source, target, array.shape)
        kept = {d: shard for d, shard in shards(array).items() if share and d in common.held}
        if common.shards_at_hand:
            return _assemble(array, target, _send_shards(array, target, kept))
        offloaded = shardings.is_offloaded(source) or shardings.is_offloaded(target)
        if _can_exchange(source, target) and not (offloaded and source.is_fully_addressable):
            return _assemble(array, target, shards(_exchange(array, target)) | kept)
        if source.is_fully_replicated and target.is_fully_addressable and not offloaded:
            device, whole = next(iter(shards(array).items()))
            split: jax.Array = jax.device_put(
                _assemble(array, shardings.single(device), {device: whole}), target
            )
            return split
    if source.num_devices == target.num_devices == 1 and _comes_home(source, target):
        arrived: jax.Array = jax.device_put(array, target)
        return _move(arrived, target, share=not adopts_numpy(source))
    views_source = adopts_numpy(source) and source.is_fully_replicated
    return upload(download(array), target, detach=views_source and adopts_numpy(target))


def _send_shards(
    array: jax.Array, target: Sharding, kept: dict[Device, jax.Array]
) -> dict[Device, jax.Array]:
    """Copy whole shards from device to device, or within a device where it has the shard."""
    have, want = shardings.regions(array.sharding, array.shape), shardings.regions(target, array.shape)
    local = shards(array)
    holder = {have[device]: device for device in local}
    needy = [device for device in target.addressable_devices if device not in kept]
    if not needy:
        return kept
    copies = jax.device_put(
        [local[d if have.get(d) == want[d] else holder[want[d]]] for d in needy],
        [shardings.single(device, target.memory_kind) for device in needy],
        may_alias=False,
    )
    return kept | dict(zip(needy, copies, strict=True))


def _comes_home(source: Sharding, target: Sharding) -> bool:
    """From an accelerator to the host. Left to `device_put`, so that a watch sees one move and not a read."""
    return shardings.on_accelerator(source) and not backends.is_accelerator(shardings.first_device(target))


def _can_exchange(source: Sharding, target: Sharding) -> bool:
    named = isinstance(source, NamedSharding) and isinstance(target, NamedSharding)
    return named and source.device_set == target.device_set


def _exchange(array: jax.Array, target: Sharding) -> jax.Array:
    """Reshard among the same devices with collectives, where `device_put` would go through the host."""
    array = _move(array, shardings.in_device_memory(array.sharding), share=True)
    working = shardings.in_device_memory(target)
    if arrays.device_order(array.sharding) == arrays.device_order(working):
        array = _resharder(working)(array)
    else:
        array = jax.device_put(array, working)
    return _move(array, target, share=True)


@functools.lru_cache(maxsize=256)
def _resharder(target: Sharding) -> Callable[[jax.Array], jax.Array]:
    def reshard(array: jax.Array) -> jax.Array:
        return array

    return jax.jit(reshard, out_shardings=target)


def _assemble(like: jax.Array, target: Sharding, buffers: dict[Device, jax.Array]) -> jax.Array:
    ordered = [buffers[device] for device in arrays.device_order(target) if device in buffers]
    return arrays.assemble(like.shape, target, ordered, weak_type=like.weak_type)


def _keeping_64_bits(array: jax.Array) -> contextlib.AbstractContextManager[Any]:
    """An array made under `jax.enable_x64` would be narrowed by a move outside it."""
    if is_key(array) or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return contextlib.nullcontext()
    wide: contextlib.AbstractContextManager[Any] = jax.enable_x64(True)
    return wide
