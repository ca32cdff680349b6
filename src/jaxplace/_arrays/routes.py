"""Moves one array, by the route that `route_choice` gives."""

import contextlib
import functools
from collections.abc import Callable, Collection

import jax
import numpy as np
from jax.sharding import Sharding

from jaxplace._arrays import route_choice, shardings
from jaxplace._arrays.leaves import device_dtype, is_key
from jaxplace._arrays.planning import ALIGNMENT, Step
from jaxplace._devices import shards
from jaxplace._dry_run import hollow
from jaxplace._jax import internals
from jaxplace._types import Device, DType, HostArray

_WORTH_ALIGNING = 32 * 2**10  # Bytes. To copy less than this twice is quicker than to align it.


def move(array: jax.Array, target: Sharding, *, share: bool = True) -> jax.Array:
    """Return `array` at `target`. With `share`, it keeps each buffer that is in place; without, none."""
    with internals.eagerly(), _keeping_64_bits(array):
        if is_key(array):
            data = move(jax.random.key_data(array), target, share=share)
            return _as_keys(data, array)
        return labelled(_move(array, target, share), array, target)


def take_over(array: jax.Array, source: jax.Array, devices: Collection[Device]) -> jax.Array:
    """Return `array` as the only owner of the buffers that it shares with `source` on `devices`.

    The other buffers of `source` are freed.
    """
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
    """Return the same buffer as a new array. Donation takes it from every other array that has it."""
    return jax.lax.optimization_barrier(part)  # type: ignore[no-any-return]


def labelled(moved: jax.Array, source: jax.Array, target: Sharding) -> jax.Array:
    """Return `moved` with the very sharding that was asked for, and as weakly typed as its source."""
    if moved.weak_type == source.weak_type and moved.sharding == target:
        return moved
    return _assemble(source, target, buffers_of(moved))


def upload(value: HostArray, target: Sharding, *, detach: bool) -> jax.Array:
    """Return a NumPy array at `target`. With `detach`, JAX never sees its memory, so writes are safe."""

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
    """Return `value` with the dtype that JAX would give it, and with `detach`, in new memory."""
    dtype = device_dtype(value)
    if not detach and value.dtype == dtype:
        return value
    if value.nbytes < _WORTH_ALIGNING:
        return value.astype(dtype, order="C")
    return snapshot(value, dtype)


def download(array: jax.Array) -> HostArray:
    """Return the whole value. If other processes hold part of it, they must all ask at the same point."""
    if not (array.is_fully_addressable or array.is_fully_replicated):
        array = move(array, shardings.replicated(array.sharding))
    return np.asarray(jax.device_get(array))  # An explicit transfer, which jax.transfer_guard allows.


def snapshot(value: HostArray, dtype: DType) -> HostArray:
    """Return a copy that is aligned for XLA's CPU client to adopt, so that it is the only copy made."""
    nbytes = value.size * dtype.itemsize
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    copy: HostArray = block[start : start + nbytes].view(dtype).reshape(value.shape)
    np.copyto(copy, value, casting="unsafe")
    return copy


def buffers_of(array: jax.Array) -> dict[Device, jax.Array]:
    """Return this process's buffers of `array`, each as an array."""
    if array.sharding.num_devices == 1:  # Its addressable_shards would tie it into a reference cycle.
        return {shardings.first_device(array.sharding): array}
    return {shard.device: shard.data for shard in array.addressable_shards}


def must_detach(step: Step) -> bool:
    """Return whether the plan says that a NumPy leaf is copied, though JAX might adopt its memory."""
    return step.nbytes > 0 and shardings.has_host_memory(step.target)


def relabel(array: jax.Array, *, weak_type: bool, committed: bool = True) -> jax.Array:
    """Return an array on the same buffers, with this weak type and commitment."""
    if is_key(array):
        data = relabel(jax.random.key_data(array), weak_type=False, committed=committed)
        return _as_keys(data, array)
    buffers = list(buffers_of(array).values())
    return internals.assemble(array.shape, array.sharding, buffers, weak_type=weak_type, committed=committed)


def with_true_sharding(output: jax.Array, target: Sharding) -> jax.Array:
    """Return an output of `jit` at `target`. XLA replicates an empty one, whatever it was told."""
    if output.size or isinstance(output, jax.core.Tracer):
        return output
    return move(output, target)


def _move(array: jax.Array, target: Sharding, share: bool) -> jax.Array:
    """Follow the route. The result's sharding may be only equivalent to `target`, and its type not weak."""
    source = array.sharding
    moved: jax.Array
    match route_choice.route(source, target, array.shape):
        case "empty":
            moved = upload(np.empty(array.shape, array.dtype), target, detach=False)
        case "send shards":
            moved = _assemble(array, target, _send_shards(array, target, _kept(array, target, share)))
        case "exchange":
            kept = _kept(array, target, share)
            moved = _assemble(array, target, buffers_of(_exchange(array, target)) | kept)
        case "split replica":
            device, whole = next(iter(buffers_of(array).items()))
            moved = jax.device_put(_assemble(array, shards.single(device), {device: whole}), target)
        case "to cpu":  # The stand-in would share its buffer with the CPU, so that one is then copied.
            moved = _move(jax.device_put(array, target), target, share=not shardings.has_host_memory(source))
        case "through host" if hollow.is_hollow(array):  # A dry run has no data to take there.
            moved = jax.device_put(array, target)
        case "through host":
            moved = upload(download(array), target, detach=route_choice.would_alias(source, target))
    return moved


def _kept(array: jax.Array, target: Sharding, share: bool) -> dict[Device, jax.Array]:
    """Return the buffers of `array` that the result will share: with `share`, those that are in place."""
    held = shards.overlap(array.sharding, target, array.shape).held
    return {device: shard for device, shard in buffers_of(array).items() if share and device in held}


def _send_shards(
    array: jax.Array, target: Sharding, kept: dict[Device, jax.Array]
) -> dict[Device, jax.Array]:
    """Copy whole shards from device to device, or within a device where it has the shard."""
    lacking = [device for device in target.addressable_devices if device not in kept]
    if not lacking:
        return kept
    have = shards.regions(array.sharding, array.shape)
    want = shards.regions(target, array.shape)
    local = buffers_of(array)
    holder = {have[device]: device for device in local}
    senders = [device if have.get(device) == want[device] else holder[want[device]] for device in lacking]
    copies = jax.device_put(
        [local[sender] for sender in senders],
        [shards.single(device, target.memory_kind) for device in lacking],
        may_alias=False,
    )
    return kept | dict(zip(lacking, copies, strict=True))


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
    """Return a jitted identity function whose output has the sharding `target`."""

    def reshard(array: jax.Array) -> jax.Array:
        return array

    return jax.jit(reshard, out_shardings=target)


def _assemble(like: jax.Array, target: Sharding, buffers: dict[Device, jax.Array]) -> jax.Array:
    """Make an array of `buffers` at `target`, with the shape and weak type of `like`."""
    ordered = [buffers[device] for device in internals.device_order(target) if device in buffers]
    return internals.assemble(like.shape, target, ordered, weak_type=like.weak_type)


def _as_keys(data: jax.Array, like: jax.Array) -> jax.Array:
    keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    return keys


def _keeping_64_bits(array: jax.Array) -> contextlib.AbstractContextManager[object]:
    """Turn on 64-bit types if `array` has one. A move would narrow it if they were off."""
    if is_key(array) or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return contextlib.nullcontext()
    wide: contextlib.AbstractContextManager[object] = jax.enable_x64(True)
    return wide
