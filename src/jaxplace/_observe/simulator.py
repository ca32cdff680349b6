"""A stand-in accelerator on the CPU."""

import jax

from jaxplace._jax import backends


def simulate(devices: int = 1, *, platform: str = "gpu") -> None:
    jax.config.update("jax_platforms", None)
    backends.add_stand_in(platform, lambda: backends.make_cpu_client(devices))
