"""Moves one array.

`jax.device_put` decides for itself which buffers to share, and lets the stand-in share the host's. So each
route here is one on which the sharing is known.
"""

import contextlib
import functools
from collections.abc import Callable, Collection

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxplace._arrays import shardings
from jaxplace._arrays.leaves import device_dtype, is_key
from jaxplace._arrays.planning import ALIGNMENT, Step
from jaxplace._devices import shards
from jaxplace._dry_run import hollow
from jaxplace._jax import backends, internals
from jaxplace._jax.types import Device, DType, HostArray

_WORTH_ALIGNING = 32 * 2**10  # Bytes. To copy less than this twice is quicker than to align it.


def move(array: jax.Array, target: Sharding, *, share: bool = True) -> jax.Array:
    """`array` at `target`. With `share`, it keeps each buffer that is in place; without, none."""
    with internals.eagerly(), _keeping_64_bits(array):
        if is_key(array):
            data = move(jax.random.key_data(array), target, share=share)
            return _as_keys(data, array)
        return labelled(_move(array, target, share), array, target)


def take_over(array: jax.Array, source: jax.Array, devices: Collection[Device]) -> jax.Array:
    """`array` as the only owner of the buffers that it shares with `source` on `devices`. Frees the rest."""
    with internals.eagerly(), _keeping_64_bits(array):
        if is_key(array):
            data = take_over(jax.random.key_data(array), jax.random.key_data(source), devices)
            return _as_keys(data, array)
        for device, part in buffers_of(source).items():
            if device not in devices:
                part.delete()
        parts = {d: _donated(part) if d in devices else part for d, part in buffers_of(array).items()}
        return _assemble(array, array.sharding, parts)


