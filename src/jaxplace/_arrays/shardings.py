"""Every place as a sharding, and what two shardings have in common."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxplace._errors import PlaceError
from jaxplace._jax import arrays, backends
from jaxplace._place import names, places
from jaxplace._place.places import Device, Place
from jaxplace._text import printable

Shape: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[tuple[int, int], ...]  # The start and stop of a shard along each axis.


@functools.lru_cache(maxsize=1024)
def single(device: Device, memory_kind: str | None = None) -> Sharding:
    sharding: Sharding = jax.sharding.make_single_device_sharding(device, memory_kind=memory_kind)
    return sharding


def sharding_at(place: Place, current: Sharding | None = None) -> Sharding:
    """`place` as a sharding. A memory kind applies to `current`, or else to the default device."""
    if isinstance(place, Sharding):
        _require_usable(place)
        return place
    if kind := names.memory_kind(place):
        base = current or single(default_device())
        return base if base.memory_kind == kind else base.with_memory_kind(kind)
    return single(places.device(place))


def sharding_of(leaf: Any) -> Sharding | None:
    """Where `leaf` is. None for NumPy's arrays, and for a `ShapeDtypeStruct` that names no devices."""
    sharding: Sharding | None = getattr(leaf, "sharding", None)
    return None if is_abstract(sharding) else sharding


def default_device() -> Device:
    return places.device(jax.config.jax_default_device or "accelerator")


def is_abstract(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh)


def first_device(sharding: Sharding) -> Device:
    return arrays.device_order(sharding)[0]


def on_accelerator(sharding: Sharding) -> bool:
    """Whether `sharding` takes up an accelerator's own memory."""
    return backends.is_accelerator(first_device(sharding)) and not is_offloaded(sharding)


def is_offloaded(sharding: Sharding) -> bool:
    return sharding.memory_kind not in (None, "device")


def in_device_memory(sharding: Sharding) -> Sharding:
    return sharding.with_memory_kind("device") if is_offloaded(sharding) else sharding


@functools.lru_cache(maxsize=256)
def replicated(sharding: Sharding) -> Sharding:
    """The whole array on each device of `sharding`, where a computation with that result can use it."""
    devices = arrays.device_order(sharding)
    if len(devices) == 1:
        return single(devices[0])
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else Mesh(devices, ("devices",))
    return NamedSharding(automatic(mesh), PartitionSpec())


def automatic(mesh: Any) -> Mesh:
    """`mesh` with Auto axes. On Explicit ones, XLA does not split work on a replicated operand."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def misfit(sharding: Sharding, shape: Shape) -> str | None:
    """Why an array of `shape` cannot have `sharding`, if it cannot."""
    if not isinstance(sharding, NamedSharding):
        return None
    for axis, entry in enumerate(sharding.spec):
        if axis >= len(shape):
            return f"its shape {shape} has fewer axes than {sharding.spec}. Use a shorter PartitionSpec"
        if entry is PartitionSpec.UNCONSTRAINED:
            return f"{sharding.spec} leaves axis {axis} open. Name a mesh axis for it, or None"
        parts = 1
        for name in () if entry is None else entry if isinstance(entry, tuple) else (entry,):
            parts *= sharding.mesh.shape[name]
        if shape[axis] % parts:
            return (
                f"axis {axis} of its shape {shape} does not divide into the {parts} parts that "
                f"{sharding.spec} asks for. Pad it to a multiple of {parts}, or leave that axis whole"
            )
    return None


@functools.lru_cache(maxsize=4096)
def regions(sharding: Sharding, shape: Shape) -> dict[Device, Region]:
    """The part of the array that each device holds, in every process."""
    return {
        device: region_of(index or (), shape) for device, index in sharding.devices_indices_map(shape).items()
    }


def cut(value: Any, region: Region) -> Any:
    """A view of this part of a NumPy array."""
    return value[(*(slice(*bounds) for bounds in region), ...)]


def region_of(index: tuple[slice, ...], shape: Shape) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


class Overlap(NamedTuple):
    """What a source has of a target. It is the same in every process, so all of them act alike."""

    held: frozenset[Device]  # The target's devices that have their shard already, in the right memory.
    missing: int  # How many do not.
    shards_at_hand: bool  # Each shard of the target is a shard of the source, in the same process.


@functools.lru_cache(maxsize=4096)
def overlap(source: Sharding, target: Sharding, shape: Shape) -> Overlap:
    have, want = regions(source, shape), regions(target, shape)
    same_memory = source.memory_kind == target.memory_kind
    held = frozenset(d for d, region in want.items() if same_memory and have.get(d) == region)
    at_hand = {(d.process_index, region) for d, region in have.items()}
    return Overlap(
        held, len(want) - len(held), all((d.process_index, region) in at_hand for d, region in want.items())
    )


@functools.lru_cache(maxsize=1024)
def describe(sharding: Sharding) -> str:
    """Such as `gpu:0`, `gpu:0-3 P('x',)` or `gpu:0 pinned_host`."""
    kind = f" {sharding.memory_kind}" if is_offloaded(sharding) else ""
    return describe_devices(sharding) + kind


def describe_devices(sharding: Sharding) -> str:
    devices = arrays.device_order(sharding)
    local = [device for device in devices if places.is_local(device)]
    text = _ranges(local)
    if len(local) < len(devices):
        text = f"{text} + {len(devices) - len(local)} remote".removeprefix(" + ")
    if len(devices) == 1:
        return text
    if sharding.is_fully_replicated:
        return f"{text} replicated"
    return f"{text} {printable(str(getattr(sharding, 'spec', 'sharded')))}"


def _ranges(devices: Iterable[Device]) -> str:
    """`gpu:0-2,5`, in the order given."""
    labels = [places.label(device).partition(":") for device in devices]
    if not labels:
        return ""
    numbered = enumerate(int(number) for _, _, number in labels)
    runs = [[n for _, n in run] for _, run in itertools.groupby(numbered, lambda pair: pair[1] - pair[0])]
    return f"{labels[0][0]}:" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _require_usable(sharding: Sharding) -> None:
    if is_abstract(sharding):
        raise PlaceError(f"{sharding} is on an abstract mesh, which has no devices. Use jax.make_mesh's.")
    if not sharding.is_fully_addressable and not sharding.addressable_devices:
        raise PlaceError(
            f"{places.label(first_device(sharding))} belongs to another process, and the sharding has no "
            "device in this one. Include a device from jax.local_devices()."
        )
