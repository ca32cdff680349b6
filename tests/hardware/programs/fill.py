"""Runs out of memory by an output, a temporary or an upload."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

rows = int(
    (jax.local_devices()[0].memory_stats()["bytes_limit"] / 2) ** 0.5
)  # Its square is twice too large.
x = jnp.ones((rows, 8))
if sys.argv[1] == "output":
    y = jax.jit(lambda x: x @ x.T)(x)
elif sys.argv[1] == "temporary":
    y = jax.jit(lambda x: jax.lax.optimization_barrier(x @ x.T) @ x)(x)
else:
    y = jax.device_put(np.zeros((rows, rows), np.float32))
print(y[0, 0])
