"""Describes `copy=False` with `device=`. Only the linter finds this."""

from jaxplace._findings.rule import Rule

RULE = Rule(
    name="unchecked-copy",
    summary="`copy=False` with `device=`, which JAX neither honours nor rejects reliably.",
    why="`jax.numpy`'s `astype` and `asarray` copy silently for some placements under `copy=False`, and "
    "raise for others where no copy is needed.",
    remedy="Use `jaxplace.numpy`'s function of the same name, which shares the buffers or raises.",
    bad="y = jnp.asarray(jnp.ones(4), device=jax.local_devices()[0], copy=False)",
    good="y = jaxplace.numpy.asarray(jnp.ones(4), device=jax.local_devices()[0], copy=False)",
    lint=True,
)
