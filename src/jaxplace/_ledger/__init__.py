"""Tracks the buffers that are alive on each device. The simulator's limit and the watch share one ledger.

The `ledger` holds a weak reference to each array, with its bytes and the line that made it, and so knows each
device's level at any moment without keeping anything alive. The `bookkeeper` feeds it from JAX's hooks. Views
of one buffer count once, and a donated buffer passes to the result that reuses it.
"""

import jax  # noqa: F401  Its import hooks import this package, so they must run before any of it.
