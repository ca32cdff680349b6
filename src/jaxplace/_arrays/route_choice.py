"""Chooses the route by which a JAX array goes from one sharding to another.

`jax.device_put` decides for itself which buffers to share, and lets the stand-in share the host's. On each
route here the sharing is known. `routes` follows them, and `batch` takes the shortcuts.
"""

import functools
from typing import Literal

import jax
from jax.sharding import NamedSharding, Sharding

from jaxplace._arrays import shardings
from jaxplace._devices import shards
from jaxplace._jax import backends, internals
from jaxplace._types import Shape

Route = Literal[
    "empty",  # There is no data, so make a new empty array.
    "send shards",  # Copy whole shards from device to device.
    "exchange",  # Reshard among the same devices with collectives.
    "split replica",  # Have `device_put` cut up one whole replica.
    "to cpu",  # From one accelerator to one CPU device, which a watch then sees as a move and not as a read.
    "through host",  # Download it to NumPy and upload that.
]
# One call of JAX's that does what a route would.
Shortcut = Literal[
    "share",  # `device_put`, which keeps the buffers that are in place.
    "copy",  # `device_put`, told to keep none.
    "reshard",  # A compiled program on the same devices.
    "through host",  # `device_put` of a NumPy copy.
]


def route(source: Sharding, target: Sharding, shape: Shape) -> Route:
    """Return the route for an array of this shape."""
    if 0 in shape:
        return "empty"
    is_spread = source.is_fully_addressable and not target.is_fully_addressable  # From one process to many.
    if shardings.same_backend(source, target) and not is_spread:
        if shards.overlap(source, target, shape).shards_at_hand:
            return "send shards"
        offloaded = _is_either_offloaded(source, target)
        if _can_exchange(source, target) and not (offloaded and source.is_fully_addressable):
            return "exchange"
        if source.is_fully_replicated and target.is_fully_addressable and not offloaded:
            return "split replica"
    goes_to_cpu = not backends.is_accelerator(shardings.first_device(target))
    if source.num_devices == target.num_devices == 1 and shardings.on_accelerator(source) and goes_to_cpu:
        return "to cpu"
    return "through host"


@functools.lru_cache(maxsize=4096)
def shortcut(
    source: Sharding, target: Sharding, aval: jax.core.ShapedArray, fresh: bool, x64: bool
) -> Shortcut | None:
    """Return the shortcut for an array's route, or None if the route has to be followed.

    Args:
        fresh: Whether the result must share no buffer with the source.
        x64: Whether 64-bit types are on. If they are not, `device_put` would narrow them.
    """
    is_narrowed = not x64 and jax.dtypes.canonicalize_dtype(aval.dtype) != aval.dtype
    chosen = route(source, target, aval.shape)
    if chosen == "empty" or is_narrowed or not (source.is_fully_addressable and target.is_fully_addressable):
        return None
    some_in_place = bool(shards.overlap(source, target, aval.shape).held)
    if _is_either_offloaded(source, target):
        same_shards = (
            chosen == "send shards" and source.with_memory_kind(target.memory_kind or "device") == target
        )
        return "copy" if same_shards and not some_in_place else None
    if source.num_devices == target.num_devices == 1:
        if chosen == "send shards":
            return "copy" if fresh else "share"
        return "copy" if would_alias(source, target) else "share"
    if source.num_devices == 1 and chosen in ("send shards", "split replica"):
        return None if fresh else "share"
    if some_in_place:
        return None
    if chosen == "exchange" and internals.device_order(source) == internals.device_order(target):
        return "reshard"
    if chosen == "through host" and not aval.weak_type:  # NumPy has no weak types.
        return "through host"
    return None


def would_alias(source: Sharding, target: Sharding) -> bool:
    """Return whether an array that went by way of NumPy would still be in its old memory.

    NumPy takes a GPU's pinned memory where it lies, just as it does the CPU's.
    """
    is_on_host = shardings.has_host_memory(source) or shardings.is_offloaded(source)
    return source.is_fully_replicated and is_on_host and shardings.has_host_memory(target)


def _is_either_offloaded(source: Sharding, target: Sharding) -> bool:
    return shardings.is_offloaded(source) or shardings.is_offloaded(target)


def _can_exchange(source: Sharding, target: Sharding) -> bool:
    named = isinstance(source, NamedSharding) and isinstance(target, NamedSharding)
    return named and source.device_set == target.device_set
