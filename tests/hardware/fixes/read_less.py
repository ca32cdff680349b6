"""Reads a figure after each short step."""

import sys

import jax
import jax.numpy as jnp

SIDE = 16 if "tiny" in sys.argv else 2048


@jax.jit
def relax(field):
    moved = (jnp.roll(field, 1, 0) + jnp.roll(field, 1, 1)) / 2
    return moved, jnp.abs(moved - field).mean()


field = jax.random.normal(jax.random.key(0), (SIDE, SIDE))
changes = []
for _ in range(2000):
    field, change = relax(field)
    changes.append(float(change))
print(sum(changes))
