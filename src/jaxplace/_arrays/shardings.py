"""Turns places into shardings, and answers questions about a sharding."""

import functools
import math
from types import EllipsisType

from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxplace._devices.labels import device_label
from jaxplace._devices.shards import Region, single
from jaxplace._errors import PlaceError
from jaxplace._jax import backends, internals
from jaxplace._place import places, spelling
from jaxplace._place.places import Place
from jaxplace._types import Device, HostArray, Shape


def sharding_at(place: Place, current: Sharding | None = None) -> Sharding:
    """Return `place` as a sharding. A memory kind applies to `current`, or else to the default device."""
    if isinstance(place, Sharding):
        _require_usable(place)
        return place
    if kind := spelling.memory_kind(place):
        base = current or single(default_device())
        return base if base.memory_kind == kind else base.with_memory_kind(kind)
    return single(places.device(place))


def sharding_of(leaf: object) -> Sharding | None:
    """Return where `leaf` is, or None for a NumPy array or a `ShapeDtypeStruct` that names no devices."""
    sharding: Sharding | None = getattr(leaf, "sharding", None)
    return None if is_abstract(sharding) else sharding


def default_device() -> Device:
    """Return the device on which this thread would make a new array."""
    return places.device(internals.config.jax_default_device or "accelerator")


def first_cpu() -> Sharding | None:
    """Return the sharding of the first CPU device, or None if this process has no CPU backend."""
    try:
        return single(places.device("cpu"))
    except PlaceError:  # As under JAX_PLATFORMS=cuda.
        return None


def is_abstract(sharding: object) -> bool:
    """Return whether `sharding` is on an abstract mesh, which has no devices."""
    return isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh)


def first_device(sharding: Sharding) -> Device:
    return internals.device_order(sharding)[0]


def same_backend(first: Sharding, second: Sharding) -> bool:
    return first_device(first).client is first_device(second).client


def on_accelerator(sharding: Sharding) -> bool:
    """Return whether `sharding` takes up an accelerator's own memory."""
    return backends.is_accelerator(first_device(sharding)) and not is_offloaded(sharding)


def has_host_memory(sharding: Sharding) -> bool:
    """Return whether its devices are really CPUs, as the stand-in's are, and so can adopt NumPy's memory."""
    return backends.has_host_memory(first_device(sharding))


def is_offloaded(sharding: Sharding) -> bool:
    """Return whether `sharding` is in a device's host memory, such as `pinned_host`."""
    return sharding.memory_kind not in (None, "device")


def in_device_memory(sharding: Sharding) -> Sharding:
    """Return the same sharding in the devices' own memory, if it is in the host's."""
    return sharding.with_memory_kind("device") if is_offloaded(sharding) else sharding


@functools.lru_cache(maxsize=256)
def replicated(sharding: Sharding) -> Sharding:
    """Return the sharding that has the whole array on each device of `sharding`, in the same order."""
    devices = internals.device_order(sharding)
    if len(devices) == 1:
        return single(devices[0])
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else Mesh(devices, ("devices",))
    return NamedSharding(automatic(mesh), PartitionSpec())


def automatic(mesh: Mesh | AbstractMesh) -> Mesh:
    """Return `mesh` with Auto axes. On Explicit ones, XLA does not split work on a replicated operand."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def misfit(sharding: Sharding, shape: Shape) -> str | None:
    """Return why an array of `shape` cannot have `sharding`, or None if it can."""
    if not isinstance(sharding, NamedSharding):
        return None
    for axis, entry in enumerate(sharding.spec):
        if axis >= len(shape):
            return f"its shape {shape} has fewer axes than {sharding.spec}. Use a shorter PartitionSpec"
        if entry is PartitionSpec.UNCONSTRAINED:
            return f"{sharding.spec} leaves axis {axis} open. Name a mesh axis for it, or None"
        names = entry if isinstance(entry, tuple) else (entry,)
        parts = math.prod(sharding.mesh.shape[name] for name in names if name is not None)
        if shape[axis] % parts:
            return (
                f"axis {axis} of its shape {shape} does not divide into the {parts} parts that "
                f"{sharding.spec} asks for. Pad it to a multiple of {parts}, or leave that axis whole"
            )
    return None


def cut(value: HostArray, region: Region) -> HostArray:
    """Return a view of this part of a NumPy array."""
    slices = [slice(*bounds) for bounds in region]
    # The ellipsis keeps a value with no axes an array, where an empty index would give a scalar.
    index: tuple[slice | EllipsisType, ...] = (*slices, ...)
    return value[index]


def _require_usable(sharding: Sharding) -> None:
    if is_abstract(sharding):
        raise PlaceError(f"{sharding} is on an abstract mesh, which has no devices. Use jax.make_mesh's.")
    if not sharding.is_fully_addressable and not sharding.addressable_devices:
        raise PlaceError(
            f"{device_label(first_device(sharding))} belongs to another process, and the sharding has no "
            "device in this one. Include a device from jax.local_devices()."
        )
