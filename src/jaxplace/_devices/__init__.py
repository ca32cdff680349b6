"""Names devices and shards, and decides which backends this process opens.

A process cannot change its backends once JAX has opened them, so `opening` makes that choice in one place,
beforehand. The stand-in for an accelerator is a second CPU client, which JAX takes for another platform.
`labels` gives devices the names that places and traces use, and `shards` is the arithmetic that planning and
the ledger share.
"""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.
