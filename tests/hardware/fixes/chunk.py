"""Sorts the distances from every query to every point at once."""

import sys

import jax
import jax.numpy as jnp

QUERIES, POINTS = (8, 32) if "tiny" in sys.argv else (8192, 131_072)
points = jax.random.normal(jax.random.key(0), (POINTS, 16))


@jax.jit
def medians(queries, points):
    return jax.vmap(lambda query: jnp.sort(jnp.abs(points - query).sum(1))[POINTS // 2])(queries)


for _ in range(20):
    result = medians(points[:QUERIES], points)
print(float(result.mean()))
