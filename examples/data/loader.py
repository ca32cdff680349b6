"""Trains a linear classifier for two epochs, on batches from a loader of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def create_split(name):
    with open(f"{name}.txt") as index:
        return [dict(np.load(line.strip())) for line in index]


@jax.jit
def step(weights, batch):
    def loss(weights):
        logits = batch["image"].reshape(len(batch["label"]), -1) @ weights
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    return weights - 0.1 * jax.grad(loss)(weights)


weights = jnp.zeros((224 * 224 * 3, 1000))
for _ in range(2):
    for batch in create_split("train"):
        weights = step(weights, batch)