@functools.partial(jax.jit, donate_argnums=0)
def _donated(part: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier(part)  # type: ignore[no-any-return]


def labelled(moved: jax.Array, source: jax.Array, target: Sharding) -> jax.Array:
    """`moved`, with the very sharding that was asked for, and as weakly typed as its source."""
    if moved.weak_type == source.weak_type and moved.sharding == target:
        return moved
    return _assemble(source, target, buffers_of(moved))


def upload(value: HostArray, target: Sharding, *, detach: bool) -> jax.Array:
    """A NumPy array at `target`. With `detach`, JAX never sees `value`'s memory, so later writes are safe."""

    @functools.cache
    def part(region: shards.Region) -> HostArray:
        return for_upload(shardings.cut(value, region), detach=detach)

    with internals.eagerly():
        if target.is_fully_addressable:
            whole: jax.Array = jax.device_put(part(tuple((0, size) for size in value.shape)), target)
            return whole
        # Across hosts, device_put would gather the whole value on the accelerator to compare it.
        return jax.make_array_from_callback(
            value.shape, target, lambda index: part(shards.region_of(index or (), value.shape))
        )


def for_upload(value: HostArray, *, detach: bool) -> HostArray:
    """`value` with JAX's dtype, and with `detach`, in new memory."""
    dtype = device_dtype(value)
    if not detach and value.dtype == dtype:
        return value
    return value.astype(dtype, order="C") if value.nbytes < _WORTH_ALIGNING else snapshot(value, dtype)


def download(array: jax.Array) -> HostArray:
    """The whole value. If other processes hold part of it, they must all ask at the same point."""
    if not (array.is_fully_addressable or array.is_fully_replicated):
        array = move(array, shardings.replicated(array.sharding))
    return np.asarray(jax.device_get(array))  # An explicit transfer, which jax.transfer_guard allows.


def snapshot(value: HostArray, dtype: DType) -> HostArray:
    """A copy that XLA's CPU client adopts, so that it is the only copy made."""
    nbytes = value.size * dtype.itemsize
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    copy: HostArray = block[start : start + nbytes].view(dtype).reshape(value.shape)
    np.copyto(copy, value, casting="unsafe")
    return copy


def buffers_of(array: jax.Array) -> dict[Device, jax.Array]:
    """This process's buffers of `array`, each as an array."""
    if array.sharding.num_devices == 1:  # Its addressable_shards would tie it into a reference cycle.
        return {shardings.first_device(array.sharding): array}
    return {shard.device: shard.data for shard in array.addressable_shards}


def adopts_numpy(sharding: Sharding) -> bool:
    """Whether these devices' memory is really the host's, as the stand-in's is."""
    return backends.has_host_memory(shardings.first_device(sharding))


def must_detach(step: Step) -> bool:
    """Whether the plan says that a NumPy leaf is copied, where JAX might adopt its memory."""
    return step.nbytes > 0 and adopts_numpy(step.target)


def relabel(array: jax.Array, *, weak_type: bool, committed: bool = True) -> jax.Array:
    """The same buffers as another array."""
    if is_key(array):
        data = relabel(jax.random.key_data(array), weak_type=False, committed=committed)
        return _as_keys(data, array)
    buffers = list(buffers_of(array).values())
    return internals.assemble(array.shape, array.sharding, buffers, weak_type=weak_type, committed=committed)


def with_true_sharding(output: jax.Array, target: Sharding) -> jax.Array:
    """An output of `jit`. XLA replicates an empty one, whatever sharding it is said to have."""
    if output.size or isinstance(output, jax.core.Tracer):
        return output
    return move(output, target)


def _move(array: jax.Array, target: Sharding, share: bool) -> jax.Array:
    source = array.sharding
    if not array.size:
        return upload(np.empty(array.shape, array.dtype), target, detach=False)
    same_backend = shardings.same_backend(source, target)
    if same_backend and (target.is_fully_addressable or not source.is_fully_addressable):
        common = shards.overlap(source, target, array.shape)
        kept = {d: shard for d, shard in buffers_of(array).items() if share and d in common.held}
        if common.shards_at_hand:
            return _assemble(array, target, _send_shards(array, target, kept))
        offloaded = shardings.is_offloaded(source) or shardings.is_offloaded(target)
        if can_exchange(source, target) and not (offloaded and source.is_fully_addressable):
            return _assemble(array, target, buffers_of(_exchange(array, target)) | kept)
        if source.is_fully_replicated and target.is_fully_addressable and not offloaded:
            device, whole = next(iter(buffers_of(array).items()))
            split: jax.Array = jax.device_put(
                _assemble(array, shards.single(device), {device: whole}), target
            )
            return split
    if source.num_devices == target.num_devices == 1 and _comes_home(source, target):
        arrived: jax.Array = jax.device_put(array, target)
        return _move(arrived, target, share=not adopts_numpy(source))
    if hollow.is_hollow(array):  # A dry run has no data to take through the host.
        return jax.device_put(array, target)  # type: ignore[no-any-return]
    return upload(download(array), target, detach=would_alias(source, target))


def would_alias(source: Sharding, target: Sharding) -> bool:
    """Whether an array that went by way of NumPy would still be in its old memory."""
    return source.is_fully_replicated and adopts_numpy(source) and adopts_numpy(target)


def _send_shards(
    array: jax.Array, target: Sharding, kept: dict[Device, jax.Array]
) -> dict[Device, jax.Array]:
    """Copy whole shards from device to device, or within a device where it has the shard."""
    have, want = shards.regions(array.sharding, array.shape), shards.regions(target, array.shape)
    local = buffers_of(array)
    holder = {have[device]: device for device in local}
    needy = [device for device in target.addressable_devices if device not in kept]
    if not needy:
        return kept
    copies = jax.device_put(
        [local[d if have.get(d) == want[d] else holder[want[d]]] for d in needy],
        [shards.single(device, target.memory_kind) for device in needy],
        may_alias=False,
    )
    return kept | dict(zip(needy, copies, strict=True))


def _comes_home(source: Sharding, target: Sharding) -> bool:
    """From an accelerator to the host. Left to `device_put`, so that a watch sees one move and not a read."""
    return shardings.on_accelerator(source) and not backends.is_accelerator(shardings.first_device(target))


def can_exchange(source: Sharding, target: Sharding) -> bool:
    named = isinstance(source, NamedSharding) and isinstance(target, NamedSharding)
    return named and source.device_set == target.device_set


def _exchange(array: jax.Array, target: Sharding) -> jax.Array:
    """Reshard among the same devices with collectives, where `device_put` would go through the host."""
    array = _move(array, shardings.in_device_memory(array.sharding), share=True)
    working = shardings.in_device_memory(target)
    if internals.device_order(array.sharding) == internals.device_order(working):
        array = resharder(working)(array)
    else:
        array = jax.device_put(array, working)
    return _move(array, target, share=True)


@functools.lru_cache(maxsize=256)
def resharder(target: Sharding) -> Callable[[jax.Array], jax.Array]:
    def reshard(array: jax.Array) -> jax.Array:
        return array

    return jax.jit(reshard, out_shardings=target)


def _assemble(like: jax.Array, target: Sharding, buffers: dict[Device, jax.Array]) -> jax.Array:
    ordered = [buffers[device] for device in internals.device_order(target) if device in buffers]
    return internals.assemble(like.shape, target, ordered, weak_type=like.weak_type)


def _as_keys(data: jax.Array, like: jax.Array) -> jax.Array:
    keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    return keys


def _keeping_64_bits(array: jax.Array) -> contextlib.AbstractContextManager[object]:
    """An array made under `jax.enable_x64` would be narrowed by a move outside it."""
    if is_key(array) or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return contextlib.nullcontext()
    wide: contextlib.AbstractContextManager[object] = jax.enable_x64(True)
    return wide
