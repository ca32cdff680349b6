"""Access to JAX's private names that fails loudly when a release has moved one."""

import importlib
from collections.abc import Callable
from typing import Any

import jax

from jaxplace import _patching
from jaxplace._errors import UnsupportedJaxError


def lookup(module: str, path: str = "") -> Any:
    """The object at the dotted `path` in `jax._src.<module>`."""
    try:
        found = importlib.import_module(f"jax._src.{module}")
        for name in filter(None, path.split(".")):
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedJaxError(
            f"JAX {jax.__version__} has no jax._src.{module}.{path}, which jaxplace relies on. "
            "Upgrade jaxplace, or install an earlier JAX."
        ) from error
    return found


def patch(module: str, path: str, wrap: Callable[[Any], Any]) -> _patching.Undo:
    """Wrap the object at the dotted `path` in `jax._src.<module>`."""
    lookup(module, path)
    owner, _, name = path.rpartition(".")
    return _patching.patch(lookup(module, owner), name, wrap)
