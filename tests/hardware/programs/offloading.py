"""Networks with the shapes of those in JAX's host-offloading guide, which gives their sizes on hardware."""

import json
import sys

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

network, offloaded = sys.argv[1:]
on_device = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="device")
on_host = on_device.with_memory_kind("pinned_host")


def scanned():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["carry"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def block(carry, pair):
        up, down = jax.device_put(pair, on_device) if offloaded == "parameters" else pair
        return checkpoint_name(carry, "carry") @ up @ down, None

    body = block if offloaded == "nothing" else jax.checkpoint(block, policy=policy, prevent_cse=False)
    gradient = jax.jit(jax.grad(lambda weights, batch: jax.lax.scan(body, batch, weights)[0].sum()))
    weights = jnp.ones((10, 256, 1024)), jnp.ones((10, 1024, 256))
    weights = jax.device_put(weights, on_host if offloaded == "parameters" else on_device)
    for _ in range(3):
        jax.block_until_ready(gradient(weights, jnp.ones((256, 256))))


def adam():
    import optax

    optimiser, home = optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)), on_device
    if offloaded == "moments":
        home = on_host

    def loss(weights, batch):
        hidden = batch
        for weight in weights:
            hidden = jax.nn.gelu(hidden @ weight)
        return jnp.square(hidden - batch).mean() + optax.tree.norm(weights, squared=True) / 1000

    def update(weights, moments, batch):
        changes, moments = optimiser.update(
            jax.grad(loss)(weights, batch), jax.device_put(moments, on_device)
        )
        return optax.apply_updates(weights, changes), moments

    step = jax.jit(
        update, donate_argnums=(0,) if home is on_host else (0, 1), out_shardings=(on_device, home)
    )
    batch, *weights = (jnp.ones((7168, 7168), device=on_device) for _ in range(5))
    moments = jax.device_put(optimiser.init(weights), home)
    for _ in range(3):
        weights, moments = jax.block_until_ready(step(weights, moments, batch))


{"scanned": scanned, "adam": adam}[network]()
json.dump(jax.devices()[0].memory_stats(), sys.stdout)
