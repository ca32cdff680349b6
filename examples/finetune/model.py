"""A GPT-shaped language model in Flax, and stand-ins for its pretrained weights and its data."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

VOCABULARY = 32_000
CONTEXT = 1024


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        width, causal = x.shape[-1], nn.make_causal_mask(x[:1, :, 0])
        attention = nn.SelfAttention(width // 128, dtype=x.dtype, use_bias=False)
        x = x + attention(nn.RMSNorm(dtype=x.dtype)(x), causal)
        hidden = nn.gelu(nn.Dense(4 * width, dtype=x.dtype, use_bias=False)(nn.RMSNorm(dtype=x.dtype)(x)))
        return x + nn.Dense(width, dtype=x.dtype, use_bias=False)(hidden), None


class Decoder(nn.Module):
    layers: int
    width: int

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, self.width, dtype=jnp.bfloat16)
        stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": self.layers}
        x = jax.lax.with_sharding_constraint(embed(tokens), jax.P("data"))
        x, _ = nn.scan(nn.remat(Block), **stacked)(name="blocks")(x, None)
        logits = embed.attend(nn.RMSNorm(dtype=x.dtype)(x))
        return jax.lax.with_sharding_constraint(logits, jax.P("data")).astype(jnp.float32)


def sharded(shapes):
    """Splits each weight over the mesh, along its longest axis."""

    def spec(leaf):
        return jax.P(*[None] * int(np.argmax(leaf.shape)), "data") if leaf.ndim else jax.P()

    return jax.tree.map(spec, shapes)


def pretrained(model):
    """Random weights, sharded as a restored checkpoint's would be."""

    def init():
        return model.init(jax.random.key(0), jnp.zeros((jax.device_count(), 8), jnp.int32))

    return jax.jit(init, out_shardings=sharded(jax.eval_shape(init)))()


def conversations(batch, steps):
    """Batches of random tokens, padded with token 0."""
    generator = np.random.default_rng(0)
    for _ in range(steps):
        tokens = generator.integers(1, VOCABULARY, size=(batch, CONTEXT + 1), dtype=np.int32)
        yield tokens * (np.arange(CONTEXT + 1) < generator.integers(2, CONTEXT, size=(batch, 1)))
