"""Functions that tests send to threads and workers, which is why they have a module that can be imported."""

import os
import signal

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np

import jaxplace

from support import side


def probe(_=None):
    """Where a new array lands, and whether this process has opened an accelerator."""
    return side(jnp.ones(2) + 1), len(jax.extend.backend.backends()) > 1


def probe_as_numbers(_=None):
    where, opened = probe()
    return np.array([where == "accelerator", opened], np.int32)


def send_probe(queue):
    queue.put(probe())


def send_array(queue):
    queue.put(jnp.arange(3))


def make_array(_=None):
    return jnp.arange(3)


def settings():
    return str(jnp.ones(1).dtype), jax.config.jax_default_matmul_precision


def ask_for(place):
    try:
        return str(jaxplace.device(place))
    except jaxplace.PlaceError as error:
        return str(error)


@jaxplace.on("cpu")
def placed_probe(_=None):
    return probe()


def jitter(value, rng):
    return np.asarray(jnp.asarray(value, jnp.float32) + rng.random())


def fail_at_three(value):
    if value == 3:
        raise KeyError("three is cursed")
    return value


def die_at_three(value):
    if value == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return value


class Probes:
    """A map-style dataset."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return probe_as_numbers()
