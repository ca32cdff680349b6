"""Trains an embedding on windows from one long file of tokens, as nanoGPT does."""

import jax
import jax.numpy as jnp
import numpy as np

tokens = np.memmap("data/train.bin", dtype=np.uint16, mode="r")


@jax.jit
def step(embedding, batch):
    return embedding - 0.1 * jax.grad(lambda table: jnp.square(table[batch]).mean())(embedding)


embedding = jnp.ones((50_304, 768))
for _ in range(100):
    starts = np.random.randint(len(tokens) - 1024, size=12)
    embedding = step(embedding, np.stack([tokens[start : start + 1024] for start in starts]))
