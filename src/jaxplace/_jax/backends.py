"""Reads and changes JAX's table of backends, and says which of them is the host."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax

from jaxplace._hardware.allocator import Pool
from jaxplace._hardware.chips import Hardware
from jaxplace._jax import private
from jaxplace._runtime.cores import usable_cores
from jaxplace._runtime.patches import Patch
from jaxplace._types import Client, Device

GPU_NAMES = ("cuda", "rocm", "oneapi")
# The class of a concrete array. Tracers and PRNG keys are instances of `jax.Array` too.
ArrayImpl: type[jax.Array] = private.lookup("array", "ArrayImpl")

_bridge = private.lookup("xla_bridge")
_THREADS = "PJRT_NPROC"  # The variable from which a new CPU client takes the size of its thread pools.
_LAUNCHES_CAN_STARVE_COLLECTIVES = jax.__version_info__ < (0, 12)


@dataclass
class _Choice:
    """The backends that this process is to have. `_devices.opening` imposes them, and the hooks read them."""

    cpu_only: bool = False
    denied_because: str | None = None  # Makes asking for the accelerator an error, and not the CPU.
    stand_in: str | None = None  # The platform that the stand-in takes the place of.
    devices: int | None = None  # How many the stand-in has in this process.
    hosts: int = 1  # The processes of the job, of which a dry run is the only one that is there.
    visible: list[int] | None = None  # Which of a host's GPUs the program has left itself, if not all.
    capacity: int | None = None  # The memory of each, in bytes.
    pool: Pool | None = None  # What the hardware's allocator would do.
    hardware: Hardware | None = None  # What the stand-in says that it is.
    dry: bool = False
    client: Client | None = None  # The stand-in, once it is open.


choice = _Choice()


def started() -> bool:
    """Return whether JAX has opened its backends."""
    return bool(_bridge._backends)


def clients() -> dict[str, Client]:
    """Return the open backends by name, without starting any."""
    return dict(_bridge._backends)


def simulated() -> bool:
    """Return whether the accelerator, if this process opens one, is the stand-in."""
    return choice.stand_in is not None


def is_accelerator(device: Device) -> bool:
    """Return whether `device` is not the host's. The stand-in's `platform` may say "cpu", so is no guide."""
    return device.client is not _bridge._backends.get("cpu")


def is_stand_in(client: Client | None) -> bool:
    return client is choice.client


def has_host_memory(device: Device) -> bool:
    """Return whether the device is really a CPU, whatever it says."""
    return is_stand_in(device.client) or device.platform == "cpu"


def has_accelerator() -> bool:
    """Return whether an accelerator is open, without starting any backend."""
    return any(name != "cpu" for name in _bridge._backends)


def open_accelerators() -> list[Device]:
    """Return this process's devices on every open backend but the CPU."""
    return [
        device for name, client in clients().items() if name != "cpu" for device in client.local_devices()
    ]


def live_arrays() -> list[jax.Array]:
    """Return the live arrays of every open backend. `jax.live_arrays` would start them."""
    return [array for client in list(_bridge._backends.values()) for array in client.live_arrays()]


def has_tpu() -> bool:
    """Return whether this machine has a TPU, without opening it."""
    return bool(private.lookup("hardware_utils", "num_available_tpu_chips_and_device_id")()[0])


def has_nvidia_gpu() -> bool:
    """Return whether this machine has an NVIDIA GPU, without opening it."""
    return bool(private.lookup("hardware_utils", "has_visible_nvidia_gpu")())


def public_name(backend: str) -> str:
    """Return `"cpu"`, `"gpu"` or `"tpu"`, given the name under which a backend is registered."""
    return "gpu" if backend in GPU_NAMES else backend


def chosen_platforms() -> list[str]:
    """Return the platforms that the program asked JAX for, or none if JAX is left to choose."""
    platforms: str | None = private.lookup("config", "jax_platforms").value
    return platforms.split(",") if platforms else []


def registered_names() -> set[str]:
    """Return the names of the backends that JAX has a factory for."""
    return set(_bridge._backend_factories)


def register(name: str, factory: Callable[[], Client], priority: int) -> None:
    """Have JAX open a backend with `factory`, and raise its errors, which by default it would hide."""
    _bridge.register_backend_factory(name, factory, priority=priority, fail_quietly=False)


def cpu_device_count() -> int:
    """Return `jax_num_cpu_devices`, which is negative if it is left to XLA's flags."""
    return int(_bridge.num_cpu_devices.value)


def make_cpu_client(devices: int, **job: object) -> Client:
    """Open a new CPU client. `job` comes from `distributed`, and makes it span several processes."""
    count = devices if devices > 0 else None
    client: Client = private.lookup("lib", "xla_client.make_cpu_client")(num_devices=count, **job)
    return client


@contextlib.contextmanager
def threads_for_collectives(devices: int) -> Iterator[None]:
    """Give a CPU client that opens in this block enough threads for its collectives never to deadlock.

    Once a loop is 32 calls ahead, each device's launch waits, on a thread of the pool that the running
    collective also needs one thread of for each device. By default the pool has only one for each core.
    """
    threads = 2 * devices
    if not _LAUNCHES_CAN_STARVE_COLLECTIVES or threads <= usable_cores() or _THREADS in os.environ:
        yield
        return
    os.environ[_THREADS] = str(threads)
    try:
        yield
    finally:
        del os.environ[_THREADS]


def intercept_start(prepare: Callable[[], None]) -> list[Patch]:
    """Return patches that call `prepare` after JAX has found its plugins, and before it opens a backend."""

    def wrap(discover: Callable[[], None]) -> Callable[[], None]:
        def discover_then_prepare() -> None:
            if not simulated():  # A plugin would load its driver, and complain where there is none.
                discover()
            if not _bridge.backends_are_initialized():
                prepare()

        return discover_then_prepare

    return [
        private.patch("xla_bridge", "_discover_and_register_pjrt_plugins", wrap),
        # JAX skips the name "cuda", which the stand-in takes, where it sees no NVIDIA GPU.
        private.patch("hardware_utils", "has_visible_nvidia_gpu", lambda real: lambda: simulated() or real()),
    ]


def client_class() -> type:
    """Return the class of every backend's client."""
    found: type = private.lookup("lib", "xla_client.Client")
    return found


def on_clear(cached: object) -> None:
    """Have `jax.clear_backends()` call `cached.cache_clear()`, as the devices in it are then stale."""
    private.lookup("util", "register_cache")(cached, "jaxplace")
