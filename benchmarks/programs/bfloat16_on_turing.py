"""A large bfloat16 product on a GPU that has no bfloat16 arithmetic.

Cause: a T4's matrix units take float16 only, so XLA widens bfloat16 to float32, and it is no faster than float32.
Fix that works: float16.
"""

import sys

import jax
import jax.numpy as jnp

DTYPE = jnp.dtype(sys.argv[1] if len(sys.argv) > 1 else "bfloat16")


@jax.jit
def project(tokens, weights):
    return tokens @ weights


tokens = jax.random.normal(jax.random.key(0), (32768, 4096), DTYPE)
weights = jax.random.normal(jax.random.key(1), (4096, 4096), DTYPE)
for step in range(20):
    result = project(tokens, weights).block_until_ready()
