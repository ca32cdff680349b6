"""A decoder runs out of memory as it is initialised on a few tokens.

Cause: each of 32 layers builds its own causal mask for the longest context, 1 GiB apiece, and `init` is not jitted.
Fix that works: a smaller LONGEST, or a mask made from the input's length. `jax.jit(model.init)` also avoids it.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

LAYERS, WIDTH, HEADS, LONGEST = 32, 1024, 8, 32768


class Block(nn.Module):
    def setup(self):
        self.attend = nn.MultiHeadDotProductAttention(HEADS)
        self.allowed = nn.make_causal_mask(jnp.ones((1, LONGEST), bool), dtype=bool)

    def __call__(self, x):
        length = x.shape[1]
        return x + self.attend(x, mask=self.allowed[:, :, :length, :length])


class Decoder(nn.Module):
    def setup(self):
        self.embed = nn.Embed(32000, WIDTH)
        self.blocks = [Block() for _ in range(LAYERS)]

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return x


model = Decoder()
tokens = jnp.zeros((1, 16), jnp.int32)
params = model.init(jax.random.key(0), tokens)
encode = jax.jit(model.apply)
for step in range(10):
    hidden = encode(params, tokens)
