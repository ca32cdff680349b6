"""Trains a transformer on made-up data, in the shapes of published runs. It is plain JAX."""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name


class Model(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    length: int
    classes: int
    kind: str  # "llama" has a gated MLP and rotary positions, and "vit" takes patches and is not causal.
    head_width: int = 0  # Where that is not the width over the heads.
    key_heads: int = 0  # Where there are fewer.


MODELS = {
    "llama-7b": Model(32, 4096, 11008, 32, 4096, 32000, "llama"),
    "llama-70b": Model(80, 8192, 28672, 64, 8192, 128256, "llama", key_heads=8),
    "gpt-126m": Model(12, 768, 3072, 12, 2048, 50304, "gpt"),
    "gpt-5b": Model(24, 4096, 16384, 32, 2048, 50304, "gpt"),
    "gpt-175b": Model(96, 12288, 49152, 96, 2048, 50304, "gpt"),
    "vit-b16": Model(12, 768, 3072, 12, 197, 1000, "vit"),
}
SMALL = {"100m": (7, 9), "200m": (10, 13), "500m": (16, 20), "1b": (22, 28), "2b": (28, 35), "3b": (32, 41)}
for size, (depth, count) in SMALL.items():
    MODELS[f"llama-{size}"] = Model(depth, 64 * count, 224 * count, count, 4096, 128256, "llama", 128)
SAVED = ["qkv", "context", "mix", "gate", "up", "down"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=MODELS)
parser.add_argument("--batch", type=int, required=True, help="on each device")
parser.add_argument("--keep", choices=SAVED, nargs="*", help="all that a layer saves for its gradient")
parser.add_argument("--weights", default="float32")
parser.add_argument("--fp8", action="store_true", help="multiply a layer's matrices in 8 bits")
parser.add_argument("--attention", choices=["cudnn", "xla"], default="cudnn")
parser.add_argument("--shard", type=int, default=1, help="the devices that share one copy of the weights")
parser.add_argument("--unroll", action="store_true")
flags = parser.parse_args()
model = MODELS[flags.model]
head_width = model.head_width or model.width // model.heads
key_heads = model.key_heads or model.heads
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, flags.shard)), ("copies", "shards"))
rows = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
PATCH = 16 * 16 * 3


def new_state():
    width, hidden = model.width, model.hidden
    layer = {"up": (width, hidden), "down": (hidden, width), "mix": (model.heads * head_width, width)}
    layer["qkv"] = (width, (model.heads + 2 * key_heads) * head_width)
    if model.kind == "llama":
        layer["gate"] = (width, hidden)
    if flags.unroll:
        layers = [{name: jnp.zeros(shape) for name, shape in layer.items()} for _ in range(model.layers)]
    else:
        layers = {name: jnp.zeros((model.layers, *shape)) for name, shape in layer.items()}
    params = {"layers": layers, "head": jnp.zeros((width, model.classes))}
    if model.kind != "gpt":  # That shares its embedding with its head.
        params["embed"] = jnp.zeros((PATCH if model.kind == "vit" else model.classes, width))
    params = optax.tree.cast(params, flags.weights)
    return params, optimiser.init(params)


def contracted(a, b, *axes):
    return jax.lax.dot_general(a, b, (axes, ((), ())), preferred_element_type=jnp.bfloat16)


@jax.custom_vjp
def fp8_product(x, weight):
    return fp8_forward(x, weight)[0]


def fp8_forward(x, weight):
    x, weight = x.astype(jnp.float8_e4m3fn), weight.astype(jnp.float8_e4m3fn)
    return contracted(x, weight, (2,), (0,)), (x, weight)


def fp8_backward(saved, gradient):
    x, weight = saved
    gradient = gradient.astype(jnp.float8_e5m2)
    return contracted(gradient, weight, (2,), (1,)), contracted(x, gradient, (0, 1), (0, 1))


fp8_product.defvjp(fp8_forward, fp8_backward)


def normalised(x):
    wide = x.astype(jnp.float32)
    if model.kind == "llama":
        return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)
    return jax.nn.standardize(wide).astype(x.dtype)


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def layer(x, weights):
    def times(inputs, name):
        product = (fp8_product if flags.fp8 else jnp.matmul)(inputs, weights[name].astype(x.dtype))
        return checkpoint_name(jax.lax.with_sharding_constraint(product, rows), name)

    x = jax.lax.with_sharding_constraint(x, rows)
    heads = times(normalised(x), "qkv").reshape(*x.shape[:2], -1, head_width)
    query, key, value = jnp.split(heads, [model.heads, model.heads + key_heads], 2)
    if model.kind == "llama":
        query, key = rotated(query), rotated(key)
    mixed = jax.nn.dot_product_attention(
        query, key, value, is_causal=model.kind != "vit", implementation=flags.attention
    )
    x = x + times(checkpoint_name(mixed, "context").reshape(*x.shape[:2], -1), "mix")
    inputs = normalised(x)
    hidden = times(inputs, "up")
    hidden = jax.nn.silu(times(inputs, "gate")) * hidden if "gate" in weights else jax.nn.gelu(hidden)
    return x + times(hidden, "down"), None


def is_saved(primitive, *_, **params):
    """Tell what a layer saves. The context of cuDNN's attention comes with its softmax's sums."""
    if primitive.name.startswith("dot_product_attention_fwd"):
        return "context" in flags.keep
    return primitive.name == "name" and params["name"] in flags.keep


def cross_entropy(params, batch):
    head = params["head"].astype(jnp.bfloat16)
    embed = params["embed"].astype(jnp.bfloat16) if "embed" in params else head.T
    if model.kind == "llama":  # These runs set MaxText's `use_iota_embed`.
        x = jax.lax.with_sharding_constraint(
            jax.nn.one_hot(batch, model.classes, dtype=embed.dtype) @ embed, rows
        )
    else:
        x = batch.astype(jnp.bfloat16) @ embed if model.kind == "vit" else embed[batch]
    block = layer
    if flags.keep is not None:
        block = jax.checkpoint(layer, policy=is_saved, prevent_cse=flags.unroll)
    if flags.unroll:
        for weights in params["layers"]:
            x, _ = block(x, weights)
    else:
        x, _ = jax.lax.scan(block, x, params["layers"])
    if model.kind == "vit":
        x, labels = x[:, 0], jnp.zeros(len(x), int)
    else:
        labels = jnp.roll(batch, -1, 1)
    logits = jax.lax.with_sharding_constraint(normalised(x) @ head, rows).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def train_step(state, batch):
    params, moments = state
    loss, gradients = jax.value_and_grad(cross_entropy)(params, batch)
    updates, moments = optimiser.update(gradients, moments, params)
    return (optax.apply_updates(params, updates), moments), loss


def layout_of(leaf):
    return jax.NamedSharding(mesh, jax.P(*[None] * (leaf.ndim - 2), "shards") if leaf.ndim >= 2 else jax.P())


layout = jax.tree.map(layout_of, jax.eval_shape(new_state))
state = jax.jit(new_state, out_shardings=layout)()
step = jax.jit(train_step, donate_argnums=0, out_shardings=(layout, None))
shape = (flags.batch * jax.device_count(), model.length)
batch = jax.jit(
    lambda: jnp.zeros((*shape, PATCH)) if model.kind == "vit" else jnp.zeros(shape, int), out_shardings=rows
)()
for _ in range(6):
    state, loss = step(state, batch)
