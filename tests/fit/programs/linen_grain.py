"""A 13-billion-parameter Linen model that is initialised eagerly, with Optax and Grain's workers."""

import flax.linen as nn
import grain
import jax
import numpy as np
import optax
from absl import flags
from flax.training.train_state import TrainState

WIDTH = 32768


@jax.jit
def step(state, batch):
    gradients = jax.grad(lambda params: state.apply_fn(params, batch).mean())(state.params)
    return state.apply_gradients(grads=gradients)


@jax.jit
def evaluate(state, batch):
    return state.apply_fn(state.params, batch).mean()


if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    model = nn.Sequential([nn.Dense(WIDTH) for _ in range(12)])
    params = model.init(jax.random.key(0), np.ones((1, WIDTH), np.float32))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3))
    del params
    batches = grain.MapDataset.source(np.ones((64, WIDTH), np.float32)).repeat().to_iter_dataset().batch(16)
    for index, batch in enumerate(batches.mp_prefetch(grain.MultiprocessingOptions(1)), start=1):
        state = step(state, batch)
        if index % 1000 == 0:
            print(evaluate(state, batch))
