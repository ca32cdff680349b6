"""Runs XLA's GPU or TPU compiler, in a process of its own, for devices that are not there."""

import contextlib
import functools
import os
import pickle
import re
import sys
from collections.abc import Sequence

import jax
from jax.experimental import topologies

from jaxplace._compile import sizing
from jaxplace._compile.calls import Call, Plan, Target
from jaxplace._compile.compilers import Failure, brief
from jaxplace._hardware.chips import Hardware
from jaxplace._hardware.target_config import target_config
from jaxplace._jax import xla
from jaxplace._types import Device

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def serve(compiler: str) -> None:
    """Answer each call that arrives on standard input."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the compiler prints must not get among the answers.
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            # The program may have set its flags after this process started. XLA has not read them yet.
            call, target, os.environ["XLA_FLAGS"] = pickle.load(sys.stdin.buffer)
            pickle.dump(_answer(compiler, call, target), answers)
            answers.flush()
    os._exit(0)


def _answer(compiler: str, call: Call, target: Target) -> Plan | Failure:
    try:
        devices = _devices(compiler, target.hardware)
    except Exception as error:
        reason = f"the {compiler} compiler of JAX {jax.__version__} does not start ({brief(error)})"
        return Failure(reason, permanent=True)
    try:
        return sizing.compile_here(compiler, call, devices[: call.devices], target.budget)
    except Exception as error:
        # For a TPU, a program that is too large is an error, which says how large.
        # Despite their name, these temporaries include the arguments and outputs.
        if used := re.search(r"(?:space hbm\. Used |HLO temporaries \()([\d.]+)([KMGT])", str(error)):
            return Plan(compiler, {}, total=int(float(used[1]) * _UNITS[used[2]]))
        return Failure(brief(error))


@functools.cache
def _devices(compiler: str, hardware: Hardware) -> Sequence[Device]:
    """Return devices that describe the hardware to the compiler. They can run nothing."""
    jax.config.update("jax_platforms", "cpu")  # So that no real accelerator is opened.
    if compiler == "cpu":
        jax.config.update("jax_num_cpu_devices", hardware.devices)
        return jax.devices()
    if compiler == "tpu":
        grid = hardware.grid
        if hardware.devices <= 1:  # Describe one host's chips, of which the call uses the first.
            grid = (2, 2, 1)[: len(grid)]
        options = {"chip_config_name": "megacore"} if hardware.chip.cores == 2 else {}  # One device a chip.
        topology = f"{hardware.chip.family}:{'x'.join(map(str, grid))}"
        return topologies.get_topology_desc(topology, "tpu", **options).devices
    jax.devices()  # This registers the plugin.
    return xla.absent_gpus(target_config(hardware.chip), hardware.hosts, hardware.devices_per_host)
