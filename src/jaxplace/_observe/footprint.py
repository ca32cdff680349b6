"""Where an array's bytes lie, in the labels that a trace uses."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxplace._jax import backends
from jaxplace._jax.hooks.listener import layout_key
from jaxplace._place import places

_PINNED = "pinned_host"


@dataclass(frozen=True, slots=True, eq=False)
class Location:
    """Some of this process's devices. There is one object for each, so `is` compares them."""

    devices: tuple[Any, ...]
    label: str
    accelerator: bool
    memories: tuple[str, ...]  # One for each device.
    memory_label: str
    device_memories: tuple[str, ...]  # Where work is done, even if its results are pinned on the host.


@dataclass(frozen=True, slots=True, eq=False)
class Footprint:
    location: Location
    target: Any  # A sharding, or a device.
    shape: tuple[int, ...]
    nbytes: int
    shard_bytes: int

    @property
    def in_accelerator_memory(self) -> bool:
        return self.location.accelerator and self.location.memory_label != _PINNED

    def slices(self) -> dict[Any, tuple[tuple[int, int], ...]]:
        """The bounds, in each dimension, of the part that each device holds."""
        if isinstance(self.target, jax.Device):
            return {self.target: tuple((0, size) for size in self.shape)}
        return {
            device: tuple(part.indices(size)[:2] for part, size in zip(index, self.shape, strict=True))
            for device, index in self.target.addressable_devices_indices_map(self.shape).items()
        }


_of_arrays: dict[tuple[int, int], tuple[Footprint, Any]] = {}


def of_array(array: Any) -> Footprint:
    aval, sharding = layout_key(array)
    known = _of_arrays.get((id(aval), id(sharding)))
    if known is None:
        if len(_of_arrays) > 4096:
            _of_arrays.clear()
        footprint = of_shape(aval.shape, aval.dtype.itemsize, sharding)
        known = _of_arrays[id(aval), id(sharding)] = footprint, (aval, sharding)  # Keeps the ids unique.
    return known[0]


def of_arrays(values: Iterable[Any]) -> list[tuple[Any, Footprint]]:
    """Each array among `values`, with its footprint. A step's every output comes this way."""
    found = []
    for value in values:
        if type(value) is backends.ArrayImpl:
            aval, sharding = layout_key(value)
            known = _of_arrays.get((id(aval), id(sharding)))
            found.append((value, known[0] if known else of_array(value)))
    return found


def of_value(value: Any, target: Any) -> Footprint:
    """What `value`, which may be a NumPy array or a Python number, would take up on `target`."""
    dtype = value.dtype if hasattr(value, "dtype") else np.dtype(type(value))
    stored: Any = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return of_shape(getattr(value, "shape", ()), stored.itemsize, target)


@functools.lru_cache(maxsize=4096)
def of_shape(shape: tuple[int, ...], itemsize: int, target: Any) -> Footprint:
    if isinstance(target, jax.Device):
        location, shard = locate((target,) if places.is_local(target) else (), False), shape
    else:
        location = locate(tuple(places.devices(target)), target.memory_kind in (_PINNED, "unpinned_host"))
        shard = target.shard_shape(shape)
    return Footprint(location, target, shape, math.prod(shape) * itemsize, math.prod(shard) * itemsize)


@functools.cache
def locate(devices: tuple[Any, ...], pinned: bool) -> Location:
    labels = tuple(map(places.label, devices))
    label = ",".join([*labels[:1], *(other.partition(":")[2] for other in labels[1:])])
    accelerator = any(map(backends.is_accelerator, devices))
    if pinned and accelerator:
        return Location(devices, label, accelerator, (_PINNED,) * len(devices), _PINNED, labels)
    return locate(devices, False) if pinned else Location(devices, label, accelerator, labels, label, labels)
