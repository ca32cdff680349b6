"""Makes the stand-in say that it is real hardware.

Lowering asks a client for `_raw_platform`, which is left alone, so programs still compile for the CPU.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import cast

import jax

from jaxplace._devices.labels import local_index
from jaxplace._hardware.chips import Hardware
from jaxplace._jax import backends, cudnn, lowering
from jaxplace._jax.hooks.listener import note
from jaxplace._jax.internals import hide_frames
from jaxplace._runtime.patches import Patch
from jaxplace._types import Client, Device

_CUDNN_VERSION = 91_000
_CUDA_VERSION = "PJRT C API\ncuda 13000"

Statistics = Callable[[Device], dict[str, int]]
hide_frames(__file__)


class _Thread(threading.local):
    is_making_mesh = False


_thread = _Thread()


def patches(hardware: Hardware, memory_stats: Statistics) -> Iterator[Patch]:
    """Yield the patches that make the stand-in's devices and client answer as the hardware's would."""
    chip = hardware.chip
    client_class = backends.client_class()
    positions = _tpu_positions(hardware) if chip.platform == "tpu" else []

    def slice_index(device: Device) -> int:
        """Return a GPU's slice. XLA counts the GPUs that NVLink joins, usually one host's, as one."""
        if backends.choice.hosts == 1 or _thread.is_making_mesh:
            return 0
        first = int(device.process_index) * hardware.devices // backends.choice.hosts
        return first // hardware.linked_devices

    def extras(device: Device) -> dict[str, object]:
        """Return the attributes that only this platform's devices have."""
        if chip.platform == "gpu":
            return {
                "compute_capability": chip.capability,
                "device_vendor": "NVIDIA Corporation",
                "slice_index": slice_index(device),
            }
        coordinates = list(positions[_index_in_job(device)])
        return {"coords": coordinates, "core_on_chip": 0, "num_cores": chip.cores, "slice_index": 0}

    def describe(device: Device) -> str:
        if chip.platform == "gpu":
            return f"CudaDevice(id={device.id})"
        where = ",".join(map(str, positions[_index_in_job(device)]))
        return (
            f"TpuDevice(id={device.id}, process_index={device.process_index}, coords=({where}), "
            "core_on_chip=0)"
        )

    def short_name(device: Device) -> str:
        return f"cuda:{device.id}" if chip.platform == "gpu" else f"TPU_{device.id}"

    def wrap_getattr(original: Callable[[Device, str], object]) -> Callable[[Device, str], object]:
        def attribute(device: Device, name: str) -> object:
            known = extras(device) if backends.is_stand_in(device.client) else {}
            return known[name] if name in known else original(device, name)

        return attribute

    yield Patch(jax.Device, "platform", _property(chip.platform))
    yield Patch(jax.Device, "device_kind", _property(chip.kind))
    yield Patch(client_class, "platform", _property(chip.platform))
    yield Patch(jax.Device, "__getattr__", wrap_getattr)
    yield Patch(jax.Device, "__repr__", _method(describe))
    yield Patch(jax.Device, "__str__", _method(short_name))
    yield Patch(jax.Device, "memory_stats", _method(memory_stats))
    yield lowering.accept_disguise()
    if chip.platform == "gpu" and hardware.linked_devices < hardware.devices:
        yield Patch(jax, "make_mesh", _wrap_make_mesh)
    if chip.platform == "gpu":  # Libraries ask these before they choose cuDNN's attention.
        yield Patch(client_class, "platform_version", _property(_CUDA_VERSION))
        yield cudnn.report_version(_CUDNN_VERSION)


def _wrap_make_mesh(original: Callable[..., jax.sharding.Mesh]) -> Callable[..., jax.sharding.Mesh]:
    """Hide the slices from `jax.make_mesh`, which refuses devices of several."""

    def make_mesh(*args: object, **kwargs: object) -> jax.sharding.Mesh:
        _thread.is_making_mesh = True
        try:
            mesh = original(*args, **kwargs)
        finally:
            _thread.is_making_mesh = False
        if len({getattr(device, "slice_index", 0) for device in mesh.devices.flat}) > 1:
            note(
                "jax.make_mesh was allowed to span hosts. JAX may count each real host as a slice, and "
                "refuse. jax.sharding.Mesh and mesh_utils.create_hybrid_device_mesh work either way."
            )
        return mesh

    return make_mesh


def _tpu_positions(hardware: Hardware) -> list[tuple[int, ...]]:
    """Return each chip's coordinates, of which the first changes fastest. A host has a square of four."""
    sides = map(range, hardware.grid[::-1])
    positions = [(*position[::-1], 0)[:3] for position in itertools.product(*sides)]
    if backends.choice.hosts > 1:
        positions.sort(key=lambda position: (position[2], position[1] // 2, position[0] // 2))
    return positions


def _index_in_job(device: Device) -> int:
    """Return a device's position among those of the whole job."""
    return device.process_index * device.client.local_device_count() + local_index(device)


def _property(value: str) -> Callable[[property], property]:
    """Return a wrapper for a property of devices or of clients, which gives `value` for the stand-in's."""

    def wrap(real: property) -> property:
        def get(owner: Device | Client) -> object:
            client = cast(Client, getattr(owner, "client", owner))
            return value if backends.is_stand_in(client) else real.__get__(owner)

        return property(get)

    return wrap


def _method(answer: Callable[[Device], object]) -> Callable[[Callable[[Device], object]], object]:
    """Return a wrapper for a method of devices, which calls `answer` for the stand-in's."""

    def wrap(real: Callable[[Device], object]) -> Callable[[Device], object]:
        def method(device: Device) -> object:
            return answer(device) if backends.is_stand_in(device.client) else real(device)

        return method

    return wrap
