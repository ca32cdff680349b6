"""Says where an array's bytes lie, in the labels that a trace uses."""

import functools
import math
from dataclasses import dataclass
from typing import cast

import jax
import numpy as np
from jax.sharding import Sharding

from jaxplace._devices import shards
from jaxplace._devices.labels import device_label
from jaxplace._jax import backends
from jaxplace._jax.arrays import layout_key
from jaxplace._model.labels import PINNED
from jaxplace._types import Device, DType, Shape


@dataclass(frozen=True, slots=True, eq=False)
class Location:
    """Some of this process's devices. There is one object for each, so `is` compares them."""

    devices: tuple[Device, ...]
    label: str
    accelerator: bool
    memories: tuple[str, ...]  # One for each device.
    memory_label: str
    device_memories: tuple[str, ...]  # Where work is done, even if its results are pinned on the host.


@dataclass(frozen=True, slots=True, eq=False)
class Footprint:
    """The place and size of an array. `nbytes` is the whole array's, and `shard_bytes` one device's."""

    location: Location
    sharding: Sharding
    shape: Shape
    nbytes: int
    shard_bytes: int

    @property
    def in_accelerator_memory(self) -> bool:
        return self.location.accelerator and self.location.memory_label != PINNED


# By the ids of an array's abstract value and sharding, which are slow to hash.
_of_arrays: dict[tuple[int, int], tuple[Footprint, object]] = {}


def of_array(array: jax.Array) -> Footprint:
    """Return the footprint of an array. Arrays of one shape and sharding get the same object."""
    aval, sharding = layout_key(array)
    known = _of_arrays.get((id(aval), id(sharding)))
    if known is None:
        if len(_of_arrays) > 16384:
            _of_arrays.clear()
        footprint = of_shape(aval.shape, _itemsize(aval.dtype), sharding)
        known = _of_arrays[id(aval), id(sharding)] = footprint, (aval, sharding)  # Keeps the ids unique.
    return known[0]


def of_value(value: object, target: Sharding | Device) -> Footprint:
    """Return what `value`, which may be a NumPy array or a Python number, would take up on `target`."""
    dtype = value.dtype if hasattr(value, "dtype") else np.dtype(type(value))
    itemsize = _itemsize(cast(DType, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)))
    sharding = target if isinstance(target, Sharding) else shards.single(target)
    return of_shape(getattr(value, "shape", ()), itemsize, sharding)


def _itemsize(dtype: DType) -> float:
    """Return the bytes that a device gives each element. XLA packs types of two and four bits."""
    itemsize: int = getattr(dtype, "itemsize", 0)
    if itemsize == 1 and (bits := jax.dtypes.itemsize_bits(dtype)) in (2, 4):
        return bits / 8
    return itemsize


@functools.lru_cache(maxsize=4096)
def of_shape(shape: Shape, itemsize: float, sharding: Sharding) -> Footprint:
    """Return the footprint that an array of this shape would have."""
    devices = tuple(sorted(sharding.addressable_devices, key=lambda device: device.id))
    location = locate(devices, sharding.memory_kind in (PINNED, "unpinned_host"))
    shard_bytes = math.ceil(math.prod(sharding.shard_shape(shape)) * itemsize)
    return Footprint(location, sharding, shape, math.ceil(math.prod(shape) * itemsize), shard_bytes)


@functools.cache
def locate(devices: tuple[Device, ...], pinned: bool) -> Location:
    """Return the one `Location` for these devices, or for their pinned memory on the host."""
    labels = tuple(map(device_label, devices))
    label = ",".join([*labels[:1], *(other.partition(":")[2] for other in labels[1:])])
    accelerator = any(map(backends.is_accelerator, devices))
    if pinned and accelerator:
        return Location(devices, label, accelerator, (PINNED,) * len(devices), PINNED, labels)
    if pinned:  # The CPU's own memory is the host's.
        return locate(devices, False)
    return Location(devices, label, accelerator, labels, label, labels)
