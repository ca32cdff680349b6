"""Defines `simulate`, and the ways in which the command line and a parent process ask for the same."""

import dataclasses
import os
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from jaxplace._compile import compilers
from jaxplace._errors import PlaceError
from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._runtime import children, plugins
from jaxplace._runtime.patches import apply, before, when_imported
from jaxplace._runtime.stack import user_line
from jaxplace._sizes import parse_size

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_Fields = dict[str, Any]  # What `dataclasses.asdict` returns.


@dataclass(frozen=True)
class Settings:
    """What the stand-in is to be. It travels to child processes as JSON."""

    devices: int | None
    memory: int | None
    platform: str
    chip: Chip | None = None
    dry: bool = False
    hosts: int = 1  # The processes that have the devices. More than one only in a dry run.
    # CUDA_VISIBLE_DEVICES before the program ran. That is about this machine, and not about the hardware.
    machines_gpus: str | None = dataclasses.field(default=None, compare=False)


@dataclass
class _ThisProcess:
    """What this process simulates."""

    settings: Settings | None = None
    imposed: Settings | None = None  # By the command line.
    has_set_gpus: bool = False  # Whether the program has set CUDA_VISIBLE_DEVICES.


class _Inheritance(TypedDict):
    """What a child process is told, as JSON. The settings are the fields of a `Settings`."""

    settings: _Fields
    imposed: _Fields | None
    is_main: bool


_process = _ThisProcess()


def simulate(
    devices: int | None = None,
    memory: float | str | None = None,
    *,
    platform: Literal["gpu", "tpu"] = "gpu",
    hardware: str | None = None,
    dry: bool = False,
) -> None:
    """Give this process and its children a stand-in accelerator. Call it before the first array.

    The stand-in is a second CPU backend that becomes the default one and answers `jax.devices(platform)`.
    It overrides `JAX_PLATFORMS`, and no real accelerator is opened. With `memory`, such as `"16GiB"`, each
    of its `devices` fails where an accelerator of that size would. It models placement, never speed.

    With `hardware`, such as `"h100x8"` or `"v5e-16"`, it has that many devices and that much memory, and says
    that it is that hardware. With `dry` as well, large programs are compiled and never run: their results
    take no memory, and passing the limit raises nothing. A result that you read is computed if that is cheap,
    and made up otherwise. Unlike `jaxplace fit`, this does not keep made-up values out of your files, so save
    nothing. On hardware of several hosts, a dry run is the first of them.

    By default there are as many `devices` as the CPU has been given, usually one. What `jaxplace run`
    or pytest was told on the command line wins.

    Examples:
        >>> jaxplace.simulate(hardware="h100x8")
        >>> jax.device_count(), jax.devices()[0].device_kind
        (8, 'NVIDIA H100 80GB HBM3')
    """
    plugins.hide_libtpu()
    import jax

    from jaxplace._jax import backends

    settings = describe(devices, memory, platform, hardware, dry)
    imposed = _process.imposed
    if imposed and imposed.chip:
        settings = imposed
    elif imposed:
        memory = settings.memory if imposed.memory is None else imposed.memory
        settings = dataclasses.replace(settings, devices=imposed.devices or settings.devices, memory=memory)
    if settings == _process.settings and (backends.started() or settings.chip):
        return
    if backends.started():
        raise PlaceError(
            f"simulate() at {user_line()} is too late: JAX has already started its backends. "
            "Call it before the first array or device query, or use `jaxplace run --simulate`."
        )
    if backends.choice.hardware:
        raise PlaceError(
            f"simulate() at {user_line()} is too late: the stand-in is {backends.choice.hardware.name} "
            "already. A process can simulate only one kind of hardware."
        )
    forget_platforms(os.environ)
    jax.config.update("jax_platforms", None)
    jax.config.update("jax_platform_name", "")
    _apply(settings)


