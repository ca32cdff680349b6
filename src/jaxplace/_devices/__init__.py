"""Names devices and shards, and decides which backends this process opens."""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.
