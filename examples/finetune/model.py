"""Llama 3 8B in Flax NNX, written the plain way."""

import jax
import jax.numpy as jnp
from flax import nnx

VOCABULARY = 128_256
WIDTH = 4096
HIDDEN = 14_336
HEADS = 32
KV_HEADS = 8
HEAD_SIZE = WIDTH // HEADS


def linear(inputs, outputs, rngs):
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)


def rotate(x):
    """Apply rotary position embeddings to `[batch, length, heads, size]`."""
    frequencies = 500_000.0 ** -(jnp.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.query = linear(WIDTH, HEADS * HEAD_SIZE, rngs)
        self.key = linear(WIDTH, KV_HEADS * HEAD_SIZE, rngs)
        self.value = linear(WIDTH, KV_HEADS * HEAD_SIZE, rngs)
        self.output = linear(HEADS * HEAD_SIZE, WIDTH, rngs)

    def __call__(self, x):
        batch, length, _ = x.shape
        q = rotate(self.query(x).reshape(batch, length, HEADS, HEAD_SIZE))
        k = rotate(self.key(x).reshape(batch, length, KV_HEADS, HEAD_SIZE))
        v = self.value(x).reshape(batch, length, KV_HEADS, HEAD_SIZE)
        k = jnp.repeat(k, HEADS // KV_HEADS, axis=2)
        v = jnp.repeat(v, HEADS // KV_HEADS, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(HEAD_SIZE)
        causal = jnp.tril(jnp.ones((length, length), dtype=bool))
        scores = jnp.where(causal, scores, -jnp.inf)
        weights = jax.nn.softmax(scores.astype(jnp.float32), axis=-1).astype(v.dtype)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
        return self.output(mixed.reshape(batch, length, WIDTH))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.RMSNorm(WIDTH, dtype=jnp.bfloat16, rngs=rngs)
        self.attention = Attention(rngs)
        self.mlp_norm = nnx.RMSNorm(WIDTH, dtype=jnp.bfloat16, rngs=rngs)
        self.gate = linear(WIDTH, HIDDEN, rngs)
        self.up = linear(WIDTH, HIDDEN, rngs)
        self.down = linear(HIDDEN, WIDTH, rngs)

    def __call__(self, x):
        x = x + self.attention(self.attention_norm(x))
        h = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    def __init__(self, layers, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(WIDTH, dtype=jnp.bfloat16, rngs=rngs)
        self.head = linear(WIDTH, VOCABULARY, rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).astype(jnp.float32)
