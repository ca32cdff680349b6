"""An Equinox network of many blocks, mapped over a large batch, keeps every activation."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp

ROWS, WIDTH = (12, 8) if "tiny" in sys.argv else (2**17, 1024)


class Block(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __call__(self, x):
        return x + self.down(jax.nn.gelu(self.up(x)))


def loss(blocks, rows):
    def predict(x):
        for block in blocks:
            x = block(x)
        return x

    return jnp.mean(jax.vmap(predict)(rows) ** 2)


@eqx.filter_jit
def step(blocks, rows):
    value, gradients = eqx.filter_value_and_grad(loss)(blocks, rows)
    return eqx.apply_updates(blocks, jax.tree.map(lambda g: -0.01 * g, gradients)), value


keys = jax.random.split(jax.random.key(0), (10, 2))
blocks = [
    Block(eqx.nn.Linear(WIDTH, 4 * WIDTH, key=a), eqx.nn.Linear(4 * WIDTH, WIDTH, key=b)) for a, b in keys
]
rows = jax.random.normal(jax.random.key(1), (ROWS, WIDTH))
for _ in range(5):
    blocks, value = step(blocks, rows)
print(float(value))
