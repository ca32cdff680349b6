"""Trains a stack of layers in float32."""

import sys

import jax
import jax.numpy as jnp

ROWS, WIDTH, LAYERS = (8, 16, 2) if "tiny" in sys.argv else (16_384, 4096, 4)
weights = jax.random.normal(jax.random.key(0), (LAYERS, WIDTH, WIDTH)) * WIDTH**-0.5
x = jax.random.normal(jax.random.key(1), (ROWS, WIDTH))


def layer(x, w):
    return x + jax.nn.gelu(x @ w) @ w.T / 4, None


@jax.jit
def train(weights, x):
    loss, slopes = jax.value_and_grad(lambda w: jnp.mean(jax.lax.scan(layer, x, w)[0] ** 2))(weights)
    return weights - 0.01 * slopes, loss


for _ in range(20):
    weights, loss = train(weights, x)
print(float(loss))
