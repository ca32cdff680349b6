"""Looks a folder of shards up in a published embedding."""

from pathlib import Path

import jax
import numpy as np
from safetensors.flax import load_file

embedding = load_file("model.safetensors")["embedding"]
shards = [np.load(path) for path in sorted(Path("shards").glob("*.npy"))]
print(f"{len(shards)} shards, {sum(map(len, shards)):,} tokens")
embed = jax.jit(lambda table, tokens: table[tokens].mean(0))
for shard in shards:
    embed(embedding, shard[:8192])
