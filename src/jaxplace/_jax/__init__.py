"""Wraps JAX's private names, which no other package uses."""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.
