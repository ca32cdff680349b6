"""The local `jax.distributed` job of `jaxplace run --processes`: whether it can be, and how to join it."""

import os
import subprocess
import sys

from jaxplace._errors import PlaceError
from jaxplace._runtime import children

_COUNT_GPUS = "import jax; print(jax.local_device_count() * (jax.default_backend() != 'cpu'))"
_INSTEAD = "Add --simulate, which gives each process a stand-in."


def require_possible(processes: int, simulated: bool) -> None:
    if os.name != "posix":
        raise PlaceError("--processes needs Linux or macOS. On Windows, run it under WSL.")
    from jaxplace._jax import backends

    if simulated or not backends.could_have_accelerator():
        return
    if set(backends.chosen_platforms()) & set(backends.REMOTE):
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


def part(index: int, processes: int, coordinators: list[str]) -> children.Part:
    return children.Part(__name__, (index, processes, coordinators), needs_jax=True)


def inherit(membership: tuple[int, int, list[str]]) -> None:
    from jaxplace._jax import backends, distributed

    backends.use_only_gpu(membership[0])  # As under Slurm.
    backends.before_start(distributed.prepare_local_job(*membership))
