"""Making arrays in place, moving them, and saying where they are."""

import jax  # noqa: F401  First, for `when_imported`.

from jaxplace._arrays.creating import create
from jaxplace._arrays.locating import assert_on, where
from jaxplace._arrays.planning import Plan, plan
from jaxplace._arrays.put_get import get, put

__all__ = ["Plan", "assert_on", "create", "get", "plan", "put", "where"]
