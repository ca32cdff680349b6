"""Fits a small network with no `jit`."""

import sys

import jax
import jax.numpy as jnp

ROWS = 64 if "tiny" in sys.argv else 16_384
x = jax.random.normal(jax.random.key(0), (ROWS, 64))
y = jnp.sin(x[:, 0])


def loss_of(hidden, last):
    return jnp.mean((jnp.tanh(x @ hidden) @ last - y) ** 2)


hidden, last = jnp.eye(64) / 2, jnp.zeros(64)
for _ in range(2000):
    loss, slopes = jax.value_and_grad(loss_of, (0, 1))(hidden, last)
    hidden = hidden - 0.1 * slopes[0]
    last = last - 0.1 * slopes[1]
print(float(loss))
