"""The gradient of a long simulation keeps the grid of every step."""

import sys

import jax
import jax.numpy as jnp
from jax import lax

SIDE, STEPS = (16, 50) if "tiny" in sys.argv else (2048, 3000)


def final_warmth(conductivity):
    def advance(_, u):
        flow = sum(jnp.roll(u, shift, axis) - u for shift in (-1, 1) for axis in (0, 1))
        return u + conductivity * flow

    return lax.fori_loop(0, STEPS, advance, jnp.eye(SIDE)).std()


print(float(jnp.abs(jax.jit(jax.grad(final_warmth))(jnp.full((SIDE, SIDE), 0.1))).sum()))