def describe(
    devices: int | None,
    memory: float | str | None,
    platform: str,
    hardware: str | None = None,
    dry: bool = False,
) -> Settings:
    """Check the arguments of `simulate`, and return them as settings."""
    if devices is not None and (not isinstance(devices, int) or isinstance(devices, bool) or devices < 1):
        raise ValueError(f"devices must be a whole number, 1 or more, not {devices!r}.")
    if not isinstance(platform, str) or platform.strip().lower() not in ("gpu", "tpu"):
        raise PlaceError(f"The stand-in's platform is 'gpu' or 'tpu', not {platform!r}.")
    capacity = None if memory is None else parse_size(memory)
    if hardware is None:
        if dry:
            raise PlaceError(
                "A dry run needs hardware to compile for, as in simulate(hardware='h100x8', dry=True)."
            )
        return Settings(devices, capacity, platform.strip().lower())
    from jaxplace import _config

    named = _config.hardware(hardware)
    if devices is not None and devices != named.devices:
        raise PlaceError(
            f"{named.name} has {named.devices} devices, not {devices}. Give the count only in its name."
        )
    hosts = named.hosts if dry else 1
    return Settings(
        named.devices, capacity, named.chip.platform, named.chip, dry, hosts, os.environ.get(_VISIBLE)
    )


def forget_platforms(environment: MutableMapping[str, str]) -> None:
    """Drop the surroundings' choice of platform, so that one which the program makes later stands out."""
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        environment.pop(name, None)


def part(settings: Settings, imposed: Settings | None, is_main: bool = True) -> children.Inheritance:
    """Return what makes a child simulate. Unlike a worker, a main process starts the compiler at once."""
    fields: _Inheritance = {
        "settings": dataclasses.asdict(settings),
        "imposed": dataclasses.asdict(imposed) if imposed else None,
        "is_main": is_main,
    }
    return children.Inheritance(__name__, fields)


def inherit(fields: _Inheritance) -> None:
    """Simulate as the parent does, under whatever the parent's command line imposed."""
    settings = _from_json(fields["settings"])
    _process.imposed = _from_json(fields["imposed"]) if fields["imposed"] else None
    if fields["is_main"] and settings.dry and settings.chip:
        compiler = compilers.of(Hardware(settings.chip, settings.devices or 1))
        if not compiler.missing:
            compiler.start()  # It gets ready while the program imports its libraries.
    _apply(settings)


def _from_json(fields: _Fields) -> Settings:
    return dataclasses.replace(Settings(**fields), chip=fields["chip"] and Chip(**fields["chip"]))


def impose(settings: Settings) -> None:
    """Simulate as the command line says."""
    _process.imposed = settings
    if settings != _process.settings:
        _apply(settings)


def _note_putenv(name: str | bytes, value: str | bytes) -> None:
    """Notice when the program chooses its GPUs, even if it sets the value that this machine has."""
    _process.has_set_gpus |= os.fsdecode(name) == _VISIBLE


def _apply(settings: Settings) -> None:
    """Set the stand-in up as soon as JAX is imported, and hand the settings down to children."""
    _process.settings = settings
    plugins.hide_libtpu()
    children.hand_down(__name__, lambda: part(settings, _process.imposed, is_main=False))
    if settings.chip:
        apply([before(os, "putenv", _note_putenv)])

    def chosen_gpus() -> str | None:
        """Return CUDA_VISIBLE_DEVICES if the program has set it, and None if it is the machine's own."""
        text = os.environ.get(_VISIBLE)
        if _process.has_set_gpus or text != settings.machines_gpus:
            return text
        return None

    def configure(_: object) -> None:
        from jaxplace._devices import opening
        from jaxplace._jax import hooks
        from jaxplace._simulate import as_hardware, limit

        opening.add_stand_in(settings.platform, settings.devices, settings.memory)
        hooks.take_notes()
        if settings.chip:
            hardware = Hardware(settings.chip, settings.devices or 1)
            as_hardware.install(hardware, settings.memory, settings.dry, settings.hosts, chosen_gpus)
        else:
            limit.impose(settings.memory)

    when_imported("jax", configure)
