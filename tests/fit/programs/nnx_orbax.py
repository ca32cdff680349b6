"""A 13-billion-parameter NNX model, with Optax and Orbax."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

WIDTH = int(os.environ.get("WIDTH", 32768))
mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
rows = jax.NamedSharding(mesh, jax.P("data"))


@nnx.jit
def create():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(12)))
    nnx.update(model, jax.lax.with_sharding_constraint(nnx.state(model), rows))
    optimiser = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    split = lambda x: jax.lax.with_sharding_constraint(x, rows) if x.ndim else x  # noqa: E731
    nnx.update(optimiser, jax.tree.map(split, nnx.state(optimiser)))
    return model, optimiser


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimiser, batch):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(batch) ** 2))(model)
    optimiser.update(model, gradients)
    return loss


model, optimiser = create()
with ocp.CheckpointManager(os.path.abspath("checkpoints")) as manager:
    for index in range(100_000):
        loss = step(model, optimiser, jax.device_put(np.ones((64, WIDTH), np.float32), rows))
        if index % 1000 == 0:
            manager.save(index, args=ocp.args.StandardSave(nnx.state(model.layers[0])))
            manager.wait_until_finished()
            print("saved", manager.all_steps(), float(loss))
