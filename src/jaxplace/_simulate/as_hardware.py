"""Sets up the stand-in as named hardware, once JAX has been imported."""

import os
from collections.abc import Callable

from jaxplace._compile import stage
from jaxplace._devices import opening
from jaxplace._dry_run import execution
from jaxplace._hardware import allocator
from jaxplace._hardware.chips import Hardware
from jaxplace._jax import backends
from jaxplace._runtime import patches
from jaxplace._simulate import absent_hosts, attention, checkpoints, disguise, kernels, limit


def install(
    hardware: Hardware, memory: int | None, dry: bool, hosts: int, chosen_gpus: Callable[[], str | None]
) -> None:
    """Make the stand-in say that it is the hardware, and have that hardware's memory and compiler.

    Args:
        memory: The limit, whatever the hardware's would be.
        hosts: How many processes the devices are spread over. All but this one are absent.
        chosen_gpus: Returns CUDA_VISIBLE_DEVICES if the program has set it.
    """
    choice = backends.choice
    choice.hardware = hardware
    choice.dry = dry
    choice.hosts = hosts
    choice.devices = hardware.devices // hosts
    stage.install(hardware, dry, limit.log_tuning)
    if dry:
        limit.log_requests()
        execution.install()
        absent_hosts.install(hardware.hosts)
        checkpoints.install()
    patches.apply([*disguise.patches(hardware, limit.memory_stats), *attention.patches(hardware.chip, dry)])
    kernels.install(dry)

    def set_limit() -> None:
        if memory is None:
            choice.pool = allocator.pool(hardware.chip, os.environ)
        else:
            choice.pool = allocator.Pool(memory, 0, memory)
        choice.capacity = choice.pool.limit()
        limit.impose(choice.capacity, enforced=not dry)

    set_limit()
    # The program may set these variables after it has imported JAX.
    opening.before_start(set_limit)
    if hardware.chip.platform == "gpu":
        opening.before_start(lambda: _hide_gpus(hardware, chosen_gpus()))


def _hide_gpus(hardware: Hardware, for_cuda: str | None) -> None:
    """Leave each host the GPUs that both CUDA and JAX have been told to use."""
    choice = backends.choice
    each = hardware.devices_per_host
    visible = list(range(each))
    # Only a dry run heeds JAX's setting, because under `run --processes` it is jaxplace's own.
    for_jax = opening.gpus_in_config() if choice.dry else None
    for text in (for_cuda, for_jax):
        if text is not None:
            visible = [visible[index] for index in allocator.visible_gpus(text, len(visible))]
    if not visible:
        choice.cpu_only = True
    elif len(visible) < each and choice.hosts <= hardware.hosts:
        choice.visible = visible
        choice.devices = len(visible) * (hardware.hosts // choice.hosts)
