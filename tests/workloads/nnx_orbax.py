"""A Flax NNX model, trained with checkpoints along the way and restored by Orbax."""

import tempfile

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx


def build():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(1024, 1024, rngs=rngs), nnx.relu, nnx.Linear(1024, 1024, rngs=rngs))


@nnx.jit
def step(model, optimizer, metrics, x):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    metrics.update(values=loss)


rng = np.random.default_rng(0)
model, metrics = build(), nnx.metrics.Average()
optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
options = ocp.CheckpointManagerOptions(save_interval_steps=10, max_to_keep=2)
with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder, options=options) as manager:
    for index in range(41):
        batch = rng.normal(size=(8, 1024)).astype(np.float32)
        step(model, optimizer, metrics, batch)  # finding: missing-donation
        manager.save(index, args=ocp.args.StandardSave(nnx.state(model)))
    manager.wait_until_finished()

    graph, shapes = nnx.split(nnx.eval_shape(build))
    restored = nnx.merge(graph, manager.restore(40, args=ocp.args.StandardRestore(shapes)))
    replaced = manager.restore(30, args=ocp.args.StandardRestore(nnx.state(build())))

x = np.ones((1, 1024), np.float32)
assert (restored(x) == model(x)).all()
print("result", metrics.compute(), restored(x).sum(), jax.tree.leaves(replaced)[0].sum())
