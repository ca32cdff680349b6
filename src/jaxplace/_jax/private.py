"""Looks up JAX's private names, and raises a clear error when a release has moved one."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from jaxplace._errors import UnsupportedJaxError
from jaxplace._runtime.patches import Patch

Internal: TypeAlias = Any  # An object of one of JAX's private classes. Only this package looks inside one.
Wrapped: TypeAlias = Callable[..., Internal]  # A private function, or what replaces it.


def lookup(module: str, path: str = "") -> Internal:
    """Return the object at the dotted `path` in `jax._src.<module>`."""
    name = f"jax._src.{module}"
    try:
        found = sys.modules.get(name) or importlib.import_module(name)
        return functools.reduce(getattr, filter(None, path.split(".")), found)
    except (ImportError, AttributeError) as error:
        raise missing(f"{name}.{path}") from error


def missing(name: str) -> UnsupportedJaxError:
    """Return the error to raise when this release of JAX lacks `name`."""
    return UnsupportedJaxError(
        f"JAX {jax.__version__} has no {name}, which jaxplace relies on. "
        "Upgrade jaxplace, or install an earlier JAX."
    )


def patch(module: str, path: str, wrap: Callable[[Internal], object]) -> Patch:
    """Return a patch of the object at the dotted `path` in `jax._src.<module>`."""
    lookup(module, path)
    owner, _, name = path.rpartition(".")
    return Patch(lookup(module, owner), name, wrap)
