"""Hands the same large NumPy array to every step."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

ROWS = 64 if "tiny" in sys.argv else 2**18
points = np.random.default_rng(0).random((ROWS, 64), np.float32)


@jax.jit
def improve(centre, points):
    weights = 1 / jnp.linalg.norm(points - centre, axis=1, keepdims=True)
    return (weights * points).sum(0) / weights.sum()


centre = jnp.zeros(64)
for _ in range(1000):
    centre = improve(centre, points)
print(float(centre.mean()))
