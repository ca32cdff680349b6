"""A mixture of 64 experts needs far more memory than its weights and activations explain.

Cause: on a GPU, XLA turns `ragged_dot` into a masked dense product, with a copy of every token for every expert.
Fix that works: a real grouped product, such as a Pallas kernel (reported: 54 GiB of temporaries fell to 7.2 GiB),
or a fixed capacity for each expert and a batched `einsum`.
"""

from functools import partial

import jax
import jax.numpy as jnp

LAYERS, EXPERTS, TOKENS, WIDTH = 11, 64, 32768, 1024


def loss(layers, tokens, counts):
    for up, down in layers:
        hidden = jax.nn.gelu(jax.lax.ragged_dot(tokens, up, counts))
        tokens = tokens + jax.lax.ragged_dot(hidden, down, counts)
    return jnp.mean(tokens.astype(jnp.float32) ** 2)


@partial(jax.jit, donate_argnums=0)
def train(layers, tokens, counts):
    grads = jax.grad(loss)(layers, tokens, counts)
    return jax.tree.map(lambda weight, grad: weight - 0.01 * grad, layers, grads)


keys = jax.random.split(jax.random.key(0), (LAYERS, 2))
layers = [[jax.random.normal(key, (EXPERTS, WIDTH, WIDTH), jnp.bfloat16) for key in pair] for pair in keys]
tokens = jax.random.normal(jax.random.key(1), (TOKENS, WIDTH), jnp.bfloat16)
counts = jnp.full(EXPERTS, TOKENS // EXPERTS)
for step in range(100):
    layers = train(layers, tokens, counts)
