"""Trains a Llama-shaped language model on random tokens, sharded over every device. It is plain JAX."""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    hidden: int
    vocabulary: int


SIZES = {
    "small": Size(2, 128, 2, 256, 512),
    "8b": Size(32, 4096, 32, 12288, 128256),
    "70b": Size(80, 8192, 64, 24576, 128256),
}
options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--size", choices=SIZES, default="small")
options.add_argument("--batch", type=int, default=8)
options.add_argument("--context", type=int, default=2048)
options.add_argument("--steps", type=int, default=100_000)
flags = options.parse_args()
size = SIZES[flags.size]

mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (1, -1, 1)), ("data", "fsdp", "tensor"))
ROWS = ("data", "fsdp")  # The axes that split a batch.
optimiser = optax.adamw(3e-4)


def sharding(*axes):
    return jax.NamedSharding(mesh, jax.P(*axes))


def new_state(key):
    across, up = (size.width, size.width), (size.width, size.hidden)
    layer = {"query": across, "key": across, "value": across, "mix": across, "gate": up, "up": up}
    shapes = {name: (size.layers, *shape) for name, shape in (layer | {"down": up[::-1]}).items()}
    shapes |= {"embed": (size.width, size.vocabulary), "unembed": (size.width, size.vocabulary)}
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    params = {name: jax.random.normal(keys[name], shape) / 64 for name, shape in shapes.items()}
    return {"params": params, "optimiser": optimiser.init(params)}


def normalised(x):
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


@jax.checkpoint
def layer(x, weights):
    x = jax.lax.with_sharding_constraint(x, sharding(ROWS))
    inputs = normalised(x)
    heads = [
        (inputs @ weights[name]).reshape(*x.shape[:2], size.heads, -1) for name in ("query", "key", "value")
    ]
    x = x + jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ weights["mix"]
    inputs = normalised(x)
    return x + (jax.nn.swish(inputs @ weights["gate"]) * (inputs @ weights["up"])) @ weights["down"], None


def cross_entropy(params, tokens):
    stacked = {name: weight.astype(jnp.bfloat16) for name, weight in params.items()}
    embed, unembed = stacked.pop("embed"), stacked.pop("unembed")
    x, _ = jax.lax.scan(layer, embed.T[tokens[:, :-1]], stacked)
    logits = jax.lax.with_sharding_constraint(normalised(x) @ unembed, sharding(ROWS, None, "tensor"))
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), tokens[:, 1:]).mean()


def train_step(state, tokens):
    loss, gradients = jax.value_and_grad(cross_entropy)(state["params"], tokens)
    updates, optimiser_state = optimiser.update(gradients, state["optimiser"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "optimiser": optimiser_state}, loss


def place(path, leaf):
    """Split a layer's first products by their columns, and the ones that follow by their rows."""
    if not leaf.ndim:
        return sharding()
    axes = (("tensor", "fsdp"), None) if path[-1].key in ("mix", "down") else ("fsdp", "tensor")
    return sharding(*[None] * (leaf.ndim - 2), *axes)


layout = jax.tree.map_with_path(place, jax.eval_shape(new_state, jax.random.key(0)))
state = jax.jit(new_state, out_shardings=layout)(jax.random.key(0))
step = jax.jit(train_step, donate_argnums=0, out_shardings=(layout, sharding()))
generator = np.random.default_rng(0)
for index in range(1, flags.steps + 1):
    tokens = generator.integers(size.vocabulary, size=(flags.batch, flags.context + 1), dtype=np.int32)
    state, loss = step(state, jax.device_put(tokens, sharding(ROWS)))
    if index % 100 == 0:
        print(f"step {index}: loss {loss:.3f}")
