"""Decides which backends this process opens: JAX's own choice, the CPU alone, or the stand-in."""

import importlib.metadata
import os
import re
from collections.abc import Callable

import jax

from jaxplace._devices import processes
from jaxplace._jax import backends, distributed
from jaxplace._jax.backends import choice
from jaxplace._runtime.patches import apply, once
from jaxplace._types import Client

REMOTE = ("proxy", "pathways")  # Backends whose devices are on other machines.
_STAND_IN_NAMES = {"gpu": "cuda", "tpu": "tpu"}  # The backend whose name the stand-in takes, by platform.

_preparations: list[Callable[[], None]] = []


def could_have_accelerator() -> bool:
    """Return whether an accelerator is open, or would be if the backends started now."""
    if backends.simulated():
        return True
    if backends.started():
        return backends.has_accelerator()
    if chosen := backends.chosen_platforms():
        return chosen != ["cpu"]
    added = backends.registered_names() - {"cpu", "tpu", *REMOTE}  # JAX registers these on any machine.
    plugins = {plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")}
    if not backends.has_nvidia_gpu():
        plugins = {name for name in plugins if "cuda" not in name}
    return bool(added or plugins) or backends.has_tpu()


def use_only_gpu(index: int) -> None:
    """Hide every GPU but one from JAX, whichever vendor's it is."""
    for name in backends.GPU_NAMES:
        option = f"jax_{name}_visible_devices"
        if option in jax.config.values:
            jax.config.update(option, str(index))


def gpus_in_config() -> str | None:
    """Return the GPUs that `jax_cuda_visible_devices` names, or None for all."""
    text = jax.config.values.get("jax_cuda_visible_devices", "all")
    return None if text == "all" else str(text)


def cpu_devices_of_a_child() -> int:
    """Return how many CPU devices a process would get from this one's environment."""
    flags = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    from_flag = flags[-1] if flags else 1
    return max(1, int(os.environ.get("JAX_NUM_CPU_DEVICES") or from_flag))


def restrict_to_cpu(denied_because: str | None = None) -> None:
    """Open only the CPU. With a reason, asking for the accelerator is an error, and does not give the CPU."""
    choice.cpu_only = True
    choice.denied_because = denied_because or choice.denied_because
    _choose_cpu()
    _intercept_start()


def add_stand_in(platform: str, devices: int | None, capacity: int | None) -> None:
    """Open a second CPU client as the accelerator, and no real one."""
    choice.stand_in = platform
    choice.devices = devices
    choice.capacity = capacity
    _intercept_start()


def before_start(prepare: Callable[[], None]) -> None:
    """Call `prepare` just before JAX opens its backends."""
    _preparations.append(prepare)
    _intercept_start()


@once
def _intercept_start() -> None:
    apply(backends.intercept_start(_impose_choice))


def _impose_choice() -> None:
    """Override the program's platforms and the plugins' factories, just before JAX reads them."""
    for prepare in _preparations:
        prepare()
    if choice.hosts > 1:
        processes.be_first_of(choice.hosts)
        # JAX's own factory would ask the job's store for the CPUs of the hosts that are not there.
        backends.register("cpu", lambda: backends.make_cpu_client(backends.cpu_device_count()), priority=0)
    if choice.cpu_only:
        _choose_cpu()
    elif choice.stand_in is not None:
        name = _STAND_IN_NAMES[choice.stand_in]
        backends.register(name, _make_stand_in, priority=500)
        # Naming the platforms keeps real accelerators closed. A program that asks for the CPU alone gets it.
        wanted = ["cpu" if platform == "cpu" else name for platform in backends.chosen_platforms()]
        jax.config.update("jax_platforms", ",".join(dict.fromkeys(wanted or [name, "cpu"])))


def _choose_cpu() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_platform_name", "")  # Or JAX would look for a backend that it has not opened.


def _make_stand_in() -> Client:
    devices = choice.devices or backends.cpu_device_count()
    if choice.hosts > 1:
        with distributed.absent_arguments(choice.hosts, devices) as arguments:
            choice.client = backends.make_cpu_client(devices, **arguments)
    else:
        with backends.threads_for_collectives(devices if devices > 0 else cpu_devices_of_a_child()):
            choice.client = backends.make_cpu_client(devices, **distributed.stand_in_arguments())
    return choice.client
