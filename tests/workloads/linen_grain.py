"""A data-parallel Flax Linen model, fed by Grain, and a JAX function minimised by SciPy."""

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from flax.training import common_utils, train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(jax.devices(), "batch")
rows, copies = NamedSharding(mesh, PartitionSpec("batch")), NamedSharding(mesh, PartitionSpec())
images = np.random.default_rng(0).normal(size=(640, 1024)).astype(np.float32)
model = nn.Sequential([nn.Dense(1024), nn.relu, nn.Dense(1)])
params = model.init(jax.random.key(0), images[:1])
state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))
state = jax.device_put(state, copies)


def augment(image, rng):
    return np.asarray(jnp.roll(image, rng.integers(2)))  # finding: scope-lost


@jax.jit
def step(state, x):
    loss, grads = jax.value_and_grad(lambda p: ((state.apply_fn(p, x) - x[:, :1]) ** 2).mean())(state.params)
    return state.apply_gradients(grads=grads), {"loss": loss}


dataset = grain.MapDataset.source(images).seed(0).shuffle().random_map(augment).batch(16)
with jax.default_device("cpu"):
    batches = list(dataset.to_iter_dataset(grain.ReadOptions(2)))
history = []
for batch in batches:
    state, metrics = step(state, jax.device_put(batch, rows))  # finding: missing-donation
    history.append(metrics)
print("result", common_utils.stack_forest(jax.device_get(history))["loss"].mean())


def rosenbrock(p):
    return jnp.sum(100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2)


objective = jax.jit(jax.value_and_grad(rosenbrock))
best = scipy.optimize.minimize(objective, np.zeros(4), jac=True)  # finding: sync-in-loop
print("result", best.fun)
