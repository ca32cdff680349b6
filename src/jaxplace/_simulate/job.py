"""Checks that `jaxplace run --processes` can run a local `jax.distributed` job, and joins a process to it."""

import os
import subprocess
import sys

from jaxplace._errors import PlaceError
from jaxplace._runtime import children

_COUNT_GPUS = "import jax; print(jax.local_device_count() * (jax.default_backend() != 'cpu'))"
_INSTEAD = "Add --simulate, which gives each process a stand-in."


def require_possible(processes: int, simulated: bool) -> None:
    """Raise `PlaceError` unless this machine can give each of the processes a device."""
    if os.name != "posix":
        raise PlaceError("--processes needs Linux or macOS. On Windows, run it under WSL.")
    from jaxplace._devices import opening
    from jaxplace._jax import backends

    if simulated or not opening.could_have_accelerator():
        return
    if set(backends.chosen_platforms()) & set(opening.REMOTE):
        raise PlaceError(f"--processes cannot split a Pathways backend, which one process drives. {_INSTEAD}")
    if backends.has_tpu() or "tpu" in backends.chosen_platforms():
        raise PlaceError(f"--processes cannot split a TPU, which one process on a host holds. {_INSTEAD}")
    # Counting opens the GPUs, so another process does it.
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    count = subprocess.run(
        [sys.executable, "-c", _COUNT_GPUS], env=env, capture_output=True, text=True
    ).stdout
    if count.strip().isdecimal() and 0 < int(count) < processes:
        raise PlaceError(
            f"--processes {processes} needs a GPU for each, and JAX finds {int(count)}. {_INSTEAD}"
        )


def part(index: int, processes: int, coordinators: list[str]) -> children.Inheritance:
    """Return what makes a child the process of this index in the job."""
    return children.Inheritance(__name__, (index, processes, coordinators), needs_jax=True)


def inherit(membership: tuple[int, int, list[str]]) -> None:
    """Have this process join the job that `part` described, just before its backends start."""
    from jaxplace._devices import opening
    from jaxplace._jax import distributed

    index, processes, coordinators = membership
    opening.use_only_gpu(index)  # As under Slurm.
    opening.before_start(distributed.prepare_local_job(index, processes, coordinators))
