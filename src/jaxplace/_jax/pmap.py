"""Finds the user's call of a `jax.pmap` function on the stack.

`pmap` calls a jitted function of its own with flat arguments, and that is all that the hooks see.
"""

import contextlib
import inspect
from typing import NamedTuple

from jaxplace._errors import UnsupportedJaxError
from jaxplace._jax import private
from jaxplace._jax.private import Internal
from jaxplace._runtime import stack
from jaxplace._types import PyTree

MODULE = "jax._src.pmap"
_NAMELESS = "a function"


class Call(NamedTuple):
    """A call of a `pmap` function, as the user wrote it."""

    name: str
    signature: inspect.Signature | None
    static_positions: tuple[int, ...]
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]


def current_call() -> Call | None:
    """Return the innermost call of a `pmap` function on this thread's stack, if there is one."""
    for frame in stack.frames(stack.Owner.PLUMBING):
        if frame.f_code.co_name == "wrapped" and frame.f_globals.get("__name__") == MODULE:
            try:
                return _describe(stack.variables(frame))
            except KeyError as error:
                raise private.missing(f"variable {error} in {MODULE}") from error
    return None


def current_name() -> str:
    """Return the name of the function in `current_call`, or a placeholder if JAX has changed.

    This runs inside the user's call, so it never raises. A watch reports the error of `current_call`.
    """
    with contextlib.suppress(UnsupportedJaxError):
        if call := current_call():
            return call.name
    return _NAMELESS


def _describe(variables: dict[str, Internal]) -> Call:
    """Read a call from the local variables of `pmap`'s wrapper."""
    known = inspect.getclosurevars(variables["infer_params"]).nonlocals
    function = known["wrapped_fun"].f if "wrapped_fun" in known else known["fun"]  # Bare from JAX 0.12.2.
    signature = None
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(function)
    name = getattr(getattr(function, "func", function), "__name__", _NAMELESS)
    return Call(name, signature, known["static_broadcasted_tuple"], variables["args"], variables["kwargs"])
