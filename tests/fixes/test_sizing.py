"""Whichever compiler sizes a program, a checkpoint saves what arithmetic says that it should."""

import pytest

from support import fit


@pytest.mark.integration
def test_a_checkpoint_keeps_one_blocks_values_at_a_time(script):
    path = script("""
        import jax, jax.numpy as jnp

        @jax.checkpoint
        def block(w, x):
            return x + (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2]

        def loss(weights, x):
            for w in weights:
                x = block(w, x)
            return (x * x).mean()

        weights = [(jnp.ones((256, 4096)), jnp.ones((256, 4096)), jnp.ones((4096, 256)))] * 12
        jax.jit(jax.value_and_grad(loss))(weights, jnp.ones((2**16, 256)))
    """)
    # Each wide activation is 1 GiB, and a block has a handful. Two for each of twelve blocks would be 24 GiB.
    assert 2 * 2**30 < fit(path)[1]["peak_bytes"] < 10 * 2**30
