"""Fine-tunes a 2.9B language model, sharded over every device. README.md finds and fixes its three faults."""

import argparse

import jax
import numpy as np
import optax

import model

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--batch", type=int, default=32)
options.add_argument("--steps", type=int, default=10_000)
flags = options.parse_args()

jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), "data"))
decoder = model.Decoder(layers=36, width=2560)
optimiser = optax.adamw(1e-5)


def loss_of(params, tokens):
    logits, targets = decoder.apply(params, tokens[:, :-1]), tokens[:, 1:]
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(where=targets > 0)


def train_step(params, opt_state, tokens):
    loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
    updates, opt_state = optimiser.update(gradients, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


params = model.pretrained(decoder)
opt_state = jax.jit(optimiser.init)(params)
layout = jax.tree.map(lambda array: array.sharding, (params, opt_state))
step = jax.jit(train_step, out_shardings=(*layout, jax.P()))

for index, tokens in enumerate(model.conversations(flags.batch, flags.steps)):
    params, opt_state, loss = step(params, opt_state, jax.device_put(tokens, jax.P("data")))
    print(f"step {index}: loss {loss:.3f}")
