"""Names devices as jaxplace's places do, such as `gpu:1`."""

import collections
import functools
import itertools
from collections.abc import Iterator

from jaxplace._jax import backends
from jaxplace._types import Client, Device


def is_local(device: Device) -> bool:
    """Return whether `device` belongs to this process."""
    return device.process_index == device.client.process_index()


def device_label(device: Device) -> str:
    """Return the string that names `device`, such as `gpu:1` or `gpu:0 of process 2`."""
    name = f"{platform_of(device)}:{local_index(device)}"
    return name if is_local(device) else f"{name} of process {device.process_index}"


def platform_of(device: Device) -> str:
    """Return `"cpu"`, `"gpu"` or `"tpu"`. For the stand-in, this is the platform that it stands in for."""
    if not backends.is_accelerator(device):
        return "cpu"
    return backends.choice.stand_in or backends.public_name(device.platform)


def local_index(device: Device) -> int:
    """Return a device's position among those of its own process and backend."""
    return _local_indices(device.client)[device]


@functools.lru_cache(maxsize=8)
def _local_indices(client: Client) -> dict[Device, int]:
    counters: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
    return {device: next(counters[device.process_index]) for device in client.devices()}
