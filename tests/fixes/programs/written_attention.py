"""Attention that is written out, over one long sequence, at inference."""

import math
import sys

import jax
import jax.numpy as jnp

LENGTH = 32 if "tiny" in sys.argv else 40_960


@jax.jit
def attend(x, weights):
    q, k, v = jnp.einsum("bld,nhde->nbhle", x, weights)
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(64)
    probabilities = jax.nn.softmax(scores, axis=-1)
    return (probabilities @ v).astype(jnp.float32).std()


x = jax.random.normal(jax.random.key(0), (1, LENGTH, 256), jnp.bfloat16)
weights = jax.random.normal(jax.random.key(1), (3, 16, 256, 64), jnp.bfloat16) / 16
print(float(attend(x, weights)))
