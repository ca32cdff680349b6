"""Restores an Orbax checkpoint, and goes on training with a Grain pipeline."""

import os

import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp


class Examples:
    def __init__(self, folder):
        self.paths = [entry.path for entry in os.scandir(folder)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index])


@jax.jit
def step(embedding, batch):
    return embedding - 0.1 * jax.grad(lambda table: jnp.square(table[batch]).mean())(embedding)


abstract = {"embedding": jax.ShapeDtypeStruct((50_304, 4096), jnp.float32)}
embedding = ocp.StandardCheckpointer().restore(os.path.abspath("checkpoint"), abstract)["embedding"]
for batch in grain.MapDataset.source(Examples("examples")).shuffle(seed=0).batch(32):
    embedding = step(embedding, batch)
