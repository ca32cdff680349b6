"""`simulate`, and how the command line and a parent process ask for the same."""

import os
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from jaxplace._errors import PlaceError
from jaxplace._runtime import children
from jaxplace._runtime.patches import when_imported
from jaxplace._runtime.stack import user_line
from jaxplace._sizes import parse_size


class Settings(TypedDict):
    devices: int | None
    memory: int | None
    platform: str


@dataclass
class _ThisProcess:
    settings: Settings | None = None
    imposed: Settings | None = None  # By the command line.


_process = _ThisProcess()


def simulate(
    devices: int | None = None, memory: int | str | None = None, *, platform: Literal["gpu", "tpu"] = "gpu"
) -> None:
    """Give this process and its children a stand-in accelerator. Call it before the first array.

    The stand-in is a second CPU backend that becomes the default one and answers `jax.devices(platform)`.
    It overrides `JAX_PLATFORMS`, and no real accelerator is opened. With `memory`, such as `"16GiB"`, each of
    its `devices` fails where an accelerator of that size would. It models placement, never speed.

    By default there are as many `devices` as the CPU has been given, usually one. What `jaxplace run`
    or pytest was told on the command line wins over `devices` and `memory`.
    """
    import jax

    from jaxplace._jax import backends

    settings = describe(devices, memory, platform)
    for name in ("devices", "memory"):
        if _process.imposed and _process.imposed[name] is not None:
            settings[name] = _process.imposed[name]
    if backends.started():
        if settings == _process.settings:
            return
        raise PlaceError(
            f"simulate() at {user_line()} is too late: JAX has already started its backends. "
            "Call it before the first array or device query, or use `jaxplace run --simulate`."
        )
    forget_platforms(os.environ)
    jax.config.update("jax_platforms", None)
    jax.config.update("jax_platform_name", "")
    _apply(settings)


def describe(devices: int | None, memory: int | str | None, platform: str) -> Settings:
    if devices is not None and (not isinstance(devices, int) or isinstance(devices, bool) or devices < 1):
        raise ValueError(f"devices must be a whole number, 1 or more, not {devices!r}.")
    if not isinstance(platform, str) or platform.strip().lower() not in ("gpu", "tpu"):
        raise PlaceError(f"The stand-in's platform is 'gpu' or 'tpu', not {platform!r}.")
    capacity = None if memory is None else parse_size(memory)
    return {"devices": devices, "memory": capacity, "platform": platform.strip().lower()}


def forget_platforms(environment: MutableMapping[str, str]) -> None:
    """Drop the surroundings' choice of platform, so that one which the program makes later stands out."""
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        environment.pop(name, None)


def part(settings: Settings, imposed: Settings | None) -> children.Part:
    return children.Part(__name__, (settings, imposed))


def inherit(both: tuple[Settings, Settings | None]) -> None:
    """Simulate as the command line says, or as a parent does, who passes on what its command line said."""
    settings, _process.imposed = both
    _apply(settings)


def _apply(settings: Settings) -> None:
    _process.settings = settings
    children.hand_down(__name__, lambda: part(settings, _process.imposed))

    def configure(_: object) -> None:
        from jaxplace._jax import backends, hooks
        from jaxplace._simulate import limit

        backends.add_stand_in(settings["platform"], settings["devices"], settings["memory"])
        hooks.take_notes()
        limit.impose(settings["memory"])

    when_imported("jax", configure)
