"""Builds arrays for an accelerator's host memory on the CPU.

Given such an output sharding, XLA computes the whole array in the accelerator's own memory and then copies it
out. So the program runs on the CPU instead, and returns only the parts that this process holds.
"""

import dataclasses
import functools

import jax
from jax.sharding import Sharding

from jaxplace._arrays import routes, shardings
from jaxplace._devices import shards
from jaxplace._jax import backends, internals
from jaxplace._types import Shape


def cpu_for(target: Sharding) -> Sharding | None:
    """Return the CPU's sharding if `target` is an accelerator's host memory, and this process has a CPU."""
    if shardings.is_offloaded(target) and backends.is_accelerator(shardings.first_device(target)):
        return shardings.first_cpu()
    return None


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["shape", "target"])
@dataclasses.dataclass
class Parts:
    """This process's shards of an array that is bound for `target`, without their replicas."""

    arrays: dict[shards.Region, jax.Array]
    shape: Shape
    target: Sharding

    @classmethod
    def of(cls, array: jax.Array, target: Sharding) -> "Parts":
        """Cut an array up inside `jit`, where XLA can often compute the parts without the whole."""
        regions = shards.regions(target, array.shape)
        local = {regions[device] for device in target.addressable_devices}
        arrays = {region: array[tuple(slice(*bounds) for bounds in region)] for region in sorted(local)}
        return cls(arrays, array.shape, target)

    def deliver(self) -> jax.Array:
        """Return the array at its target, and let go of the parts."""
        regions = shards.regions(self.target, self.shape)
        moved = [
            routes.move(self.arrays[regions[device]], shards.single(device, self.target.memory_kind))
            for device in internals.device_order(self.target)
            if device in self.target.addressable_devices
        ]
        self.arrays.clear()
        whole = jax.make_array_from_single_device_arrays(self.shape, self.target, moved)
        return routes.relabel(whole, weak_type=True) if jax.typeof(moved[0]).weak_type else whole
