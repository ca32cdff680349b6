"""Which buffers are alive on each device. The simulator's limit and the watch share one ledger."""

import jax  # noqa: F401  First, for `when_imported`.
