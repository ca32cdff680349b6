"""Tracks the buffers that are alive on each device. The simulator's limit and the watch share one ledger."""

import jax  # noqa: F401  What waits for JAX's import must run before this package is half made.
