"""Replaces a large state at each step."""

import sys

import jax
import jax.numpy as jnp

SIZE = 64 if "tiny" in sys.argv else 2**30


@jax.jit
def decay(state):
    return 0.999 * state


state = jnp.ones(SIZE)
for _ in range(1000):
    state = decay(state)
print(float(state.mean()))
