"""Inference with no gradient: a `vmap` sorts the distances from every query to every point at once."""

import functools
import sys

import jax
import jax.numpy as jnp

COUNT = 101 if "tiny" in sys.argv else 120_000


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def tenth_nearest(query, points):
    return jnp.sort(jnp.linalg.norm(points - query, axis=1))[10]


points = jax.random.normal(jax.random.key(0), (COUNT, 3))
print(float(tenth_nearest(points, points).mean()))
