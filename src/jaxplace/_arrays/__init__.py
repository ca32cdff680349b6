"""Makes arrays in place, moves them, and says where they are.

Whether `jax.device_put` copies, shares or goes by way of the host depends on its arguments in ways that it
does not promise. Here `route_choice` decides from the shardings alone, among `routes` whose sharing is known.
`planning` reports that choice and `put_get` carries it out, so the two cannot disagree.
"""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.

from jaxplace._arrays.creating import create
from jaxplace._arrays.locating import assert_on, where
from jaxplace._arrays.planning import Plan, plan
from jaxplace._arrays.put_get import get, put

__all__ = ["Plan", "assert_on", "create", "get", "plan", "put", "where"]
