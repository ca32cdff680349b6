"""Attends over a long sequence with XLA's own attention."""

import sys

import jax
import jax.numpy as jnp

LENGTH = 16 if "tiny" in sys.argv else 4096


@jax.jit
def attend(x):
    return jax.nn.dot_product_attention(x, x, x, is_causal=True)


x = jax.random.normal(jax.random.key(0), (4, LENGTH, 16, 128), jnp.bfloat16)
for _ in range(1000):
    result = attend(x)
print(float(jnp.abs(result).mean()))
