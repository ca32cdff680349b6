"""Makes arrays in place, moves them, and says where they are."""

import jax  # noqa: F401  Before our own modules: see `patches.when_imported`.

from jaxplace._arrays.creating import create
from jaxplace._arrays.locating import assert_on, where
from jaxplace._arrays.planning import Plan, plan
from jaxplace._arrays.put_get import get, put

__all__ = ["Plan", "assert_on", "create", "get", "plan", "put", "where"]
