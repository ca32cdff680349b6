"""Says where computation runs."""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.
