"""Networks with the shapes of those in JAX's host-offloading guide, which gives their sizes on a real GPU."""

import json
import sys

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

on_device = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="device")
offload = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["carry"],
    offload_src="device",
    offload_dst="pinned_host",
)


def block(carry, pair):
    up, down = jax.device_put(pair, on_device) if sys.argv[1] == "parameters" else pair
    return checkpoint_name(carry, "carry") @ up @ down, None


def total(weights, batch):
    body = block if sys.argv[1] == "nothing" else jax.checkpoint(block, policy=offload, prevent_cse=False)
    return jax.lax.scan(body, batch, weights)[0].sum()


weights = jnp.ones((10, 256, 1024)), jnp.ones((10, 1024, 256))
if sys.argv[1] == "parameters":
    weights = jax.device_put(weights, on_device.with_memory_kind("pinned_host"))
compiled = jax.jit(jax.grad(total)).lower(weights, jnp.ones((256, 256))).compile()
for _ in range(3):
    jax.block_until_ready(compiled(weights, jnp.ones((256, 256))))
json.dump(jax.devices()[0].memory_stats(), sys.stdout)
