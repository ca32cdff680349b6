"""Applies random operations to arrays on two devices, and prints the fullest device's peak for each seed.

With `buffers`, it counts the buffers that plain JAX holds after each operation.
With `watch`, it asks jaxplace.
"""

import collections
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxplace

rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
donating = jax.jit(lambda x: x + 1, donate_argnums=0)
# Each of these holds nothing but its operand and its result.
SIMPLE = [
    jax.jit(lambda x: jnp.sin(x) * 2),
    jax.jit(lambda x: jnp.concatenate([x, x], axis=1)),
    jax.jit(lambda x: x.astype(jnp.float16)),
    lambda x: donating(jnp.negative(x)),
    lambda x: jax.device_put(np.ones(x.shape, np.float32), rows),
    lambda x: jax.device_put(np.ones(x.shape, np.float32), jax.devices()[1]),
]
WITH_TEMPORARIES = [
    lambda x: jnp.sin(x) * 2,
    lambda x: jnp.concatenate([x, x]),
    lambda x: jax.device_put(x, rows),
    lambda x: jax.device_put(x, jax.devices()[1]),
    lambda x: x.astype(jnp.bfloat16),
    jax.jit(lambda x: jnp.sort(x, axis=1).cumsum(1)),
    lambda x: donating(x * 3),
    jax.grad(jax.jit(lambda x: jnp.tanh(x @ x.T).sum().astype(float))),
    lambda x: jax.random.normal(jax.random.key(0), x.shape),
    lambda x: x + np.ones(x.shape, np.float32),
]


def operate(seed, observe):
    draw = random.Random(seed)
    operations = WITH_TEMPORARIES if seed % 2 else SIMPLE
    arrays = [jax.device_put(np.ones((512, draw.choice([128, 1024])), np.float32))]
    for _ in range(8):
        arrays.append(draw.choice(operations)(draw.choice(arrays)))
        arrays[-1].block_until_ready()  # XLA can abort if the process exits while a sort is still running.
        observe(arrays)
        if draw.random() < 0.3:
            del arrays[draw.randrange(len(arrays))]


def on_the_fullest_device(arrays):
    buffers = collections.defaultdict(dict)
    for shard in (shard for array in arrays for shard in array.addressable_shards):
        buffers[shard.device][shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return max(sum(sizes.values()) for sizes in buffers.values())


def by_buffers(seed):
    held = []
    operate(seed, lambda arrays: held.append(on_the_fullest_device(arrays)))
    return max(held)


def by_watch(seed):
    with jaxplace.watch() as trace:
        operate(seed, lambda arrays: None)
    return trace.totals.peak_accelerator_bytes


measure = {"buffers": by_buffers, "watch": by_watch}[sys.argv[1]]
print(*(f"peak {measure(int(seed))}" for seed in sys.argv[2:]), sep="\n")
