"""Turns places into this process's devices."""

from typing import TypeAlias

import jax
from jax.sharding import Sharding

from jaxplace._devices import opening
from jaxplace._devices.labels import device_label, is_local, platform_of
from jaxplace._errors import PlaceError
from jaxplace._jax import backends
from jaxplace._place import spelling
from jaxplace._runtime.stack import user_line
from jaxplace._types import Device

Place: TypeAlias = str | Device | Sharding


def devices(place: Place = "accelerator") -> list[Device]:
    """Return this process's devices at `place`. Unlike `jax.devices`, never another host's.

    Examples:
        >>> all(device.process_index == jax.process_index() for device in jaxplace.devices("cpu"))
        True
    """
    if isinstance(place, str):
        return _named_devices(spelling.parse(place))
    if isinstance(place, Sharding):
        return sorted(place.addressable_devices, key=lambda device: device.id)
    if not isinstance(place, jax.Device):
        raise PlaceError(
            f"{place!r} is not a place. Give a string such as 'cpu' or 'gpu:1', a jax.Device or a Sharding."
        )
    if not is_local(place):
        raise PlaceError(
            f"{device_label(place)} belongs to another process; this is process "
            f"{place.client.process_index()} (at {user_line()}). jax.devices() lists every host's devices: "
            f"use the string {platform_of(place)!r}, which always means a local one."
        )
    return [place]


def device(place: Place = "accelerator") -> Device:
    """Return this process's first device at `place`. Unlike `jax.devices(...)[0]`, never another host's.

    Examples:
        >>> jaxplace.device("cpu") == jax.local_devices(backend="cpu")[0]
        True
    """
    found = devices(place)
    if not found:
        raise PlaceError(f"{place} has no device in this process. Use a sharding that includes one.")
    return found[0]


def cpu_only() -> None:
    """Keep this process from ever opening an accelerator. Unlike `JAX_PLATFORMS`, works after `import jax`.

    Raises `PlaceError` if an accelerator is open already.

    Examples:
        >>> jaxplace.cpu_only()
        >>> jax.default_backend()
        'cpu'
    """
    if backends.has_accelerator():
        raise PlaceError(
            f"cpu_only() at {user_line()} is too late: this process has already opened the accelerator. "
            "Call it before the first array or device query; `jaxplace run` shows which line that is."
        )
    opening.restrict_to_cpu()


def resolve(place: Place) -> Device | Sharding:
    """Return a sharding as it is, and any other place as one local device."""
    return place if isinstance(place, Sharding) else device(place)


def name_for_child(place: Place) -> str:
    """Return `place` as a string that means the same in a child process."""
    if isinstance(place, Sharding):
        raise PlaceError(
            "A sharding cannot be sent to a child process, which has devices of its own. "
            'Start the process inside on("cpu"), or another place that is a string.'
        )
    text = place if isinstance(place, str) else device_label(device(place))
    name = spelling.parse(text)
    if name.platform == "cpu" and (name.number or 0) >= opening.cpu_devices_of_a_child():
        raise PlaceError(
            f'A child process will not have {name}. Start it inside on("cpu"), '
            "or set JAX_NUM_CPU_DEVICES in the environment so that children have as many CPU devices."
        )
    return str(name)


def _named_devices(name: spelling.Name) -> list[Device]:
    """Return this process's devices of a platform, or the one with the name's index."""
    if name.platform != "cpu" and (reason := backends.choice.denied_because):
        raise PlaceError(f"There is no {name.platform} in this process: {reason}")
    if name.platform == "accelerator":
        found = jax.local_devices()
    else:
        try:
            found = jax.local_devices(backend=name.platform)
        except RuntimeError:
            if not backends.started():
                raise
            raise _absent(name.platform) from None
    if name.number is None:
        return list(found)
    if name.number >= len(found):
        raise PlaceError(f"There is no {name} in this process. It has {_inventory()}.")
    return [found[name.number]]


def _absent(platform: str) -> PlaceError:
    """Return the error for a platform that this process does not have, with the likely remedy."""
    chosen = ",".join(backends.chosen_platforms())
    if platform == "cpu":
        remedy = f"Its platforms are set to {chosen!r}: add the CPU, as in JAX_PLATFORMS={chosen},cpu."
    elif chosen == "cpu":
        remedy = (
            "It is limited to the CPU, by JAX_PLATFORMS or cpu_only(), or because it was started inside "
            "on(\"cpu\"). Use 'accelerator' for the best device there is."
        )
    else:
        remedy = "Use 'accelerator' for the best device there is, or jaxplace.simulate() for a stand-in."
    return PlaceError(f"There is no {platform} backend in this process. It has {_inventory()}. {remedy}")


def _inventory() -> str:
    """Return the labels of all this process's devices, for an error."""
    return ", ".join(
        device_label(d) for client in backends.clients().values() for d in client.local_devices()
    )
