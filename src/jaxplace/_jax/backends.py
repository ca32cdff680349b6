"""Which backends this process opens, and which of them is the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxplace._jax import private
from jaxplace._patching import once

_bridge = private.lookup("xla_bridge")

# JAX skips a factory named "cuda" where it sees no NVIDIA card; "rocm" answers to "gpu" just as well.
_STAND_IN_NAMES = {"gpu": "rocm", "tpu": "tpu"}
_GPU_NAMES = ("cuda", "rocm", "oneapi")


@dataclass
class _Choice:
    """What jaxplace imposes at the moment when the backends start."""

    cpu_only: bool = False
    stand_in: str | None = None
    make_stand_in: Callable[[], Any] | None = None


_choice = _Choice()


def started() -> bool:
    return bool(_bridge._backends)


def clients() -> dict[str, Any]:
    """The open backends by name. Starts none."""
    return dict(_bridge._backends)


def simulated() -> bool:
    """Whether the accelerator, if this process opens one, is the stand-in."""
    return _choice.stand_in is not None


def is_accelerator(device: Any) -> bool:
    """False for the host's devices. The stand-in's say `platform == "cpu"` too, so ask the client."""
    return device.client is not _bridge._backends.get("cpu")


def has_accelerator() -> bool:
    """Whether an accelerator is open. Starts no backend."""
    return any(name != "cpu" for name in _bridge._backends)


def platform_of(device: Any) -> str:
    """`"cpu"`, `"gpu"` or `"tpu"`, also for the stand-in."""
    if not is_accelerator(device):
        return "cpu"
    return _choice.stand_in or ("gpu" if device.platform in _GPU_NAMES else str(device.platform))


def chosen_platforms() -> list[str]:
    """The platforms that the program asked JAX for. Empty when JAX is left to choose."""
    platforms: str | None = private.lookup("config", "jax_platforms").value
    return platforms.split(",") if platforms else []


def restrict_to_cpu() -> None:
    _choice.cpu_only = True
    jax.config.update("jax_platforms", "cpu")
    _intercept_start()


def add_stand_in(platform: str, make_client: Callable[[], Any]) -> None:
    _choice.stand_in, _choice.make_stand_in = platform, make_client
    _intercept_start()


def make_cpu_client(devices: int, **distributed: Any) -> Any:
    return private.lookup("lib", "xla_client").make_cpu_client(num_devices=devices, **distributed)


def impose_choice() -> None:
    """Override the program's platforms and the plugins' factories, just before JAX reads them."""
    if _choice.cpu_only:
        jax.config.update("jax_platforms", "cpu")
    elif _choice.stand_in is not None:
        name = _STAND_IN_NAMES[_choice.stand_in]
        _bridge.register_backend_factory(name, _choice.make_stand_in, priority=500, fail_quietly=False)
        # Naming the platforms keeps real cards closed. A program that asks for the CPU alone gets it.
        wanted = [p if p == "cpu" else name for p in chosen_platforms()] or [name, "cpu"]
        jax.config.update("jax_platforms", ",".join(dict.fromkeys(wanted)))


@once
def _intercept_start() -> None:
    def wrap(discover: Callable[[], None]) -> Callable[[], None]:
        def discover_then_choose() -> None:
            discover()
            if not _bridge.backends_are_initialized():
                impose_choice()

        return discover_then_choose

    private.patch("xla_bridge", "_discover_and_register_pjrt_plugins", wrap)
