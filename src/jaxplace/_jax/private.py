"""Access to JAX's private names that fails loudly when a release has moved one."""

import functools
import importlib
import sys
from collections.abc import Callable

import jax

from jaxplace._errors import UnsupportedJaxError
from jaxplace._jax.types import Internal
from jaxplace._runtime.patches import Patch

Wrapped = Callable[..., Internal]


def lookup(module: str, path: str = "") -> Internal:
    """The object at the dotted `path` in `jax._src.<module>`."""
    name = f"jax._src.{module}"
    try:
        found = sys.modules.get(name) or importlib.import_module(name)
        return functools.reduce(getattr, filter(None, path.split(".")), found)
    except (ImportError, AttributeError) as error:
        raise missing(f"{name}.{path}") from error


def missing(name: str) -> UnsupportedJaxError:
    return UnsupportedJaxError(
        f"JAX {jax.__version__} has no {name}, which jaxplace relies on. "
        "Upgrade jaxplace, or install an earlier JAX."
    )


def patch(module: str, path: str, wrap: Callable[[Internal], object]) -> Patch:
    """A patch of the object at the dotted `path` in `jax._src.<module>`."""
    lookup(module, path)
    owner, _, name = path.rpartition(".")
    return Patch(lookup(module, owner), name, wrap)


def hide_frames(file: str) -> None:
    """Keep a file out of users' tracebacks, and out of the source lines that JAX stores in programs."""
    lookup("traceback_util", "register_exclusion")(file)
    lookup("source_info_util", "register_exclusion")(file)
