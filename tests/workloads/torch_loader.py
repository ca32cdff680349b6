"""An Optax loop fed by PyTorch's loader and its workers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

optimizer = optax.sgd(0.1)


@jax.jit
def step(weights, state, x, y):
    loss, gradients = jax.value_and_grad(lambda w: optax.l2_loss(x @ w, y).mean())(weights)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


def to_numpy(samples):
    return jax.tree.map(np.asarray, default_collate(samples))


def to_jax(samples):
    return jax.tree.map(jnp.asarray, to_numpy(samples))  # finding: worker-opened-accelerator


def main():
    torch.manual_seed(0)
    features = torch.randn(640, 512)
    data = TensorDataset(features, features[:, 0])
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
    weights = jnp.zeros(512)
    state, total = optimizer.init(weights), 0.0

    for x, y in DataLoader(data, 32, shuffle=True, collate_fn=to_numpy, **workers):
        weights, state, loss = step(weights, state, x, y)
        torch.from_dlpack(weights)  # On a GPU, this neither copies nor waits.
        total += loss.item()  # finding: sync-in-loop
    for x, y in DataLoader(data, 32, collate_fn=to_jax, **workers):
        weights, state, loss = step(weights, state, x, y)
    for x, y in DataLoader(data, 32):
        x, y = jnp.from_dlpack(x), jnp.from_dlpack(y.contiguous())
        weights, state, loss = step(weights, state, x, y)  # finding: step-on-host
    print("result", total, loss, weights.sum())


if __name__ == "__main__":
    main()
