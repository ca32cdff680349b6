"""A stand-in accelerator on the CPU."""

import os
from typing import Any, Literal

from jaxplace._errors import PlaceError
from jaxplace._frames import user_line
from jaxplace._patching import when_imported
from jaxplace._place import processes
from jaxplace._sizes import parse_size

_settings: dict[str, Any] | None = None
_imposed: dict[str, Any] = {}
_limiting: Any = None


def simulate(
    devices: int | None = None, memory: int | str | None = None, *, platform: Literal["gpu", "tpu"] = "gpu"
) -> None:
    """Give this process and its children a stand-in accelerator. Call it before the first array.

    The stand-in is a second CPU backend that becomes the default one and answers `jax.devices(platform)`.
    It overrides `JAX_PLATFORMS`, and no real card is opened. With `memory`, such as `"16GiB"`, each of
    its `devices` fails where a card of that size would. It models placement, never speed.

    By default there are as many `devices` as the CPU has been given, usually one. What `jaxplace run`
    or pytest was told on the command line wins over `devices` and `memory`.
    """
    import jax

    from jaxplace._jax import backends

    settings = describe(devices, memory, platform)
    settings |= {name: _imposed[name] for name in ("devices", "memory") if _imposed.get(name) is not None}
    if backends.started():
        if settings == _settings:
            return
        raise PlaceError(
            f"simulate() at {user_line()} is too late: JAX has already started its backends. "
            "Call it before the first array or device query, or use `jaxplace run --simulate`."
        )
    forget_platforms(os.environ)
    jax.config.update("jax_platforms", None)
    jax.config.update("jax_platform_name", "")
    _apply(settings)


def describe(devices: int | None, memory: int | str | None, platform: str) -> dict[str, Any]:
    if devices is not None and (not isinstance(devices, int) or isinstance(devices, bool) or devices < 1):
        raise ValueError(f"devices must be a whole number, 1 or more, not {devices!r}.")
    if not isinstance(platform, str) or platform.strip().lower() not in ("gpu", "tpu"):
        raise PlaceError(f"The stand-in's platform is 'gpu' or 'tpu', not {platform!r}.")
    capacity = None if memory is None else parse_size(memory)
    return {"devices": devices, "memory": capacity, "platform": platform.strip().lower()}


def forget_platforms(environment: Any) -> None:
    """Drop the surroundings' choice of platform, so that one which the program makes later stands out."""
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        environment.pop(name, None)


def inherit(settings: dict[str, Any]) -> None:
    """Simulate as the command line says, or as a parent does, who passes on what its command line said."""
    _imposed.update(settings.pop("imposed", settings))
    _apply(settings)


def _apply(settings: dict[str, Any]) -> None:
    global _settings
    _settings = settings
    processes.bequeath(__name__, lambda: settings | {"imposed": _imposed})

    def configure(_: object) -> None:
        global _limiting
        from jaxplace._jax import backends
        from jaxplace._jax.hooks import calls

        backends.add_stand_in(settings["platform"], settings["devices"])
        calls.remember_compilations()
        if settings["memory"] is not None or _limiting is not None:
            from jaxplace._observe import attachment

            _limiting = _limiting or attachment.attach()
            _limiting.ledger.capacity, _limiting.limited = settings["memory"], settings["memory"] is not None

    when_imported("jax", configure)
