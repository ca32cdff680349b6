"""Data parallel training in Linen, with the weights and Adam's moments whole on every device."""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec

WIDTH = 16 if "tiny" in sys.argv else 24_576


def create_state(key):
    model = nn.Sequential([nn.Dense(WIDTH), nn.tanh, *(nn.Dense(WIDTH) for _ in range(3))])
    params = model.init(key, np.ones((1, WIDTH), "f4"))
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3))


def train_step(state, batch):
    loss, gradients = jax.value_and_grad(lambda params: state.apply_fn(params, batch).var())(state.params)
    return state.apply_gradients(grads=gradients), loss


def main():
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    replicated = NamedSharding(mesh, PartitionSpec())
    by_rows = NamedSharding(mesh, PartitionSpec("batch"))
    state = jax.device_put(create_state(jax.random.key(0)), replicated)
    step = jax.jit(train_step, in_shardings=(replicated, by_rows), out_shardings=replicated)
    generator = np.random.default_rng(0)
    for _ in range(5):
        state, loss = step(state, jax.device_put(generator.random((64, WIDTH), "f4"), by_rows))
    print(float(loss))


main()
