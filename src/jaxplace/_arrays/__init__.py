"""Making arrays in place, moving them, and saying where they are."""

from jaxplace._arrays.creating import create
from jaxplace._arrays.locating import assert_on, where
from jaxplace._arrays.moving import get, put
from jaxplace._arrays.planning import Plan, plan

__all__ = ["Plan", "assert_on", "create", "get", "plan", "put", "where"]
