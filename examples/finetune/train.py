"""Fine-tunes Llama 3 8B, data parallel, on sequences of 8,192 tokens. README.md makes it fit."""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

from model import VOCABULARY, Llama

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--batch", type=int, default=8)
options.add_argument("--length", type=int, default=8192)
options.add_argument("--layers", type=int, default=32)
options.add_argument("--steps", type=int, default=10_000)
flags = options.parse_args()

mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
replicated = jax.NamedSharding(mesh, jax.P())
by_rows = jax.NamedSharding(mesh, jax.P("data"))

model = Llama(flags.layers, nnx.Rngs(0))  # Random weights stand in for the checkpoint's.
optimiser = nnx.Optimizer(model, optax.adamw(1e-5), wrt=nnx.Param)
state = jax.device_put(nnx.state((model, optimiser)), replicated)
nnx.update((model, optimiser), state)
del state


def loss_of(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@nnx.jit
def train_step(model, optimiser, tokens):
    loss, gradients = nnx.value_and_grad(loss_of)(model, tokens)
    optimiser.update(model, gradients)
    return loss


generator = np.random.default_rng(0)
for step in range(flags.steps):
    tokens = generator.integers(VOCABULARY, size=(flags.batch, flags.length + 1), dtype=np.int32)
    loss = train_step(model, optimiser, jax.device_put(tokens, by_rows))
    if step % 100 == 0:
        print(f"step {step}: loss {loss:.3f}")
