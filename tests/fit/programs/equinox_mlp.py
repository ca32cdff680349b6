"""A 12-billion-parameter Equinox model, which is saved at the start."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

optimiser = optax.sgd(1e-3)


@eqx.filter_jit(donate="all")
def step(model, state, batch):
    loss, gradients = eqx.filter_value_and_grad(lambda model: jnp.mean(jax.vmap(model)(batch) ** 2))(model)
    updates, state = optimiser.update(gradients, state)
    return eqx.apply_updates(model, updates), state, loss


model = eqx.nn.MLP(1024, 1, 32768, 12, key=jax.random.key(0))
state = optimiser.init(eqx.filter(model, eqx.is_array))
eqx.tree_serialise_leaves("first_layer.eqx", model.layers[0])
while True:
    model, state, loss = step(model, state, jnp.ones((32, 1024)))
